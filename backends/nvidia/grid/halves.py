"""Shares each program between a pair of blocks, whose tensor cores then do its dots together (`cta_group::2`).

    %a: [256, 64] = load ...                %a: [128, 64] = load ...         this block's rows
    %b: [64, 256] = load ...         →      %b: [64, 128] = load ...         its columns, which the partner uses too
    %d: [256, 256] = dot %a, %b, %c         %d: [128, 256] = dot %a, %b, %c, b_parts=2
    store %p, %d                            store (this block's rows of %p), %d

Each block loads and keeps half of every tile. Nothing orders one block's accesses with the other's, so the kernel may
only store outside loops, to memory that it does not otherwise touch; and no row of a result may depend on another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ....compiler.analysis.alias import AliasAnalysis, may_alias
from ....compiler.analysis.along import Along, AxisLost, extends, operands_along
from ....compiler.analysis.index.views import untransposed
from ....compiler.analysis.sources import inputs_first
from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.effects import carried_groups
from ....compiler.passes.simplify import simplify
from ....compiler.schedule.async_copies import part_of
from ..matrix.tcgen05 import PAIR, suits_a_pair


class _Halves:
    """Which halves of which tiles are needed for half of each store. Raises `AxisLost` if there are none."""

    def __init__(self, function: Function, stores: Sequence[Op]) -> None:
        flows = (group for op in function.body.walk() if op.name in ("for", "if") for group in carried_groups(op))
        self.carried = {value: [*incoming, *targets] for incoming, targets in flows for value in targets}
        self.stored_along = {store: self._rows_of(store) for store in stores}
        self.axes: defaultdict[Value, list[int]] = defaultdict(list)
        roots = [(value, axis) for store, axis in self.stored_along.items() for value in store.operands]
        for value, axis in inputs_first(roots, self.sources):
            self.axes[value] += [axis] * extends(value, axis)

    def _rows_of(self, store: Op) -> int:
        """The axis of a store along which dots' rows lie."""
        for axis in range(len(store.pointer.shape)):
            try:
                reached = inputs_first([(value, axis) for value in store.operands], self.sources)
            except AxisLost:
                continue
            if any(value.made_by("dot") for value, _ in reached):
                return axis
        raise AxisLost

    def sources(self, tile: Along) -> list[Along]:
        value, axis = tile
        if not extends(value, axis):
            return []
        if value in self.carried:
            return [(member, axis) for member in self.carried[value]]
        if (dot := value.made_by("dot")) and axis == 0:
            return [(dot.a, 0), (dot.b, 1), (dot.c, 0)]
        if op := value.made_by("load", "reduce"):
            axis += op.name == "reduce" and axis >= op.attrs["axis"]
            return [(operand, axis) for operand in op.operands]
        return operands_along(tile)


class _Halver(Rewriter):
    """Builds the halves beside the whole tiles, and leaves those for `simplify` to remove."""

    def __init__(self, function: Function, halves: _Halves) -> None:
        super().__init__(function)
        self.halves, self.built = halves, dict[Along, Value]()

    def _half(self, value: Value, axis: int) -> Value:
        return self.built[value, axis] if extends(value, axis) else self[value]

    def _build_halves(self, op: Op, axis: int, value: Value) -> Sequence[Value]:
        operands = [self._half(*each) for each in self.halves.sources((value, axis))]
        if op.name == "dot":
            return self.emit("dot", *operands, **op.attrs, b_parts=PAIR).results
        if op.name in ("load", "reduce"):
            return self.copy(op, operands)
        count, rank = value.shape[axis] // PAIR, self.bounded(self.op("nv.cluster_place", what="rank"), 0, PAIR - 1)
        return [part_of(self, op, operands, axis, self.mul(rank, count), count)]

    def _control_flow(self, op: Op) -> Sequence[Value]:
        """The halves are carried after the whole tiles."""
        extra = [(place, axis) for place, result in enumerate(op.results) for axis in self.halves.axes[result]]

        def halves_of(values: Sequence[Value]) -> list[Value]:
            return [self._half(values[place], axis) for place, axis in extra]

        def whole_ones(old: Sequence[Value], new: Sequence[Value]) -> Sequence[Value]:
            self.built.update(((old[place], axis), half) for (place, axis), half in zip(extra, new[len(old) :]))
            return new[: len(old)]

        def run(region: Block, *args: Value) -> list[Value]:
            args = (args[0], *whole_ones(region.args[1:], args[1:])) if args else ()
            return [*self.inline(region, args), *halves_of(region.yields)]

        first, *initial = self.mapped(op.operands)
        if op.name == "if":
            results = self.branch(first, lambda: run(op.regions[0]), lambda: run(op.regions[1]))
        else:
            results = self.loop(
                first, initial + halves_of(op.operands[1:]), lambda *args: run(op.body, *args), **op.attrs
            )
        return whole_ones(op.results, results)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("for", "if"):
            return self._control_flow(op)
        if op.name == "store":
            return self.copy(op, [self._half(value, self.halves.stored_along[op]) for value in op.operands])
        for value in op.results:
            for axis in (axis for axis in self.halves.axes[value] if (value, axis) not in self.built):
                self.built.update(zip(((each, axis) for each in op.results), self._build_halves(op, axis, value)))
        return self.copy(op)


def _is_loaded(tile: Value) -> bool:
    return untransposed(tile)[0].made_by("load") is not None


def _unordered_stores(function: Function) -> list[Op]:
    """All that the kernel does to memory besides loading, if those are stores whose order with anything is free."""
    ops, roots = list(function.body.walk()), AliasAnalysis(function)
    looped = {inner for op in ops if op.is_loop for inner in op.walk()}
    writes = [op for op in ops if op.effect is Effect.WRITE and not op.regions]
    if any(op.name != "store" or op in looped for op in writes):
        return []
    accesses = [op for op in ops if op.name in ("load", "store")]
    pairs = ((store, other) for store in writes for other in accesses if other is not store)
    return [] if any(may_alias(roots[store.pointer], roots[other.pointer]) for store, other in pairs) else writes


@compiler_pass
def halve_programs(function: Function) -> Function | None:
    """Takes prepared IR. None if its programs cannot be shared, or its dots would not gain by it."""
    dots = [op for op in function.body.walk() if op.name == "dot"]
    if not all(suits_a_pair(dot) and _is_loaded(dot.a) and _is_loaded(dot.b) for dot in dots):
        return None
    if not (stores := _unordered_stores(function)):
        return None
    try:
        halved = simplify(_Halver(function.forked(), _Halves(function, stores)).run())
    except AxisLost:
        return None
    return halved if all("b_parts" in op.attrs for op in halved.body.walk() if op.name == "dot") else None
