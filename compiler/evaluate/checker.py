"""The interpreter that finds a kernel author's mistakes, and says where in the source and in which element they are.

It runs the front end's block IR, which still has the author's hints and tiles. A simulator, whose lane IR has neither,
is preceded by a dry run here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..analysis.alias import UNKNOWN, AliasAnalysis, Roots
from ..ir import Block, CompilationError, ExecutionError, Function, Op
from ..ir.effects import ACCESSES
from ..ir.numbers import Array, to_python
from .checks import current_checks
from .collisions import colliding_elements
from .evaluator import Grid, Step, argument_arrays
from .interpreter import Interpreter, programs_of
from .memory import Memory
from .overflow import OverflowTrail, address_arithmetic
from .promises import broken_promise, hints_on_every_element
from .races import RaceDetector
from .reach import Argument
from .scheduler import Thread, run_programs

_ANALYSES: WeakKeyDictionary[Function, tuple[dict[Op, Roots], set[Op], set[Op]]] = WeakKeyDictionary()


class CheckedLaunch:
    """What the programs of one launch share."""

    def __init__(self, function: Function, grid: Grid, numbers: Sequence[Any], memory: Memory) -> None:
        self.function, self.grid, self.numbers, self.memory = function, grid, numbers, memory
        self.checks = current_checks()
        self.plans: dict[Block, list[Step]] = {}
        if function not in _ANALYSES:
            analysis = AliasAnalysis(function)
            roots = {op: analysis.arguments(op.pointer) for op in function.body.walk() if op.name in ACCESSES}
            _ANALYSES[function] = roots, address_arithmetic(function), hints_on_every_element(function)
        self.roots, self.followed, self.on_every_element = _ANALYSES[function]
        self.races = RaceDetector(grid) if self.checks.races else None
        self.arguments = {
            n: Argument.of(parameter.name, buffer, memory.buffers, self.checks.views)
            for n, parameter in enumerate(function.parameters)
            if parameter.type.is_ptr()
            for buffer in memory.buffers
            if buffer.name in (parameter.name, parameter.name.partition(".")[0]) and buffer.tensor.address == numbers[n]
        }

    def sources(self, op: Op) -> list[Argument]:
        """The arguments that an access's pointers come from; none, if they may come from anywhere."""
        roots = self.roots[op]
        known = UNKNOWN not in roots and all(root in self.arguments for root in roots)
        return [self.arguments[root] for root in sorted(roots)] if known else []

    def place(self, op: Op, address: int) -> str:
        """An address in the author's terms."""
        here = np.array([address], "u8")
        near = self.sources(op) or [a for a in self.arguments.values() if a.tensor.holds(here, 1)[0]]
        if not near:
            return f"address {address:#x}"
        nearest = min(near, key=lambda a: (not a.tensor.holds(here, 1)[0], abs(address - a.tensor.address)))
        return nearest.element(address)

    def run(self, checker: type[Checker]) -> None:
        args = argument_arrays(self.function, self.numbers)
        run_programs([checker(self, program).main(args)] for program in programs_of(self.grid))


def _first(wrong: Array) -> tuple[int, ...]:
    return tuple(int(n) for n in np.unravel_index(np.argmax(wrong), np.shape(wrong)))


class Checker(Interpreter):
    def __init__(self, launch: CheckedLaunch, program: Grid) -> None:
        super().__init__(launch.memory, launch.grid, program, launch.plans)
        self.launch, self.trail = launch, OverflowTrail()
        self.last_read: tuple[Op, Array] | None = None

    def main(self, args: Sequence[Array]) -> Thread:
        yield from self.run(self.launch.function.body, args)
        if self.launch.races:
            self.launch.races.retire(self.program)

    def step(self, op: Op) -> Step:
        if self.launch.checks.overflow and op in self.launch.followed:
            return op, Checker._follow, True, False
        return super().step(op)

    def _follow(self, op: Op, *operands: Array) -> Array:
        return self.trail.evaluate(op, operands)

    def _where(self, index: tuple[int, ...]) -> str:
        return f"in program {self.program}" + (f", at index {list(index)} of the tile" if index else "")

    def _fault(self, op: Op, pointer: Array, index: tuple[int, ...], kind: str, detail: str) -> ExecutionError:
        place = self.launch.place(op, int(pointer[index]))
        return ExecutionError(f"{kind} {self._where(index)}: the {op.name} reaches {place}, {detail}", op.location)

    def _check(self, op: Op, pointer: Array, mask: Array) -> None:
        size, live = op.pointer.dtype.element_ty.itemsize, np.asarray(pointer)[mask]
        if not live.size:
            return
        if (overflow := self.trail.of(pointer)) and (wrong := mask & (overflow.exact != pointer)).any():
            index, origin = _first(wrong), overflow.origin
            detail = (
                f"not {self.launch.place(op, int(overflow.exact[index]))}, because the 32-bit `{origin.name}` at "
                f"{origin.location} overflowed; convert one of its operands with .to(tl.int64)"
            )
            raise self._fault(op, pointer, index, "offset overflow", detail)
        if int(np.bitwise_or.reduce(live)) % size:
            index = _first(mask & (pointer % np.uint64(size) != 0))
            raise self._fault(op, pointer, index, "misaligned access", f"at an address that is no multiple of {size}")
        if not (inside := self._inside(op, live, size)).all():
            index = _first(mask & (pointer == live[~inside][0]))
            sources = [f"`{source.name}` has {source.tensor}" for source in self.launch.sources(op)]
            detail = f"outside the tensor ({'; '.join(sources)})" if sources else "which is outside every tensor"
            if any(source.storage.holds(live[~inside], size).all() for source in self.launch.sources(op)):
                detail += ", though inside its storage; if that is meant, use tw.checking(views=False)"
            raise self._fault(op, pointer, index, "out-of-bounds access", detail)
        if self.launch.races and (race := self.launch.races.access(op, self.program, live, size)):
            address, other = race
            detail = f"and no atomic orders it after program {other.program}'s {other.op.name} at {other.op.location}"
            raise self._fault(op, pointer, _first(mask & (pointer == np.uint64(address))), "race", detail)
        if op.name != "store":
            self.last_read = op, live

    def _inside(self, op: Op, addresses: Array, size: int) -> Array:
        sources = self.launch.sources(op)
        if not sources:
            return self.memory.reaches(addresses, size)
        return reduce(np.logical_or, (source.reaches(addresses, size) for source in sources))

    def do_load(self, op: Op, pointer: Array, mask: Array, other: Array) -> Array:
        self._check(op, pointer, mask)
        return super().do_load(op, pointer, mask, other)

    def do_store(self, op: Op, pointer: Array, mask: Array, value: Array) -> None:
        self._check(op, pointer, mask)
        if self.launch.checks.collisions and (pair := colliding_elements(pointer, mask, value, op.value.dtype)):
            raise self._collision(op, pointer, value, pair)
        super().do_store(op, pointer, mask, value)

    def _collision(self, op: Op, pointer: Array, value: Array, pair: tuple[int, int]) -> ExecutionError:
        first, second = (tuple(map(int, np.unravel_index(position, pointer.shape))) for position in pair)
        one, other = (to_python(value[index], op.value.dtype) for index in (first, second))
        message = (
            f"colliding store in program {self.program}: indices {list(first)} and {list(second)} of the tile write "
            f"{one} and {other} to {self.launch.place(op, int(pointer[first]))}, and either may remain. Mask one off, "
            "or use an atomic; if either will do, use tw.checking(collisions=False)"
        )
        return ExecutionError(message, op.location)

    def do_atomic(self, op: Op, *operands: Array) -> Array:
        self._check(op, *operands[:2])
        return super().do_atomic(op, *operands)

    do_atomic_cas = do_atomic

    def do_hint(self, op: Op, value: Array) -> Array:
        if self.launch.checks.hints and (broken := broken_promise(op, value, op in self.launch.on_every_element)):
            index = _first(broken[0])
            found = f"{int(value[index]):#x}" if op.result.dtype.is_ptr() else value[index]
            message = f"false hint {self._where(index)}: {broken[1]}, but the value is {found}{self._made_from(op)}"
            raise ExecutionError(message, op.location)
        return value

    def _made_from(self, op: Op) -> str:
        """The arguments on which a hinted value depends."""
        work, seen, function = list(op.operands), set(op.operands), self.launch.function
        while work:
            if maker := work.pop().op:
                work += [value for value in maker.operands if value not in seen]
                seen.update(maker.operands)
        names = [f"`{p.name}`" for p, arg in zip(function.parameters, function.body.args) if arg in seen]
        return f" (it comes from {', '.join(names)})" if names else ""

    def spinning(self) -> str:
        if self.last_read is None:
            return super().spinning()
        op, addresses = self.last_read
        return f"program {self.program} spins on {self.launch.place(op, int(addresses[0]))}"


class _DryRunChecker(Checker):
    def do_print(self, op: Op, *tiles: Array) -> None:
        pass

    def do_assert(self, op: Op, holds: Array) -> None:
        if not holds.all():
            raise _LeftToTheSimulator


class _LeftToTheSimulator(Exception):
    """The launch stops here, and the simulator prints what comes before."""


def check(function: Function, grid: Grid, arguments: Sequence[Any], memory: Memory) -> None:
    """Interpret a launch, with the checks."""
    CheckedLaunch(function, grid, arguments, memory).run(Checker)


def dry_run(function: Function, grid: Grid, arguments: Sequence[Any], memory: Memory) -> None:
    """Make the checks, and leave memory as it was."""
    with memory.undone(), contextlib.suppress(_LeftToTheSimulator, CompilationError):
        CheckedLaunch(function, grid, arguments, memory).run(_DryRunChecker)
