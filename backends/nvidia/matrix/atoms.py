"""The matrix and copy instructions of NVIDIA's GPUs, and which one a dot gets.

The fragments are from the PTX ISA manual, "Warp Level Matrix Multiply-Accumulate Instructions".
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ....compiler.cost.residency import registers_for
from ....compiler.ir import Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.types import DType, Shape
from ....compiler.layout.bits import log2, powers_below
from ....compiler.layout.hardware import Hardware
from ....compiler.layout.mma import Fragment, MmaAtom, TiledMma, columns, rows
from ....compiler.layout.registers import Team
from ....compiler.layout.shared import CopyAtom, SharedLayout, lane_bits, register_bits, swizzled
from ..chips import chip_of
from ..targets import (
    AMPERE,
    CONSUMERS,
    MMA_WARP,
    NARROWEST_ASYNC_COPY,
    SECTOR,
    TILE_ALIGNMENT,
    WARP,
    WARPGROUP,
    WIDEST_SWIZZLE,
    NvidiaTarget,
)
from .block_scaling import scaled_mma_sync, scaling_of
from .descriptors import derive_descriptor
from .tcgen05 import scale_layout, scaled_tcgen05_atom, tcgen05_atom, uses_tcgen05

PTX_TYPES = {t.float16: "f16", t.bfloat16: "bf16", t.float32: "tf32", t.float64: "f64"}
PTX_TYPES |= {t.int8: "s8", t.uint8: "u8", t.float8e4nv: "e4m3", t.float8e5: "e5m2"}
_SUM_TYPES = {t.float16: "f16", t.float32: "f32", t.int32: "s32", t.float64: "f64"}
WGMMA_ROWS, WIDEST_WGMMA = 64, 256
_BESIDE_ACCUMULATOR = 32  # registers; ptxas refuses a wgmma that leaves fewer


def _a_fragment(packed: int, subgroups: tuple[tuple[int, int], ...] = ()) -> Fragment:
    """`packed` elements share a register, four lanes a row, and the warp eight rows."""
    registers = columns(*powers_below(packed)) + rows(8) + columns(4 * packed)
    return Fragment(registers, columns(packed, 2 * packed) + rows(1, 2, 4), subgroups)


_C_LANES = columns(2, 4) + rows(1, 2, 4)


@cache
def mma_sync(a: DType, b: DType, c: DType) -> MmaAtom:
    if a is t.float64:
        shape, in_a = (8, 8, 4), Fragment((), columns(1, 2) + rows(1, 2, 4))
        in_b, in_c = Fragment((), rows(1, 2) + columns(1, 2, 4)), Fragment(columns(1), _C_LANES)
    else:
        packed = 4 // a.itemsize
        shape, in_a, in_c = (16, 8, 8 * packed), _a_fragment(packed), Fragment(columns(1) + rows(8), _C_LANES)
        in_b = Fragment(rows(*powers_below(packed), 4 * packed), rows(packed, 2 * packed) + columns(1, 2, 4))
    total = _SUM_TYPES[c]
    name = "mma.sync.aligned.m{}n{}k{}.row.col".format(*shape) + f".{total}.{PTX_TYPES[a]}.{PTX_TYPES[b]}.{total}"
    return MmaAtom(name, "nv.mma", shape, (a, b, c), in_a, in_b, in_c)


@cache
def turing_mma_sync(a: DType, b: DType, c: DType) -> MmaAtom:
    """Half as deep as Ampere's, and for integers half as tall: a register holds a lane's share of 8 rows."""
    packed, lower_half = 4 // a.itemsize, rows(8) if a is t.float16 else ()
    shape, lanes = (16 if lower_half else 8, 8, 4 * packed), columns(packed, 2 * packed) + rows(1, 2, 4)
    in_a, in_c = (
        Fragment(columns(*powers_below(packed)) + lower_half, lanes),
        Fragment(columns(1) + lower_half, _C_LANES),
    )
    in_b = Fragment(rows(*powers_below(packed)), rows(packed, 2 * packed) + columns(1, 2, 4))
    name = re.sub(r"m16n8k\d+", "m{}n{}k{}".format(*shape), mma_sync(a, b, c).name)
    return MmaAtom(name, "nv.mma", shape, (a, b, c), in_a, in_b, in_c)


@cache
def wgmma(a: DType, b: DType, c: DType, n: int) -> MmaAtom:
    packed, warps = 4 // a.itemsize, rows(16, 32)
    in_c = Fragment(columns(1) + rows(8) + columns(*powers_below(n)[3:]), _C_LANES, warps)
    total = _SUM_TYPES[c]
    name = f"wgmma.mma_async.sync.aligned.m{WGMMA_ROWS}n{n}k{8 * packed}.{total}.{PTX_TYPES[a]}.{PTX_TYPES[b]}"
    return MmaAtom(name, "nv.wgmma", (WGMMA_ROWS, n, 8 * packed), (a, b, c), _a_fragment(packed, warps), None, in_c)


def _matrix_copies(op: str) -> tuple[CopyAtom, ...]:
    """ldmatrix and stmatrix move up to four 8 × 8 matrices of 16 bits; eight lanes address each one's rows."""
    atoms = []
    for extra in (2, 1, 0):
        for itemsize in (1, 2, 4):
            packed = log2(4 // itemsize)
            matrices = register_bits(*range(packed, packed + extra))
            row, address = register_bits(*range(packed)) + lane_bits(0, 1), lane_bits(2, 3, 4) + matrices
            atoms.append(CopyAtom(op, itemsize, row, address, (("transposed", False),)))
        address = register_bits(0) + lane_bits(0, 1) + register_bits(*range(1, 1 + extra))
        atoms.append(CopyAtom(op, 2, lane_bits(2, 3, 4), address, (("transposed", True),)))
    return tuple(atoms)


def widest_wgmma(registers: int) -> int:
    """`registers` are those that a thread is launched with."""
    return 1 << log2(max(8, 2 * (registers - _BESIDE_ACCUMULATOR)))


def is_wgmma(atom: MmaAtom | None) -> bool:
    return atom is not None and atom.op == "nv.wgmma"


def uses_wgmma(op: Op) -> bool:
    return op.name == "dot" and op.attrs["mma"] is not None and is_wgmma(op.attrs["mma"].atom)


class NvidiaHardware(Hardware):
    sector, tile_alignment, widest_swizzle = SECTOR, TILE_ALIGNMENT, WIDEST_SWIZZLE
    bytes_per_thread = 32
    prefetch_registers, prefetches_to_cache = 32, True

    def __init__(self, team: Team, target: NvidiaTarget, most_registers: int | None = None) -> None:
        super().__init__(team)
        self.target, self.chip, self.words = target, chip_of(target), target.words
        most = most_registers or self.chip.thread_registers
        self.most_registers = min(most, registers_for(self.chip, team, 1))
        beside_a_producer = min(most, registers_for(self.chip, Team(WARP, team.subgroups + WARPGROUP), 1))
        self.widest_wgmma = min(WIDEST_WGMMA, widest_wgmma(beside_a_producer))
        self.narrowest_async_copy = NARROWEST_ASYNC_COPY if target.architecture >= AMPERE else None
        if team.subgroup_size == WARP:  # a packed program may have only some of a warp's lanes
            self.shared_loads = _matrix_copies("nv.ldmatrix")
            self.shared_stores = _matrix_copies("nv.stmatrix") if target.architecture >= 90 else ()

    @property
    def has_producers(self) -> bool:
        """Registers move between warpgroups, so the consumers must make up whole ones."""
        return "tma" in self.target.capabilities and self.team.subgroups >= WARPGROUP

    def is_fed_by_producers(self, op: Op) -> bool:
        """Whether it is a dot that is worth producer warps: one with the best instruction that the target has."""
        if op.attrs.get("mma") is None or not self.has_producers:
            return False
        return uses_wgmma(op) or uses_tcgen05(op) or not self.target.capabilities & {"wgmma", "tcgen05"}

    def runs_asynchronously(self, op: Op) -> bool:
        return uses_wgmma(op)

    def partition_of(self, op: Op) -> int:
        return MMA_WARP if uses_tcgen05(op) else CONSUMERS

    def fetched_layout(self, tile: Value, users: Sequence[Op], usual: SharedLayout) -> SharedLayout:
        """Scales land as tcgen05 wants them, where their rows are contiguous."""
        is_scale = users and all(uses_tcgen05(user) and tile not in user.operands[:3] for user in users)
        return (scale_layout(tile.shape) if is_scale and usual.inner_axis == 1 else None) or usual

    def mma_atom(self, dot: Op) -> MmaAtom | None:
        a, b, c = (value.dtype for value in dot.operands)
        *batch, m, n = dot.result.shape
        if a not in PTX_TYPES or b not in PTX_TYPES or a is t.float32 and dot.attrs["precision"] != "tf32":
            return None
        if a.is_fp8() and "fp8" not in self.target.capabilities or dot.operands[0].shape[-1] * a.itemsize < 32:
            return None
        if self.target.architecture < AMPERE:
            return turing_mma_sync(a, b, c) if a is t.float16 or a.is_int() else None
        groups = self.team.subgroups // WARPGROUP
        if "tcgen05" in self.target.capabilities and groups and (atom := tcgen05_atom(dot)):
            return atom
        if "wgmma" in self.target.capabilities and groups and m >= WGMMA_ROWS and n >= 8 and a is not t.float64:
            side_by_side = max(1, groups // (math.prod(batch) * m // WGMMA_ROWS))
            return wgmma(a, b, c, min(self.widest_wgmma, max(8, n // side_by_side)))
        return mma_sync(a, b, c)

    def chained_atom(self, atom: MmaAtom) -> MmaAtom:
        """With tf32, a lane holds columns n and n + 4 of A, but 2n and 2n + 1 of a result. A sum has no order, so its
        terms are numbered the second way, in A and B alike. Only B is then converted."""
        if atom.op != "nv.mma" or atom.dtypes[0] is not t.float32:
            return atom
        in_a, in_b = Fragment(rows(8) + columns(1), _C_LANES), Fragment(rows(1), rows(2, 4) + columns(1, 2, 4))
        return replace(atom, a=in_a, b=in_b)

    def scaled_atom(self, dot: Op) -> MmaAtom | None:
        if "block_scaling" not in self.target.capabilities or not (scaling := scaling_of(dot)):
            return None
        if "tcgen05" not in self.target.capabilities:
            return scaled_mma_sync(scaling)
        return scaled_tcgen05_atom(dot, scaling) if self.team.subgroups >= WARPGROUP else None

    def shared_layout(self, shape: Shape, itemsize: int, axis: int) -> SharedLayout:
        return swizzled(shape, itemsize, axis, self.widest_swizzle)

    def reads_in_place(self, mma: TiledMma, operand: str, layout: SharedLayout) -> bool:
        return mma.atom.b is not None or derive_descriptor(layout, mma.atom, operand) is not None
