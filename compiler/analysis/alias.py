"""Alias analysis: which of a kernel's arguments each pointer comes from, and so which memory it may reach.

Memory that is written through one parameter is reached through no other, unless the two are in one `alias_group`. The
launch sees to that (runtime/launch/overlap.py), for a back end that `needs_alias_groups`; any other must take roots as
a guess. A pointer's roots are all the parameters of its group, so equal roots do not mean equal addresses: the members
of a group may lie any number of bytes apart, and have different types.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..ir import Block, Function, Op, Value
from ..ir.effects import ACCESSES, CONTROL_FLOW, carried_groups

UNKNOWN = -1  # loaded from a table, made from an integer, or handed to assembly: it may point anywhere
Roots = frozenset[int]  # indices into the function's parameters
_Flow = tuple[Value, list[Value]]  # a pointer, and those that it is computed from: none if it may point anywhere


def may_alias(first: Roots, second: Roots) -> bool:
    """Whether accesses through these must keep their order."""
    return bool(first and second and (first & second or UNKNOWN in first | second))


def addresses_given_to(assembly: Op) -> list[Value]:
    """Assembly reaches memory through the pointers that it is given, or through 64-bit integers."""
    return [value for value in assembly.operands if value.dtype.bits == 64 and not value.dtype.is_floating()]


def _flows(block: Block) -> Iterator[_Flow]:
    for op in block.walk():
        groups = carried_groups(op) if op.name in CONTROL_FLOW else [(op.operands, op.results)]
        for sources, targets in groups:
            for target in targets:
                if target.dtype.is_ptr() and op.name != "constant":
                    is_opaque = op.name in ACCESSES or op.name == "inline_asm"
                    yield target, [] if is_opaque else [source for source in sources if source.dtype.is_ptr()]


class AliasAnalysis:
    def __init__(self, function: Function) -> None:
        self.function = function
        self._arguments = {arg: frozenset({n}) for n, arg in enumerate(function.body.args) if arg.dtype.is_ptr()}
        groups = {n: p.alias_group for n, p in enumerate(function.parameters) if p.alias_group is not None}
        self._aliases = {n: [other for other in groups if groups[other] == groups[n]] for n in groups}
        flows = list(_flows(function.body))
        while self._follow(flows):
            pass
        self.written: Roots = frozenset().union(*map(self.written_by, function.body.walk()))

    def __getitem__(self, pointer: Value) -> Roots:
        arguments = self.arguments(pointer)
        return arguments.union(*(self._aliases.get(n, ()) for n in arguments)) if self._aliases else arguments

    def arguments(self, pointer: Value) -> Roots:
        """The parameters that a pointer is computed from, without their aliases. Not for deciding on order."""
        return self._arguments.get(pointer, frozenset())

    def written_by(self, op: Op) -> Roots:
        if op.name == "row.store":
            return self[op.operands[1]]
        if op.name == "inline_asm" and op.attrs.get("volatile"):
            return frozenset().union(*(self[value] or {UNKNOWN} for value in addresses_given_to(op)))
        return self[op.operands[0]] if op.name in ACCESSES and op.name != "load" else frozenset()

    def _follow(self, flows: list[_Flow]) -> bool:
        changed = False
        for target, pointers in flows:
            found = frozenset().union(*map(self.arguments, pointers)) if pointers else frozenset({UNKNOWN})
            known = self.arguments(target)
            changed |= not found <= known
            self._arguments[target] = known | found
        return changed


def written_parameters(function: Function) -> list[str] | None:
    """The names of the arguments that a kernel may write through, or None if it may write anywhere."""
    written = AliasAnalysis(function).written
    return None if UNKNOWN in written else [function.parameters[index].name for index in sorted(written)]
