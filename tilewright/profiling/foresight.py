"""Finds the values of a kernel that cannot be known without running it, because they depend on what it writes."""

from __future__ import annotations

from ..compiler.analysis.alias import AliasAnalysis, Roots
from ..compiler.ir import Block, Effect, Function, Op
from ..compiler.ir.effects import ACCESSES, CONTROL_FLOW
from ..compiler.passes.dead_code import needed_for


class Foresight:
    """The unforeseeable values are those of atomics, of volatile loads, of clocks, and of loads that may see a write of
    the same launch. An update in place is foreseeable, since its load comes before its store."""

    def __init__(self, function: Function, aliases: AliasAnalysis) -> None:
        self._body, self._aliases = function.body, aliases
        self._unforeseeable: set[Op] = set()
        self._scan(function.body, frozenset())

    def _writes(self, op: Op) -> Roots:
        """After an atomic, a program may also see what others write later in the source."""
        if any(inner.name.startswith("atomic") or inner.attrs.get("volatile") for inner in op.walk()):
            return self._aliases.written
        return frozenset().union(*map(self._aliases.written_by, op.walk()))

    def _scan(self, block: Block, written: Roots) -> None:
        for op in block.ops:
            afterwards = written | self._writes(op)
            for region in op.regions:
                self._scan(region, written if op.name == "if" else afterwards)
            sees_a_write = op.name == "load" and self._aliases[op.pointer] & written
            if sees_a_write or (op.results and not op.regions and op.effect is Effect.WRITE):
                self._unforeseeable.add(op)
            written = afterwards

    def knows_trips_of(self, loop: Op) -> bool:
        return self._unforeseeable.isdisjoint(needed_for(self._body, [loop], control=False))

    def knows_all_that_steers(self) -> bool:
        """Whether every address, mask, branch and trip count is foreseeable."""
        ops = list(self._body.walk())
        addressing = [value for op in ops if op.name in ACCESSES for value in (op.pointer, op.mask)]
        steering = needed_for(self._body, [*addressing, *(op for op in ops if op.name in CONTROL_FLOW)])
        return self._unforeseeable.isdisjoint(steering)
