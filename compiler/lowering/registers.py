"""Operations that stay inside a thread: arithmetic, changes of shape, and control flow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

from ..ir import Block, Function, Op, Value
from ..ir.types import Type, int32
from ..layout.bits import coordinate, image, moved_bits, powers_below
from ..layout.hardware import Hardware
from ..layout.registers import Layout, Team
from ..layout.shared import SharedLayout
from ..passes.dead_code import remove_dead_code
from ..passes.simplify import Simplifier


class Registers(Simplifier):
    """The method `lower_<name>` (dots become underscores) lowers an operation. It gets the old operation and the new
    operands. A tile becomes a vector of registers, or if it is in shared memory its address."""

    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function)
        self.hardware, self.team, self.first_subgroup = hardware, hardware.team, 0
        self.users = function.body.users()

    def run(self) -> Function:
        return remove_dead_code(super().run())

    def visit(self, op: Op) -> Sequence[Value]:
        lower = getattr(self, f"lower_{op.name.replace('.', '_')}", None)
        result = lower(op, *self.mapped(op.operands)) if lower else self.copy(op)
        return [result] if isinstance(result, Value) else result or ()

    def lane_type(self, value: Value) -> Type:
        if isinstance(value.layout, SharedLayout):
            return int32
        return value.dtype.with_shape((value.layout.count,)) if value.shape else value.type

    def layout_of(self, value: Value) -> Layout:
        """A scalar is a tile of which every thread holds a copy."""
        return value.layout or self.team.layout(())

    def copy_region(self, block: Block) -> Block:
        return self.region([self.lane_type(arg) for arg in block.args], lambda *args: self.inline(block, args))

    def take(self, values: Value | Sequence[Value], indices: Iterable[int]) -> Value:
        return self.op("take", *([values] if isinstance(values, Value) else values), indices=tuple(indices))

    def in_index_order(self, values: Value | Sequence[Value], indices: Sequence[int]) -> Value:
        """Registers that hold the elements at `indices`, sorted as a layout keeps them."""
        return self.take(values, sorted(range(len(indices)), key=indices.__getitem__))

    def concatenate(self, values: Sequence[Value]) -> Value:
        return self.take(values, range(sum(value.type.numel for value in values)))

    def shaped_like(self, registers: Value, old: Value) -> Value:
        """A scalar if `old` is one, and otherwise a vector."""
        return self.take(registers, range(registers.type.numel)) if old.shape else self.op("take", registers, indices=0)

    def literal(self, values: Iterable[int]) -> Value:
        numbers = tuple(values)
        if len(set(numbers)) == 1:
            return self.constant(numbers[0], int32.with_shape((len(numbers),)))
        return self.op("literal", values=numbers, dtype=int32)

    def thread(self) -> Value:
        """This thread's number within its team."""
        thread = self.op("thread_id")
        return self.sub(thread, self.first_subgroup * self.team.subgroup_size)

    def lane(self) -> Value:
        return self.and_(self.op("thread_id"), self.team.subgroup_size - 1)

    def bit_of(self, number: Value, position: int) -> Value:
        """0 or 1."""
        return self.and_(self.shr(number, position), 1)

    def thread_image(self, bases: Sequence[int]) -> Value:
        """The XOR of the bases that the set bits of this thread's number select."""
        masks: defaultdict[int, int] = defaultdict(int)  # bits that move the same distance move together
        for position, basis in enumerate(bases):
            for target in range(basis.bit_length()):
                masks[target - position] |= (basis >> target & 1) << position
        thread = self.thread()
        parts = [
            self.apply("shl" if distance >= 0 else "shr", self.and_(thread, mask), abs(distance))
            for distance, mask in masks.items()
            if mask
        ]
        return reduce(self.xor, parts, self.constant(0))

    def has_bit(self, position: int) -> Value:
        return self.ne(self.and_(self.thread(), 1 << position), 0)

    def is_original(self, layout: Layout) -> Value:
        """True in one thread of each set that holds the same elements."""
        return self.eq(self.and_(self.thread(), layout.copies), 0)

    def coordinates(self, layout: Layout, axis: int) -> Value:
        """For each register, its element's index along `axis`."""
        own = self.thread_image([coordinate(layout.shape, axis, bit) for bit in layout.threads])
        return self.add(own, self.literal(coordinate(layout.shape, axis, index) for index in layout.register_of))

    def lower_constant(self, op: Op) -> Value:
        return self.constant(op.attrs["value"], self.lane_type(op.result))

    def lower_arange(self, op: Op) -> Value:
        return self.coordinates(op.result.layout, 0)

    def lower_hint(self, op: Op, value: Value) -> Value:
        return value

    def lower_bounded(self, op: Op, value: Value, low: Value, high: Value) -> Value:
        return value

    def lower_reshape(self, op: Op, value: Value) -> Value:
        return self.shaped_like(value, op.result)

    def _rearranged(self, op: Op, value: Value, moved: dict[int, int]) -> Value:
        """The result's registers, given where each bit of the operand's index goes."""
        source = {now: was for was, now in moved.items()}
        bases = [source.get(bit, 0) for bit in powers_below(op.result.type.numel)]
        return self.take(value, op.operands[0].layout.find(image(bases, n) for n in op.result.layout.register_of))

    def lower_broadcast(self, op: Op, value: Value) -> Value:
        old, new = op.operands[0].shape, op.result.shape
        if not old:
            return self.broadcast(value, (op.result.layout.count,))
        return self._rearranged(op, value, moved_bits(old, new, range(len(new))))

    def lower_permute(self, op: Op, value: Value) -> Value:
        return self._rearranged(op, value, moved_bits(op.operands[0].shape, op.result.shape, op.attrs["order"]))

    def lower_join(self, op: Op, first: Value, second: Value) -> Value:
        count = first.type.numel
        return self.take([first, second], (n // 2 + n % 2 * count for n in range(2 * count)))

    def lower_split(self, op: Op, value: Value) -> list[Value]:
        halves = (self.take(value, range(half, value.type.numel, 2)) for half in (0, 1))
        return [self.shaped_like(half, result) for half, result in zip(halves, op.results)]

    def lower_inline_asm(self, op: Op, *operands: Value) -> list[Value]:
        layout = self.layout_of((op.operands or op.results)[0])
        count = max(layout.count, op.attrs["pack"])
        padded = [self.take(value, (n % layout.count for n in range(count))) for value in operands]
        types = tuple(result.dtype.with_shape((count,)) for result in op.results)
        results = self.emit(op.name, *padded, **dict(op.attrs, types=types)).results
        return [
            self.shaped_like(self.take(new, range(old.layout.count if old.shape else 1)), old)
            for new, old in zip(results, op.results)
        ]

    def lower_print(self, op: Op, *values: Value) -> None:
        layout = self.layout_of(op.operands[0]) if values else self.team.layout(())
        indices = [self.coordinates(layout, axis) for axis in range(len(layout.shape))]
        shown = reduce(self.and_, map(self.lt, indices, op.attrs.get("extent", ())), self.is_original(layout))
        columns = [self.broadcast(value, (layout.count,)) for value in (shown, *indices, *values)]
        self.emit("print_lanes", *columns, rank=len(indices), prefix=op.attrs["prefix"], hex=op.attrs["hex"])

    def lower_partitions(self, op: Op) -> None:
        whole, regions = self.team, []
        for region, subgroups in zip(op.regions, op.attrs["subgroups"]):
            self.team, self.owner = Team(whole.subgroup_size, subgroups), op.name
            regions.append(self.copy_region(region))
            self.first_subgroup += subgroups
        self.team, self.first_subgroup = whole, 0
        self.emit(op.name, regions=regions, **op.attrs)
