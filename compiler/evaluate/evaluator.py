"""Steps through IR on NumPy arrays. Subclasses say what the operations that need a machine do."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..ir import Block, CompilationError, ExecutionError, Function, Op, Value
from ..ir.core import Effect
from ..ir.numbers import Array, from_python
from .memory import Memory
from .scheduler import Thread, Wait

Grid = tuple[int, int, int]
# An operation, the function that runs it, whether that is a method, and whether it may wait.
Step = tuple[Op, Callable[..., Any], bool, bool]


def argument_arrays(function: Function, numbers: Sequence[Any]) -> list[Array]:
    return [from_python(number, parameter.type) for number, parameter in zip(numbers, function.parameters)]


@lru_cache(maxsize=64)
def _steering(loop: Op) -> list[int]:
    """Which of a `while` loop's carried values bear on what its next iteration does. A mere count of the iterations
    does not."""
    (test, body), needed = loop.regions, set[Value]()
    inside = [op for region in loop.regions for op in region.walk()]
    work = [*test.yields, *(v for op in inside if op.definition.effect is not Effect.NONE for v in op.operands)]
    work += [value for op in inside for region in op.regions for value in region.yields]
    following = {arg: value for region in loop.regions for arg, value in zip(region.args, body.yields)}
    while work:
        if (value := work.pop()) not in needed:
            needed.add(value)
            if value in following:
                work.append(following[value])
            elif value.op:
                work += value.op.operands
    return [n for n, args in enumerate(zip(test.args, body.args)) if needed.intersection(args)]


class Evaluator:
    """One thread of control. The method `do_<name>` (dots become underscores) runs an operation; where there is none,
    the operation's own NumPy meaning does. A method that may wait is a generator."""

    def __init__(self, memory: Memory, grid: Grid, program: Grid, plans: dict[Block, list[Step]]) -> None:
        self.memory, self.grid, self.program, self.plans = memory, grid, program, plans
        self.values: dict[Value, Array] = {}

    def step(self, op: Op) -> Step:
        method = getattr(type(self), f"do_{op.name.replace('.', '_')}", None)
        if method is not None:
            return op, method, True, inspect.isgeneratorfunction(method)
        if op.definition.evaluate is None:
            raise NotImplementedError(f"{type(self).__name__} cannot run {op.name}")
        return op, op.definition.evaluate, False, False

    def plan(self, block: Block) -> list[Step]:
        return [self.step(op) for op in block.ops]

    def compute(self, op: Op, operands: Sequence[Array]) -> Array:
        """One operation that does not wait."""
        _, function, is_method, _ = self.step(op)
        return function(self, op, *operands) if is_method else function(op, *operands)

    def run(self, block: Block, args: Sequence[Array]) -> Thread:
        values, value_of = self.values, self.values.__getitem__
        values.update(zip(block.args, args))
        if block not in self.plans:
            self.plans[block] = self.plan(block)
        for op, function, is_method, waits in self.plans[block]:
            operands = map(value_of, op.operands)
            result = function(self, op, *operands) if is_method else function(op, *operands)
            if waits:
                result = yield from result
            if isinstance(result, (tuple, list)):
                values.update(zip(op.results, result))
            elif op.results:
                values[op.results[0]] = result
        return [values[value] for value in block.yields]

    def uniform(self, op: Op, array: Array) -> Any:
        """The Python value of a scalar that steers control flow."""
        return array.item()

    def scalar(self, value: int, dtype: Any) -> Array:
        return np.asarray(value, dtype)

    def do_program_id(self, op: Op) -> Array:
        return self.scalar(self.program[op.attrs["axis"]], "i4")

    def do_num_programs(self, op: Op) -> Array:
        return self.scalar(self.grid[op.attrs["axis"]], "i4")

    def do_clock(self, op: Op) -> Array:
        return self.scalar(time.monotonic_ns(), "u8")

    def do_assert(self, op: Op, holds: Array) -> None:
        if not holds.all():
            raise ExecutionError(f"assertion failed in program {self.program}: {op.attrs['message']}", op.location)

    def do_inline_asm(self, op: Op, *operands: Array) -> None:
        message = "inline assembly runs only on real hardware of its own kind, not in the interpreter or a simulator"
        raise CompilationError(message, op.location)

    def do_if(self, op: Op, condition: Array) -> Thread:
        return (yield from self.run(op.regions[0 if self.uniform(op, condition) else 1], ()))

    def do_for(self, op: Op, iterations: Array, *initial: Array) -> Thread:
        carried = list(initial)
        for index in range(self.uniform(op, iterations)):
            carried = yield from self.run(op.body, [self.scalar(index, iterations.dtype), *carried])
        return carried

    def do_while(self, op: Op, *initial: Array) -> Thread:
        (test, body), carried = op.regions, list(initial)
        steering = _steering(op)
        while True:
            before, version = carried, self.memory.version
            (condition,) = yield from self.run(test, carried)
            if not self.uniform(op, condition):
                return carried
            carried = yield from self.run(body, carried)
            unchanged = all(before[n].tobytes() == carried[n].tobytes() for n in steering)
            yield from self.end_of_iteration(op, unchanged, version)

    def end_of_iteration(self, op: Op, unchanged: bool, version: int) -> Thread:
        """An iteration that changed nothing will repeat until another program writes, or until its time is up."""
        memory, is_timed = self.memory, unchanged and any(inner.name == "clock" for inner in op.walk())
        yield Wait(lambda: memory.version != version, self.spinning(), op.location, is_timed) if unchanged else None

    def spinning(self) -> str:
        return f"program {self.program} spins on memory"
