"""Loads once what a tile would load several times over, and broadcasts it.

    load(scales + (start + k) // 128)   →   broadcast(load(scales + start // 128))      where k counts to 128 or less
    load(packed + (start + k) // 2)     →   each element of load(packed + start // 2 + j) twice

Group scales and packed weights are written so. The index analysis proves that the pointer is constant over each run,
and that the mask is true at a run's first element if it is true anywhere in the run. That element stands for the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ...analysis.along import Along, AxisLost, extends, operands_along
from ...analysis.index import AffineReader, IndexAnalysis
from ...analysis.index.steps import step_of_quotient
from ...analysis.sources import inputs_first
from ...ir import Builder, Function, Op, Rewriter, Value, compiler_pass


class _Thinner(Builder):
    """Builds on the old function's values, of which the analysis knows."""

    def __init__(self, facts: IndexAnalysis) -> None:
        super().__init__()
        self.facts = facts

    def thinned(self, load: Op) -> Value | None:
        (pointer, mask, other), runs = load.operands, dict[int, int]()
        for axis in range(len(pointer.shape)):
            with suppress(AxisLost):
                if (run := self._run(load, axis)) > 1:
                    (pointer, mask), runs[axis] = self._firsts([(pointer, axis), (mask, axis)], run), run
        if not runs:
            return None
        _, whole_mask, _ = load.operands
        is_exact = other.constant is not None and all(self._constancy(whole_mask, n) >= run for n, run in runs.items())
        fill = self.constant(other.constant if is_exact else 0, other.type.with_shape(pointer.shape))
        tile = self.op("load", pointer, mask, fill, **load.attrs)
        for axis, run in runs.items():
            tile = self._repeated(tile, axis, run)
        return tile if is_exact else self.select(whole_mask, tile, other)

    def _constancy(self, tile: Value, axis: int) -> int:
        return self.facts[tile].axes[axis].constancy

    def _run(self, load: Op, axis: int) -> int:
        pointer, mask, _ = load.operands
        run = self._constancy(pointer, axis)
        if run > self._constancy(mask, axis):
            box = AffineReader(Builder(), self.facts).box(mask)
            return run if box and not box.conditions else self._constancy(mask, axis)
        return run

    def _repeated(self, tile: Value, axis: int, run: int) -> Value:
        before, count, after = tile.shape[:axis], tile.shape[axis], tile.shape[axis + 1 :]
        if count > 1:
            tile = self.broadcast(self.reshape(tile, (*before, count, 1, *after)), (*before, count, run, *after))
            return self.reshape(tile, (*before, count * run, *after))
        return self.broadcast(tile, (*before, run, *after))

    def _firsts(self, tiles: Sequence[Along], run: int) -> list[Value]:
        """Rebuilds tiles with only every `run`-th element along an axis."""
        done: dict[Along, Value] = {}
        for value, axis in inputs_first(tiles, operands_along):
            op = value.op
            if op is None or not extends(value, axis):
                done[value, axis] = value
                continue
            shape = (*value.shape[:axis], value.shape[axis] // run, *value.shape[axis + 1 :])
            operands = [done[operand] for operand in operands_along((value, axis))]
            if op.name == "constant":
                first = self.constant(value.constant, value.type.with_shape(shape))
            elif op.name == "arange":
                first = self.mul(self.op("arange", size=shape[0]), run)
            elif op.name == "hint":  # a promise about runs says nothing of what is left of them
                first = operands[0]
            elif shape[axis] > 1 and (step := step_of_quotient(op, axis, run, self.facts)):
                (start,) = self._firsts([(value, axis)], value.shape[axis])
                steps = self.mul(self.cast(self.indices(shape, axis), value.dtype), step)
                first = self.add(self.broadcast(start, shape), steps)
            else:
                attrs = op.attrs | {"shape": shape} if "shape" in op.attrs else op.attrs
                first = self.op(op.name, *operands, **attrs)
            done[value, axis] = first
        return [done[tile] for tile in tiles]


class _Replacer(Rewriter):
    def __init__(self, function: Function, thinned: dict[Op, tuple[list[Op], Value]]) -> None:
        super().__init__(function)
        self.thinned = thinned

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.thinned:
            return self.copy(op)
        ops, tile = self.thinned[op]
        self.copy_ops(ops)
        return [self[tile]]


@compiler_pass
def load_repeated_elements_once(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    if not function.allows("redundant-loads"):
        return function
    facts, thinned = IndexAnalysis(function, trusts_contiguity_hints=False, lazily=True), {}
    for load in (op for op in function.body.walk() if op.name == "load" and not op.attrs.get("volatile")):
        thinner = _Thinner(facts)
        thinner.location = load.location
        if tile := thinner.thinned(load):
            thinned[load] = thinner.block.ops, tile
    return _Replacer(function, thinned).run() if thinned else function
