"""The matrix and copy instructions of AMD's GPUs, and which one a dot gets.

The fragments are those that AMD's Matrix Instruction Calculator prints. In all of them A's rows and the columns of B
and C lie along the first lanes, and B is A transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Op, Options
from ....compiler.ir import types as t
from ....compiler.ir.microscaling import FORMATS, packing
from ....compiler.ir.types import DType
from ....compiler.layout.bits import powers_below
from ....compiler.layout.hardware import Hardware
from ....compiler.layout.mma import Fragment, MmaAtom, columns, rows
from ....compiler.layout.registers import Team
from ....compiler.layout.shared import CopyAtom, lane_bits, register_bits
from ..chips import chip_of
from ..copies.direct import NARROW, direct_layout
from ..targets import CDNA2, CDNA3, CDNA4, RDNA3, AmdTarget

# Sixteen lanes give the addresses of a 4 × 16 matrix, four elements each, and each receives one of its columns.
TRANSPOSING_READ = CopyAtom(
    "amd.read_transposed", 2, lane_bits(0, 1), lane_bits(2, 3) + register_bits(0, 1) + lane_bits(4, 5)
)
_TOTALS = {t.float32: "f32", t.float64: "f64", t.int32: "i32"}
SCALED_FORMATS = {"e4m3": 0, "e5m2": 1, "e2m1": 4}  # their codes in the fields CBSZ, for A, and BLGP, for B
_SCALE_BLOCK = 32


@dataclass(frozen=True)
class Intrinsic:
    """How LLVM spells an instruction."""

    name: str  # after "llvm.amdgcn."
    word: str  # the type of the elements in which A and B are passed
    flags: tuple[int, ...] = ()  # the int32 arguments after C


@dataclass(frozen=True)
class _Steps:
    """What the bits of a register's number, and those of a lane's beyond the first lanes, step by."""

    registers: Sequence[int]
    lanes: Sequence[int]


def _atom(name: str, size: int, dtypes: tuple[DType, DType, DType], k: _Steps, m: _Steps, call: Intrinsic) -> MmaAtom:
    first, depth = powers_below(size), sum((*k.registers, *k.lanes)) + 1
    a = Fragment(columns(*k.registers), rows(*first) + columns(*k.lanes))
    b = Fragment(rows(*k.registers), columns(*first) + rows(*k.lanes))
    c = Fragment(rows(*m.registers), columns(*first) + rows(*m.lanes))
    return MmaAtom(name, "amd.mma", (size, size, depth), dtypes, a, b, c, call)


def _fp8_pairs(target: AmdTarget) -> Iterator[tuple[DType, DType, str]]:
    for (a, left), (b, right) in itertools.product(zip(target.family.fp8, ("fp8", "bf8")), repeat=2):
        yield a, b, f"{left}_{right}"


def _mfma_kinds(target: AmdTarget) -> Iterator[tuple[DType, DType, int, str, str, str]]:
    """A's and B's types, a lane's elements of each, the ends of the name and of the intrinsic's, and LLVM's word."""
    family = target.family
    yield t.float64, t.float64, 1, "f64", "f64", "double"
    yield t.float32, t.float32, 1, "f32", "f32", "float"
    yield t.float16, t.float16, 4, "f16", "f16", "half"
    yield t.bfloat16, t.bfloat16, 4, "bf16_1k" if family is CDNA2 else "bf16", "bf16.1k", "i16"
    yield (t.int8, t.int8, 4, "i8", "i8", "i32") if family is CDNA2 else (t.int8, t.int8, 8, "i8", ".i8", "i64")
    for a, b, pair in _fp8_pairs(target):
        yield a, b, 8, pair, f".{pair.replace('_', '.')}", "i64"
    if family is CDNA3:
        yield t.float32, t.float32, 2, "xf32", ".xf32", "float"
    if family is CDNA4:
        yield t.float16, t.float16, 8, "f16", ".f16", "half"
        yield t.bfloat16, t.bfloat16, 8, "bf16", ".bf16", "bfloat"
        yield t.int8, t.int8, 16, "i8", ".i8", "i32"
        yield from ((a, b, 32, "f8f6f4", ".f8f6f4", "i32") for a, b, _ in _fp8_pairs(target))


def _mfma(target: AmdTarget) -> Iterator[MmaAtom]:
    for (a, b, own, kind, ending, word), size in itertools.product(_mfma_kinds(target), (16, 32)):
        c, groups = a if a is t.float64 else t.int32 if a.is_int() else t.float32, powers_below(64 // size)
        k, m = _Steps(powers_below(own), [own * step for step in groups]), _Steps((1, 2), (4, 8))
        if a is t.float64:
            m = _Steps((4, 8), (1, 2))
        if size == 32:
            m = _Steps((1, 2, 8, 16), (4,))
        shape = f"{size}x{size}x{own * 64 // size}"
        call = Intrinsic(f"mfma.{_TOTALS[c]}.{shape}{ending}", word, (0, 0, 0))
        if kind == "f8f6f4":
            # The operands' formats come first. With scales of 0, LLVM picks the instruction that has none.
            formats = target.family.fp8.index(a), target.family.fp8.index(b)
            call = Intrinsic(f"mfma.scale.f32.{shape}{ending}.v8i32.v8i32", word, (*formats, 0, 0, 0, 0))
        if size == 16 or a is not t.float64:
            name = f"v_mfma_{_TOTALS[c]}_{shape}{'_' * (target.family is not CDNA2)}{kind}"
            yield _atom(name, size, (a, b, c), k, m, call)


@cache
def scaled_mfma(size: int, a: str, b: str) -> MmaAtom:
    """CDNA 4's block-scaled instruction. Each lane holds 32 elements of A or B, in runs of 16 bytes, and the scale of
    one block of its row, which for fp8 is not the block of its own elements."""
    first, groups, depth = powers_below(size), powers_below(64 // size), _SCALE_BLOCK * 64 // size
    shape, m = f"{size}x{size}x{depth}", _Steps((1, 2), (4, 8)) if size == 16 else _Steps((1, 2, 8, 16), (4,))

    def stored_as(format: str) -> MmaAtom:
        registers = (1, 2, 4, 8) if format == "e2m1" else (1, 2, 4, 8, depth // 2)
        k = _Steps(registers, [16 * step for step in groups])
        call = Intrinsic(f"mfma.scale.f32.{shape}.f8f6f4", "i32", (SCALED_FORMATS[a], SCALED_FORMATS[b]))
        return _atom(f"v_mfma_scale_f32_{shape}_f8f6f4", size, (FORMATS[a], FORMATS[b], t.float32), k, m, call)

    scales = Fragment((), rows(*first) + columns(*groups))
    unscaled = replace(stored_as(a), shape=(size, size, depth), b=stored_as(b).b, packing=(packing(a), packing(b)))
    return replace(unscaled, block=_SCALE_BLOCK, a_scale=scales, b_scale=scales)


def _wmma(target: AmdTarget) -> Iterator[MmaAtom]:
    kinds = [(t.float16, t.float16, "f16", "half"), (t.bfloat16, t.bfloat16, "bf16", "i16")]
    kinds += [(dtype, dtype, "iu8", "i32") for dtype in (t.int8, t.uint8)]
    for a, b, kind, word in (*kinds, *((*pair, "i32") for pair in _fp8_pairs(target))):
        wave32 = target.subgroup_size == 32
        if target.family is RDNA3:  # every group of 16 lanes holds the whole of A and B
            k = _Steps((1, 2, 4, 8), (0,) if wave32 else (0, 0))
            m = _Steps((2, 4, 8), (1,)) if wave32 else _Steps((4, 8), (1, 2))
        else:
            k = m = _Steps((1, 2, 4), (8,)) if wave32 else _Steps((1, 2), (8, 4))
            if a.bits == 16:
                k = _Steps((1, 2, 8), (4,)) if wave32 else _Steps((1, 2), (4, 8))
        c = t.int32 if a.is_int() else t.float32
        name = f"wmma_{_TOTALS[c]}_16x16x16_{kind}"
        yield _atom(f"v_{name}", 16, (a, b, c), k, m, Intrinsic(name.replace("_", "."), word))


@cache
def matrix_atoms(target: AmdTarget) -> tuple[MmaAtom, ...]:
    return tuple(_wmma(target) if target.is_rdna else _mfma(target))


class AmdHardware(Hardware):
    rings_only_feed_dots = has_scalar_registers = True

    def __init__(self, target: AmdTarget, options: Options, with_rings: bool = True) -> None:
        self.words = target.words
        super().__init__(Team(target.subgroup_size, options.num_warps))
        self.narrowest_async_copy = NARROW if with_rings and not target.is_rdna else None
        self.target, self.chip, self.asked_size = target, chip_of(target), options.matrix_instr_nonkdim
        self.rounds_to_bf16 = target.family is CDNA4
        # MIOpen's manual, "MI200 matrix fused multiply-add (MFMA) behavior specifics".
        self.flushes_half_operands = target.family is CDNA2
        self.shared_loads = (TRANSPOSING_READ,) if target.family is CDNA4 else ()

    def can_copy_asynchronously(self, load: Op, facts: IndexAnalysis) -> bool:
        return direct_layout(load, facts, self.team, self.target) is not None

    def mma_atom(self, dot: Op) -> MmaAtom | None:
        """The instruction for the product of B's and A's transposes: see arrangement.py."""
        (a, b, c), depth = (value.dtype for value in dot.operands), dot.operands[0].shape[-1]
        usable = [
            atom
            for atom in matrix_atoms(self.target)
            if atom.dtypes == (b, a, c)
            and atom.shape[2] <= depth
            and ("xf32" not in atom.name or dot.attrs["precision"] == "tf32")
        ]
        return self._best(usable, dot)

    def scaled_atom(self, dot: Op) -> MmaAtom | None:
        """Swapped likewise."""
        (a, b), scales = dot.attrs["formats"], dot.operands[3:]
        depth = dot.a.shape[-1] * packing(a)
        if self.target.family is not CDNA4 or not {a, b} <= SCALED_FORMATS.keys():
            return None
        if any(scale.dtype is not t.uint8 or scale.shape[-1] * _SCALE_BLOCK != depth for scale in scales):
            return None
        atom = self._best([atom for size in (16, 32) if (atom := scaled_mfma(size, b, a)).shape[2] <= depth], dot)
        # Tiling reads the packing before the atom is arranged, so it is the dot's already.
        return atom and replace(atom, packing=atom.packing[::-1], detail=atom)

    def _best(self, atoms: Sequence[MmaAtom], dot: Op) -> MmaAtom | None:
        size = 32 if self.asked_size == 32 and min(dot.result.shape[-2:]) >= 32 else 16
        # The other size serves where K is too short for this one.
        return max(atoms, key=lambda atom: (atom.shape[0] == size, atom.shape[2]), default=None)
