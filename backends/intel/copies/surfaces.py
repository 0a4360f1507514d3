"""Reads an access as a rectangle of a *surface*, which is how a 2D block copy sees memory.

The rules are from SPV_INTEL_2d_block_io, "Restrictions". The surface is cut to the tile's mask, so that the hardware's
zeros and dropped stores beyond its edges do the masking.

The hardware assumes those rules, so each is proven or is part of `legal`: also that rows do not overlap or run
backwards.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.analysis.index import AffineReader
from ....compiler.ir import Value
from ....compiler.ir.types import int32, int64
from .block_atoms import WORD

LINE = 64  # bytes; a surface starts at a multiple of this, and is at least this wide
PITCH_ALIGNMENT, _WIDEST = 16, 1 << 24


@dataclass(frozen=True)
class Surface:
    # (base pointer, width, height, pitch, left): all in bytes but the height. The tile starts `left` into a row.
    operands: tuple[Value, ...]
    legal: Value  # a scalar bool: whether this tile really is such a rectangle, and keeps the hardware's rules
    axis: int  # of the tile, along which the surface's rows run


def read_surface(reader: AffineReader, pointer: Value, mask: Value) -> Surface | str:
    """A string says why there is none."""
    if isinstance(matrix := reader.matrix(pointer, mask), str):
        return matrix
    b, (form, box, axis), itemsize = reader.b, matrix, pointer.dtype.element_ty.itemsize
    pitch, height = b.mul(form.strides[1 - axis], itemsize), box.counts[1 - axis]
    length = b.mul(box.counts[axis], itemsize)
    if pitch.constant is not None and (pitch.constant % PITCH_ALIGNMENT or not LINE <= pitch.constant <= _WIDEST):
        return f"the stride between rows is not a multiple of {PITCH_ALIGNMENT} bytes, from {LINE} to {_WIDEST}"
    left = b.and_(b.cast(b.bitcast(form.origin, int64), int32), LINE - 1)
    # A surface that would be too narrow starts a line earlier. Nothing there is touched.
    left = b.add(left, b.select(b.lt(b.add(left, length), LINE), LINE, 0))
    base, width = b.offset(form.origin, b.sub(0, b.shr(left, itemsize.bit_length() - 1))), b.add(left, length)
    misaligned = b.or_(b.and_(b.or_(left, length), WORD - 1), b.and_(b.cast(pitch, int32), PITCH_ALIGNMENT - 1))
    rules = [b.eq(misaligned, 0), b.le(b.cast(width, int64), pitch), b.le(pitch, _WIDEST), b.lt(0, height)]
    legal = reader.all_of([*form.conditions, *box.conditions, box.alive, *rules])
    return Surface((base, width, height, b.cast(pitch, int32), left), legal, axis)
