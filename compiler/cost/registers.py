"""The registers that a thread holds tiles in, from liveness, estimated before tiles have layouts."""

from __future__ import annotations

from collections.abc import Iterable

from ..analysis.sources import SHAPE_CHANGES, inputs_first
from ..ir import Block, Function, Op, Value
from ..ir.effects import CONTROL_FLOW
from ..ir.planned import SLOTS
from ..layout.registers import REGISTER_BYTES

BESIDE_TILES = 32  # registers for addresses, counters and temporaries
_MARGIN = 24  # registers by which the estimate of a loop's pressure may fall short
# Between these, a code generator can work through a tile an element at a time. At them, it holds whole tiles.
_GATHERING = ("dot", "reduce", "scan")


def registers_of(values: Iterable[Value], threads: int) -> int:
    """Those that each thread needs for tiles that are shared out evenly."""
    return sum(max(1, value.type.numel * value.dtype.itemsize // REGISTER_BYTES // threads) for value in values)


def result_registers(block: Block, threads: int) -> int:
    """The most that a thread holds of dots' results at once, if all those of one block overlap."""

    def is_read(op: Op) -> bool:  # from a matrix unit's own memory
        in_tensor_memory = "ring" in op.attrs and op.attrs["ring"].space == "tensor"
        return op.name == "ring.read" or in_tensor_memory and op.name not in (*SLOTS, "ring.hand_over")

    dots = [op for op in block.ops if op.name == "dot"]
    read = [tile for op in block.ops if is_read(op) for tile in op.results if tile.shape]
    own = registers_of([*read, *({dot.result for dot in dots} - {dot.c for dot in dots})], threads)
    return max([own, *(result_registers(region, threads) for op in block.ops for region in op.regions)])


def registers_to_multiply(block: Block, threads: int) -> int:
    """Those with which a thread runs its dots and what lies between them at ease, once others load for it."""
    return result_registers(block, threads) + 2 * BESIDE_TILES


class RegisterPressure:
    """From liveness: the most registers that a thread holds tiles in, in the whole function and in each loop."""

    def __init__(self, function: Function, threads: int) -> None:
        self.threads, self.users = threads, function.body.users()
        self.in_loop: dict[Op, int] = {}
        self._holders: dict[Value, tuple[Value, ...]] = {}  # the tiles in registers that keep a value alive
        for op in function.body.walk():
            for value in op.results:
                self._holders[value] = self._held_as(op, value)
        self.peak = self._block(function.body, set())

    def _held_as(self, op: Op, value: Value) -> tuple[Value, ...]:
        """Index arithmetic is built again where it is needed, and what is loaded for a dot is in shared memory."""
        if not value.shape or op.name in ("constant", "arange", "row.indices", "ring.wait", "ring.acquire"):
            return ()
        if op.name == "load" and all(user.name in ("dot", "permute") for user in self.users[value]):
            return ()
        sources = tuple(dict.fromkeys(held for operand in op.operands for held in self._of(operand)))
        is_rebuilt = op.definition.elementwise and all(held.type.numel < value.type.numel for held in sources)
        return sources[:4] if op.name in SHAPE_CHANGES or is_rebuilt else (value,)

    def _of(self, value: Value) -> tuple[Value, ...]:
        return self._holders.get(value, (value,) if value.shape else ())

    def _block(self, block: Block, outside: set[Value]) -> int:
        """`outside` are alive throughout."""
        live, peak = {held for value in block.yields for held in self._of(value)}, 0
        for op in reversed(block.ops):
            results = {value for value in op.results if self._of(value) == (value,)}
            live -= results
            if op.name in (*CONTROL_FLOW, "partitions"):
                used = {held for inner in op.walk() for value in inner.operands for held in self._of(value)}
                own = {value for region in op.regions for value in region.defined()}
                through = live | outside | (used - own if op.name != "if" else set()) - set(op.operands)
                self.in_loop[op] = max(self._block(region, through) for region in op.regions)
                peak, live = max(peak, self.in_loop[op]), live | (used - own)
                continue
            live |= {held for value in op.operands for held in self._of(value)}
            if op.name in _GATHERING:
                fresh = results if op.name == "dot" and live.isdisjoint(self._of(op.c)) else set()
                peak = max(peak, registers_of(live | outside | fresh, self.threads))
        return max(peak, registers_of(live | outside, self.threads))

    def allocated(self, most_registers: int) -> int:
        """How many a code generator would give a thread."""
        return min(self.peak + BESIDE_TILES, most_registers)

    def spilled(self, most_registers: int) -> int:
        """How many are sure to be kept in memory: those that the tiles alone have no room for."""
        return max(0, self.peak - most_registers)

    def is_crowded(self, most_registers: int, optional: int = 0) -> bool:
        """Whether the tiles leave too few for all else. The `optional` ones are for a faster way to load. They count
        only beside tiles that take half of the room, since with less, more programs that load slowly do better."""
        room = most_registers - BESIDE_TILES
        return self.peak + (optional if 2 * self.peak > room else 0) > room

    def spare(self, loop: Op, most_registers: int) -> int:
        """How many more a thread could hold through an iteration, and be sure not to spill."""
        return most_registers - _MARGIN - BESIDE_TILES - self.in_loop[loop]

    def in_flight(self, load: Op) -> int:
        """The registers of a load that is under way. A vector that is spread over a larger tile is loaded in that
        tile's layout, where threads hold copies."""

        def onward(value: Value) -> list[Value]:
            return [op.result for op in self.users[value] if op.definition.elementwise or op.name == "reshape"]

        tile = load.result
        spread = [op for value in inputs_first([tile], onward) for op in self.users[value] if op.name == "broadcast"]
        count = tile.type.numel // self.threads
        for op in spread if tile.shape else ():
            own = max(1, op.result.type.numel // self.threads)
            along_rows = op.operands[0].shape[-1] == 1
            count = max(count, min(tile.type.numel, own // 8 if along_rows else own // 2))
        return max(1, count * tile.dtype.itemsize // REGISTER_BYTES)
