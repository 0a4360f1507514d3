"""Dots that read their operands from shared memory as they go, 16 bytes of K at a time.

This is for back ends whose code generators leave a read where it is written. All of a subgroup's A and B, read ahead of
the first instruction, would not fit in its registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from ..ir import Op, Value
from ..layout.bits import powers_below, span
from ..layout.mma import MmaAtom, TiledMma
from ..layout.shared import WIDEST_ACCESS, SharedLayout
from . import Lowering


class StepwiseDots(Lowering):
    def between_steps(self) -> None:
        """Emit whatever keeps the code generator from mixing two steps."""

    def multiply(self, atom: MmaAtom, a: Value, b: Value, c: Value) -> Value:
        return self.op(atom.op, a, b, c, atom=atom)

    def _reader(self, op: Op, operand: str, step_bits: int) -> Callable[[Sequence[int]], Value]:
        """Gives the fragments that start at some indices, which agree in `step_bits`. Each step is read once."""
        old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
        if not isinstance(old.layout, SharedLayout):
            return lambda starts: self.fragments(mma, operand, self[old], starts)
        bits, within = [bit for bit in mma.read_order(operand) if bit & ~step_bits], span(mma.fragment_bits(operand))
        place = {index: n for n, index in enumerate(span(sorted(bits)))}

        @cache
        def step(first: int) -> Value:
            return self.read(self.shared_tile(old), mma.layout(operand), bits, first)

        def fragments(starts: Sequence[int]) -> Value:
            first = starts[0] & step_bits
            return self.take(step(first), (place[start ^ first ^ index] for start in starts for index in within))

        return fragments

    def lower_dot(self, op: Op, a: Value, b: Value, c: Value) -> Value:
        mma: TiledMma | None = op.attrs["mma"]
        if mma is None:
            return super().lower_dot(op, a, b, c)
        (_, width, depth), in_atom = mma.workgroup_tile, (*mma.fragment_bits("a"), *mma.layout("a").lanes)
        k_bits = [bit for bit in powers_below(depth) if bit not in in_atom]
        step_bits = sum(bit for bit in k_bits if bit * op.operands[0].dtype.itemsize >= WIDEST_ACCESS)
        read_a, read_b = self._reader(op, "a", step_bits), self._reader(op, "b", step_bits * width)
        total = self.fragments(mma, "c", c, [start for *_, start in mma.instructions(0)])
        for k in span(k_bits):
            in_a, in_b, _ = zip(*mma.instructions(k))
            if k == k & step_bits:
                self.between_steps()
            b, a = read_b(in_b), read_a(in_a)
            total = self.multiply(mma.atom, a, b, total)
        self.between_steps()
        return self.from_fragments(mma, total)
