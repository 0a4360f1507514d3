"""NVIDIA's own operations."""

from __future__ import annotations

from ...compiler.ir import Effect, Op, declared_types, define
from ...compiler.ir.types import Type, int32, int64


def _passed_through(op: Op) -> list[Type]:
    return [value.type for value in op.operands[: op.attrs["passes_through"]]]


def _statement(*names: str) -> None:
    for name in names:
        define(name, declared_types, effect=Effect.WRITE)


# Block dialect. A dot marked `asynchronous` only starts; its result may be read once it has passed through a
# `nv.dot_wait` that leaves at most `pending` later dots running.
define("nv.dot_wait", _passed_through, effect=Effect.WRITE)

# Lane dialect. These are PTX instructions of the same names, on vectors of registers.
define("nv.mma", lambda op: [op.operands[2].type], effect=Effect.READ)
define("nv.vote", lambda op: [op.operands[0].type], effect=Effect.READ)  # whether a bool is true in any lane
define("nv.ldmatrix", declared_types, effect=Effect.READ)  # like shared.load; `transposed`
_statement("nv.stmatrix")  # like shared.store
_statement("nv.cp_async")  # (pointers, masks, addresses): `size` bytes each, or zeros where masked
_statement("nv.cp_async_commit", "nv.cp_async_wait")  # the wait has `pending`
define("nv.shared_address", lambda op: [int32])  # an offset into the program's shared memory as the hardware's address
_statement("nv.proxy_fence")  # shows this thread's stores to shared memory to the tensor cores and the copy engine

# (a, b, c): a and b are the low words of descriptors whose high words are `a_high` and `b_high`, or a is registers.
# `transposed` has a flag for each; without `accumulate`, c is not read.
define("nv.wgmma", lambda op: [op.operands[2].type], effect=Effect.WRITE)
_statement("nv.wgmma_commit")
# Registers pass through these two, or LLVM would move arithmetic on them to the wrong side.
define("nv.wgmma_fence", _passed_through, effect=Effect.WRITE)
define("nv.wgmma_wait", _passed_through, effect=Effect.WRITE)
_statement("nv.computed")  # (registers): makes LLVM compute an A before the fence, with no copy of it
# In both dialects: its operand, but ptxas cannot tell (see held_operands.py).
define("nv.renew", lambda op: [op.operands[0].type], evaluate=lambda op, x: x, effect=Effect.WRITE)

# TMA, in the block dialect. The tile is `origin + row × pitch + column` up to two counts; columns run along `axis`.
_statement("nv.tma_load")  # (origin, columns, rows, pitch, acquired tile)
_statement("nv.tma_store")  # (values, origin, columns, rows, pitch)
define("nv.from_lane", lambda op: [op.operands[0].type])  # a scalar, as `lane` of the producer warp has it
# Around all of a partition's TMA stores: each warp gets `slots` boxes of shared memory to stage them in.
_statement("nv.staging_begin", "nv.staging_end")
# In both dialects: ping-pong.
# Two warpgroups take turns between these, so that one's softmax runs under the other's dots.
_statement("nv.ping_pong_begin", "nv.ping_pong_wait", "nv.ping_pong_pass")

# TMA and mbarriers, in the lane dialect. The first operand is a scalar mask, the second an address in shared memory.
_statement("nv.mbarrier_init", "nv.mbarrier_arrive")  # init has `count`
_statement("nv.mbarrier_expect")  # `size` more bytes
_statement("nv.cp_async_arrive")  # holds the phase open until this thread's cp.async copies have landed
_statement("nv.bulk_load")  # (mask, address, mbarrier, coordinates), by map number `map`; `multicast`
_statement("nv.bulk_store")  # (mask, address, coordinates), committed as a group of its own
_statement("nv.mbarrier_arrive_at")  # (mask, address, rank): in that program of the cluster
_statement("nv.cluster_barrier")
_statement("nv.mbarrier_wait")  # (address, parity): until the phase of that parity is over
_statement("nv.bulk_wait")  # until at most `pending` stores are still reading, or if `complete` still writing
_statement("nv.map_prefetch")  # (mask): starts to fetch every tensor map, which a first copy would wait for
define("nv.map_base", lambda op: [int64])  # the address that every tensor map starts from
