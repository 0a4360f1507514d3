"""Steps through IR on NumPy arrays. Subclasses say what the operations that need a machine do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir import Block, Op, Value
from ..ir.numbers import Array
from .memory import Memory
from .scheduler import Thread, Wait

Grid = tuple[int, int, int]
_Step = tuple[Op, Callable[..., Any], bool, bool]


class Evaluator:
    """One thread of control. The method `do_<name>` (dots become underscores) runs an operation; where there is none,
    the operation's own NumPy meaning does. A method that may wait is a generator."""

    def __init__(self, memory: Memory, grid: Grid, program: Grid, plans: dict[Block, list[_Step]]) -> None:
        self.memory, self.grid, self.program, self.plans = memory, grid, program, plans
        self.values: dict[Value, Array] = {}

    def _step(self, op: Op) -> _Step:
        method = getattr(type(self), f"do_{op.name.replace('.', '_')}", None)
        if method is None and op.definition.evaluate is None:
            raise NotImplementedError(f"{type(self).__name__} cannot run {op.name}")
        return op, method or op.definition.evaluate, method is not None, inspect.isgeneratorfunction(method)  # type: ignore[return-value]

    def run(self, block: Block, args: Sequence[Array]) -> Thread:
        values = self.values
        values.update(zip(block.args, args))
        if block not in self.plans:
            self.plans[block] = [self._step(op) for op in block.ops]
        for op, function, is_method, waits in self.plans[block]:
            operands = [values[value] for value in op.operands]
            result = function(self, op, *operands) if is_method else function(op, *operands)
            if waits:
                result = yield from result
            if isinstance(result, tuple | list):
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

    def do_if(self, op: Op, condition: Array) -> Thread:
        return (yield from self.run(op.regions[0 if self.uniform(op, condition) else 1], ()))

    def do_for(self, op: Op, trips: Array, *initial: Array) -> Thread:
        carried = list(initial)
        for index in range(self.uniform(op, trips)):
            carried = yield from self.run(op.regions[0], [self.scalar(index, trips.dtype), *carried])
        return carried

    def do_while(self, op: Op, *initial: Array) -> Thread:
        (test, body), carried = op.regions, list(initial)
        while True:
            before, version = carried, self.memory.version
            (condition,) = yield from self.run(test, carried)
            if not self.uniform(op, condition):
                return carried
            carried = yield from self.run(body, carried)
            unchanged = all(old.tobytes() == new.tobytes() for old, new in zip(before, carried))
            yield from self.end_of_trip(op, unchanged, version)

    def end_of_trip(self, op: Op, unchanged: bool, version: int) -> Thread:
        """A trip that changed nothing will repeat until another program writes."""
        memory = self.memory
        yield Wait(lambda: memory.version != version, "a loop spins on memory", op.location) if unchanged else None
