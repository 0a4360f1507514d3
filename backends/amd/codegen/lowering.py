"""Where AMD's lane IR differs from the common lowering: its rules and its hooks."""

from __future__ import annotations

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.rules import Rules
from ....compiler.layout.mma import MmaAtom
from ....compiler.layout.shared import SharedLayout
from ....compiler.lowering import Lowering, conversions, stepwise_dots
from ..matrix.atoms import AmdHardware
from . import buffer_accesses, cross_lane, direct_loads

RULES = Rules()


@RULES.on("barrier")
def lower_barrier(ctx: AmdLowering, op: Op) -> None:
    ctx.emit("barrier", explicit=True)


@RULES.on("convert")
def lower_convert(ctx: AmdLowering, op: Op, values: Value) -> Value:
    result = conversions.lower_convert(ctx, op, values)
    if isinstance(op.result.layout, SharedLayout):
        ctx.emit("amd.step")  # the next iteration's loads can then have these registers
    return result


class AmdLowering(Lowering):
    rules = {**Lowering.rules, **stepwise_dots.RULES, **direct_loads.RULES, **RULES}

    shuffled = cross_lane.shuffled
    reduce_lanes = cross_lane.reduce_lanes
    access = buffer_accesses.access
    land = direct_loads.land

    def __init__(self, function: Function, hardware: AmdHardware, compact_arguments: tuple[str, ...]) -> None:
        super().__init__(function, hardware)
        self.target = hardware.target
        self.compact = [parameter.name.partition(".")[0] in compact_arguments for parameter in function.parameters]

    def atomic_width(self, op: Op) -> int:
        """Where a chip has no instruction for a pair, LLVM loops over compare-and-swap, as it would for each half."""
        return 2 if op.result.dtype.bits == 16 and self.function.allows("packed-atomics") else 1

    def takes_three(self, op: Op) -> bool:
        return op.name in ("min", "max") and op.result.dtype.bits == 32

    def between_steps(self) -> None:
        self.emit("amd.step")

    def multiply(self, atom: MmaAtom, a: Value, b: Value, c: Value, *scales: Value) -> Value:
        """The instruction takes A and B swapped: see arrangement.py."""
        return self.op(atom.op, b, a, c, *scales[::-1], atom=atom.detail)
