"""What an operation on a tile costs in a layout, in cycles of a multiprocessor for each subgroup."""

from __future__ import annotations

from ..ir import Op
from ..layout.accesses import Access
from ..layout.bits import axis_bits
from ..layout.hardware import Hardware
from ..layout.registers import REGISTER_BYTES, Layout
from ..layout.shared import WIDEST_ACCESS
from .chip import Chip, Pipe, elementwise_work

COMBINING = ("reduce", "scan", "butterfly")
_ADDRESSING = ("add", "sub", "offset", "cast", "and", "lt", "le")


def elementwise_cost(op: Op, layout: Layout, chip: Chip) -> float:
    """Nothing for any other operation. Threads that hold copies repeat the work, so they each have more of it."""
    return layout.count * chip.cycles_for(elementwise_work(op)) if op.definition.elementwise else 0


def access_cost(access: Access, layout: Layout, hardware: Hardware) -> float:
    cycles, sectors = hardware.chip.cycles, access.sectors(layout, hardware.sector)
    return layout.count / access.width(layout) * (cycles[Pipe.ACCESS] + sectors * cycles[Pipe.SECTOR])


def conversion_cost(registers: int, itemsize: int, chip: Chip) -> float:
    """Through shared memory: a barrier and a write, then a barrier and a read. A register of each lane fills a row
    of the banks."""
    return 2 * (chip.cycles[Pipe.BARRIER] + registers * max(2, itemsize) / REGISTER_BYTES * chip.cycles[Pipe.SHARED])


def rebuilding_cost(op: Op, chip: Chip) -> float:
    """For each element, in one more layout. Sums and comparisons mostly fold into the accesses that they serve."""
    return chip.cycles_for(elementwise_work(op)) if op.definition.elementwise and op.name not in _ADDRESSING else 0


def rebuilt_chain(op: Op, before: float, chip: Chip) -> float | None:
    """The `rebuilding_cost` of a chain that `op` ends, or None if converting its result is cheaper than building it
    again. That is decided before there are layouts, so it is for a thread that holds one vector. A quotient or a
    remainder is an index, and is always rebuilt: converting it would hold a load up behind two barriers."""
    cycles = before + (0 if op.name in ("quot", "rem") else rebuilding_cost(op, chip))
    registers = WIDEST_ACCESS // REGISTER_BYTES
    return cycles if registers * cycles <= conversion_cost(registers, REGISTER_BYTES, chip) else None


def shuffles_pay(words: int, candidates: int, is_private: bool, chip: Chip) -> bool:
    """Whether to convert by shuffles, if each word must be picked from so many `candidates`, and not through shared
    memory. There, a conversion that `is_private` to each subgroup needs no barriers."""
    by_shuffles = words * (candidates * chip.cycles[Pipe.SHUFFLE] + (candidates - 1) * chip.cycles[Pipe.LOGIC])
    privately = chip.exchange_cycles + 2 * words * chip.cycles[Pipe.SHARED]
    return by_shuffles < (privately if is_private else conversion_cost(words, REGISTER_BYTES, chip))


def scatters(layout: Layout, axis: int, chip: Chip) -> bool:
    """Whether lanes should share out a reduction's results as they combine them. The results must then be gathered
    again, unless they pass through shared memory anyway."""
    lanes, subgroups = map(len, layout.along(axis))
    return chip.has_dear_shuffles and layout.without(axis).count >= 4 and lanes >= (1 if subgroups else 3)


def _step_cost(chip: Chip) -> float:
    """Of fetching another lane's register and combining it."""
    return chip.cycles[Pipe.SHUFFLE] + chip.cycles[Pipe.ARITHMETIC]


def _reduction_cost(layout: Layout, axis: int, chip: Chip) -> float:
    (lanes, subgroups), results = map(len, layout.along(axis)), layout.without(axis).count
    steps = min(lanes, 2.5) if scatters(layout, axis, chip) else lanes
    exchange = conversion_cost(results * min(1 << subgroups, 4), REGISTER_BYTES, chip) if subgroups else 0
    return results * steps * _step_cost(chip) + exchange


def _scan_cost(layout: Layout, axis: int, chip: Chip) -> float:
    total, totals = 0.0, layout.count
    for bit in axis_bits(layout.shape, axis):
        if bit in layout.registers:
            totals //= 2
        elif bit in layout.lanes:
            total += totals * (_step_cost(chip) + 2 * chip.cycles[Pipe.ARITHMETIC])
        else:
            total += conversion_cost(totals, REGISTER_BYTES, chip)
    return total


def combining_cost(op: Op, layout: Layout, chip: Chip) -> float:
    """Of what crosses between threads in an operation of `COMBINING`."""
    axis, tiles = op.attrs["axis"], len(op.operands)
    if op.name == "reduce":
        return tiles * _reduction_cost(layout, axis, chip)
    if op.name == "scan":
        return tiles * _scan_cost(layout, axis, chip)
    crossed = {bit for n, bit in enumerate(axis_bits(layout.shape, axis)) if op.attrs["mask"] >> n & 1}
    shuffles = layout.count * _step_cost(chip) if crossed & set(layout.lanes) else 0
    return shuffles + (conversion_cost(layout.count, REGISTER_BYTES, chip) if crossed & set(layout.subgroups) else 0)
