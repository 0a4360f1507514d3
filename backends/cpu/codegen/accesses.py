"""Stores, and the accesses that go one element at a time: scalars, volatile loads and atomics.

A store may run interleaved with its loads only if a test at run time finds their bytes apart (address_ranges.py), or
finds that each element replaces its own input. The second test relies on unlimited steps, so an offset that may repeat
by wrapping on purpose never passes it. Atomics and volatile loads go in the order of the tile's elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....compiler.ir import Builder, Function, Op, Parameter, Value
from ....compiler.ir.types import DType
from ....compiler.llvm.writer import Typed
from ....compiler.passes.narrow_floats import is_narrow, widen_narrow_floats
from ..analysis.indexing import At
from ..analysis.trimming import Bound
from .address_ranges import are_apart
from .elements import Elements
from .sweep import Sweep
from .writer import FALSE, TRUE, VectorWriter, i64

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def store(elements: Elements, op: Op, non_temporal: Typed, trim: Bound | None) -> None:
    """A store of a tile. It does the loads that feed it as it goes, unless it would overwrite what they have yet to
    read: then the values wait in scratch until all are known.

    If `non_temporal` is true, whole cache lines are written past the cache."""
    w, value = elements.w, op.operands[2]
    sweep = Sweep(elements, value.shape, [value], op, non_temporal=non_temporal, trim=trim)
    written = op.operands[0]
    apart = [are_apart(elements, written, load.operands[0]) for load in sweep.loads]
    sweep.may_repeat = w.all_of(apart)
    if not sweep.loads:
        sweep.everywhere(lambda at: elements.store(op, at, elements.of(value, at)))
        return
    safe = w.all_of(
        [_cannot_disturb(sweep, written, load.operands[0], known) for load, known in zip(sweep.loads, apart)]
    )
    waiting = elements.scratch.take(value.type)

    def body(at: At) -> None:
        if elements.mask(op, at) is not False:
            computed = elements.of(value, at)
            w.branch(
                w.expect(safe, TRUE), lambda: elements.store(op, at, computed), lambda: waiting.write(w, at, computed)
            )

    def from_scratch() -> None:
        Sweep(elements, value.shape, (), op, trim=trim).everywhere(
            lambda at: elements.store(op, at, waiting.read(w, at))
        )

    sweep.everywhere(body)
    w.branch(w.negate(safe), from_scratch)
    elements.scratch.free(waiting)


def _cannot_disturb(sweep: Sweep, written: Value, read: Value, apart: Typed) -> Typed:
    elements, w = sweep.elements, sweep.w
    step, other = (elements.plan.steps.along(pointer, sweep.axis) for pointer in (written, read))
    itemsize = written.dtype.element_ty.itemsize
    if not step or not other or step.limited or other.limited:
        return apart
    if step.amount != other.amount or not step.amount or itemsize != read.dtype.element_ty.itemsize:
        return apart

    def is_in_place() -> Typed:
        """Whether each element replaces its own input, and no other's: every row lies beyond the one before."""
        holds, floor = w.variable(TRUE), w.variable(i64(-(1 << 63)))
        with w.each_index(sweep.first_column) as index:
            target, source = (w.convert("ptrtoint", elements.of(p, At(index)), "i64") for p in (written, read))
            w.set(holds, w.all_of([w.get(holds), w.test("eq", target, source), w.test("sge", target, w.get(floor))]))
            w.set(floor, w.binary("add", target, w.mul(sweep.live(), abs(step.amount) * itemsize)))
        return w.get(holds)

    return w.choose(apart, "i1", lambda: TRUE, is_in_place)


def one_by_one(elements: Elements, op: Op, keep: Callable[[At, Typed], None]) -> None:
    """`keep` takes each element of the result."""
    w, (pointer, mask, *values) = elements.w, op.operands
    type = w.type(values[0].dtype)
    with w.each_index(pointer.shape) as index:
        at = At(index)
        live = {True: TRUE, False: FALSE}.get(mask.constant) or elements.of(mask, at)
        address, operands = elements.of(pointer, at), [elements.of(value, at) for value in values]
        if op.name == "store":
            w.branch(live, lambda: w.store(operands[0], address))
        elif op.name == "load":
            load = f"load {'volatile ' * bool(op.attrs.get('volatile'))}{type}, {address}"
            keep(at, w.choose(live, type, lambda: w.effect(type, load), lambda: operands[0]))
        else:
            zero = Typed(type, "zeroinitializer")
            keep(at, w.choose(live, type, lambda: _atomic(w, op, address, operands), lambda: zero))


def _exchange_if(w: VectorWriter, address: Typed, expected: Typed, value: Typed, order: str) -> Typed:
    failure = "acquire" if order in ("acquire", "acq_rel") else "monotonic"
    pair = w.effect(f"{{ {value.type}, i1 }}", f"cmpxchg {address}, {expected}, {value} {order} {failure}")
    return w.effect(value.type, f"extractvalue {pair}, 0")


def _atomic(w: VectorWriter, op: Op, address: Typed, operands: Sequence[Typed]) -> Typed:
    dtype, order, value = op.result.dtype, _ORDERS[op.attrs["order"]], operands[-1]
    if op.name == "atomic_cas":
        return _exchange_if(w, address, operands[0], value, order)
    kind = op.attrs["kind"]
    if kind == "load":
        return w.effect(value.type, f"load atomic {value.type}, {address} {order}, align {dtype.itemsize}")
    if kind == "store":
        w.line(f"store atomic {value}, {address} {order}, align {dtype.itemsize}")
        return value
    if kind == "add" and is_narrow(dtype):
        return _add_narrow(w, dtype, address, value, order)
    prefix = (
        "f" if kind == "add" and dtype.is_floating() else "u" * (kind in ("min", "max") and not dtype.is_int_signed())
    )
    return w.effect(value.type, f"atomicrmw {prefix}{kind} {address}, {value} {order}")


def _add_narrow(w: VectorWriter, dtype: DType, address: Typed, value: Typed, order: str) -> Typed:
    """LLVM's own expansion would call conversion routines that the process may lack."""
    b = Builder()
    addition = Function(
        "add", [Parameter(name, dtype) for name in "xy"], b.region([dtype, dtype], lambda x, y: [b.add(x, y)])
    )
    adder = widen_narrow_floats(addition, lambda *cast: False).body
    seen = w.variable(w.effect(value.type, f"load atomic {value.type}, {address} monotonic, align {dtype.itemsize}"))

    def lost_the_race() -> Typed:
        expected = w.get(seen)
        found = _exchange_if(w, address, expected, w.apply(adder, [expected, value])[0], order)
        w.set(seen, found)
        return w.test("ne", found, expected)

    with w.repeat(lost_the_race):
        pass
    return w.get(seen)
