"""Run-time loops: which variables they carry, and how many iterations a range runs."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...language import loops
from ...language.semantics.promotion import cast, common_dtype, is_number, to_tensor
from ...language.semantics.values import tensor
from ..ir import Block, Builder, Value
from ..ir import types as t
from ..ir.effects import CONTROL_FLOW, carried_groups
from .branches import RESULT, Branches, Exit, Flow
from .expressions import named_inside
from .python_builtins import unrolled
from .structures import Undefined, at_run_time, describe, handles, map_tensors, mismatch, with_handles

_LOOP_LOCAL = Undefined("it is set only inside a loop; give it a value before the loop")
_LEAST_SAFE_STEP = 3  # with which no range of int32 has 2**31 iterations


def _ends(b: Builder, start: Value, end: Value, step: Value) -> tuple[Value, Value]:
    """The lower and the upper end of a range that is not empty."""
    down = b.lt(step, 0)
    return b.select(down, end, start), b.select(down, start, end)


def trip_count(b: Builder, start: Value, end: Value, step: Value) -> Value:
    """len(range(start, end, step)), without overflow. A step of 0 runs no iterations."""
    signed, unsigned = t.integer(start.dtype.bits), t.integer(start.dtype.bits, signed=False)
    (low, high), size = _ends(b, start, end, step), b.select(b.lt(step, 0), b.sub(0, step), step)
    distance, stride = b.cast(b.sub(high, low), unsigned), b.cast(size, unsigned)
    if start.dtype.bits < 64:  # it matters only where it is positive, which intervals cannot see
        distance = b.bounded(distance, 1, b.sub(b.cast(high, t.int64), b.cast(low, t.int64)))
    iterations = b.cast(b.add(b.quot(b.sub(distance, 1), stride), 1), signed)
    return b.select(b.and_(b.lt(low, high), b.ne(step, 0)), iterations, 0)


def _names(target: ast.expr) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _names(part)]
    return [target.id] if isinstance(target, ast.Name) else []


def _assigned_names(suite: list[ast.stmt]) -> Iterator[str]:
    pending = suite[::-1]
    while pending:
        statement = pending.pop()
        for target in [statement.target] if hasattr(statement, "target") else getattr(statement, "targets", ()):
            yield from _names(target)
        pending += reversed([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])


def _is_read(block: Block, values: list[Value]) -> bool:
    """Whether any of the values is computed with, and not just handed through loops and branches."""
    users, pending, seen = block.users(), list(values), set(values)
    while pending:
        value = pending.pop()
        for op in users[value]:
            if op.name not in CONTROL_FLOW or op.name != "while" and value is op.operands[0]:
                return True
            onward = {new for inputs, outputs in carried_groups(op) if value in inputs for new in outputs} - seen
            seen |= onward
            pending += onward
    return False


@dataclass
class _Body:
    """A traced loop body. Its block's last arguments are the tensors of `carried`, and it yields their next values."""

    block: Block
    carried: dict[str, Any]
    scope: dict[str, Any]
    flow: Flow


class Loops(Branches):
    def run(self, statements: list[ast.stmt]) -> None:
        raise NotImplementedError

    def on_For(self, node: ast.For) -> None:
        if node.orelse:
            raise SyntaxError("a loop in a kernel cannot have an `else`")
        iterable = self.visit(node.iter)
        if isinstance(iterable, loops.range):
            return self._counted(node, iterable)

        def iteration(item: Any) -> None:
            self.bind(node.target, item)
            self.run(node.body)
            self.settle(Exit.CONTINUE)

        with self.lists.frozen(node.iter):
            for item in self.tracer.unrolling(unrolled(iterable)):
                self.unless_exited(functools.partial(iteration, item))
        self.settle(Exit.BREAK)

    def _counted(self, node: ast.For, bounds: loops.range) -> None:
        b = self.tracer
        limits = [to_tensor(limit) for limit in (bounds.start, bounds.end, bounds.step)]
        if any(limit.numel != 1 or not limit.dtype.is_int() for limit in limits):
            raise TypeError(f"range takes integer scalars, not {', '.join(str(limit.type) for limit in limits)}")
        if is_number(bounds.step) and bounds.step == 0:
            raise ValueError("range's step must not be zero")
        dtype = functools.reduce(common_dtype, (limit.dtype for limit in limits))
        wide = dtype if dtype.bits >= 32 else t.int32
        signed = [limit.handle.constant for limit in limits if limit.dtype.is_int_signed()]
        if wide is t.uint32 or wide is t.uint64 and any(value is None or value < 0 for value in signed):
            wide = t.int64
        start, end, step = (b.reshape(cast(limit, wide).handle, ()) for limit in limits)
        simple = start.constant == 0 and step.constant == 1 and wide.is_int_signed()
        iterations = end if simple else trip_count(b, start, end, step)

        def begin(index: Value) -> None:
            variable = b.add(start, b.mul(b.cast(index, wide), step))
            variable = variable if simple else b.bounded(variable, *_ends(b, start, end, step))
            self.bind(node.target, cast(tensor(variable), dtype))

        # A variable that has a value already keeps the last index, as in Python.
        target = node.target.id if isinstance(node.target, ast.Name) else ""
        kept = [target] if isinstance(old := self.scope.get(target), tensor) and old.type == dtype else []
        body = self._trace_body(node, [iterations.type], begin, kept)
        attrs = {} if bounds.num_stages is None else {"num_stages": bounds.num_stages}
        attrs |= {"unroll": bounds.unroll} if bounds.unroll > 1 else {}
        if body.flow.exits == {Exit.NONE}:
            loop = b.emit("for", iterations, *handles(list(body.carried.values())), regions=[body.block], **attrs)
            if not simple and wide is t.int32 and abs(step.constant or 0) < _LEAST_SAFE_STEP:
                b.maybe_long_loops.add(loop)
            return self._leave(body, loop.results)
        with b.inside(body.block):
            body.block.yields.insert(0, b.add(body.block.args[0], 1))
        # A search may be given a range that is longer than the largest signed count.
        count = iterations if simple else b.cast(iterations, t.integer(wide.bits, signed=False))
        self._emit_while(
            body, [b.constant(0, iterations.type)], lambda at, *_: b.lt(b.cast(at, count.dtype), count), **attrs
        )

    def on_While(self, node: ast.While) -> None:
        if node.orelse:
            raise SyntaxError("a loop in a kernel cannot have an `else`")
        if named_inside(node.test):
            raise SyntaxError("`:=` is not supported in a loop's condition: assign in the body, and leave by `break`")
        before = self.scope
        body = self._trace_body(node, [], lambda: None, [])

        def test(*carried: Value) -> Value:
            supply = iter(carried)
            self.scope = before | {name: with_handles(model, supply) for name, model in body.carried.items()}
            condition = self.test(node.test)
            if condition is True and body.flow.exits == {Exit.NONE}:
                raise ValueError("this loop never ends")
            self.scope = before
            return self.tracer.coerce(condition, t.int1)

        self._emit_while(body, [], test)

    def _trace_body(
        self, node: ast.For | ast.While, leading: list[t.Type], begin: Callable[..., None], kept: list[str]
    ) -> _Body:
        before = self.scope
        targets = [*kept, *_assigned_names(node.body), *named_inside(*node.body)]
        assigned = [name for name in dict.fromkeys(targets) if name in before]
        if isinstance(node, ast.For) and not kept:
            assigned = [name for name in assigned if name not in _names(node.target)]
        carried = {name: before[name] for name in assigned if handles(before[name])}
        while True:
            with self.tracer.inside(Block([Value(type) for type in leading])) as block:
                inner = {name: map_tensors(lambda leaf: tensor(Value(leaf.type)), v) for name, v in carried.items()}
                self.scope, self.flow = before | inner, Flow()
                begin(*block.args)
                block.args += handles(list(inner.values()))
                self.run(node.body)
                self.settle(Exit.CONTINUE)
                self.scope.update(self.flow.lost)
            # A constexpr stays one unless the body turns out to change it.
            changed = [n for n in assigned if n not in carried and is_number(before[n]) and self._differs(n, before[n])]
            if not changed:
                break
            carried |= {name: at_run_time(before[name]) for name in changed}
        for name in assigned:
            initial, final = inner.get(name, before[name]), self.scope[name]
            if name in kept and mismatch(initial, final):
                final = self.scope[name] = _LOOP_LOCAL
            if isinstance(final, Undefined) and name in inner and _is_read(block, handles(initial)):
                raise TypeError(f"`{name}` is not defined on the loop's next iteration: {final.reason}")
            if isinstance(final, Undefined) or isinstance(initial, Undefined):
                final = initial
            if differing := mismatch(initial, final):
                raise TypeError(f"`{name}` is {' before the loop and '.join(map(describe, differing))} inside it")
        for name, initial in inner.items():
            block.yields += handles(initial if isinstance(self.scope[name], Undefined) else self.scope[name])
        body = _Body(block, carried, self.scope, self.flow)
        self.scope, self.flow = before, Flow()
        return body

    def _differs(self, name: str, before: Any) -> bool:
        return not isinstance(self.scope[name], Undefined) and mismatch(before, self.scope[name]) is not None

    def _emit_while(self, body: _Body, counters: list[Value], test: Callable[..., Value], **attrs: int) -> None:
        """A loop that can be left early also carries its exit code, and the value that it returns."""
        b, block = self.tracer, body.block
        initial = [*counters, *handles(list(body.carried.values()))]
        count, leaves = len(initial), body.flow.exits != {Exit.NONE}
        if leaves:
            result = body.scope.get(RESULT)
            with b.inside(block):
                block.yields += [self.exit_code(body.flow), *handles(result)]
            initial += [b.constant(0), *handles(self.placeholder(result))]
            block.args += [Value(value.type) for value in initial[count:]]

        def guarded(*args: Value) -> list[Value]:
            running = b.eq(args[count], 0) if leaves else b.constant(True, t.int1)
            return b.branch(running, lambda: [test(*args[:count])], lambda: [b.constant(False, t.int1)])

        results = b.emit(
            "while", *initial, regions=[b.region([v.type for v in initial], guarded), block], **attrs
        ).results
        self._leave(body, results[len(counters) : count])
        if leaves:
            self.flow = Flow(body.flow.exits | {Exit.NONE}, results[count])
            if RESULT in body.scope:
                self.scope[RESULT] = with_handles(body.scope[RESULT], iter(results[count + 1 :]))
            self.settle(Exit.BREAK)

    def _leave(self, body: _Body, results: list[Value]) -> None:
        supply, before = iter(results), self.scope
        after = {name: with_handles(model, supply) for name, model in body.carried.items()}
        self.scope = dict(before)
        for name, inside in body.scope.items():
            if name in after and not isinstance(inside, Undefined):
                self.scope[name] = after[name]
            elif name != RESULT and inside is not before.get(name, _LOOP_LOCAL):
                unchanged = name in before and not handles(inside) and not mismatch(before[name], inside)
                reason = inside if isinstance(inside, Undefined) else _LOOP_LOCAL
                self.scope[name] = before[name] if unchanged else reason
