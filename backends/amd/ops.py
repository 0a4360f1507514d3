"""AMD's own operations, all in the lane dialect. Each is one instruction, on every register of a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...compiler.ir import Effect, Op, Stage, declared_types, define, legalise, takes
from ...compiler.ir.lanes import GLOBAL_ACCESS, SHARED_ACCESS
from ...compiler.ir.schema import InstanceOf, Schema
from ...compiler.ir.types import Type


def _define(name: str, infer: Callable[[Op], Sequence[Type]], schema: Schema, effect: Effect = Effect.READ) -> None:
    define(name, infer, schema, effect=effect)
    legalise(name, Stage.LANES)


def _like_source(op: Op) -> list[Type]:
    return [op.source.type]


# The fragments of several independent instructions, end to end. A block-scaled one has a byte for A and one for B.
_define("amd.mma", lambda op: [op.c.type], takes("a b c *scales", atom=InstanceOf("MmaAtom")))
# Like shared.load, by ds_read_b64_tr_b16.
_define("amd.read_transposed", declared_types, takes("addresses", **SHARED_ACCESS, type=Type))

# Not an instruction: if registers run short, the scheduler may move nothing across it.
_define("amd.step", declared_types, takes(), Effect.WRITE)

# Each byte offset serves an equal share of the values. One that is not below `size` reads zeros, or writes nothing.
_define("amd.buffer_load", declared_types, takes("base size offsets", **GLOBAL_ACCESS, type=Type))
_define("amd.buffer_store", declared_types, takes("base size offsets value", **GLOBAL_ACCESS), Effect.WRITE)

# Direct loads: each lane reads `size` bytes for each of its offsets or pointers, or zeros where a load would give them.
# Those of the nth go to LDS at `address + offsets[n] + size * lane`, and have arrived only after a wait.
_DIRECT = {**SHARED_ACCESS, "size": int}
_define("amd.buffer_load_lds", declared_types, takes("base size sources address", **_DIRECT), Effect.WRITE)
_define("amd.global_load_lds", declared_types, takes("pointer mask address", **_DIRECT), Effect.WRITE)
# Not an instruction: the scheduler may move no load across it, since waits count on their order.
_define("amd.commit", declared_types, takes(), Effect.WRITE)
# s_waitcnt vmcnt: until at most `count` of the wave's accesses to global memory are still out.
_define("amd.wait_loads", declared_types, takes(count=int), Effect.WRITE)
# s_setprio: of the waves on a SIMD that are ready, one with the highest level, from 0 to 3, issues first.
_define("amd.set_priority", declared_types, takes(level=int), Effect.WRITE)

# Not an instruction: it gives its int32 registers back, and LLVM cannot see how they were made.
_define("amd.opaque", _like_source, takes("source"))

# These move int32 registers between lanes.
_define("amd.dpp", _like_source, takes("source", control=int))
_define("amd.swizzle", _like_source, takes("source", control=int))  # ds_swizzle_b32
_define("amd.bpermute", _like_source, takes("source address"))  # the address is four times the lane to read
_define("amd.permlanex16", _like_source, takes("source"))  # from the same place in the neighbouring row of 16 lanes
_define("amd.permlane64", _like_source, takes("source"))  # from the same place in the other half of the wave
# Output number `result` of v_permlane<distance>_swap, given the same register twice.
_define("amd.permlane_swap", _like_source, takes("source", distance=int, result=int))
_define("amd.readlane", _like_source, takes("source", lane=int))  # from that lane to all
