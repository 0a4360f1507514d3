"""AMD's own operations, all in the lane dialect. Each is one instruction, on every register of a vector."""

from __future__ import annotations

from ...compiler.ir import Effect, declared_types, define

# (a, b, c) with the attribute `atom`: the fragments of several independent instructions, end to end.
define("amd.mma", lambda op: [op.operands[2].type], effect=Effect.READ)
define("amd.read_transposed", declared_types, effect=Effect.READ)  # like shared.load, by ds_read_b64_tr_b16

# Not an instruction: if registers run short, the scheduler may move nothing across it.
define("amd.step", declared_types, effect=Effect.WRITE)

# (base, size, offsets) and (base, size, offsets, values). Each byte offset serves an equal share of the values. One
# that is not below `size` reads zeros, or writes nothing.
define("amd.buffer_load", declared_types, effect=Effect.READ)
define("amd.buffer_store", declared_types, effect=Effect.WRITE)

# These move int32 registers between lanes.
for _name in (
    "dpp",  # by the pattern `control`
    "swizzle",  # ds_swizzle_b32, by the pattern `control`
    "bpermute",  # (values, four times the source's lane)
    "permlanex16",  # from the same place in the neighbouring row of 16 lanes
    "permlane64",  # from the same place in the other half of the wave
    "permlane_swap",  # output number `result` of v_permlane<distance>_swap, given the same register twice
    "readlane",  # from `lane` to all
):
    define(f"amd.{_name}", lambda op: [op.operands[0].type], effect=Effect.READ)
