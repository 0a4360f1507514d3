"""Draws a layout as SVG: which subgroup holds each part of the tile, and which lane each element of its corner."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..compiler.layout.registers import Layout

_CELL, _MARGIN = 15, 26  # pixels
_ROWS, _COLUMNS = 16, 64  # of the corner
_OVERVIEW = 128  # pixels along the tile's longer side
_MOST_BLOCKS = 64  # along each side of the overview


def holder(bits: Sequence[int], index: int) -> int:
    """The lowest number of a lane, or a subgroup, that holds the element with this row-major index."""
    return sum(1 << position for position, bit in enumerate(bits) if index & bit)


def colour(subgroup: int, lighter: bool = False) -> str:
    return f"hsl({(205 + subgroup * 137) % 360} 65% {88 if lighter else 76}%)"


def _plane(layout: Layout) -> tuple[int, int]:
    """Rows and columns. Leading axes are stacked, and a tile with one axis is wrapped."""
    size = math.prod(layout.shape)
    columns = layout.shape[-1] if len(layout.shape) > 1 else min(size, _COLUMNS)
    return size // columns, columns


def _blocks(bits: Sequence[int], rows: int, columns: int) -> tuple[int, int]:
    """The height and width of the blocks within which none of these bits changes."""
    height = min((bit // columns for bit in bits if bit >= columns), default=rows)
    return height, min((bit for bit in bits if 0 < bit < columns), default=columns)


def _svg(width: float, height: float, label: str, shapes: Iterator[str]) -> str:
    return f'<svg width="{width:g}" height="{height:g}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _box(x: float, y: float, width: float, height: float, fill: str, number: int, tip: str) -> str:
    fits = width >= _CELL and height >= 10
    label = f'<text x="{x + width / 2:g}" y="{y + height / 2:g}">{number}</text>' if fits else ""
    place = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"'
    return f'<rect {place} fill="{fill}"><title>{tip}</title></rect>{label}'


def subgroups_picture(layout: Layout, word: str = "subgroup") -> str:
    rows, columns = _plane(layout)
    height, width = _blocks(layout.subgroups, rows, columns)
    height, width = max(height, rows // _MOST_BLOCKS), max(width, columns // _MOST_BLOCKS)
    down, across = (max(24, _OVERVIEW * side // max(rows, columns)) / side for side in (rows, columns))

    def shapes() -> Iterator[str]:
        for row in range(0, rows, height):
            for column in range(0, columns, width):
                subgroup = holder(layout.subgroups, row * columns + column)
                size = width * across, height * down
                yield _box(column * across, row * down, *size, colour(subgroup), subgroup, f"{word} {subgroup}")

    return _svg(columns * across, rows * down, f"the {word} that holds each part of the tile", shapes())


def lanes_picture(layout: Layout, word: str = "subgroup") -> str:
    all_rows, all_columns = _plane(layout)
    rows, columns = min(all_rows, _ROWS), min(all_columns, _COLUMNS)
    height, width = map(min, _blocks(layout.threads, all_rows, all_columns), (rows, columns))

    def shapes() -> Iterator[str]:
        for column in range(0, columns, 8):
            yield f'<text class="axis" x="{_MARGIN + (column + 0.5) * _CELL:g}" y="7">{column}</text>'
        for row in range(0, rows, height):
            label = row * (all_columns if len(layout.shape) == 1 else 1)
            yield f'<text class="axis" x="{_MARGIN // 2}" y="{(row + 1.5) * _CELL:g}">{label}</text>'
            for column in range(0, columns, width):
                index = row * all_columns + column
                lane, subgroup = holder(layout.lanes, index), holder(layout.subgroups, index)
                tip = f"{word} {subgroup}, lane {lane}, register {layout.find([index])[0]}"
                corner, fill = (_MARGIN + column * _CELL, (row + 1) * _CELL), colour(subgroup, lighter=lane > 0)
                yield _box(*corner, width * _CELL, height * _CELL, fill, lane, tip)

    return _svg(_MARGIN + columns * _CELL, (rows + 1) * _CELL, "the lane that holds each element", shapes())


def caption(layout: Layout) -> str:
    (rows, columns), copies = _plane(layout), 1 << layout.copies.bit_count()
    text = f"{' × '.join(map(str, layout.shape))} elements, {layout.count} in each lane."
    if copies > 1:
        text += f" {copies} lanes hold each element, and the first is shown."
    if rows > _ROWS or columns > _COLUMNS:
        text += f" Lanes are drawn for the first {min(rows, _ROWS)} × {min(columns, _COLUMNS)}."
    return text
