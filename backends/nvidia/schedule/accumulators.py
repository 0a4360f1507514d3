"""Keeps the accumulators of tcgen05's dots in tensor memory, for as long as only such dots use them.

    %sum = for %n, %zeros                       %empty = nv.accumulator_open ring=#sum
      region(%i, %c):                           %filled = for %n, %empty
        %d = dot %a, %b, %c             →         region(%i, %so_far):
        yield %d                                    %more = nv.tensor_dot %a, %b, %so_far, ring=#sum
                                                    yield %more
                                                nv.accumulator_close ring=#sum
                                                %sum = nv.accumulator_read %filled, ring=#sum

Each accumulator is a slot of a ring, which the MMA warp holds from `open` to `close` and the consumers then read. What
stands for the tile meanwhile is a bool: whether the slot holds anything yet. One that does not start from zeros is
opened with its first value. The read comes as late as it can, so attention's output waits in tensor memory during the
softmax, and is only then read, scaled and put back.

It assumes that a tile with one use may be overwritten by that use, and reads out any tile that has more.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.effects import carried_groups
from ....compiler.ir.planned import Ring
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import int1
from ....compiler.layout.registers import Layout
from ....compiler.schedule.partition import Partition
from ..matrix.tcgen05 import matrix_layout, register_layout, uses_tcgen05
from ..targets import CONSUMERS, MMA_WARP

PARTITION_RULES = Rules()  # what each partition does for these operations


class _Chains:
    """A *resident* value is one that comes into being in tensor memory. It is *chained* if it never leaves, since its
    one use takes it there: as the C of a dot, or round a loop."""

    def __init__(self, function: Function) -> None:
        self.users = function.body.users()
        self.members: dict[Value, list[Value]] = {}  # of each resident value: all that share its slot
        self.chained: set[Value] = set()
        self.origin: dict[Value, Value] = {}  # the first C of the chain, within one block, that leads to a value
        self._visit(function.body)
        groups = {members[0]: members for members in self.members.values()}
        self.rings = {value: ring for members in groups.values() for ring in [self._ring(members)] for value in members}

    def _unite(self, *values: Value) -> None:
        members = list(dict.fromkeys(member for value in values for member in self.members.get(value, [value])))
        self.members.update(dict.fromkeys(members, members))

    def _can_stay(self, value: Value, block: Block) -> bool:
        """For a value that one of the block's own operations uses, or that the block yields."""
        return value in self.members and value.op in block.ops and len(self.users[value]) == 1

    def _link(self, start: Value, result: Value, block: Block) -> None:
        if self._can_stay(start, block):
            self.chained.add(start)
            self._unite(start, result)
        self.origin[result] = self.origin[start] if start in self.chained else start

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            for region in op.regions:
                self._visit(region)
            if uses_tcgen05(op):
                self._unite(op.result)
                self._link(op.c, op.result, block)
            for (first, last), (*tested, arg, result) in carried_groups(op) if op.is_loop else ():
                if self._can_stay(last, op.body) and not any(self.users[value] for value in tested):
                    self._unite(last, *tested, arg, result)
                    self.chained.update([last, *tested])
                    if self.origin[last] is arg and len(self.users[arg]) == 1:
                        self.chained.add(arg)
                    self._link(first, result, block)

    def starts(self, op: Op) -> Iterator[tuple[int, Value]]:
        """The position of each operand that an operation takes in tensor memory, with the result that it becomes."""
        first = 2 if op.name == "dot" else len(op.operands) - len(op.results)
        return ((first + n, result) for n, result in enumerate(op.results) if result in self.members)

    def _ring(self, members: list[Value]) -> Ring:
        ops = [(value, value.op) for value in members if value.op]
        firsts = [op.operands[position] for value, op in ops for position, result in self.starts(op) if result is value]
        is_lent = not all(first in self.chained or first.is_all_zero_bits for first in firsts)
        tile = members[0]
        return Ring((tile.type,), (matrix_layout(tile.shape),), 1, True, "tensor", MMA_WARP, (CONSUMERS,), is_lent)


class _Placer(Builder):
    """Rewrites one block in place."""

    def __init__(self, block: Block, chains: _Chains) -> None:
        super().__init__(block)
        self.chains = chains
        self.unread: dict[Value, Value] = {}  # the tiles that are closed, each with its bool

    def _arrive(self, values: list[Value]) -> None:
        """Puts bools in the place of those of an operation's results, or of a block's arguments, that are resident."""
        for position, value in enumerate(values):
            if value in self.chains.chained:
                value.type = int1
            elif value in self.chains.rings:
                values[position] = self.unread[value] = Value(int1, value.op)
                self.emit("nv.accumulator_close", ring=self.chains.rings[value])

    def _read(self, tile: Value) -> None:
        tile.op = self.emit("nv.accumulator_read", self.unread.pop(tile), ring=self.chains.rings[tile])
        tile.op.results = [tile]

    def _read_before(self, op: Op) -> None:
        """What it uses, and what is in a slot that it opens again."""
        used = set(op.uses())
        opened = {self.chains.rings[result] for inner in op.walk() for _, result in self.chains.starts(inner)}
        for tile in [tile for tile in self.unread if tile in used or self.chains.rings[tile] in opened]:
            self._read(tile)

    def rewrite(self) -> None:
        old, self.block.ops = self.block.ops, []
        self._arrive(self.block.args)
        for op in old:
            self.location = op.location
            if self.unread:
                self._read_before(op)
            for position, result in self.chains.starts(op):
                if op.operands[position] not in self.chains.chained:
                    ring = self.chains.rings[result]
                    first = [op.operands[position]] * ring.is_lent
                    op.operands[position] = self.op("nv.accumulator_open", *first, ring=ring)
            for region in op.regions:
                inner = _Placer(region, self.chains)
                inner.location = op.location
                inner.rewrite()
            if uses_tcgen05(op):
                dot, attrs = op, {"ring": self.chains.rings[op.result], "mma": op.attrs["mma"]}
                op = Op("nv.tensor_dot", dot.operands, attrs, location=dot.location)
                op.results, dot.result.op = dot.results, op
            self._arrive(self.append(op).results)
        for tile in list(self.unread):
            self._read(tile)


@compiler_pass
def place_accumulators(function: Function) -> None:
    """In place. Each accumulator gets a ring of its own, with one stage."""
    _Placer(function.body, _Chains(function)).rewrite()


def _in_registers(partition: Partition, ring: Ring) -> Layout:
    return register_layout(ring.layouts[0], ring.types[0].scalar, partition.hardware.team)


@PARTITION_RULES.on("nv.accumulator_open")
def _open(partition: Partition, op: Op, *first: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    if partition.number == MMA_WARP:
        partition.on_ring("ring.acquire", ring)
        return [partition.constant(ring.is_lent, int1)]
    if partition.number == CONSUMERS and ring.is_lent:
        slot = partition.on_ring("ring.held", ring)
        partition.emit("ring.write", *first, *slot, layout=_in_registers(partition, ring))
        partition.on_ring("ring.release", ring)
    return ()


@PARTITION_RULES.on("nv.tensor_dot")
def _dot(partition: Partition, op: Op, a: Value, b: Value, filled: Value, *scales: Value) -> Sequence[Value]:
    """The MMA warp never waits for a dot: it runs ahead as far as it has operands and accumulators."""
    if partition.number == MMA_WARP:
        (c,) = partition.on_ring("ring.held", op.attrs["ring"])
        partition.emit("nv.tensor_mma", a, b, c, filled, *scales, mma=op.attrs["mma"])
    return [partition.constant(True, int1)]


@PARTITION_RULES.on("nv.accumulator_close")
def _close(partition: Partition, op: Op) -> None:
    if partition.number == MMA_WARP:
        partition.on_ring("ring.commit", op.attrs["ring"])


@PARTITION_RULES.on("nv.accumulator_read")
def _read(partition: Partition, op: Op, filled: Value) -> Sequence[Value]:
    """After a loop that never ran, a slot that did not start with a value holds nothing."""
    if partition.number != CONSUMERS:
        return ()
    ring = op.attrs["ring"]
    (slot,) = partition.on_ring("ring.wait", ring)
    result = partition.branch(
        partition.or_(filled, ring.is_lent),
        lambda: [partition.op("ring.read", slot, layout=_in_registers(partition, ring))],
        lambda: partition.stand_ins(op),
    )
    if not ring.is_lent:
        partition.on_ring("ring.release", ring)
    return result


@compiler_pass
def free_tensor_memory(function: Function) -> None:
    """In place, in a specialised kernel that has an MMA warp: the consumers end with `nv.tensor_memory_end`."""
    if len(partitions := function.body.ops[-1].regions) > MMA_WARP:
        partitions[CONSUMERS].ops.append(Op("nv.tensor_memory_end", (), {}))
