"""Where Intel's lane IR differs from the common lowering: tiles that move by 2D block copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Op, Value
from ....compiler.layout.bits import log2, span
from ....compiler.lowering.stepwise_dots import StepwiseDots
from ..copies.block_atoms import WORD, BlockCopy
from ..copies.surfaces import LINE

_TALLEST_PREFETCH = 32


class XeLowering(StepwiseDots):
    def _subgroup_offset(self, steps: Sequence[int]) -> Value:
        """A block's coordinates must be the same in every lane, so they come from the subgroup's number."""
        offset, subgroup = self.constant(0), self.op("subgroup_id")
        for position, step in enumerate(steps):
            offset = self.add(offset, self.mul(self.bit_of(subgroup, position), step))
        return offset

    def _corners(self, copy: BlockCopy, left: Value) -> Iterator[tuple[Value, Value]]:
        """The (x, y) of each of this subgroup's instructions."""
        atom, steps = copy.atom, [copy.step(bit) for bit in copy.layout.subgroups]
        x = self._subgroup_offset([column * atom.itemsize // atom.unit for _, column in steps])
        x, y = self.add(x, self.shr(left, log2(atom.unit))), self._subgroup_offset([row for row, _ in steps])
        for row, column in map(copy.step, copy.starts):
            yield self.add(x, column * atom.itemsize // atom.unit), self.add(y, row)

    def lower_xe_tile_load(self, op: Op, *operands: Value) -> Value:
        (*surface, left), copy = operands, op.attrs["copy"]
        own, footprint = copy.own_bits, Footprint("read", self.ownership.roots[op.operands[0]])
        attrs = {"atom": copy.atom, "type": op.result.dtype.with_shape((1 << len(own),)), "footprint": footprint}
        blocks = [self.op("xe.block_read", *surface, *corner, **attrs) for corner in self._corners(copy, left)]
        needed = span(1 << position for position, bit in enumerate(own) if bit)
        within = list(zip(span(filter(None, own)), needed))
        place = {start ^ index: (n << len(own)) + r for n, start in enumerate(copy.starts) for index, r in within}
        return self.take(blocks, (place[index] for index in copy.layout.register_of))

    def lower_xe_tile_store(self, op: Op, *operands: Value) -> None:
        (*surface, left, values), copy = operands, op.attrs["copy"]
        # The subgroups' blocks are apart, so the instructions of one store need no barrier between them.
        footprint = Footprint("write", self.ownership.roots[op.operands[0]], owners=object(), depth=1 << 30)

        def write() -> None:
            for start, corner in zip(copy.starts, self._corners(copy, left)):
                block = self.take(values, copy.layout.find(start ^ index for index in span(copy.own_bits)))
                self.emit("xe.block_write", *surface, *corner, block, atom=copy.atom, footprint=footprint)

        if not copy.layout.copies:
            return write()
        self.owner = "if"
        regions = [self.region([], write), self.region([], list)]
        self.emit("if", self.is_original(copy.layout), regions=regions, divergent=True)

    def lower_xe_tile_prefetch(self, op: Op, *operands: Value) -> None:
        """The subgroups share the tile out, in blocks one cache line wide. Any that falls below the tile is ignored."""
        (*surface, left), (rows, length), subgroups = operands, op.attrs["size"], self.team.subgroups
        across = max(1, length // LINE)
        height = max(1, min(rows * across // subgroups, rows, _TALLEST_PREFETCH))
        for first in range(0, rows // height * across, subgroups):
            block = self.add(self.op("subgroup_id"), first)
            x = self.add(self.shr(left, log2(WORD)), self.mul(self.and_(block, across - 1), LINE // WORD))
            y = self.mul(self.shr(block, log2(across)), height)
            self.emit("xe.block_prefetch", *surface, x, y, builtin=f"prefetch_32b_{height}r16x1c")
