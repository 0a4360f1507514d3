"""Where a loop moves a whole tile of pointers or indices by one amount, carries that amount instead of the tile.

The tile then depends on nothing but scalars and `arange`, so that it can be read as affine and built in any layout.
It assumes nothing: the amount wraps as the tile would, since it has the indices' type, or a pointer's 64 bits.

    kernel walk(%start: pointer<fp32>[64], %live: int1[64], %x: fp32[64], %n: int32, %step: int64):
      %steps = broadcast %step, shape=(64,)
      %end = for %n, %start
        region(%i: int32, %pointers: pointer<fp32>[64]):
          store %pointers, %live, %x
          %next = offset %pointers, %steps
          yield %next

becomes, without its dead code,

    kernel walk(%start: pointer<fp32>[64], %live: int1[64], %x: fp32[64], %n: int32, %step: int64):
      %zero: int64 = constant value=0
      %end = for %n, %zero
        region(%i: int32, %moved: int64):
          %spread = broadcast %moved, shape=(64,)
          %pointers = offset %start, %spread
          store %pointers, %live, %x
          %next = add %moved, %step
          yield %next
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.sources import inputs_first, is_uniform
from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.effects import CONTROL_FLOW, carried_groups
from ..ir.types import int64


def _step_back(value: Value, start: Value) -> list[tuple[Value, Value]] | None:
    """`value` is `start` plus uniform amounts if the same holds of these pairs; None if it is not."""
    op = value.op
    if value is start:
        return []
    if op is None or not (value.dtype.is_ptr() or value.dtype.is_int()):
        return None
    if op.name == "hint" or op.name in ("offset", "add", "sub") and is_uniform(op.operands[1]):
        return [(op.operands[0], start)]
    if op.name in CONTROL_FLOW:
        incoming, targets = carried_groups(op)[op.results.index(value)]
        return list(zip(incoming, [start, start if op.name == "if" else targets[-2]]))
    return None


def _moves_uniformly(value: Value, start: Value) -> bool:
    pairs = inputs_first([(value, start)], lambda pair: _step_back(*pair) or ())
    return all(_step_back(*pair) is not None for pair in pairs)


class _Scalariser(Rewriter):
    """`moved[v]` is (a tile from before the loop, a scalar), whose sum the old value `v` equals."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.moved: dict[Value, tuple[Value, Value]] = {}

    def materialise(self, old: Value, base: Value, amount: Value) -> Value:
        self.moved[old] = base, amount
        return self.offset(base, amount) if base.dtype.is_ptr() else self.add(base, amount)

    def split(self, old: Value) -> tuple[Value, Value]:
        return self.moved.get(old) or (self[old], self.constant(0, int64 if old.dtype.is_ptr() else old.dtype))

    def visit(self, op: Op) -> Sequence[Value]:
        if op.is_loop:
            return self._loop(op)
        if op.name == "if":
            return self._branch(op)
        if op.name == "hint" and op.source in self.moved:
            self.moved[op.result] = self.moved[op.source]
        if op.name in ("offset", "add", "sub") and op.operands[0] in self.moved and is_uniform(op.operands[1]):
            (base, amount), step = self.moved[op.operands[0]], op.operands[1]
            scalar = self[step.op.source] if step.op and step.op.operands else self.constant(step.constant, step.dtype)
            total = self.op("sub" if op.name == "sub" else "add", amount, self.cast(scalar, amount.dtype))
            return [self.materialise(op.result, base, total)]
        return self.copy(op)

    def _loop(self, op: Op) -> Sequence[Value]:
        groups, first = carried_groups(op), len(op.operands) - len(op.results)
        operands, bases = self.mapped(op.operands), {}
        for n, ((initial, final), targets) in enumerate(groups):
            if initial.shape and _moves_uniformly(final, targets[-2]):
                bases[n], operands[first + n] = self.split(initial)

        def tiles(old: Sequence[Value], new: Sequence[Value], skip: int) -> list[Value]:
            pairs = enumerate(zip(old, new), -skip)
            return [self.materialise(was, bases[n], now) if n in bases else now for n, (was, now) in pairs]

        def body(*args: Value) -> list[Value]:
            region = op.body
            yields = self.inline(region, tiles(region.args, args, first))
            return [self.moved[region.yields[n]][1] if n in bases else value for n, value in enumerate(yields)]

        def test(*args: Value) -> list[Value]:
            return self.inline(op.test, tiles(op.test.args, args, 0))

        types = [value.type for value in operands]
        regions = [self.region(types, build) for build in ([body] if op.name == "for" else [test, body])]
        return tiles(op.results, self.emit(op.name, *operands, regions=regions, **op.attrs).results, 0)

    def _branch(self, op: Op) -> Sequence[Value]:
        regions, bases = [self.copy_region(region) for region in op.regions], {}
        for n, (incoming, _) in enumerate(carried_groups(op)):
            then, otherwise = map(self.moved.get, incoming)
            if then and otherwise and then[0] is otherwise[0]:
                bases[n], regions[0].yields[n], regions[1].yields[n] = then[0], then[1], otherwise[1]
        results = self.emit("if", self[op.condition], regions=regions).results
        return [self.materialise(op.results[n], bases[n], r) if n in bases else r for n, r in enumerate(results)]


@compiler_pass
def carry_offsets(function: Function) -> Function:
    """Run it on simplified IR, in which a uniform tile is a broadcast scalar, and simplify again after. Returns its
    argument if that has no control flow."""
    may_carry = function.allows("induction-variables") and any(op.name in CONTROL_FLOW for op in function.body.ops)
    return _Scalariser(function).run() if may_carry else function
