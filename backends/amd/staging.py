"""The way of a dot's operands from global memory, through LDS, to the registers of its instruction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ...compiler.analysis.axes import AxisAnalysis
from ...compiler.ir import Block, Function, Op, Value
from ...compiler.layout.accesses import describe_access
from ...compiler.layout.bits import axis_bits, log2
from ...compiler.layout.registers import Layout
from ...compiler.layout.shared import BANK_ROW, WIDEST_ACCESS, Copy, SharedLayout, best_copy
from ...compiler.passes.tile_dots import computed_from
from .atoms import AmdHardware
from .banks import swizzle

Users = Mapping[Value, Sequence[Op]]
_MOST_RESIDENT_BYTES = 256  # of one lane's registers, for an operand that stays in them through a loop


def _depth_axis(load: Op, users: Users) -> tuple[int, int] | None:
    """The axis of a loaded tile that is K to the first dot that it reaches, and that operand's itemsize."""
    rank, flipped = len(load.result.shape), {load.result: False}
    for value, user in computed_from(load.result, users):
        if user.name == "dot" and user.attrs["mma"] and value in user.operands[:2] and value in flipped:
            return rank - 1 - ((value is not user.operands[0]) != flipped[value]), value.dtype.itemsize
        if value in flipped and (user.definition.elementwise or user.name == "permute"):
            flipped[user.result] = flipped[value] != (user.name == "permute" and user.attrs["order"][-1] != rank - 1)
    return None


def plan_fetches(function: Function, hardware: AmdHardware) -> Function:
    """In place. Where an operand is not contiguous along K, has each lane load several neighbours along K as well, so
    that it can transpose them in its registers and write whole words to LDS."""
    users, axes, team = function.body.users(), AxisAnalysis(function), hardware.team
    for op in function.body.walk():
        if op.name != "load" or len(op.result.shape) < 2 or not (found := _depth_axis(op, users)):
            continue
        (k_axis, itemsize), access, shape = found, describe_access(op, axes), op.result.shape
        if access.axis == k_axis or any(atom.itemsize == itemsize for atom in hardware.shared_loads):
            continue
        own = max(1, math.prod(shape) // team.size)
        width = min(access.widest, max(1, own // max(1, 4 // itemsize)))
        depth = min(own // width, WIDEST_ACCESS // itemsize)
        along, down = axis_bits(shape, access.axis), axis_bits(shape, k_axis)
        kept, line = (*along[: log2(width)], *down[: log2(depth)]), log2(BANK_ROW // access.itemsize)
        order = dict.fromkeys((*along[:line], *down, *along, *(1 << n for n in range(log2(math.prod(shape))))))
        bits = [bit for bit in order if bit not in kept]
        op.attrs["layout"] = team.layout(shape, bits, bits[log2(team.subgroup_size) :])
    return function


def _matrix_operand(op: Op, value: Value) -> Iterator[Layout]:
    if op.name == "dot" and op.attrs["mma"]:
        yield from (op.attrs["mma"].layout(name) for name, operand in zip("ab", op.operands) if operand is value)


def keep_invariants_in_registers(function: Function) -> Function:
    """In place. An A that a loop would read from LDS on every trip, such as attention's queries, is read before it."""

    def visit(block: Block, before: list[Op] | None, inside: set[Value]) -> None:
        ops: list[Op] = []
        for op in block.ops:
            for region in op.regions:
                loop = op.name in ("for", "while")
                visit(region, *((ops, set().union(*(r.defined() for r in op.regions))) if loop else (before, inside)))
            if before is not None and op.name == "dot" and op.attrs["mma"]:
                a, layout = op.operands[0], op.attrs["mma"].layout("a")
                small = layout.count * a.dtype.itemsize <= _MOST_RESIDENT_BYTES
                if isinstance(a.layout, SharedLayout) and a not in inside and small:
                    before.append(read := Op("convert", [a], {}, location=op.location))
                    read.result.layout, op.operands[0] = layout, read.result
            ops.append(op)
        block.ops = ops

    visit(function.body, None, set())
    return function


def _views(tile: Value, users: Users) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """A tile in LDS and its transposes, each with the tile's axes in its own order."""
    work = [(tile, tuple(range(len(tile.shape))))]
    while work:
        yield (view := work.pop())
        permutes = (user for user in users[view[0]] if user.name == "permute")
        work += [(user.result, tuple(view[1][axis] for axis in user.attrs["order"])) for user in permutes]


def _best_layout(tile: Value, source: Layout, targets: Sequence[Layout], hardware: AmdHardware) -> SharedLayout:
    itemsize = tile.dtype.itemsize

    def copies(vector: Sequence[int]) -> list[Copy]:
        write = best_copy("shared.store", source, vector, itemsize, (), source.registers)
        reads = (best_copy("shared.load", t, vector, itemsize, hardware.shared_loads, t.registers) for t in targets)
        return [write, *reads]

    def instructions(vector: Sequence[int]) -> int:
        return sum(layout.count >> len(copy.registers) for layout, copy in zip((source, *targets), copies(vector)))

    widths = range(log2(WIDEST_ACCESS // itemsize) + 1)
    vector = min((axis_bits(tile.shape, axis)[:width] for width in widths for axis in (-1, -2)), key=instructions)
    write, *reads = copies(vector)
    return swizzle(hardware.target, tile.shape, vector, write, reads)


def swizzle_operands(function: Function, hardware: AmdHardware) -> Function:
    """In place. Lays out each operand in LDS anew, now that it is known which lanes write it and which read it."""
    users = function.body.users()
    for op in function.body.walk():
        if op.name != "convert" or not isinstance(op.result.layout, SharedLayout):
            continue
        views, targets = list(_views(op.result, users)), []
        for view, order in views:
            for user in users[view]:
                layouts = [user.result.layout] if user.name == "convert" else _matrix_operand(user, view)
                targets += [layout.permuted([order.index(axis) for axis in range(len(order))]) for layout in layouts]
        if targets and not any(user.name == "gather" for view, _ in views for user in users[view]):
            best = _best_layout(op.result, op.operands[0].layout, list(dict.fromkeys(targets)), hardware)
            for view, order in views:
                view.layout = best.permuted(order)
    return function
