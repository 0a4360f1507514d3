"""Which programs a workgroup runs, and when. Programs are unordered, so the compiler may choose unless they talk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..analysis.sources import sources
from ..ir import Builder, Function, Op, Parameter, Value
from ..ir.types import int1, int32
from .dead_code import needed_for

Grid = dict[tuple[str, int], Value]  # what each `program_id` and `num_programs` becomes, by name and axis


def _trend(count: Value, axis: int) -> int:
    """A guess at whether a count grows (1) or shrinks (-1) with the program's number."""
    trend: dict[Value, int] = {}
    for op in sources([count], lambda op: not op.regions):
        trends = [trend.get(operand, 0) for operand in op.operands[op.name == "select" :]]
        if op.name == "program_id":
            trends = [int(op.attrs["axis"] == axis)]
        elif op.name == "sub":
            trends[1] = -trends[1]
        trend.update(dict.fromkeys(op.results, next(filter(None, trends), 0)))
    return trend.get(count, 0)


def may_talk(op: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether, by this operation, one program could notice when another runs."""
    if op.name in ("atomic", "atomic_cas"):
        return bool(users[op.result])
    return op.name in ("print", "while") or bool(op.attrs.get("volatile"))


def deals_out_tiles(function: Function) -> bool:
    """Whether the kernel is persistent as written: each program loops over its share of the results. Its grid then has
    about one program for each multiprocessor."""
    loops = [op for op in function.body.ops if op.name == "for" and any(i.name == "store" for i in op.walk())]
    return any(op.name == "program_id" for op in sources([loop.operands[0] for loop in loops], lambda op: True))


class ProgramOrder:
    """Programs that all do the same amount of work become *persistent*: as many workgroups as fit at once each loop
    over a share of them, and the real grid arrives in three more arguments. Otherwise the hardware deals them out, and
    is given the longest first."""

    def __init__(self, function: Function, in_step: int = 1, together: int = 1) -> None:
        """Each `in_step` persistent workgroups run equally many iterations, if need be with an unreal program.
        Or each `together` of them run the same programs."""
        self.in_step, self.together = in_step, together
        self.most_programs = function.most_programs
        ops, users = list(function.body.walk()), function.body.users()
        independent = not any(may_talk(op, users) for op in ops)
        iterations = [op.operands[0] for op in ops if op.name == "for"]
        inputs = {op.name for count in iterations for op in self._sources(count, function)}
        self.persistent = independent and not inputs & {"program_id", "load"} and function.allows("persistent-programs")
        uneven = independent and "num_programs" not in inputs and function.allows("longest-first")
        self.reversed = [uneven and sum(_trend(count, axis) for count in iterations) > 0 for axis in range(3)]
        names = [f"grid.{axis}" for axis in "xyz"] if self.persistent else []
        self.extra_parameters = [Parameter(name, int32, 1, True, self.most_programs) for name in names]
        self.extra_arguments = [Value(int32) for _ in names]

    @staticmethod
    def _sources(value: Value, function: Function) -> list[Op]:
        return [item for item in needed_for(function.body, [value], control=False) if isinstance(item, Op)]

    def for_each_program(self, b: Builder, body: Callable[[Grid, Value], None], partner: Value | None = None) -> None:
        """`body` takes the program's place in the grid, and whether it is a real one. Where `partner` is 1, it gets
        those of the other workgroup of a pair."""

        def own(name: str, axis: int) -> Value:
            return b.op(name, axis=axis)

        def run(ids: list[Value], sizes: list[Value], real: Value) -> None:
            names = {"program_id": ids, "num_programs": sizes}
            body({(name, axis): values[axis] for name, values in names.items() for axis in range(3)}, real)

        real = b.constant(True, int1)
        if not self.persistent:
            ids, sizes = ([own(name, axis) for axis in range(3)] for name in ("program_id", "num_programs"))
            backwards = [b.max(b.sub(b.sub(size, 1), number), 0) for number, size in zip(ids, sizes)]
            return run([pair[flip] for *pair, flip in zip(ids, backwards, self.reversed)], sizes, real)
        (x, y, z), first, step = self.extra_arguments, own("program_id", 0), own("num_programs", 0)
        if self.together > 1:
            first, step = b.quot(first, self.together), b.max(b.quot(step, self.together), 1)
        last = b.sub(b.mul(b.mul(x, y), z), 1)

        def iteration(index: Value) -> None:
            number, exists = b.add(b.xor(first, partner or 0), b.mul(index, step)), real
            if self.in_step > 1:
                number, exists = b.max(b.min(number, last), 0), b.le(number, last)
            ids = b.rem(number, x), b.rem(b.quot(number, x), y), b.quot(b.quot(number, x), y)
            run([b.bounded(own, 0, self.most_programs - 1) for own in ids], [x, y, z], exists)

        b.loop(b.add(b.quot(b.sub(last, b.and_(first, -self.in_step)), step), 1), [], iteration, over_programs=True)
