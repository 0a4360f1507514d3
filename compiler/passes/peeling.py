"""Peels the iterations that are special off an innermost loop, and unrolls any loop that asks for it.

The first iteration is peeled where the body asks whether it is the first:

    for i in range(n):                   if 0 < n:
        if i == 0: begin()       →           begin()
        else: go_on(i)                       for i in range(n - 1): go_on(i + 1)

The masked iterations at the end are peeled where the masks are much of the work:

    for i in range(n):                   for i in range(whole): use(x)
        use(where(i * 64 + r < m, x))  →  for i in range(whole, n): use(where(i * 64 + r < m, x))

Masks wait until the loop is scheduled, so that both loops share one pipeline. Nothing that has a ring is peeled: its
slots are given back after the readers that they had, and peeling changes those. analysis/index/iterations.py says what
each assumes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from ..analysis.index.iterations import LeadingIterations, first_iteration_only
from ..analysis.sources import SHAPE_CHANGES, is_arithmetic, sources
from ..frontend.kernel import MAX_STEPS
from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.remarks import because
from ..schedule.addressing import inner_loops
from ..schedule.operands import bytes_of, dots_fed_by
from .loads.remarks import explain_lost_loads
from .simplify import simplify_if_changed

_MOST_OPERATIONS = MAX_STEPS // 2  # the front end's limit on a kernel that has been unrolled
_MOST_OPERAND_BYTES = 32 << 10  # of an iteration; a third of the least shared memory that has producers
_FEWEST_ITERATIONS = 16  # with fewer, a second loop costs about what the masks do


def _is_innermost(loop: Op) -> bool:
    return loop.name == "for" and not inner_loops(loop) and not {"rolled", "over_programs"}.intersection(loop.attrs)


class Peeler(Rewriter):
    """`choose` builds what stands for a loop, by one of the methods below, or gives None to leave it."""

    def __init__(self, function: Function, choose: Callable[[Peeler, Op], Sequence[Value] | None]) -> None:
        super().__init__(function)
        self.choose = choose
        self.decided: dict[Value, object] = {}
        self.room = _MOST_OPERATIONS - sum(1 for _ in function.body.walk())

    def changed(self) -> Function:
        """Most functions stay as they are, which a trial of each loop shows sooner than a copy would."""
        loops = (op for op in self.function.body.walk() if op.is_loop)
        if all(self.choose(self, loop) is None for loop in loops):
            return self.function
        return Peeler(self.function, self.choose).run()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.results and op.results[0] in self.decided:
            return [self.constant(self.decided[op.result], op.result.type)]
        results = self.choose(self, op) if op.is_loop else None
        return self.copy(op) if results is None else results

    def _iteration(self, loop: Op, args: Sequence[Value], decided: Mapping[Value, object]) -> list[Value]:
        outer, self.decided = self.decided, {**self.decided, **decided}
        args = [
            self.constant(decided[old], old.type) if old in decided else new for old, new in zip(loop.body.args, args)
        ]
        results, self.decided, self.location = self.inline(loop.body, args), outer, loop.location
        return results

    def _loop_from(
        self, loop: Op, first: Value | int, count: Value, initial: Sequence[Value], decided: Mapping[Value, object]
    ) -> list[Value]:
        def iteration(index: Value, *carried: Value) -> list[Value]:
            return self._iteration(loop, [self.add(index, first), *carried], decided)

        return self.loop(count, initial, iteration, **{name: v for name, v in loop.attrs.items() if name != "unroll"})

    def first_peeled(self, loop: Op) -> Sequence[Value] | None:
        special = first_iteration_only(loop) if self.function.allows("loop-peeling") else {}
        count, *initial = self.mapped(loop.operands)

        def run() -> list[Value]:
            first, later = ({value: pair[side] for value, pair in special.items()} for side in (0, 1))
            started = self._iteration(loop, [self.constant(0, count.type), *initial], first)
            return self._loop_from(loop, 1, self.sub(count, 1), started, later)

        if not special or not _first_is_worth_peeling(loop, special):
            return None
        self.function.remark("pipeline", "its first iteration is peeled", loop.location)
        return self.branch(self.lt(0, count), run, lambda: initial)

    def last_peeled(self, loop: Op, tests: Sequence[Op]) -> Sequence[Value] | None:
        """The `tests` hold in every iteration but the last."""
        if not tests:
            return None
        self.function.remark("access", "the loop's last iteration is peeled, so the others need no mask", loop.location)
        count, *initial = self.mapped(loop.operands)

        def run() -> list[Value]:
            last = self.sub(count, 1)
            done = self._loop_from(loop, 0, last, initial, {test.result: True for test in tests})
            return self._iteration(loop, [last, *done], {})

        return self.branch(self.lt(0, count), run, lambda: initial)

    def masks_peeled(self, loop: Op) -> Sequence[Value] | None:
        leading = LeadingIterations(loop) if self.function.allows("mask-peeling") else None
        if not leading or not _masks_are_costly(loop, list(leading.tests)):
            return None
        self.function.remark("pipeline", "the iterations that need no masks run without them", loop.location)
        (count, *initial), whole = self.mapped(loop.operands), leading.count(self, self.mapping)
        done = self._loop_from(loop, 0, whole, initial, {test.result: True for test in leading.tests})
        return self._loop_from(loop, whole, self.sub(count, whole), done, {})

    def unrolled(self, loop: Op) -> Sequence[Value] | None:
        """Whole groups of iterations, and then a loop over the rest."""
        factor, size = loop.attrs.get("unroll", 1), sum(1 for _ in loop.body.walk())
        if factor < 2 or not self.function.allows("loop-unrolling"):
            return None
        if loop.name == "while" or factor * size > self.room:
            cause = "it may leave early" if loop.name == "while" else f"the kernel would pass {MAX_STEPS} steps"
            self.function.remark("pipeline", because("not unrolled", cause), loop.location)
            return None
        self.room -= factor * size
        self.function.remark("pipeline", f"unrolled {factor} times", loop.location)
        count, *initial = self.mapped(loop.operands)
        count = self.max(count, 0)
        groups = self.quot(count, factor)

        def group(index: Value, *carried: Value) -> Sequence[Value]:
            for step in range(factor):
                carried = (*self._iteration(loop, [self.add(self.mul(index, factor), step), *carried], {}),)
            return carried

        attrs = {name: value for name, value in loop.attrs.items() if name != "unroll"}
        done = self.loop(groups, initial, group, **attrs)
        # So few iterations are not worth stages, but those of their inner loops are.
        rest = Op("for", loop.operands, attrs | ({"num_stages": 1} if _is_innermost(loop) else {}), loop.regions)
        rest.location = loop.location
        return self._loop_from(rest, self.mul(groups, factor), self.rem(count, factor), done, {})


def _masks_are_costly(loop: Op, tests: Sequence[Op]) -> bool:
    """A mask on an access costs one comparison for a whole vector, but a `where` costs an instruction for each element,
    and a branch keeps iterations apart. Beside dots none of it counts: mask_elision.py tests those masks as it runs."""
    ops, masks = list(loop.body.walk()), {test.result for test in tests}
    is_short = loop.iterations.constant is not None and loop.iterations.constant < _FEWEST_ITERATIONS
    if is_short or any(op.name == "dot" or "ring" in op.attrs for op in ops):
        return False
    for op in ops:
        if op.name in ("and", *SHAPE_CHANGES) and masks.intersection(op.operands):
            masks.add(op.result)
    steered = [op for op in ops if op.name == "if" or op.name == "select" and op.result.shape]
    return any(test.result.shape for test in tests) and any(op.operands[0] in masks for op in steered)


def _first_is_worth_peeling(loop: Op, special: Container[Value]) -> bool:
    """Beside dots a test costs nothing that shows, unless it has one in its branches: that dot overlaps no other.
    The peeled iteration's operands need shared memory of their own, which large ones would take from the loop's."""
    if not any(op.name == "dot" for op in loop.walk()):
        return True
    users = loop.body.users()
    if bytes_of([op for op in loop.walk() if dots_fed_by(op, users)]) > _MOST_OPERAND_BYTES:
        return False
    branches = (op for op in loop.body.walk() if op.name == "if")
    decided = (op for op in branches if any(value in special for value in _tested(op.condition)))
    return any(inner.name == "dot" for op in decided for inner in op.walk())


def _tested(condition: Value) -> list[Value]:
    return [condition, *(value for op in sources([condition], is_arithmetic) for value in op.operands)]


def _before_scheduling(peeler: Peeler, loop: Op) -> Sequence[Value] | None:
    if (results := peeler.unrolled(loop)) is not None:
        return results
    return peeler.first_peeled(loop) if _is_innermost(loop) else None


@compiler_pass
def peel_and_unroll(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    return Peeler(function, _before_scheduling).changed()


@compiler_pass
def peel_scheduled(function: Function) -> Function:
    """Takes simplified IR whose loads have been scheduled, and gives it simplified."""
    peeler = Peeler(function, lambda peeler, loop: peeler.masks_peeled(loop) if _is_innermost(loop) else None)
    peeled = simplify_if_changed(function, peeler.changed())
    explain_lost_loads(function, peeled)
    return peeled
