"""Dots: a matrix instruction for each step along K, or a loop of FMAs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import Op, Value
from ..layout.bits import axis_bits, coordinate, log2, span
from ..layout.mma import TiledMma
from ..layout.registers import Layout
from ..layout.shared import SharedLayout
from .rows import Rows

_FMAS_PER_ITERATION = 1024


def chunks_of(dot: Op) -> list[range]:
    """The depth at which each instruction starts, in chunks that the matrix unit may add up by itself."""
    depth, step = dot.attrs["mma"].workgroup_tile[2], dot.attrs["mma"].mma_shape[2]
    size = max(step, dot.attrs.get("imprecise_terms", depth) // step * step)
    return [range(first, min(first + size, depth), step) for first in range(0, depth, size)]


class Dots(Rows):
    def dot_operand(self, op: Op, operand: str) -> Value:
        """Operand "a" or "b" in the registers that the instruction wants."""
        old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
        if not isinstance(old.layout, SharedLayout):
            return self[old]
        return self.read(self.shared_tile(old), mma.layout(operand), mma.read_order(operand))

    def fragments(self, mma: TiledMma, operand: str, values: Value, starts: Sequence[int]) -> Value:
        """The registers of the instructions that start at these indices, end to end."""
        within = span(mma.fragment_bits(operand))
        return self.take(values, mma.layout(operand).find(start ^ index for start in starts for index in within))

    def from_fragments(self, mma: TiledMma, values: Value) -> Value:
        within = span(mma.fragment_bits("c"))
        indices = [start ^ index for *_, start in mma.instructions(0) for index in within]
        place = {index: n for n, index in enumerate(indices)}
        return self.take(values, (place[index] for index in mma.layout("c").register_of))

    def lower_dot(self, op: Op, a: Value, b: Value, c: Value) -> Value:
        mma: TiledMma | None = op.attrs["mma"]
        if mma is None:
            return self._by_fma(op, c)
        a, b = self.dot_operand(op, "a"), self.dot_operand(op, "b")

        def run(c: Value, depths: range) -> Value:
            total = self.fragments(mma, "c", c, [start for *_, start in mma.instructions(0)])
            for k in depths:
                in_a, in_b, _ = zip(*mma.instructions(k))
                operands = self.fragments(mma, "a", a, in_a), self.fragments(mma, "b", b, in_b)
                total = self.op(mma.atom.op, *operands, total, atom=mma.atom)
            return self.from_fragments(mma, total)

        return self.in_chunks(op, c, run)

    def in_chunks(self, op: Op, c: Value, run: Callable[[Value, range], Value]) -> Value:
        """`run` adds some steps along K to an accumulator. The chunks' sums are added in full precision."""
        first, *rest = chunks_of(op)
        total = run(c, first)
        for depths in rest:
            total = self.add(total, run(self.constant(0, c.type), depths))
        return total

    def _by_fma(self, op: Op, c: Value) -> Value:
        layout, depth, rank = op.result.layout, op.operands[0].shape[-1], len(op.result.shape)
        chunk = min(depth, max(1, _FMAS_PER_ITERATION // layout.count), 32)

        def read(side: int, step: Value) -> list[Value]:
            """For each k of a chunk, the element of A or B that each of C's registers needs."""
            tile, k_axis = self.shared_tile(op.operands[side]), rank - 1 - side
            shape, k_bits = tile.layout.shape, axis_bits(tile.layout.shape, k_axis)

            def place(index: int) -> int:
                steps = (coordinate(layout.shape, axis, index) * (axis != k_axis) for axis in range(rank))
                return sum(n * (axis_bits(shape, axis) or (0,))[0] for axis, n in enumerate(steps))

            own: Layout = layout.renamed(shape, place)
            rolled = k_bits[log2(chunk) :]
            bits = [bit for bit in own.registers if bit not in rolled]
            values = self.cast(self.read(self.moved(tile, step, rolled), own, bits), c.dtype)
            register = {index: n for n, index in enumerate(span(bits))}
            wanted = [place(index) for index in layout.register_of]
            return [self.take(values, (register[n ^ k] for n in wanted)) for k in span(k_bits)[:chunk]]

        def iteration(step: Value, total: Value) -> list[Value]:
            for a, b in zip(read(0, step), read(1, step)):
                total = self.op("fma", a, b, total) if c.dtype.is_floating() else self.add(self.mul(a, b), total)
            return [total]

        if chunk == depth:
            return iteration(self.constant(0), c)[0]
        self.owner = "for"
        return self.loop(self.constant(depth // chunk), [c], iteration)[0]
