"""What every rule of lowering works with: the function being built, the table of rules, and a back end's hooks.

    %x: fp16[64, 64] in <128 threads> = load %pointers, …   →   %x: fp16[32] = global.load %four_pointers, …

Each family of operations has its rules in a module of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ..analysis.ownership import OwnershipAnalysis
from ..ir import Block, Function, Op, Stage, Value, compiler_pass
from ..ir.lanes import Buffer
from ..ir.planned import Ring
from ..ir.rules import Rule, offer_as_methods, rules_with_methods
from ..ir.types import Type, int32
from ..layout.bits import coordinate
from ..layout.hardware import Hardware
from ..layout.mma import MmaAtom
from ..layout.registers import Layout
from ..layout.shared import SharedLayout
from ..passes.dead_code import remove_dead_code
from ..passes.simplify import Simplifier
from . import conversions, dots, indices, memory, reductions, registers, rings, rows, running_totals
from .rings import RingState
from .shared import SharedTile


class Lowering(Simplifier):
    """A tile becomes a vector of registers, or if it is in shared memory its address.

    A rule gets this context, the old operation and the new operands, and returns the new results. An operation with no
    rule is copied. A back end subclasses this once, to add to `rules` and to override hooks. A method `lower_<name>`
    (dots become underscores) counts as a rule too.
    """

    rules: Mapping[str, Rule] = {
        **registers.RULES,
        **indices.RULES,
        **conversions.RULES,
        **reductions.RULES,
        **running_totals.RULES,
        **memory.RULES,
        **rows.RULES,
        **dots.RULES,
        **rings.RULES,
    }

    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function)
        self.rules = rules_with_methods(self.rules, type(self), "lower_")
        self.hardware = hardware
        self.team, self.first_subgroup = hardware.team, 0  # of the partition being lowered
        self.users = function.body.users()
        self.ownership = OwnershipAnalysis(function)
        self.buffers: dict[Value, Buffer] = {}  # of the old values that are in shared memory
        self.parts: dict[Value, SharedTile] = {}  # those of them that are part of a larger tile
        self.rings: dict[Ring, RingState] = {}
        self.deferred: set[Op] = set()  # reductions that are finished after their loop: see running_totals.py

    @compiler_pass
    def run(self) -> Function:
        return remove_dead_code(replace(super().run(), stage=Stage.LANES))

    def visit(self, op: Op) -> Sequence[Value]:
        rule = self.rules.get(op.name)
        result = rule(self, op, *self.mapped(op.operands)) if rule else self.copy(op)
        return [result] if isinstance(result, Value) else result or ()

    def copy_region(self, block: Block) -> Block:
        return self.region([self.lane_type(arg) for arg in block.args], lambda *args: self.inline(block, args))

    # Hooks: steps inside the common rules for which a GPU may have an instruction of its own.

    def shuffled(self, name: str, values: Value, *operands: Value, **attrs: int) -> Value:
        """A shuffle of registers of any type."""
        return conversions.shuffled(self, name, values, *operands, **attrs)

    def reduce_lanes(self, combiner: Block, values: list[Value], positions: Sequence[int]) -> list[Value]:
        """Combine across the lanes that differ in these bits of their number. All of them get the result."""
        return reductions.reduce_lanes(self, combiner, values, positions)

    def takes_three(self, op: Op) -> bool:
        """Whether one instruction does this operation on three registers."""
        return False

    def chains_for(self, reduction: Op) -> int:
        """In how many chains a thread should combine its registers for each result; 0 for a tree."""
        return 0

    def vote(self, flag: Value) -> Value:
        """Whether a bool is true in any lane of the subgroup."""
        return reductions.vote(self, flag)

    def access(
        self, name: str, op: Op, pointers: Value, masks: Value, *values: Value, width: int | None = None
    ) -> Value | None:
        """Emit an access to global memory, and return what it gives in the layout's order."""
        return memory.access(self, name, op, pointers, masks, *values, width=width)

    def atomic_width(self, op: Op) -> int:
        """How many elements one atomic instruction can update."""
        return 1

    def land(self, ring: Ring, pending: int) -> None:
        """Wait until this thread's copies, but for its last `pending` commits, are in shared memory."""

    def multiply(self, atom: MmaAtom, a: Value, b: Value, c: Value, *scales: Value) -> Value:
        """The matrix instructions of one step along K. Only a block-scaled atom is given scales, A's and B's."""
        return self.op(atom.op, a, b, c, *scales, atom=atom)

    def between_steps(self) -> None:
        """Emit whatever keeps the code generator from mixing two steps of a stepwise dot."""

    # Where an old value is.

    def lane_type(self, value: Value) -> Type:
        if isinstance(value.layout, SharedLayout):
            return int32
        return value.dtype.with_shape((value.layout.count,)) if value.shape else value.type

    def layout_of(self, value: Value) -> Layout:
        """A scalar is a tile of which every thread holds a copy."""
        return value.layout or self.team.layout(())

    def shared_tile(self, old: Value) -> SharedTile:
        return self.parts.get(old) or SharedTile(self.buffers[old], self[old], old.layout, old.dtype)

    # Vectors of registers.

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

    # The thread's number, and what follows from it.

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


offer_as_methods(Lowering, "lower_", Lowering.rules)
