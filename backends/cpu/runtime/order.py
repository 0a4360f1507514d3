"""The order in which the programs of a grid run. It is x first, unless another is faster and none could tell.

The language promises no order. Kernels that print, assert, wait or signal keep the plain one all the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ....compiler.analysis.sources import sources
from ....compiler.ir import Function, Value
from ....compiler.llvm.writer import Typed
from ..codegen.writer import ZERO, Variable, VectorWriter, i64
from ..transforms.merging import Merge
from .job import signals

_BAND = 8  # programs


@dataclass(frozen=True)
class Order:
    inner: int = 0  # the axis along which one program follows another
    band: int | None = None  # how far they go along it before they turn to the next
    together: int = 1  # how many of them may run as one


def _axes(values: Sequence[Value]) -> set[int]:
    return {op.attrs["axis"] for op in sources(values, lambda op: True) if op.name == "program_id"}


def choose_order(function: Function, merge: Merge) -> Order:
    if merge.most > 1:
        return Order(merge.axis, together=merge.most)
    ops = list(function.body.walk())
    if any(op.name in ("print", "assert", "while") or signals(op) for op in ops):
        return Order()
    # Where one operand of a dot goes with x and another with y, bands keep both in the cache.
    kept = [_axes(op.operands) for op in ops if op.name == "keep"]
    if any(0 in one - other and 1 in other - one for one in kept for other in kept) and function.allows(
        "grid-blocking"
    ):
        return Order(band=_BAND)
    return Order()


def _divided(w: VectorWriter, number: Typed, size: Typed) -> tuple[Typed, Typed]:
    quotient = w.choose(w.test("ult", number, size), "i64", lambda: ZERO, lambda: w.binary("udiv", number, size))
    return quotient, w.binary("sub", number, w.mul(quotient, size))


@contextmanager
def each_program(
    w: VectorWriter, order: Order, grid: Sequence[Typed], first: Typed, stop: Typed
) -> Iterator[tuple[list[Typed], Variable]]:
    """A loop over the places in the grid of a range of programs, with how many run as one from there."""
    width, height = grid[order.inner], grid[int(order.inner == 0)]
    cursor = w.variable(first)
    with w.repeat(lambda: w.test("slt", w.get(cursor), stop)):
        number, left = w.get(cursor), ZERO
        z, rest = _divided(w, number, w.mul(width, height))
        if order.band:
            band, rest = _divided(w, rest, w.mul(height, order.band))
            left = w.mul(band, order.band)
            width = w.least(w.binary("sub", width, left), i64(order.band))
        outer, start = _divided(w, rest, width)
        count = w.least(w.binary("sub", width, start), w.binary("sub", stop, number))
        w.set(cursor, w.add(number, count))
        inner = w.variable(w.add(left, start))
        end = w.add(w.get(inner), count)
        with w.repeat(lambda: w.test("slt", w.get(inner), end)):
            place = [outer, z]
            place.insert(order.inner, w.get(inner))
            together = w.variable(w.least(w.binary("sub", end, w.get(inner)), i64(order.together)))
            yield place, together
            w.set(inner, w.add(w.get(inner), w.get(together)))
