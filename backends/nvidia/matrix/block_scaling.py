"""Which products Blackwell's tensor cores scale by themselves, and the mma.sync that does so on sm_120.

The facts are from the PTX ISA manual, "Block Scaling". Two fp4 operands stay packed. Beside an fp8 operand, an fp4
element takes a byte.

It assumes that no size was padded, and that an e4m3 scale is not negative; passes/dot_operands.py decodes the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from ....compiler.ir import Builder, Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.microscaling import packing
from ....compiler.layout.bits import powers_below
from ....compiler.layout.mma import Fragment, MmaAtom, columns, rows

_FP4 = "e2m1"
_MIDDLE_BITS = 0x3C3C3C3C  # of each byte: where mma.sync wants an fp4 element that has one to itself


@dataclass(frozen=True)
class Scaling:
    formats: tuple[str, ...]  # A's and B's
    block: int  # the elements that share a scale

    @property
    def scale_format(self) -> str:
        return "ue8m0" if self.block == 32 else "ue4m3"

    @property
    def is_packed(self) -> bool:
        return self.formats == (_FP4, _FP4)

    @property
    def depth(self) -> int:
        """Of one instruction, in elements."""
        return 64 if self.is_packed else 32

    @property
    def packing(self) -> tuple[int, int]:
        return packing(self.formats[0]), packing(self.formats[1])

    def is_padded(self, operand: str) -> bool:
        return not self.is_packed and self.formats["ab".index(operand)] == _FP4


def scaling_of(dot: Op) -> Scaling | None:
    """For a dot with `formats`. None if no instruction takes it."""
    formats, (of_a, of_b) = dot.attrs["formats"], dot.operands[3:]
    scaling, depth = Scaling(formats, 32 if of_a.dtype is t.uint8 else 16), dot.a.shape[-1] * packing(formats[0])
    has_instruction = scaling.is_packed or scaling.block == 32 and {"e4m3", "e5m2", _FP4}.issuperset(formats)
    fits = depth >= scaling.depth and of_a.shape[-1] == of_b.shape[-1] == depth // scaling.block
    return scaling if has_instruction and fits else None


@cache
def scaled_mma_sync(scaling: Scaling) -> MmaAtom:
    """Its `detail` is the scaling. The selectors of threads are 0, so the first two lanes of each four hold A's
    scales, and the first B's."""
    of_a, of_b = (2 if scaling.is_padded(name) else 4 for name in "ab")  # stored bytes that make up a register
    groups, nobody, blocks = rows(1, 2, 4), ((0, 0),), scaling.depth // scaling.block
    in_a = Fragment(columns(*powers_below(of_a)) + rows(8) + columns(4 * of_a), columns(of_a, 2 * of_a) + groups)
    in_b = Fragment(rows(*powers_below(of_b), 4 * of_b), rows(of_b, 2 * of_b) + columns(1, 2, 4))
    in_c = Fragment(columns(1) + rows(8), columns(2, 4) + groups)
    own = columns(*powers_below(blocks))
    scales = Fragment(own, rows(8) + nobody + groups), Fragment(own, 2 * nobody + groups)
    kind = f"kind::{'mxf4nvf4' if scaling.is_packed else 'mxf8f6f4'}.block_scale.scale_vec::{blocks}X"
    types = ".".join(("f32", *scaling.formats, "f32", scaling.scale_format))
    name, shape = f"mma.sync.aligned.m16n8k{scaling.depth}.row.col.{kind}.{types}", (16, 8, scaling.depth)
    dtypes = t.uint8, t.uint8, t.float32
    return MmaAtom(name, "nv.mma", shape, dtypes, in_a, in_b, in_c, scaling, scaling.packing, scaling.block, *scales)


def _a_byte_each(b: Builder, pairs: Value) -> Value:
    """Of fp4 elements, four at a time."""
    count = pairs.type.numel
    words = b.op("repack", b.op("take", pairs, indices=tuple(n % count for n in range(max(4, count)))), to=t.int32)
    halves = [b.op("repack", b.and_(moved, _MIDDLE_BITS), to=t.uint8) for moved in (b.shl(words, 2), b.shr(words, 2))]
    return b.op("take", *halves, indices=tuple(n + half * max(4, count) for n in range(count) for half in (0, 1)))


def _a_word_each(b: Builder, scales: Value, blocks: int) -> tuple[Value, list[int]]:
    """Of instructions, and the byte of it at which each one's `blocks` scales start. Steps along K whose scales were
    loaded together thus share a register."""
    source, places = scales, list(range(scales.type.numel))
    if (taken := scales.made_by("take")) and len(taken.operands) == 1 and taken.source.type.numel % 4 == 0:
        source, places = taken.source, list(taken.attrs["indices"])
    firsts = places[::blocks]
    if source is not scales and places == [first // blocks * blocks + n for first in firsts for n in range(blocks)]:
        words = b.op("take", b.op("repack", source, to=t.int32), indices=tuple(first // 4 for first in firsts))
        return words, [first % 4 for first in firsts]
    indices = (first + byte % blocks for first in range(0, scales.type.numel, blocks) for byte in range(4))
    return b.op("repack", b.op("take", scales, indices=tuple(indices)), to=t.int32), [0] * len(firsts)


def scaled_mma(b: Builder, atom: MmaAtom, left: Value, right: Value, total: Value, *scales: Value) -> Value:
    """Lane IR for one step along K, from the fragments as they are stored."""
    scaling: Scaling = atom.detail
    factors = [_a_byte_each(b, value) if scaling.is_padded(name) else value for name, value in zip("ab", (left, right))]
    words, (in_a, in_b) = zip(*(_a_word_each(b, each, scaling.depth // scaling.block) for each in scales))
    return b.op(atom.op, *factors, total, *words, atom=atom, scale_bytes=(*in_a, *in_b))
