"""Checks that a function keeps the IR's rules, and with `TILEWRIGHT_VERIFY=1` does so after every pass."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from .core import Block, Function, Op, Stage, Value, broken
from .errors import InvalidIR
from .stages import FROM_SCHEDULED, INVARIANTS, LEGAL_IN, Invariants
from .types import is_future, space_of

_Pass = TypeVar("_Pass", bound=Callable[..., Any])
_INSIDE_A_PASS = ContextVar("inside_a_pass", default=False)


def verify_structure(function: Function) -> None:
    """Values are defined once and before their uses, and operations are well typed."""
    visible: set[Value] = set()

    def check(block: Block) -> None:
        own = list(block.args)
        visible.update(own)
        for op in block.ops:
            if not visible.issuperset(op.operands):
                raise broken(op, "uses a value that is not defined here")
            if not visible.isdisjoint(op.results):
                raise broken(op, "appears twice")
            if list(op.definition.infer(op)) != [value.type for value in op.results]:
                raise broken(op, "has stale types")
            for region in op.regions:
                check(region)
            visible.update(op.results)
            own += op.results
        if not visible.issuperset(block.yields):
            raise InvalidIR("a region yields a value that is not defined in it")
        visible.difference_update(own)

    if [parameter.type for parameter in function.parameters] != [arg.type for arg in function.body.args]:
        raise InvalidIR("the body's arguments do not match the parameters")
    check(function.body)


def _place(value: Value) -> str:
    """As a schema spells it."""
    space = space_of(value.type)
    return space if not is_future(value.type) else "future" if space == "registers" else f"future<{space}>"


def _misplaced_operand(op: Op, stage: Stage) -> str | None:
    """Until layouts are assigned, a plain tile may yet turn out to be in any memory."""
    schema = op.definition.schema
    for value, (name, places) in zip(op.operands, schema.each_operand(len(op.operands)) if schema else ()):
        if (place := _place(value)) in places or place == "registers" and stage is not Stage.LAYOUTS:
            continue
        if is_future(value.type):
            return f"uses `{name.lstrip('*')}` before its wait"
        return f"takes `{name.lstrip('*')}` in {' or '.join(places)}, not in {place}"
    return None


def _check_waits(block: Block) -> None:
    """Dots end in order, so a wait that leaves some running covers only those that so many were started after."""
    started: list[Op] = []
    for op in block.ops:
        if op.name == "dot" and is_future(op.result.type):
            started.append(op)
        for tile, result in zip(op.operands, op.results) if op.name == "dot.wait" else ():
            later = started[started.index(tile.op) + 1 :] if tile.op in started else started
            if tile.type != result.type and len(later) < op.attrs["pending"]:
                raise broken(op, "leaves running the dot whose result it gives")


def _problem(op: Op, stage: Stage, invariants: Invariants) -> str | None:
    schema = op.definition.schema
    if schema and (problem := schema.problem(len(op.operands), len(op.regions), op.attrs)):
        return problem
    if op.name in LEGAL_IN and stage not in LEGAL_IN[op.name]:
        return "is not legal here"
    if stage in FROM_SCHEDULED and (problem := _misplaced_operand(op, stage)):
        return problem
    values = op.results
    for region in op.regions:
        values = values + region.args
    for check_value in invariants.of_values:
        for value in values:
            if problem := check_value(value):
                return problem
    for check in invariants.of_operations:
        if problem := check(op):
            return problem
    return None


def verify(function: Function) -> None:
    """Each operation fits its schema and the function's stage, and the structure is sound."""
    stage, invariants = function.stage, INVARIANTS[function.stage]
    for op in function.body.walk():
        if problem := _problem(op, stage, invariants):
            raise broken(op, f"{problem} (in the stage `{stage.value}`)")
        for region in op.regions:
            _check_waits(region)
    _check_waits(function.body)
    verify_structure(function)


def compiler_pass(run: _Pass) -> _Pass:
    """Marks a pass, so that what it returns is verified: or, if that is no function, its first argument.

    The steps that one pass takes through others are not verified, since they may leave work half done.
    """

    @functools.wraps(run)
    def verified(*args: Any, **kwargs: Any) -> Any:
        if os.environ.get("TILEWRIGHT_VERIFY") != "1" or _INSIDE_A_PASS.get():
            return run(*args, **kwargs)
        token = _INSIDE_A_PASS.set(True)
        try:
            result = run(*args, **kwargs)
        finally:
            _INSIDE_A_PASS.reset(token)
        try:
            verify(result if isinstance(result, Function) else args[0])
        except InvalidIR as error:
            raise InvalidIR(f"after {run.__qualname__}: {error}") from None
        return result

    return cast(_Pass, verified)
