"""Copies a buffer whose contiguous axis differs from its target's, in blocks that are transposed in registers.

The two must not overlap. Blocks are used only where they divide the tile, and any other shape is copied plainly.
"""

from __future__ import annotations

import math

from ....compiler.llvm.writer import Typed
from ..analysis.indexing import At, row_axis
from .elements import Elements
from .scratch import Buffer
from .sweep import copy
from .writer import VectorWriter, width_of

_GROUP = 4  # 32-bit lanes that one cheap shuffle can reach: vector units are built of 128-bit slices


def _interleaved(w: VectorWriter, first: Typed, second: Typed, run: int) -> list[Typed]:
    """In each group of lanes, alternates runs from both vectors: the low halves, and then the high halves."""
    width, half = width_of(first), _GROUP // 2
    return [
        w.shuffle(
            first,
            second,
            [
                side + group + start + lane
                for group in range(0, width, _GROUP)
                for start in range(offset, offset + half, run)
                for side in (0, width)
                for lane in range(run)
            ],
        )
        for offset in (0, half)
    ]


def _concatenated(w: VectorWriter, pieces: list[Typed]) -> Typed:
    while len(pieces) > 1:
        pieces = [w.shuffle(*pair, range(2 * width_of(pair[0]))) for pair in zip(pieces[::2], pieces[1::2])]
    return pieces[0]


def transpose(elements: Elements, target: Buffer, source: Buffer) -> None:
    w, shape, along = elements.w, target.shape, row_axis(target.shape)
    across = next((axis for axis, size in enumerate(shape) if size > 1 and source.strides[axis] == 1), along)
    width = math.gcd(shape[along], w.lanes)
    if across == along or width < _GROUP or shape[across] % _GROUP:
        copy(elements, target, source)
        return
    outer = tuple(1 if axis in (along, across) else size for axis, size in enumerate(shape))
    with w.each_index(outer) as index, w.count(0, shape[along], width) as column:
        with w.count(0, shape[across], _GROUP) as row:
            corner = At(index, across, _GROUP).moved(along, column).moved(across, row)
            pieces = [source.read(w, corner.moved(along, w.add(column, n))) for n in range(width)]
            a, b, c, d = (_concatenated(w, pieces[n::_GROUP]) for n in range(_GROUP))
            pairs = zip(_interleaved(w, a, b, 1), _interleaved(w, c, d, 1))
            for n, vector in enumerate(vector for pair in pairs for vector in _interleaved(w, *pair, 2)):
                target.write(w, At(corner.index, along, width).moved(across, w.add(row, n)), vector)
