"""Reductions and scans, one bit of the axis at a time, wherever that bit lives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ..ir import Block, Op, Value
from ..ir.elementwise import COMMUTATIVE
from ..ir.types import int1
from ..layout.bits import axis_bits, powers_below, span
from ..layout.registers import Layout
from .conversions import Conversions

Values = list[Value]  # one vector of registers for each tile being combined
_MOST_PARTIALS_PER_THREAD = 4  # with more subgroups than this, lanes share the work of combining them


def is_symmetric(combiner: Block) -> bool:
    ops = combiner.ops
    return len(ops) == 1 and ops[0].name in COMMUTATIVE and set(ops[0].operands) == set(combiner.args)


class Reductions(Conversions):
    def combined(self, combiner: Block, earlier: Values, later: Values) -> Values:
        values, shape = dict(zip(combiner.args, (*earlier, *later))), earlier[0].shape
        for op in combiner.ops:
            if op.name == "constant":
                values[op.result] = self.constant(op.result.constant, op.result.type.with_shape(shape))
            else:
                values[op.result] = self.op(op.name, *(values[value] for value in op.operands), **op.attrs)
        return [values[value] for value in combiner.yields]

    def _picked(self, values: Values, indices: Sequence[int]) -> Values:
        return [self.take(value, indices) for value in values]

    def _chosen(self, condition: Value, chosen: Values, other: Values) -> Values:
        return [self.select(condition, *pair) for pair in zip(chosen, other)]

    def _halves(self, values: Values, position: int) -> list[Values]:
        """The registers without, and with, a bit of the register's number."""
        count = values[0].type.numel
        return [self._picked(values, [n for n in range(count) if n >> position & 1 == half]) for half in (0, 1)]

    def _with_partner(self, combiner: Block, own: Values, other: Values, is_later: Value) -> Values:
        """Both partners combine in the same order, so that both get the very same result."""
        if is_symmetric(combiner):
            return self.combined(combiner, own, other)
        return self.combined(combiner, self._chosen(is_later, other, own), self._chosen(is_later, own, other))

    def reduce_lanes(self, combiner: Block, values: Values, positions: Sequence[int]) -> Values:
        """Combine across the lanes that differ in these bits of their number. All of them get the result."""
        for position in positions:
            other = [self.shuffled("shuffle_xor", value, mask=1 << position) for value in values]
            values = self._with_partner(combiner, values, other, self.has_bit(position))
        return values

    def reduce_registers(self, combiner: Block, values: Values, layout: Layout, axis: int) -> Values:
        bits = axis_bits(layout.shape, axis)
        for position in reversed([n for n, bit in enumerate(layout.registers) if bit in bits]):
            values = self.combined(combiner, *self._halves(values, position))
        return values

    def _reduce_in_subgroup(self, combiner: Block, values: Values, layout: Layout, axis: int) -> Values:
        bits = axis_bits(layout.shape, axis)
        return self.reduce_lanes(combiner, values, [n for n, bit in enumerate(layout.lanes) if bit in bits])

    def lower_reduce(self, op: Op, *operands: Value) -> Values:
        own = self.reduce_registers(op.regions[0], list(operands), op.operands[0].layout, op.attrs["axis"])
        return self.reduce_threads(op, own)

    def reduce_threads(self, op: Op, values: Values) -> Values:
        """The rest of a reduction, once each thread has combined its own registers."""
        (combiner,), layout, axis = op.regions, op.operands[0].layout, op.attrs["axis"]
        values = self._reduce_in_subgroup(combiner, values, layout, axis)
        across = [n for n, bit in enumerate(layout.subgroups) if bit in axis_bits(layout.shape, axis)]
        if across:
            # The subgroups' partial results form a last axis, which a conversion brings into every subgroup.
            rest, partials = layout.without(axis), 1 << len(across)
            target = rest.renamed((*rest.shape, partials), lambda bit: bit * partials)
            owners = (1 << across.index(n) if n in across else bit for n, bit in enumerate(target.subgroups))
            source = Layout(target.shape, target.lanes, tuple(owners))
            if partials > _MOST_PARTIALS_PER_THREAD:
                spare = iter(axis_bits(target.shape, -1))
                target = Layout(target.shape, tuple(bit or next(spare, 0) for bit in target.lanes), target.subgroups)
            gathered = [self.converted(value, source, target) for value in values]
            values = self._reduce_in_subgroup(
                combiner, self.reduce_registers(combiner, gathered, target, -1), target, -1
            )
        return [self.shaped_like(value, result) for value, result in zip(values, op.results)]

    def vote(self, flag: Value) -> Value:
        """Whether a bool is true in any lane of the subgroup."""
        for step in powers_below(self.team.subgroup_size):
            flag = self.or_(flag, self.op("take", self.shuffled("shuffle_xor", flag, mask=step), indices=0))
        return flag

    def lower_anywhere(self, op: Op, flags: Value) -> Value:
        return self.vote(reduce(self.or_, (self.op("take", flags, indices=n) for n in range(flags.type.numel))))

    def lower_scan(self, op: Op, *operands: Value) -> Values:
        """After each bit, `prefix` is the scan within blocks of that size, and `totals` has each block's total."""
        (combiner,), layout, reverse = op.regions, op.operands[0].layout, op.attrs["reverse"]
        prefix = totals = list(operands)
        kept = list(layout.registers)  # the register bits that still tell totals apart
        carry: Values | None = None  # what the blocks of earlier threads add, where `has_carry`
        has_carry = self.constant(False, int1)

        def for_each_register(values: Values, bits: Sequence[int], indices: Sequence[int]) -> Values:
            place, mask = {index: n for n, index in enumerate(span(bits))}, sum(bits)
            return self._picked(values, [place[index & mask] for index in indices])

        def with_carry() -> Values:
            if carry is None:
                return prefix
            carried = self.combined(combiner, for_each_register(carry, kept, list(layout.register_of)), prefix)
            return self._chosen(has_carry, carried, prefix)

        for bit in axis_bits(layout.shape, op.attrs["axis"]):
            if bit in kept:
                prefix, carry, has_carry = with_carry(), None, self.constant(False, int1)
                earlier, later = self._halves(totals, kept.index(bit))[:: -1 if reverse else 1]
                kept.remove(bit)
                behind = [index for index in layout.register_of if bool(index & bit) != reverse]
                updated = self.combined(
                    combiner, for_each_register(earlier, kept, behind), self._picked(prefix, layout.find(behind))
                )
                place = {index: layout.count + n for n, index in enumerate(behind)}
                merged = [place.get(index, register) for index, register in layout.register_of.items()]
                prefix = [self.take(pair, merged) for pair in zip(prefix, updated)]
                totals = self.combined(combiner, earlier, later)
                continue
            position = layout.threads.index(bit)
            other = [self._from_partner(value, layout, position) for value in totals]
            is_later = self.xor(self.has_bit(position), reverse)
            if carry is not None:
                other_and_carry = self._chosen(has_carry, self.combined(combiner, other, carry), other)
            carry = other if carry is None else self._chosen(is_later, other_and_carry, carry)
            has_carry, totals = self.or_(has_carry, is_later), self._with_partner(combiner, totals, other, is_later)
        return with_carry()

    def _from_partner(self, values: Value, layout: Layout, position: int) -> Value:
        """The registers of the thread whose number differs in one bit."""
        count = values.type.numel
        threads = [count << n for n in range(len(layout.threads))]
        own = self.team.layout((count * self.team.size,), threads, threads[len(layout.lanes) :])
        return self.exchanged(values, own, threads[position])
