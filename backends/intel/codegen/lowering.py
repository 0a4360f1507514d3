"""Where Intel's lane IR differs from the common lowering: tiles that move by 2D block copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Op, Value
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import log2, span
from ....compiler.lowering import Lowering, stepwise_dots
from ..copies.block_atoms import WORD, BlockCopy
from ..copies.surfaces import LINE

RULES = Rules()

_TALLEST_PREFETCH = 32


def _subgroup_offset(ctx: Lowering, steps: Sequence[int]) -> Value:
    """A block's coordinates must be the same in every lane, so they come from the subgroup's number."""
    offset, subgroup = ctx.constant(0), ctx.op("subgroup_id")
    for position, step in enumerate(steps):
        offset = ctx.add(offset, ctx.mul(ctx.bit_of(subgroup, position), step))
    return offset


def _corners(ctx: Lowering, copy: BlockCopy, left: Value) -> Iterator[tuple[Value, Value]]:
    """The (x, y) of each of this subgroup's instructions."""
    atom, steps = copy.atom, [copy.step(bit) for bit in copy.layout.subgroups]
    x = _subgroup_offset(ctx, [column * atom.itemsize // atom.unit for _, column in steps])
    x, y = ctx.add(x, ctx.shr(left, log2(atom.unit))), _subgroup_offset(ctx, [row for row, _ in steps])
    for row, column in map(copy.step, copy.starts):
        yield ctx.add(x, column * atom.itemsize // atom.unit), ctx.add(y, row)


@RULES.on("xe.tile_load")
def lower_xe_tile_load(ctx: Lowering, op: Op, *operands: Value) -> Value:
    (*surface, left), copy = operands, op.attrs["copy"]
    own, footprint = copy.own_bits, Footprint("read", ctx.ownership.roots[op.operand("base")])
    attrs = {"atom": copy.atom, "type": op.result.dtype.with_shape((1 << len(own),)), "footprint": footprint}
    blocks = [ctx.op("xe.block_read", *surface, *corner, **attrs) for corner in _corners(ctx, copy, left)]
    needed = span(1 << position for position, bit in enumerate(own) if bit)
    within = list(zip(span(filter(None, own)), needed))
    place = {start ^ index: (n << len(own)) + r for n, start in enumerate(copy.starts) for index, r in within}
    return ctx.take(blocks, (place[index] for index in copy.layout.register_of))


@RULES.on("xe.tile_store")
def lower_xe_tile_store(ctx: Lowering, op: Op, *operands: Value) -> None:
    (*surface, left, values), copy = operands, op.attrs["copy"]
    # The subgroups' blocks are apart, so the instructions of one store need no barrier between them.
    footprint = Footprint("write", ctx.ownership.roots[op.operand("base")], owners=object(), depth=1 << 30)

    def write() -> None:
        for start, corner in zip(copy.starts, _corners(ctx, copy, left)):
            block = ctx.take(values, copy.layout.find(start ^ index for index in span(copy.own_bits)))
            ctx.emit("xe.block_write", *surface, *corner, block, atom=copy.atom, footprint=footprint)

    if not copy.layout.copies:
        return write()
    ctx.owner = "if"
    regions = [ctx.region([], write), ctx.region([], list)]
    ctx.emit("if", ctx.is_original(copy.layout), regions=regions, divergent=True)


@RULES.on("xe.tile_prefetch")
def lower_xe_tile_prefetch(ctx: Lowering, op: Op, *operands: Value) -> None:
    """The subgroups share the tile out, in blocks one cache line wide. Any that falls below the tile is ignored."""
    (*surface, left), (rows, length), subgroups = operands, op.attrs["size"], ctx.team.subgroups
    across = max(1, length // LINE)
    height = max(1, min(rows * across // subgroups, rows, _TALLEST_PREFETCH))
    for first in range(0, rows // height * across, subgroups):
        block = ctx.add(ctx.op("subgroup_id"), first)
        x = ctx.add(ctx.shr(left, log2(WORD)), ctx.mul(ctx.and_(block, across - 1), LINE // WORD))
        y = ctx.mul(ctx.shr(block, log2(across)), height)
        ctx.emit("xe.block_prefetch", *surface, x, y, builtin=f"prefetch_32b_{height}r16x1c")


class XeLowering(Lowering):
    rules = {**Lowering.rules, **stepwise_dots.RULES, **RULES}
