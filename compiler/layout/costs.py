"""What an operation costs in a layout, in the units of `Access.cost`: cycles of a multiprocessor for each subgroup."""

from __future__ import annotations

from ..ir import Op
from .accesses import conversion_cost
from .bits import axis_bits
from .hardware import Hardware
from .registers import Layout

_ARITHMETIC, _SPECIAL_FUNCTION, _SHUFFLE = 0.25, 2.0, 1.25
_SPECIAL_FUNCTIONS = ("exp2", "log2", "sin", "cos", "tanh", "div", "sqrt", "rsqrt")
COMBINING = ("reduce", "scan", "butterfly")


def work_per_register(op: Op) -> float:
    if op.name in _SPECIAL_FUNCTIONS:
        return _SPECIAL_FUNCTION
    return _ARITHMETIC if op.definition.elementwise else 0


def scatters(layout: Layout, axis: int, hardware: Hardware) -> bool:
    """Whether lanes should share out a reduction's results as they combine them. The results must then be gathered
    again, unless they pass through shared memory anyway."""
    lanes, subgroups = map(len, layout.along(axis))
    return hardware.has_dear_shuffles and layout.without(axis).count >= 4 and lanes >= (1 if subgroups else 3)


def _reduction_cost(layout: Layout, axis: int, hardware: Hardware) -> float:
    (lanes, subgroups), results = map(len, layout.along(axis)), layout.without(axis).count
    steps = min(lanes, 2.5) if scatters(layout, axis, hardware) else lanes
    return results * steps * _SHUFFLE + bool(subgroups) * _exchange_cost(results * min(1 << subgroups, 4))


def _scan_cost(layout: Layout, axis: int) -> float:
    total, totals = 0.0, layout.count
    for bit in axis_bits(layout.shape, axis):
        if bit in layout.registers:
            totals //= 2
        else:
            total += totals * (_SHUFFLE + 2 * _ARITHMETIC) if bit in layout.lanes else _exchange_cost(totals)
    return total


def _exchange_cost(registers: int) -> float:
    """Between subgroups."""
    return conversion_cost(registers, 4)


def combining_cost(op: Op, layout: Layout, hardware: Hardware) -> float:
    """Of what crosses between threads in an operation of `COMBINING`."""
    axis, tiles = op.attrs["axis"], len(op.operands)
    if op.name == "reduce":
        return tiles * _reduction_cost(layout, axis, hardware)
    if op.name == "scan":
        return tiles * _scan_cost(layout, axis)
    crossed = {bit for n, bit in enumerate(axis_bits(layout.shape, axis)) if op.attrs["mask"] >> n & 1}
    shuffles = layout.count * _SHUFFLE if crossed & set(layout.lanes) else 0
    return shuffles + (_exchange_cost(layout.count) if crossed & set(layout.subgroups) else 0)
