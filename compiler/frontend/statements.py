"""Traces a function's statements."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from ...language import debugging
from ...language.values import tensor
from ..ir import CompilationError
from .branches import RESULT, Exit, Flow
from .loops import Loops
from .structures import at_run_time


def is_constexpr(annotation: object) -> bool:
    """Whether an annotation, evaluated or still text, says `tl.constexpr`."""
    return "constexpr" in str(getattr(annotation, "__name__", annotation))


class Call(Loops):
    """One inlined call of a `@jit` function."""

    def result(self) -> Any:
        self.run(self.function.tree.body)
        value = self.scope.get(RESULT)
        if value is not None and self.flow.reachable:
            message = f"{self.function.__name__} returns a value on some paths only: end it with a `return`"
            raise CompilationError(message, self.caller)
        return value

    def run(self, statements: list[ast.stmt]) -> None:
        for index, statement in enumerate(statements):
            rest = functools.partial(self.run, statements[index + 1 :]) if index + 1 < len(statements) else None
            if not isinstance(statement, ast.If):
                self.visit(statement)
            elif self.visit(statement, rest):
                return
            if self.flow.exits != {Exit.NONE}:
                return self.unless_exited(rest) if rest else None

    def on_If(self, node: ast.If, rest: Callable[[], None] | None) -> bool:
        condition = self.condition(self.visit(node.test))
        if isinstance(condition, bool):
            self.run(node.body if condition else node.orelse)
            return False
        return self.fork(condition, lambda: self.run(node.body), lambda: self.run(node.orelse), rest)

    def on_Expr(self, node: ast.Expr) -> None:
        value = self.visit(node.value)
        # `tl.multiple_of(x, 16)` on a line of its own is a promise about the variable.
        if isinstance(value, tensor) and (hint := value.handle.made_by("hint")):
            subject, block = hint.operands[0], self.tracer.block
            # Replacing a variable from an outer region would make this one carry it.
            if subject in block.args or subject.op in block.ops:
                for name, old in self.scope.items():
                    if isinstance(old, tensor) and old.handle is subject:
                        self.scope[name] = value

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Assign(self, node: ast.Assign) -> None:
        value = at_run_time(self.visit(node.value))
        for target in node.targets:
            self.bind(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value = self.visit(node.value)
            self.bind(node.target, value if is_constexpr(ast.unparse(node.annotation)) else at_run_time(value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        value = self.binary(node.op, self.visit(node.target), self.visit(node.value))
        self.bind(node.target, at_run_time(value))

    def on_Return(self, node: ast.Return) -> None:
        value = at_run_time(self.visit(node.value)) if node.value else None
        self.scope[RESULT], self.flow = value, Flow(frozenset({Exit.RETURN}))

    def on_Break(self, node: ast.Break) -> None:
        self.flow = Flow(frozenset({Exit.BREAK}))

    def on_Continue(self, node: ast.Continue) -> None:
        self.flow = Flow(frozenset({Exit.CONTINUE}))

    def on_Assert(self, node: ast.Assert) -> None:
        condition = self.visit(node.test)
        if isinstance(condition, tensor) or self.tracer.options.debug:
            debugging.device_assert(condition, self.visit(node.msg) if node.msg else ast.unparse(node.test))

    def on_Raise(self, node: ast.Raise) -> None:
        raise RuntimeError(f"the kernel raises {self.visit(node.exc)!r}" if node.exc else "the kernel raises")
