"""NVIDIA's own operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...compiler.ir import Effect, Op, Stage, declared_types, define, legalise, takes
from ...compiler.ir.effects import ACCESS, TOUCHES
from ...compiler.ir.lanes import SHARED_ACCESS
from ...compiler.ir.numbers import Array, storage
from ...compiler.ir.planned import Ring
from ...compiler.ir.schema import InstanceOf, Integers, Schema, optional
from ...compiler.ir.stages import FROM_SCHEDULED
from ...compiler.ir.types import DType, Type, awaited, int1, int32, int64, placed


def _define(
    stages: Sequence[Stage],
    name: str,
    schema: Schema,
    infer: Callable[[Op], Sequence[Type]] = declared_types,
    effect: Effect = Effect.WRITE,
    **rest: Any,
) -> None:
    define(name, infer, schema, effect=effect, **rest)
    legalise(name, *stages)


_on_tiles = partial(_define, FROM_SCHEDULED)
_on_lanes = partial(_define, [Stage.LANES])  # mostly PTX instructions of the same names, on vectors of registers
_on_both = partial(_define, [*FROM_SCHEDULED, Stage.LANES])
_ATOM, _MMA = InstanceOf("MmaAtom"), InstanceOf("TiledMma")


def _passed_through(op: Op) -> list[Type]:
    return [value.type for value in op.operands[: op.attrs["passes_through"]]]


def _like_source(op: Op) -> list[Type]:
    return [op.source.type]


def _like_c(op: Op) -> list[Type]:
    return [op.c.type]


def _landing(op: Op) -> list[Type]:
    return [placed(op.other.type, "shared", is_future=True)]


# A load into shared memory, and the wait for some. Loads that land together are a group, and `pending` later groups
# stay under way.
_on_tiles("nv.load_to_shared", takes("pointer mask other", ends_group=bool, **ACCESS), _landing)
_on_tiles("nv.landed", takes("*tiles:future<shared>", pending=int), lambda op: [awaited(v.type) for v in op.operands])

_on_lanes("nv.mma", takes("a b c *scales", atom=_ATOM, scale_bytes=optional(Integers)), _like_c, Effect.READ)
# A vector from each pointer, which need not be aligned. Its first `room` elements are read, and the others are 0.
_on_lanes("nv.load_misaligned", takes("pointers room", **TOUCHES, type=Type), effect=Effect.READ)
_on_lanes("nv.vote", takes("source"), _like_source, Effect.READ)  # whether a bool is true in any lane
# For each live pointer, the aligned 16 bytes that its word is in, in place of four of `other` (copies/gathers.py).
_on_lanes("nv.load_around", takes("pointer mask other"), lambda op: [op.other.type], Effect.READ)
_on_lanes("nv.ldmatrix", takes("addresses", **SHARED_ACCESS, type=Type, transposed=bool), effect=Effect.READ)
_on_lanes("nv.stmatrix", takes("addresses value mask", **SHARED_ACCESS, transposed=bool))
_on_lanes("nv.cp_async", takes("pointer mask addresses", **SHARED_ACCESS, size=int))  # bytes each; zeros where masked
_on_lanes("nv.cp_async_commit", takes())
_on_lanes("nv.cp_async_wait", takes(pending=int, **TOUCHES))
# An offset into the program's shared memory as the hardware's address.
_on_lanes("nv.shared_address", takes("offset"), lambda op: [int32], Effect.NONE)
_on_lanes("nv.proxy_fence", takes())  # shows this thread's stores to shared memory to the tensor cores and to TMA

# a and b are the low words of descriptors whose high words are `a_high` and `b_high`, or a is registers. `transposed`
# has a flag for each; without `accumulate`, c is not read.
_DESCRIPTORS = {"a_high": int | None, "b_high": int, "transposed": tuple[bool, ...]}
_on_lanes("nv.wgmma", takes("a b c", **_DESCRIPTORS, **TOUCHES, atom=_ATOM, accumulate=bool), _like_c)
_on_lanes("nv.wgmma_commit", takes())
# Registers pass through these two, or LLVM would move arithmetic on them to the wrong side.
_on_lanes("nv.wgmma_fence", takes("*registers", **TOUCHES, passes_through=int), _passed_through)
_on_lanes("nv.wgmma_wait", takes("*registers", **TOUCHES, passes_through=int, pending=int), _passed_through)
_on_lanes("nv.computed", takes("*registers"))  # makes LLVM compute an A before the fence, with no copy of it
# Its operand, but ptxas cannot tell (see held_operands.py).
_on_both("nv.renew", takes("source"), _like_source, evaluate=lambda op, x: x)

# TMA on tiles. The tile is `origin + row × pitch + column` up to two counts; columns run along `axis`.
_RECTANGLE = {"axis": int, "pitch": int | tuple, "sizes": Integers}
_on_tiles("nv.tma_load", takes("origin columns rows pitch tile:future<shared>", **_RECTANGLE))
_on_tiles("nv.tma_store", takes("value origin columns rows pitch", **_RECTANGLE))
_on_tiles(
    "nv.from_lane", takes("source", lane=int), _like_source, Effect.NONE
)  # a scalar, as that producer lane has it
# Around all of a partition's TMA stores: each warp gets `slots` boxes of `size` bytes to stage them in.
_on_tiles("nv.staging_begin", takes(slots=int, size=int))
_on_tiles("nv.staging_end", takes())
_on_tiles("nv.stores_landed", takes())  # waits for the TMA stores so far of all the partition's warps
_on_both("nv.global_proxy_fence", takes())  # puts the accesses to global memory so far before later ones by TMA

# tcgen05, before the kernel is split into partitions: see accumulators.py. The bools say whether an accumulator
# holds anything yet.
_on_tiles("nv.accumulator_open", takes("*first", ring=Ring), lambda op: [int1])
_on_tiles("nv.tensor_dot", takes("a b c *scales", ring=Ring, mma=_MMA), lambda op: [int1])
_on_tiles("nv.accumulator_close", takes(ring=Ring))
_on_tiles("nv.accumulator_read", takes("filled", ring=Ring), lambda op: op.attrs["ring"].types)
# And after: a dot on slots' tiles, in the MMA warp; and the consumers' last operation, which frees tensor memory.
_on_tiles("nv.tensor_mma", takes("a:shared|tensor b:shared c:tensor accumulates *scales:shared", mma=_MMA))
_on_tiles("nv.tensor_memory_end", takes())

_on_lanes("nv.elect", takes(), lambda op: [int1], Effect.READ)  # true in one lane, and always the same one
_EXTENT = {"columns": int, "blocks": int}  # the second is the kernel's `cta_group`
_on_lanes("nv.tcgen05_alloc", takes("mask mailbox", **TOUCHES, **_EXTENT))  # the address arrives in shared memory
_on_lanes("nv.tcgen05_dealloc", takes("mask address", **TOUCHES, **_EXTENT))
_on_lanes("nv.tcgen05_fence", takes(side=("before", "after")))  # a synchronisation of threads
_on_lanes("nv.tcgen05_wait", takes("*registers", passes_through=int, access=("ld", "st")), _passed_through)
# From `column` on, in each thread's own lane; or with a `split`, in 16 lanes, where the upper threads start so far on.
_on_lanes("nv.tcgen05_ld", takes("address", column=int, split=int, type=Type), effect=Effect.READ)
_on_lanes("nv.tcgen05_st", takes("mask address value", column=int, split=int))
# a and b are as for wgmma, except that without `a_high` a is an address in tensor memory, as c and the scales are.
_INSTRUCTION = {"atom": _ATOM, "descriptor": int, "a_high": int | None, "b_high": int}
_on_lanes("nv.tcgen05_mma", takes("mask a b c accumulates *scales", **_INSTRUCTION, **TOUCHES))
# 512 bytes of scales, by a descriptor, to four columns in each quarter of the lanes.
_on_lanes("nv.tcgen05_cp", takes("mask address source", high=int, **TOUCHES))
# Arrives on that mbarrier, in each block of a pair, once the thread's dots are done.
_on_lanes("nv.tcgen05_commit", takes("mask address", blocks=int))

# Ping-pong: two warpgroups take turns between these, so that one's softmax runs under the other's dots.
_on_both("nv.ping_pong_begin", takes())
_on_both("nv.ping_pong_wait", takes())
_on_both("nv.ping_pong_pass", takes(pinned=optional(bool)))  # whether the assembler must leave it in its place


def _evaluate_digit(op: Op, source: Array) -> Array:
    bits = source.astype("u2") & op.attrs["mask"] | digit_base(op.attrs["to"])
    return bits.view(storage(op.attrs["to"]))


def digit_base(dtype: DType) -> int:
    """The bits of the power of two from which a 16-bit float's numbers are 1 apart."""
    return dtype.exponent_bias + dtype.fp_mantissa_width << dtype.fp_mantissa_width


def _like_digit(op: Op) -> list[Type]:
    return [op.source.type.with_element_ty(op.attrs["to"])]


# The float whose bits are those of an integer under `mask`, and otherwise `digit_base` (matrix/dequantisation.py).
_DIGIT = takes("source", mask=int, to=DType)
_define(list(Stage), "nv.digit", _DIGIT, _like_digit, Effect.NONE, evaluate=_evaluate_digit, elementwise=True)


def _evaluate_byte(op: Op, word: Array, place: Array) -> Array:
    return word >> 8 * place & 255


# The byte of an int32 that is in `place`, from 0 for the lowest to 3 (matrix/nibbles.py).
_on_lanes("nv.byte", takes("source place"), _like_source, Effect.NONE, evaluate=_evaluate_byte, elementwise=True)

# Dependent launches (grid/dependent_launch.py).
_on_lanes("nv.grid_wait", takes())  # until the kernel before this one has ended, and its writes can be seen
_on_lanes("nv.grid_release", takes("mask"))  # once every block has, the next kernel may start

# Split sums (grid/split_sums.py). The totals are those of the whole cluster in its first block only.
_FROM_PREPARED = [Stage.PREPARED, *FROM_SCHEDULED]
_define(_FROM_PREPARED, "nv.cluster_sum", takes("*tiles", passes_through=int), _passed_through)
_PLACE = takes(what=("rank", "size", "id", "count"))  # of the block in its cluster, and of that along the first axis
_define([*_FROM_PREPARED, Stage.LANES], "nv.cluster_place", _PLACE, lambda op: [int32], Effect.NONE)
_on_lanes("nv.cluster_meet", takes(**TOUCHES))  # a barrier for the cluster's threads that have not ended
_on_lanes("nv.cluster_load", takes("addresses rank", **SHARED_ACCESS, type=Type), effect=Effect.READ)

# TMA and mbarriers. The mask is a scalar, and the address is in shared memory.
_on_lanes("nv.mbarrier_init", takes("mask address", count=int))
_on_lanes("nv.mbarrier_arrive", takes("mask address"))
_on_lanes("nv.mbarrier_arrive_at", takes("mask address rank"))  # in that program of the cluster
_on_lanes("nv.mbarrier_expect", takes("mask address", size=int))  # that many more bytes
_on_lanes("nv.mbarrier_wait", takes("address parity", **TOUCHES))  # until the phase of that parity is over
_on_lanes("nv.cp_async_arrive", takes("mask address"))  # holds the phase open until this thread's cp.async has landed
_on_lanes("nv.cluster_barrier", takes())
_on_lanes("nv.partitions_barrier", takes(subgroups=int))  # for so many warps: those of all the partitions
_on_lanes("nv.bulk_load", takes("mask address mbarrier coordinates", **TOUCHES, map=int, multicast=bool))
_on_lanes("nv.bulk_store", takes("mask address coordinates", **TOUCHES, map=int))  # committed as a group of its own
# Until at most `pending` stores are still reading, or if `complete` still writing.
_on_lanes("nv.bulk_wait", takes(**TOUCHES, pending=int, complete=bool))
_on_lanes("nv.map_prefetch", takes("mask"))  # starts to fetch every tensor map, which a first copy would wait for
_on_lanes("nv.map_base", takes(), lambda op: [int64], Effect.NONE)  # the address that every tensor map starts from
