"""Whether a load may start before operations that precede it.

It may if its address can be worked out early, from nothing that has an effect or that a dot computes, and if what it
overtakes cannot change what it reads. Arguments that the alias analysis tells apart never overlap: the launch has
seen to that.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..analysis.alias import UNKNOWN, AliasAnalysis, Roots, addresses_given_to, may_alias
from ..analysis.running_totals import is_symmetric
from ..ir import Effect, Function, Op
from ..ir.remarks import Cause, reason
from .addressing import LOADS, address_of
from .operands import dots_fed_by


class Overtaken(NamedTuple):
    """What some operations do to memory."""

    written: Roots
    listens: bool  # whether they may learn that another program, another kernel or the host has written something
    has_barrier: bool

    def __or__(self, other: Overtaken) -> Overtaken:
        listens, has_barrier = self.listens or other.listens, self.has_barrier or other.has_barrier
        return Overtaken(self.written | other.written, listens, has_barrier)


NOTHING = Overtaken(frozenset(), listens=False, has_barrier=False)


class Dependences:
    def __init__(self, function: Function) -> None:
        self.aliases, self.users = AliasAnalysis(function), function.body.users()

    def overtaken(self, ops: Iterable[Op]) -> Overtaken:
        inside = [inner for op in ops for inner in op.walk()]
        written = frozenset().union(*map(self.aliases.written_by, inside))
        return Overtaken(written, any(map(self._listens, inside)), any(op.name == "barrier" for op in inside))

    def _listens(self, op: Op) -> bool:
        is_atomic = op.name in ("atomic", "atomic_cas")
        is_told = op.name == "rendezvous" or op.attrs.get("volatile")
        return bool(is_told or is_atomic and (self.users[op.result] or _acquires(op)))

    def conflict(self, load: Op, overtaken: Overtaken) -> str | None:
        """Why a load might read something else if it went first."""
        roots = self.aliases[address_of(load)[0]]
        if load.attrs.get("volatile"):
            return "it is volatile"
        if may_alias(roots, overtaken.written):
            text = "the kernel writes the same memory first"
            if UNKNOWN in roots | overtaken.written:
                text += ", or may, since a pointer from a table may point anywhere"
            return reason(Cause.OVERWRITTEN, text)
        if overtaken.listens or overtaken.has_barrier and may_alias(roots, self.aliases.written):
            return "the kernel synchronises with other threads first"
        return None

    def obstacle(self, load: Op | None, addressing: Iterable[Op], overtaken: Overtaken) -> str | None:
        """What keeps a load from going first, together with the operations that its address comes from; or,
        with no load, what keeps those alone."""
        for op in addressing:
            if op.name == "dot" or not op.regions and op.effect is Effect.WRITE:
                return "whether or where it reads depends on the kernel's own results"
            if op.name == "inline_asm" and addresses_given_to(op):
                # What goes first may run for an iteration or a branch that never comes, and only loads have masks.
                return "its address comes from assembly that may read memory, which cannot be masked off"
            if _depends_on_its_order(op):
                return "whether or where it reads depends on the kernel's own results, and could differ if repeated"
            if op is not load and dots_fed_by(op, self.users):
                return "its address depends on a dot's operand"
            if op.name in LOADS and (conflict := self.conflict(op, overtaken)):
                return conflict
        return self.conflict(load, overtaken) if load else None


def _depends_on_its_order(op: Op) -> bool:
    """Whether it is a reduction or a scan that rounds, or a reduction that may break ties. Its order follows from its
    layout, and each copy has its own."""
    if op.name == "reduce" and not is_symmetric(op.combiner):
        return True
    steps = op.combiner.walk() if op.name in ("reduce", "scan") else ()
    rounding = (step for step in steps if step.name not in ("max", "min", "select", "abs", "constant"))
    return any(value.dtype.is_floating() for step in rounding for value in step.results)


def _acquires(atomic: Op) -> bool:
    """An atomic whose result nobody reads is a fence, if it is one scalar. On a tile it is only an update."""
    return atomic.attrs["order"] in ("acquire", "acq_rel") and atomic.result.type.numel == 1
