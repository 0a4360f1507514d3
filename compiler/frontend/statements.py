"""Traces a function's statements."""

from __future__ import annotations

import ast
import functools
from typing import Any

from ...language import debugging
from ...language.semantics.values import Composite, constexpr, tensor
from ..ir import Block, CompilationError, Value
from .branches import RESULT, Exit, Flow
from .expressions import named_inside
from .lists import makes_a_list
from .loops import Loops
from .python_operators import operate
from .structures import at_run_time

# What follows `if ...: return` goes in the `else`, and an `elif` in an `else`: the plainest IR, but only so deep.
_MOST_NESTED_GUARDS = 12
_LONGEST_NESTED_CHAIN = 8


def is_constexpr(annotation: object) -> bool:
    """Whether an annotation, evaluated or still text, says `tl.constexpr`, alone or as in `Optional[tl.constexpr]`."""
    return "constexpr" in (annotation.__name__ if isinstance(annotation, type) else str(annotation))


class Call(Loops):
    """One inlined call of a `@jit` function."""

    def result(self) -> Any:
        self.run(self.function.tree.body)
        value = self.scope.get(RESULT)
        if value is not None and self.flow.reachable:
            message = f"{self.function.__name__} returns a value on some paths only: end it with a `return`"
            raise CompilationError(message, self.locate(self.function.tree.body[-1]))
        return value

    def run(self, statements: list[ast.stmt]) -> None:
        """Trace a suite. After a statement that may leave it, the rest is guarded, one stretch after another."""
        pending = statements[::-1]
        while pending and self.flow.reachable:
            self.unless_exited(functools.partial(self._run_nested, pending, _MOST_NESTED_GUARDS))

    def _run_nested(self, pending: list[ast.stmt], guards_left: int) -> None:
        """Take statements from the end of `pending`, each inside the guards of the exits before it.

        A variable that is set between two exits then never leaves its branch. One that does leave is merged with a
        placeholder from the path that exited, and the analyses lose what they knew of it, such as its contiguity.
        """
        while pending and self.flow.certain:
            statement = pending.pop()
            self.visit(statement, *((pending, guards_left) if isinstance(statement, ast.If) else ()))
        if pending and guards_left:
            self.unless_exited(functools.partial(self._run_nested, pending, guards_left - 1))

    def on_If(self, node: ast.If, pending: list[ast.stmt], guards_left: int) -> None:
        """A suite that is chosen at compile time goes in front of `pending`, the statements after the `if`."""
        chain = [node]
        while len(chain[-1].orelse) == 1 and isinstance(chain[-1].orelse[0], ast.If):
            chain.append(chain[-1].orelse[0])
        for number, link in enumerate(chain):
            condition = self.test(link.test)
            if condition is True:
                return pending.extend(reversed(link.body))
            is_long = isinstance(condition, Value) and len(chain) - number > _LONGEST_NESTED_CHAIN
            if isinstance(condition, Value) and is_long and not named_inside(*(each.test for each in chain)):
                return self._switch(condition, chain[number:])
            if isinstance(condition, Value):
                return self._branch(condition, link, pending, guards_left)
        pending.extend(reversed(chain[-1].orelse))

    def _branch(self, condition: Value, node: ast.If, pending: list[ast.stmt], guards_left: int) -> None:
        then, otherwise = (functools.partial(self.run, suite) for suite in (node.body, node.orelse))
        if not guards_left:
            return self.fork(condition, then, otherwise)
        if isinstance(node.body[-1], ast.Return | ast.Break | ast.Continue):
            pending.extend(reversed(node.orelse))  # the `else` is only the start of the rest
            otherwise = functools.partial(self.run, [])
        self.fork(condition, then, otherwise, functools.partial(self._run_nested, pending, guards_left - 1))

    def _switch(self, first: Value, chain: list[ast.If]) -> None:
        """A long chain of `elif`: find which suite runs, then bisect, so that the IR stays shallow."""
        b, suites, otherwise, undecided = self.tracer, [chain[0].body], chain[-1].orelse, len(chain)
        chosen = b.select(first, 0, undecided)
        for link in chain[1:]:
            with b.inside(Block()) as asking:
                condition = self.test(link.test)
                if isinstance(condition, Value):
                    asking.yields = [b.select(condition, len(suites), undecided)]
            if condition is True:
                otherwise = link.body
                break
            if asking.yields:
                chosen = b.emit("if", b.eq(chosen, undecided), regions=[asking, Block(yields=[chosen])]).result
                suites.append(link.body)
        suites.append(otherwise)

        def bisect(low: int, high: int) -> None:
            if high - low == 1:
                return self.run(suites[low])
            middle = (low + high) // 2
            self.fork(b.lt(chosen, middle), lambda: bisect(low, middle), lambda: bisect(middle, high))

        bisect(0, len(suites))

    def on_Expr(self, node: ast.Expr) -> None:
        self.discarded = node.value
        value = self.visit(node.value)
        # `tl.multiple_of(x, 16)` on a line of its own is a promise about the variable.
        if isinstance(value, tensor) and (hint := value.handle.made_by("hint")):
            subject, block = hint.operands[0], self.tracer.block
            # Replacing a variable from an outer region would make this one carry it.
            if subject in block.args or any(op is subject.op for op in reversed(block.ops)):
                for name, old in self.scope.items():
                    if isinstance(old, tensor) and old.handle is subject:
                        self.scope[name] = value

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Assign(self, node: ast.Assign) -> None:
        self._assign(node.targets, node.value, at_run_time(self.visit(node.value)))

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = at_run_time(self.visit(node.value))
        self.lists.share(node.value)
        self.bind(node.target, value)
        return value

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value, is_constant = self.visit(node.value), self._says_constexpr(node.annotation)
            self._assign([node.target], node.value, value if is_constant else at_run_time(value))

    def _assign(self, targets: list[ast.expr], source: ast.expr, value: Any) -> None:
        if isinstance(value, tuple | Composite):
            self.lists.share(source)
        for target in targets:
            self.bind(target, value)
        match targets:
            case [ast.Name(variable)] if isinstance(value, tuple) and makes_a_list(source):
                self.lists.add(variable, self.tracer.block)

    def _says_constexpr(self, annotation: ast.expr) -> bool:
        if isinstance(annotation, ast.Name) and self.function.fn.__globals__.get(annotation.id) is constexpr:
            return True
        return is_constexpr(annotation.attr if isinstance(annotation, ast.Attribute) else ast.unparse(annotation))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        value = operate(node.op, self.visit(node.target), self.visit(node.value))
        variable = node.target.id if isinstance(node.target, ast.Name) else ""
        if self.lists.may_change(variable, self.tracer.block):
            self.lists.share(ast.BinOp(node.target, node.op, node.value))
            self.scope[variable] = at_run_time(value)
        else:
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
