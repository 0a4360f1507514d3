"""Blackwell's matrix instruction, tcgen05.mma, and how its tiles lie in tensor memory.

One thread issues it. D is in tensor memory, B in shared memory, and A in either. The facts are from the PTX ISA manual,
"TensorCore 5th Generation Family Instructions".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from ....compiler.ir import Function, Op
from ....compiler.ir import types as t
from ....compiler.ir.types import DType, Shape
from ....compiler.layout.bits import axis_bits, powers_below
from ....compiler.layout.mma import Fragment, MmaAtom, columns, rows
from ....compiler.layout.registers import Layout, Team
from ....compiler.layout.shared import SharedLayout, in_order
from ....compiler.layout.tensor_memory import TensorLayout
from .block_scaling import Scaling

LANES, COLUMNS, FEWEST_COLUMNS = 128, 512, 32  # of tensor memory, and of an allocation
HALF_HEIGHT = LANES // 2  # an instruction with so many rows uses 16 lanes of each 32
NARROWEST, WIDEST = 16, 256  # N; narrower ones exist, but would leave some of 16 warps no column to read
PAIR = 2  # blocks whose tensor cores can do one instruction together
DEPTH_BYTES = 32  # along K
DESCRIPTOR_VERSION = 1 << 46  # otherwise a matrix descriptor is wgmma's
_HALF_RUN = 16  # elements; few enough that both halves of a warp have part of each box that TMA stores

# Each type's kind of instruction, and its code in the instruction descriptor. int8 is missing from the B300.
_KINDS = {
    t.float16: ("f16", 0),
    t.bfloat16: ("f16", 1),
    t.float32: ("tf32", 2),
    t.float8e4nv: ("f8f6f4", 0),
    t.float8e5: ("f8f6f4", 1),
}
# Where the fields of an instruction descriptor start.
_D_TYPE_AT, _A_TYPE_AT, _B_TYPE_AT, _A_TRANSPOSED_AT, _B_TRANSPOSED_AT, _N_AT, _M_AT = 4, 7, 10, 15, 16, 17, 24
_FP32 = 1
# A block-scaled instruction's has no type for D. It says which byte of a column the first scale is, and their format.
_A_SCALE_BYTE_AT, _B_SCALE_BYTE_AT, _IS_E8M0_AT = 29, 4, 23
_SCALED_FORMATS, _PACKED_FP4 = {"e4m3": 0, "e5m2": 1, "e2m1": 5}, 1
SCALE_CHUNK = (LANES, 4)  # the rows and the blocks of scales that one tcgen05.cp moves, into four columns


@dataclass(frozen=True)
class Instruction:
    """An atom's `detail`."""

    kind: str
    types: int  # their bits of the instruction descriptor
    scaling: Scaling | None = None
    blocks: int = 1  # its `cta_group`; the atom's shape is one block's share of D


def _atom(instruction: Instruction, shape: tuple[int, int, int], dtypes: tuple[DType, DType, DType]) -> MmaAtom:
    m, n, _ = shape
    down = rows(*powers_below(m))
    lanes = (*down[:-2], (0, 0))[:5]
    name = f"tcgen05.mma.cta_group::{instruction.blocks}.kind::{instruction.kind}"
    in_c = Fragment(columns(*powers_below(n)), lanes, down[-2:])
    return MmaAtom(name, "nv.tcgen05_mma", shape, dtypes, None, None, in_c, instruction)


@cache
def tcgen05(a: DType, b: DType, m: int, n: int, blocks: int = 1) -> MmaAtom:
    (kind, a_code), (_, b_code) = _KINDS[a], _KINDS[b]
    types = _FP32 << _D_TYPE_AT | a_code << _A_TYPE_AT | b_code << _B_TYPE_AT
    return _atom(Instruction(kind, types, blocks=blocks), (m, n, DEPTH_BYTES // a.itemsize), (a, b, t.float32))


def tcgen05_atom(dot: Op) -> MmaAtom | None:
    """The largest instruction that fits a dot, if any does."""
    *batch, m, n = dot.result.shape
    if batch or m < HALF_HEIGHT or n < NARROWEST or dot.a.dtype not in _KINDS or dot.c.dtype is not t.float32:
        return None
    return tcgen05(dot.a.dtype, dot.b.dtype, min(m, LANES), min(n, WIDEST), dot.attrs.get("b_parts", 1))


def suits_a_pair(dot: Op) -> bool:
    """Whether each of two blocks would fill its lanes, and have half of one instruction's B."""
    m, n = dot.result.shape[-2:]
    is_plain = "formats" not in dot.attrs and tcgen05_atom(dot) is not None
    return is_plain and m >= PAIR * LANES and PAIR * NARROWEST <= n <= WIDEST


@cache
def scaled_tcgen05(scaling: Scaling, n: int) -> MmaAtom:
    kind = "mxf8f6f4" if not scaling.is_packed else "mxf4" if scaling.block == 32 else "mxf4nvf4"
    a, b = (_PACKED_FP4 if scaling.is_packed else _SCALED_FORMATS[format] for format in scaling.formats)
    types = a << _A_TYPE_AT | b << _B_TYPE_AT | (scaling.scale_format == "ue8m0") << _IS_E8M0_AT
    atom = _atom(Instruction(kind, types, scaling), (LANES, n, scaling.depth), (t.uint8, t.uint8, t.float32))
    name = f"{atom.name}.block_scale.block{scaling.block}"
    return replace(atom, name=name, packing=scaling.packing, block=scaling.block)


def scaled_tcgen05_atom(dot: Op, scaling: Scaling) -> MmaAtom | None:
    *batch, m, n = dot.result.shape
    return None if batch or m < LANES or n < NARROWEST else scaled_tcgen05(scaling, min(n, WIDEST))


def uses_tcgen05(op: Op) -> bool:
    return (mma := op.attrs.get("mma")) is not None and mma.atom.op == "nv.tcgen05_mma"


def has_tcgen05_dots(function: Function) -> bool:
    return any(map(uses_tcgen05, function.body.walk()))


def blocks_per_dot(function: Function) -> int:
    """All of a kernel's tcgen05 instructions must agree."""
    return max((op.attrs["mma"].atom.detail.blocks for op in filter(uses_tcgen05, function.body.walk())), default=1)


def instruction_descriptor(atom: MmaAtom, a_transposed: bool, b_transposed: bool, scale_byte: int = 0) -> int:
    m, n, _ = atom.shape
    orders = a_transposed << _A_TRANSPOSED_AT | b_transposed << _B_TRANSPOSED_AT
    scales = scale_byte << _A_SCALE_BYTE_AT | scale_byte << _B_SCALE_BYTE_AT
    return atom.detail.types | orders | scales | n // 8 << _N_AT | m * atom.detail.blocks // 16 << _M_AT


def scale_layout(shape: Shape) -> SharedLayout | None:
    """In shared memory, for scales that make up whole chunks. tcgen05.cp moves each 16 bytes of a chunk to a lane, and
    the instruction wants row r in lane r mod 32 and column r / 32, with four blocks to the word."""
    if shape[0] < SCALE_CHUNK[0] or shape[1] < SCALE_CHUNK[1]:
        return None
    down, across = axis_bits(shape, 0), axis_bits(shape, 1)
    return in_order(shape, (*across[:2], *down[5:7], *down[:5], *down[7:], *across[2:]))


def matrix_layout(shape: Shape) -> TensorLayout:
    """That of D or of A: a row to a lane, and each further 128 rows in the columns after those before."""
    down, across = axis_bits(shape, 0), axis_bits(shape, 1)
    lanes = (*down[:4], 0, *down[4:]) if shape[0] == HALF_HEIGHT else down[:7]
    offsets = {bit: 1 << position for position, bit in enumerate((*across, *down[7:]))}
    return TensorLayout(shape, lanes, tuple(offsets.get(bit, 0) for bit in (*across, *down)))


def register_layout(layout: TensorLayout, dtype: DType, team: Team) -> Layout:
    return layout.in_registers(team, dtype.itemsize, _HALF_RUN)
