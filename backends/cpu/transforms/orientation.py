"""Rewrites of block IR that put it in the form which the CPU's loops want.

None changes a value. A transposed store visits its elements in another order, which shows only where one store writes
different values to one address: as on a GPU, any one of them may stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.index.steps import Step, Steps
from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.types import Type, float32
from ....compiler.passes.narrow_floats import is_narrow
from ..analysis.indexing import row_axis


class _Plainer(Rewriter):
    def run(self) -> Function:
        body = self.function.body

        def build(*args: Value) -> list[Value]:
            return self.inline(body, [self.cast(new, old.dtype) for new, old in zip(args, body.args)])

        parameters = [replace(p, type=float32) if is_narrow(p.type) else p for p in self.function.parameters]
        return replace(self.function, parameters=parameters, body=self.region([p.type for p in parameters], build))

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("hint", "bounded"):
            return [self[op.operands[0]]]
        return self.copy(op)


@compiler_pass
def drop_hints(function: Function) -> Function:
    """The loops test at run time what hints promise. This also passes narrow float arguments as fp32.

        load(hint(p, divisibility=16))   →   load(p)

    `bounded` goes too.
    """
    return _Plainer(function).run()


class _Orienter(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.steps = Steps(IndexAnalysis(function))

    def _contiguous_axis(self, pointer: Value) -> int:
        def merit(axis: int) -> tuple[bool, bool]:
            step = self.steps.along(pointer, axis) or Step(0)
            return step.amount == 1 and not step.guessed, axis == row_axis(pointer.shape)

        return max(range(len(pointer.shape)), key=merit)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "dot":
            a, b, c = self.mapped(op.operands)
            return self.copy(op, [self._widened(a, c.dtype), self._widened(b, c.dtype), c])
        shape = op.operands[0].shape if op.name in ("load", "store") else ()
        shape = shape if self.function.allows("loop-interchange") else ()
        if len(shape) < 2 or (axis := self._contiguous_axis(op.operands[0])) == row_axis(shape):
            return self.copy(op)
        order = list(range(len(shape)))
        order[axis], order[-1] = order[-1], axis
        results = self.copy(op, [self._permuted(value, tuple(order)) for value in op.operands])
        return [self.op("permute", result, order=tuple(order)) for result in results]

    def _permuted(self, value: Value, order: tuple[int, ...]) -> Value:
        """Of an old value. The parts of a mask stay apart, for the loops to see."""
        if value in self.steps.indices and value.dtype.is_bool() and (both := value.made_by("and")):
            return self.and_(*(self._permuted(part, order) for part in both.operands))
        return self.op("permute", self[value], order=order)

    def _widened(self, value: Value, dtype: Type) -> Value:
        if view := value.made_by("permute"):
            return self.op("permute", self.cast(view.operands[0], dtype), **view.attrs)
        return self.cast(value, dtype)


@compiler_pass
def orient(function: Function) -> Function:
    """Makes every load and store contiguous along its rows, by transposing around those that are not, and gives each
    `dot` operands of its accumulator's type.

        load(p + rows + columns * pitch)   →   load((p + rows + columns * pitch).T).T
    """
    return _Orienter(function).run()
