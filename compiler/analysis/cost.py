"""The cost model: what a choice would take in registers and instructions, estimated before tiles have layouts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..ir import Op, Value
from .sources import inputs_first

if TYPE_CHECKING:
    from ..layout.hardware import Hardware

REGISTER_BYTES = 4
_BESIDE_TILES = 40  # registers for addresses, counters and temporaries


def registers_of(values: Iterable[Value], threads: int) -> int:
    """Those that each thread needs for tiles that are shared out evenly."""
    return sum(max(1, value.type.numel * value.dtype.itemsize // REGISTER_BYTES // threads) for value in values)


class LoopCosts:
    def __init__(self, loop: Op, hardware: Hardware, users: Mapping[Value, Sequence[Op]]) -> None:
        self.body, self.hardware, self.users = loop.regions[-1], hardware, users
        self.threads = hardware.team.size

    def spare_registers(self) -> int:
        """How many more a thread may hold through an iteration, for loads that are under way."""
        dots = [op for op in self.body.walk() if op.name == "dot"]
        carried = [value for value in self.body.args if value.shape]
        fresh = [dot.result for dot in dots if dot.result not in self.body.yields]
        held = registers_of([*carried, *fresh], self.threads)
        under_way = sum(self.registers_in_flight(op) for op in self.body.ops if op.attrs.get("ahead"))
        most = self.hardware.most_registers - _BESIDE_TILES - held
        return max(0, min(most, self.hardware.prefetch_registers - under_way))

    def registers_in_flight(self, load: Op) -> int:
        """A vector that is spread over a larger tile is loaded in that tile's layout, where threads hold copies."""

        def onward(value: Value) -> list[Value]:
            steps = (op for op in self.users[value] if op.definition.elementwise or op.name == "reshape")
            return [op.result for op in steps]

        tile = load.result
        spread = [op for value in inputs_first([tile], onward) for op in self.users[value] if op.name == "broadcast"]
        count = tile.type.numel // self.threads
        for op in spread if tile.shape else ():
            own = max(1, op.result.type.numel // self.threads)
            along_rows = op.operands[0].shape[-1] == 1
            count = max(count, min(tile.type.numel, own // 8 if along_rows else own // 2))
        return max(1, count * tile.dtype.itemsize // REGISTER_BYTES)
