"""Stores, and the accesses that go one element at a time: scalars, volatile loads and atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...compiler.ir import Builder, Function, Op, Value
from ...compiler.ir.types import DType
from ...compiler.llvm.writer import Typed
from ...compiler.passes.narrow_floats import is_narrow, widen_narrow_floats
from .elements import Elements
from .indexing import At, row_axis
from .sweep import Sweep
from .writer import FALSE, TRUE, VectorWriter, i64

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def store(elements: Elements, op: Op, bypass: Typed) -> None:
    """A store of a tile. It does the loads that feed it as it goes, unless it would overwrite what they have yet to
    read: then the values wait in scratch until all are known.

    If `bypass` is true, whole cache lines are written past the cache."""
    w, value = elements.w, op.operands[2]
    sweep = Sweep(elements, value.shape, [value], op, bypass=bypass)

    def direct(at: At) -> None:
        elements.store(op, at, lambda: elements.of(value, at))

    if not sweep.loads:
        sweep.everywhere(direct)
        return
    safe = w.all_of([_cannot_disturb(elements, op.operands[0], load.operands[0]) for load in sweep.loads])
    waiting = elements.scratch.take(value.type)

    def general(at: At) -> None:
        computed = elements.of(value, at)
        w.branch(safe, lambda: elements.store(op, at, lambda: computed), lambda: waiting.write(w, at, computed))

    def from_scratch(at: At) -> None:
        elements.store(op, at, lambda: waiting.read(w, at))

    with sweep.rows() as row:
        sweep.along(row, direct, general, safe)
    w.branch(w.negate(safe), lambda: Sweep(elements, value.shape, (), op).everywhere(from_scratch))
    elements.scratch.free(waiting)


def _amount(elements: Elements, pointer: Value) -> int:
    step = elements.plan.steps.along(pointer, row_axis(pointer.shape))
    assert step and not step.limited
    return step.amount


def _extent(elements: Elements, pointer: Value) -> tuple[Typed, Typed]:
    """The lowest address in a tile of pointers, and the one past the highest."""
    w, axis, itemsize = elements.w, row_axis(pointer.shape), pointer.dtype.element_ty.itemsize
    if (pointer, "low") not in w.known:
        low, high = w.variable(i64((1 << 63) - 1)), w.variable(i64(-(1 << 63)))
        with w.each_index((*pointer.shape[:axis], 1, *pointer.shape[axis + 1 :])) as index:
            first = w.convert("ptrtoint", elements.of(pointer, At(index)), "i64")
            w.set(low, w.intrinsic("smin", w.get(low), first))
            w.set(high, w.intrinsic("smax", w.get(high), first))
        span = _amount(elements, pointer) * (pointer.shape[axis] - 1) * itemsize
        w.known[pointer, "low"] = w.binary("add", w.get(low), min(span, 0))
        w.known[pointer, "high"] = w.binary("add", w.get(high), max(span, 0) + itemsize)
    return w.known[pointer, "low"], w.known[pointer, "high"]


def _cannot_disturb(elements: Elements, written: Value, read: Value) -> Typed:
    w = elements.w
    (low, high), (read_low, read_high) = _extent(elements, written), _extent(elements, read)
    apart = w.binary("or", w.test("sle", high, read_low), w.test("sle", read_high, low))
    alike = _amount(elements, written) == _amount(elements, read) != 0 and written.type.numel == max(written.shape)
    if alike and written.dtype.element_ty.itemsize == read.dtype.element_ty.itemsize:
        return w.binary("or", apart, w.test("eq", low, read_low))  # in place: each element replaces its own input
    return apart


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
    if kind == "add" and is_narrow(dtype):
        return _add_narrow(w, dtype, address, value, order)
    prefix = (
        "f" if kind == "add" and dtype.is_floating() else "u" * (kind in ("min", "max") and not dtype.is_int_signed())
    )
    return w.effect(value.type, f"atomicrmw {prefix}{kind} {address}, {value} {order}")


def _add_narrow(w: VectorWriter, dtype: DType, address: Typed, value: Typed, order: str) -> Typed:
    """LLVM's own expansion would call conversion routines that the process may lack."""
    b = Builder()
    addition = Function("add", [], b.region([dtype, dtype], lambda x, y: [b.add(x, y)]))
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
