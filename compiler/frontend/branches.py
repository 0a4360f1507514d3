"""Run-time branches. A region has one exit, so `return`, `break` and `continue` become a code that guards the rest."""

from __future__ import annotations

import ast
import enum
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...language.operators import truth
from ...language.semantics.promotion import convert, is_number, stretch
from ...language.semantics.values import tensor
from ..ir import Block, CompilationError, Value
from .expressions import Expressions
from .structures import Undefined, at_run_time, describe, handles, map_tensors, mismatch, with_handles

RESULT = "the returned value"  # its key in a scope, which no variable can have
_MISSING = Undefined("it is set in only one branch of an `if`; give it a value before the `if`")


class Exit(enum.IntEnum):
    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


class Flow(NamedTuple):
    """The ways in which control may have left by now, and where there are several, the value that says which."""

    exits: frozenset[Exit] = frozenset({Exit.NONE})
    code: Value | None = None
    # Variables that had another type where control left, and so are undefined once it rejoins.
    lost: tuple[tuple[str, Undefined], ...] = ()

    @property
    def certain(self) -> bool:
        return self.reachable and len(self.exits) == 1

    @property
    def reachable(self) -> bool:
        return Exit.NONE in self.exits


@dataclass
class _Arm:
    block: Block
    scope: dict[str, Any]
    flow: Flow


def _adapted(value: Any, other: Any) -> Any:
    """`value` at run time. A number takes the type that the other arm gives, if that can hold it."""
    if is_number(value) and isinstance(other, tensor):
        dtype = other.dtype
        if dtype.is_floating() or (dtype.is_int() and isinstance(value, int) and dtype.holds(value)):
            return stretch(convert(value, dtype), other.shape)
    return at_run_time(value)


class Branches(Expressions):
    flow = Flow()

    def exit_code(self, flow: Flow) -> Value:
        return flow.code if flow.code and len(flow.exits) > 1 else self.tracer.constant(int(min(flow.exits)))

    def test(self, node: ast.expr) -> Value | bool:
        """A condition's outcome: a bool if it is known now."""
        value = self.visit(node)
        if not isinstance(value, tensor):
            return bool(value)
        if value.numel != 1:
            message = f"a condition must be a scalar, not {value.type}: use tl.where to choose by element"
            raise CompilationError(message, self.locate(node))
        handle = self.tracer.reshape(truth(value).handle, ())
        return handle if handle.constant is None else handle.constant

    def placeholder(self, model: Any) -> Any:
        """Something of the same types as `model`, for a path that never reads it."""
        return map_tensors(lambda leaf: tensor(self.tracer.constant(0, leaf.type)), model)

    def unless_exited(self, action: Callable[[], Any]) -> None:
        flow, outer = self.flow, self.tracer.block
        if flow.certain:
            action()
        elif flow.reachable:

            def running() -> None:
                self.flow = Flow()
                self.scope.pop(RESULT, None)
                self.lists.continues(self.tracer.block, outer)
                action()

            def exited() -> None:
                self.flow = Flow(flow.exits - {Exit.NONE}, flow.code, flow.lost)

            self.fork(self.tracer.eq(self.exit_code(flow), 0), running, exited)

    def settle(self, exit: Exit) -> None:
        """Control that left by `exit` rejoins here."""
        flow, b = self.flow, self.tracer
        if exit in flow.exits:
            exits = flow.exits - {exit} | {Exit.NONE}
            code = self.exit_code(flow)
            self.scope.update(flow.lost)
            self.flow = Flow(exits, b.select(b.eq(code, int(exit)), 0, code), flow.lost) if len(exits) > 1 else Flow()

    def fork(
        self,
        condition: Value,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        rest: Callable[[], Any] | None = None,
    ) -> None:
        """Trace an `if`. When only one arm goes on, `rest` is traced inside that arm."""
        arms = [_Arm(Block(), dict(self.scope), self.flow) for _ in range(2)]

        def extend(arm: _Arm, action: Callable[[], Any]) -> None:
            with self.tracer.inside(arm.block):
                self.scope, self.flow = arm.scope, arm.flow
                action()
                arm.scope, arm.flow = self.scope, self.flow

        extend(arms[0], then)
        extend(arms[1], otherwise)
        open_arms = [arm for arm in arms if arm.flow.reachable]
        if rest is not None and len(open_arms) == 1:
            self.lists.continues(open_arms[0].block, self.tracer.block)
            extend(open_arms[0], rest)
        self._join(condition, arms)

    def _join(self, condition: Value, arms: list[_Arm]) -> None:
        scope, changed = arms[0].scope | arms[1].scope, {}
        lost = dict(arms[0].flow.lost + arms[1].flow.lost)
        # This runs over every variable at every `if`, so it is left to iterators that are written in C.
        first, second = (map(arm.scope.get, scope, itertools.repeat(_MISSING)) for arm in arms)
        for name in list(itertools.compress(scope, map(operator.is_not, first, second))):
            pair = self._reconcile(name, arms, lost)
            if isinstance(pair, Undefined):
                scope[name] = pair
                continue
            changed[name] = pair[0]
            for arm, value in zip(arms, pair):
                arm.block.yields += handles(value)
        exits = arms[0].flow.exits | arms[1].flow.exits
        if len(exits) > 1:
            for arm in arms:
                with self.tracer.inside(arm.block):
                    arm.block.yields.append(self.exit_code(arm.flow))
        results = iter(self.tracer.emit("if", condition, regions=[arm.block for arm in arms]).results)
        scope.update((name, with_handles(model, results)) for name, model in changed.items())
        self.scope, self.flow = scope, Flow(exits, next(results, None), tuple(lost.items()))

    def _reconcile(self, name: str, arms: list[_Arm], lost: dict[str, Undefined]) -> list[Any] | Undefined:
        """What each arm yields for a name, or why it is undefined afterwards."""
        values = [arm.scope.get(name, _MISSING) for arm in arms]

        def only_from(side: int) -> list[Any]:
            with self.tracer.inside(arms[1 - side].block):
                values[1 - side] = self.placeholder(values[side])
            return values

        for side, arm in enumerate(arms):
            missing = isinstance(values[side], Undefined)
            # An arm that has left never reads what only the other defines, and one that returned reads nothing.
            returned = arm.flow.exits == {Exit.RETURN}
            unread = missing if name == RESULT else returned or (missing and not arm.flow.reachable)
            if unread and not isinstance(values[1 - side], Undefined):
                if missing and not returned and name != RESULT and values[side] is not _MISSING:
                    lost[name] = values[side]
                return only_from(1 - side)
        if undefined := [value for value in values if isinstance(value, Undefined)]:
            return undefined[0]
        if mismatch(*values):
            for side, arm in enumerate(arms):
                with self.tracer.inside(arm.block):
                    values[side] = _adapted(values[side], values[1 - side])
        if differing := mismatch(*values):
            problem = f"is {' on one path and '.join(map(describe, differing))} on the other"
            if name == RESULT or all(arm.flow.reachable for arm in arms):
                raise TypeError(f"{name if ' ' in name else f'`{name}`'} {problem}")
            lost[name] = Undefined(f"it {problem}")
            return only_from(arms[1].flow.reachable)
        return values

    def on_IfExp(self, node: ast.IfExp) -> Any:
        condition, name = self.test(node.test), "this expression"
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)

        def arm(expression: ast.expr) -> Callable[[], None]:
            def evaluate() -> None:
                value = self.visit(expression)
                self.scope[name] = value

            return evaluate

        self.fork(condition, arm(node.body), arm(node.orelse))
        return self.scope.pop(name)
