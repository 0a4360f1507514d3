"""Run-time branches. A region has one exit, so `return`, `break` and `continue` become a code that guards the rest."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...language.operators import truth
from ...language.promotion import convert, is_number, stretch
from ...language.values import tensor
from ..ir import Block, Value
from .expressions import Expressions
from .structures import Undefined, at_run_time, describe, handles, map_tensors, mismatch, with_handles

RESULT = "the returned value"  # its key in a scope, which no variable can have


class Exit(enum.IntEnum):
    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


@dataclass(frozen=True)
class Flow:
    """The ways in which control may have left by now, and where there are several, the value that says which."""

    exits: frozenset[Exit] = frozenset({Exit.NONE})
    code: Value | None = None

    @property
    def reachable(self) -> bool:
        return Exit.NONE in self.exits


@dataclass
class _Arm:
    block: Block
    scope: dict[str, Any]
    flow: Flow


class Branches(Expressions):
    flow = Flow()

    def exit_code(self, flow: Flow) -> Value:
        return flow.code if flow.code and len(flow.exits) > 1 else self.tracer.constant(int(min(flow.exits)))

    def condition(self, value: Any) -> Value | bool:
        """A test's outcome: a bool if it is known now."""
        if not isinstance(value, tensor):
            return bool(value)
        if value.numel != 1:
            raise TypeError(f"a condition must be a scalar, not {value.type}: use tl.where to choose by element")
        handle = self.tracer.reshape(truth(value).handle, ())
        return handle if handle.constant is None else handle.constant

    def placeholder(self, model: Any) -> Any:
        """Something of the same types as `model`, for a path that never reads it."""
        return map_tensors(lambda leaf: tensor(self.tracer.constant(0, leaf.type)), model)

    def unless_exited(self, action: Callable[[], Any]) -> None:
        flow = self.flow
        if flow.exits == {Exit.NONE}:
            action()
        elif flow.reachable:

            def running() -> None:
                self.flow = Flow()
                self.scope.pop(RESULT, None)
                action()

            def exited() -> None:
                self.flow = Flow(flow.exits - {Exit.NONE}, flow.code)

            self.fork(self.tracer.eq(self.exit_code(flow), 0), running, exited)

    def settle(self, exit: Exit) -> None:
        """Control that left by `exit` rejoins here."""
        flow, b = self.flow, self.tracer
        if exit in flow.exits:
            exits = flow.exits - {exit} | {Exit.NONE}
            code = self.exit_code(flow)
            self.flow = Flow(exits, b.select(b.eq(code, int(exit)), 0, code) if len(exits) > 1 else None)

    def fork(
        self,
        condition: Value,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        rest: Callable[[], Any] | None = None,
    ) -> bool:
        """Trace an `if`. When only one arm goes on, `rest` is traced inside that arm, and the result is True."""
        arms = [_Arm(Block(), dict(self.scope), self.flow) for _ in range(2)]

        def extend(arm: _Arm, action: Callable[[], Any]) -> None:
            with self.tracer.inside(arm.block):
                self.scope, self.flow = arm.scope, arm.flow
                action()
                arm.scope, arm.flow = self.scope, self.flow

        extend(arms[0], then)
        extend(arms[1], otherwise)
        open_arms = [arm for arm in arms if arm.flow.reachable]
        absorbed = rest is not None and len(open_arms) == 1
        if rest is not None and absorbed:
            extend(open_arms[0], lambda: self.unless_exited(rest))
        self._join(condition, arms)
        return absorbed

    def _join(self, condition: Value, arms: list[_Arm]) -> None:
        scope, changed = {}, {}
        for name in {**arms[0].scope, **arms[1].scope}:
            first, second = (arm.scope.get(name, _MISSING) for arm in arms)
            if first is second:
                scope[name] = first
            elif pair := self._reconcile(name, arms):
                changed[name] = pair[0]
                for arm, value in zip(arms, pair):
                    arm.block.yields += handles(value)
            else:
                scope[name] = _MISSING
        exits = arms[0].flow.exits | arms[1].flow.exits
        if len(exits) > 1:
            for arm in arms:
                with self.tracer.inside(arm.block):
                    arm.block.yields.append(self.exit_code(arm.flow))
        results = iter(self.tracer.emit("if", condition, regions=[arm.block for arm in arms]).results)
        self.scope = scope | {name: with_handles(model, results) for name, model in changed.items()}
        self.flow = Flow(exits, next(results, None))

    def _reconcile(self, name: str, arms: list[_Arm]) -> list[Any] | None:
        """What each arm yields for a name, or None if it is undefined afterwards."""
        values = [arm.scope.get(name, _MISSING) for arm in arms]
        for side, arm in enumerate(arms):
            other = values[1 - side]
            missing = isinstance(values[side], Undefined)
            # An arm that has left never reads what only the other defines, and one that returned reads nothing.
            returned = arm.flow.exits == {Exit.RETURN}
            unread = missing if name == RESULT else returned or missing and not arm.flow.reachable
            if unread and not isinstance(other, Undefined):
                with self.tracer.inside(arm.block):
                    values[side] = self.placeholder(other)
                return values
        if any(isinstance(value, Undefined) for value in values):
            return None
        if mismatch(*values):
            for side, arm in enumerate(arms):
                with self.tracer.inside(arm.block):
                    value, other = values[side], values[1 - side]
                    adopts = is_number(value) and isinstance(other, tensor) and other.dtype.is_floating()
                    values[side] = stretch(convert(value, other.dtype), other.shape) if adopts else at_run_time(value)
        if differing := mismatch(*values):
            what = name if " " in name else f"`{name}`"
            raise TypeError(f"{what} is {' on one path and '.join(map(describe, differing))} on the other")
        return values

    def on_IfExp(self, node: ast.IfExp) -> Any:
        condition, name = self.condition(self.visit(node.test)), "this expression"
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)

        def arm(expression: ast.expr) -> Callable[[], None]:
            def evaluate() -> None:
                value = self.visit(expression)
                self.scope[name] = value

            return evaluate

        self.fork(condition, arm(node.body), arm(node.orelse))
        return self.scope.pop(name)


_MISSING = Undefined("it is set in only one branch of an `if`; give it a value before the `if`")
