"""Computes a vector of a tile's elements, from its buffer if it is stored and from its operands otherwise.

A vector is accessed through its first address only where the pointer's step is 1 and unlimited, where the loop has
measured the stretch, or where the addresses have just been compared. A masked-off lane is never touched. A butterfly
assumes that vectors start at multiples of their width, which only merged rows do not, and those have none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ....compiler.analysis.index.views import is_view
from ....compiler.ir import Op, Value
from ....compiler.ir.types import float32, int1
from ....compiler.llvm.writer import Typed
from ..analysis.indexing import At, row_axis, through
from ..analysis.plan import Plan
from ..host import CACHE_LINE
from ..memory.prefetch import Prefetcher
from ..transforms.merging import Merge
from .division import divide_by_scalar
from .history import History
from .scratch import Buffer, Scratch
from .writer import FALSE, Variable, VectorWriter

MERGED = Variable("%merged", "i64")  # how many programs are running as one. The kernel may lower it.


class Elements:
    """What is known of a value at a position is kept in `w.known`, where a loop may also put what it has proved."""

    def __init__(self, w: VectorWriter, plan: Plan, merge: Merge) -> None:
        self.w, self.plan, self.scratch = w, plan, Scratch()
        self.merge = merge
        self.scalars: dict[Value, Typed] = {}
        self.buffers: dict[Value, Buffer] = {}
        # for a tile in an operand cache: where the next iteration will probably find it
        self.next_slots: dict[Value, Buffer] = {}
        self.history = History(w)
        self.prefetcher = Prefetcher(w, plan, self.history, self.of)

    def of(self, value: Value, at: At) -> Typed:
        if not value.shape:
            return self.w.splat(self.scalars[value], at.width)
        if (value, at) not in self.w.known:
            stored = self.buffers.get(value)
            self.w.known[value, at] = stored.read(self.w, at) if stored else self._computed(value, at)
        return self.w.known[value, at]

    def length(self, size: int) -> int | Typed:
        """How much of an axis is in use."""
        return self.w.mul(self.w.get(MERGED), self.merge.size) if size == self.merge.size * self.merge.most else size

    def merge_at_most(self, programs: Typed) -> None:
        self.w.set(MERGED, self.w.least(self.w.get(MERGED), self.w.convert("sext", programs, "i64")))

    def cone(self, values: Iterable[Value]) -> list[Op]:
        """The operations that a loop over `values` computes at its own position."""
        found: dict[Op, None] = {}
        work = list(values)
        while work:
            value = work.pop()
            if value.shape and value.op and value not in self.buffers and value.op not in found:
                found[value.op] = None
                if value.op.definition.elementwise or value.op.name == "load":
                    work += value.op.operands
        return list(found)

    def _has_one_slow_divisor(self, division: Op, at: At) -> bool:
        """Not for single vectors, which mostly hold the end of a row, and so zeros."""
        w, divisor = self.w, division.operands[1]
        is_slow = w.processor.divides_slowly and self.plan.function.allows("reciprocal-division")
        if not is_slow or divisor.dtype is not float32 or (at.width or 1) <= w.lanes:
            return False
        spread = divisor.made_by("broadcast")
        return divisor.constant is not None or spread is not None and through(spread, at).axis is None

    def _computed(self, value: Value, at: At) -> Typed:
        w, op = self.w, value.op
        assert op
        if op.name in ("div", "div_rn") and self._has_one_slow_divisor(op, at):
            return divide_by_scalar(w, self.of(op.operands[0], at), self.of(op.operands[1], at.first))
        if op.definition.elementwise:
            return w.elementwise(op, [self.of(operand, at) for operand in op.operands], at.width)
        if is_view(op):
            inner = through(op, at)
            found = self.of(op.operands[0], inner)
            return found if inner.width else w.splat(found, at.width)
        if op.name == "constant":
            return w.constant(value.constant, value.dtype, at.width)
        if op.name == "arange":
            first = w.splat(w.convert("trunc", at.index[0], "i32"), at.width)
            return w.binary("add", first, w.series("i32", at.width)) if at.width else first
        if op.name == "load":
            return self._load(op, at)
        source = self.buffers[op.operands[0]]
        if op.name == "split":
            return source.half(op.results.index(value)).read(w, at)
        axis = op.attrs["axis"]
        if op.name == "gather":
            last = w.constant(source.shape[axis] - 1, op.operands[1].dtype, at.width)
            index = w.intrinsic("umin", self.of(op.operands[1], at), last)
            return source.read_along(w, at, axis, w.convert("zext", index, index.type.replace("i32", "i64")))
        # A butterfly. Vectors start at multiples of their width, so the low bits of the mask only shuffle lanes.
        within = op.attrs["mask"] % at.width if axis == at.axis and at.width else 0
        partner = source.read(w, at.moved(axis, w.binary("xor", at.index[axis], op.attrs["mask"] - within)))
        return w.shuffle(partner, partner, [n ^ within for n in range(at.width or 1)]) if within else partner

    def mask(self, op: Op, at: At) -> Typed | bool:
        """An access's mask, or a bool if it is known to be that in every lane."""

        def conjunction(mask: Value) -> Typed | bool:
            known = self.w.known.get((mask, at)) or mask.constant is not None and self.of(mask, at)
            if known in (true, false):
                return known == true
            if mask in self.buffers or not (both := mask.made_by("and")):
                return self.of(mask, at)
            left, right = map(conjunction, both.operands)
            if isinstance(left, bool):
                return left and right
            return right and left if isinstance(right, bool) else self.w.binary("and", left, right)

        true, false = (self.w.constant(value, int1, at.width) for value in (True, False))
        mask = op.operands[1]
        return conjunction(mask) if mask in self.plan.steps.indices else self.of(mask, at)

    def _load(self, op: Op, at: At) -> Typed:
        if at.width is None:
            return self.w.lane(self.of(op.result, At(at.index, row_axis(op.result.shape), 1)))
        w, mask, other = self.w, self.mask(op, at), op.operands[2]
        if mask is False:
            return self.of(other, at)
        type = w.type(op.result.dtype, at.width)
        step = self.plan.steps.along(op.operands[0], at.axis)
        if mask is True and step and not step.amount and (start := w.known.get((op, at))):
            return w.splat(w.load(w.type(op.result.dtype), start), at.width)
        filler = self.of(other, at)
        result = w.variable(filler)
        self._access(op, at, mask, lambda address, mask: w.set(result, w.load(type, address, mask, filler)))
        return w.get(result)

    def store(self, op: Op, at: At, stored: Typed) -> None:
        if (mask := self.mask(op, at)) is not False:
            w = self.w
            whole_lines = mask is True and (at.width or 1) * op.operands[2].dtype.itemsize >= CACHE_LINE
            w.branch(
                w.expect(w.known.get((op, at, "non_temporal"), FALSE), FALSE) if whole_lines else FALSE,
                lambda: w.store_past_the_cache(stored, w.known[op, at]),
                lambda: self._access(op, at, mask, lambda address, mask: w.store(stored, address, mask)),
            )

    def _access(self, op: Op, at: At, mask: Typed | bool, access: Callable[[Typed, Typed | None], None]) -> None:
        w, lanes = self.w, mask if isinstance(mask, Typed) else None
        slow = w.processor.masks_slowly(op.name, op.operands[2].dtype.itemsize)

        def masked(address: Typed) -> None:
            if lanes and slow and address.type == "ptr" and at.width != 1 and op.operands[1] in self.plan.steps.indices:
                w.branch(
                    w.across_lanes("and", lanes),
                    lambda: access(address, None),
                    lambda: w.branch(w.across_lanes("or", lanes), lambda: access(address, lanes)),
                )
            else:
                access(address, lanes)

        self._locate(op, at, masked)

    def _locate(self, op: Op, at: At, access: Callable[[Typed], None]) -> None:
        """Calls `access` on the first address if the lanes are consecutive, and on a vector of them if not."""
        w, pointer = self.w, op.operands[0]
        step = self.plan.steps.along(pointer, at.axis)
        if step and step.amount == 1 and (start := w.known.get((op, at))):
            access(start)
        elif at.width == 1 or step and step.amount == 1 and not step.limited:
            access(self.of(pointer, at.first))
        elif step and step.amount != 1:
            access(self.of(pointer, at))
        else:
            assert at.width
            addresses = self.of(pointer, at)
            first = w.lane(addresses)
            expected = w.advance(first, w.type(pointer.dtype.element_ty), w.series("i64", at.width))
            consecutive = w.across_lanes("and", w.compare("icmp eq", addresses, expected, width=at.width))
            w.branch(consecutive, lambda: access(first), lambda: access(addresses))
