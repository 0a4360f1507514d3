"""Lists that change in place. The tracer holds every list as a tuple, so a change rebinds the list's variable.

That gives Python's result only while no other variable holds the same list, and only in the region that made it, since
the length of a list must be known at compile time. This module keeps track of the variables for which both are true.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from ..ir import Block

_COPYING_CALLS = frozenset("list tuple len sum min max sorted reversed zip enumerate all any".split())


def makes_a_list(node: ast.expr) -> bool:
    match node:
        case ast.List() | ast.ListComp() | ast.Call(ast.Name("list" | "sorted")):
            return True
        case ast.BinOp(left, ast.Add() | ast.Mult(), right):
            return makes_a_list(right) or makes_a_list(left)
    return False


class Lists:
    def __init__(self) -> None:
        self._regions: dict[str, Block] = {}  # by variable, the region that made its list
        self._guarded: dict[Block, Block] = {}
        self._iterated: list[str] = []

    def _region(self, block: Block) -> Block:
        return self._guarded.get(block, block)

    def continues(self, guard: Block, outer: Block) -> None:
        """`guard` only skips the rest of `outer` after an early exit, so the two count as one region."""
        self._guarded[guard] = self._region(outer)

    def add(self, variable: str, block: Block) -> None:
        self._regions[variable] = self._region(block)

    def forget(self, variable: str) -> None:
        self._regions.pop(variable, None)

    def may_change(self, variable: str, block: Block) -> bool:
        return self._regions.get(variable) is self._region(block) and variable not in self._iterated

    @contextmanager
    def frozen(self, iterable: ast.expr) -> Iterator[None]:
        """A loop runs over the items that its list had at the start, where Python's would see the changes."""
        self._iterated.append(iterable.id if isinstance(iterable, ast.Name) else "")
        yield
        self._iterated.pop()

    def share(self, node: ast.expr) -> None:
        """The value of this expression is kept somewhere, so the lists that it may hold must not change any more."""
        parts: list[ast.expr] = []
        match node:
            case ast.Name(variable):
                self.forget(variable)
            case ast.Tuple(parts) | ast.List(parts) | ast.BoolOp(_, parts):
                pass
            case ast.IfExp(_, body, orelse):
                parts = [body, orelse]
            case ast.ListComp(element) | ast.GeneratorExp(element):
                parts = [element]
            case ast.BinOp(left, _, right):  # it copies a list, but not the lists inside that
                parts = [part for part in (left, right) if not isinstance(part, ast.Name)]
            case ast.Call(callee, args, keywords):
                copies = isinstance(callee, ast.Name) and callee.id in _COPYING_CALLS
                parts = [*args, *(keyword.value for keyword in keywords)]
                parts = [part for part in parts if not (copies and isinstance(part, ast.Name))]
        for part in parts:
            self.share(part)
