"""The way of a dot's operands from global memory, through LDS, to the registers of its instruction.

A swizzle assumes that a tile in LDS is reached only through its layout, so a gather's source keeps its own. Reading an
operand before its loop assumes that nothing writes it again, which holds of a tile that is defined outside.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Block, Function, Op, Value, compiler_pass
from ....compiler.layout.accesses import describe_access
from ....compiler.layout.bits import axis_bits, log2, moved_bits
from ....compiler.layout.registers import Layout
from ....compiler.layout.shared import WIDEST_ACCESS, Copy, SharedLayout, best_copy, swizzled
from ....compiler.passes.tile_dots import computed_from
from ..matrix.atoms import AmdHardware
from .banks import swizzle, swizzle_rows
from .direct import lds_order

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


@compiler_pass
def plan_fetches(function: Function, hardware: AmdHardware) -> Function:
    """In place. Where an operand is not contiguous along K, has each lane load several neighbours along K as well, so
    that it can transpose them in its registers and write whole words to LDS.

        %b: fp16[K, N] = load %p   →   %b = load %p, layout=<a lane has 8 columns of each of 2 rows>
    """
    users, facts, team = function.body.users(), IndexAnalysis(function), hardware.team
    for op in function.body.walk():
        if op.name != "load" or len(op.result.shape) < 2 or not (found := _depth_axis(op, users)):
            continue
        (k_axis, itemsize), access, shape = found, describe_access(op, facts), op.result.shape
        lds_transposes = any(atom.itemsize == itemsize for atom in hardware.shared_loads)
        if access.axis == k_axis or lds_transposes or not function.allows("register-transposition"):
            # Through a transposition, the dot's own layout would otherwise spread back to the load.
            if not access.axis == k_axis == len(shape) - 1:
                op.attrs["layout"] = access.coalesced(team)
            continue
        own = max(1, math.prod(shape) // team.size)
        width = min(access.widest, max(1, own // max(1, 4 // itemsize)))
        depth = min(own // width, WIDEST_ACCESS // itemsize)
        along, down = axis_bits(shape, access.axis), axis_bits(shape, k_axis)
        kept, line = (*along[: log2(width)], *down[: log2(depth)]), log2(hardware.cache_line // access.itemsize)
        order = dict.fromkeys((*along[:line], *down, *along, *(1 << n for n in range(log2(math.prod(shape))))))
        bits = [bit for bit in order if bit not in kept]
        op.attrs["layout"] = team.layout(shape, bits, bits[log2(team.subgroup_size) :])
    return function


@dataclass(frozen=True)
class _Read:
    layout: Layout
    bits: tuple[int, ...]  # its registers, those that should share an instruction first

    def permuted(self, order: Sequence[int]) -> _Read:
        layout = self.layout.permuted(order)
        return _Read(layout, tuple(map(moved_bits(self.layout.shape, layout.shape, order).__getitem__, self.bits)))


def _reads(op: Op, tile: Value) -> Iterator[_Read]:
    if op.name == "convert":
        yield _Read(op.result.layout, op.result.layout.registers)
    for name, operand in zip("ab", op.operands if op.name == "dot" and op.attrs["mma"] else ()):
        if operand is tile:
            yield _Read(op.attrs["mma"].layout(name), op.attrs["mma"].read_order(name))


@compiler_pass
def keep_invariants_in_registers(function: Function) -> Function:
    """In place. An A that a loop would read from LDS in every iteration, such as attention's queries, is read before
    it. Asking `assign_layouts` for `a_in_registers` would skip the swizzle that suits these banks.

        for …:                              %held = convert %queries
            dot %queries: shared<…>, …  →   for …:
                                                dot %held, …
    """

    def visit(block: Block, before: list[Op] | None, inside: set[Value]) -> None:
        ops: list[Op] = []
        for op in block.ops:
            for region in op.regions:
                loop = op.is_loop
                visit(region, *((ops, set().union(*(r.defined() for r in op.regions))) if loop else (before, inside)))
            if before is not None and op.name == "dot" and op.attrs["mma"]:
                a, layout = op.operands[0], op.attrs["mma"].layout("a")
                small = layout.count * a.dtype.itemsize <= _MOST_RESIDENT_BYTES
                if isinstance(a.layout, SharedLayout) and a not in inside and small:
                    before.append(read := Op("convert", [a], {}, location=op.location))
                    read.result.layout, op.operands[0] = layout, read.result
            ops.append(op)
        block.ops = ops

    if function.allows("register-operands"):
        visit(function.body, None, set())
    return function


def _views(tile: Value, users: Users) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """A tile in LDS and its transposes, each with the tile's axes in its own order."""
    work = [(tile, tuple(range(len(tile.shape))))]
    while work:
        yield (view := work.pop())
        permutes = (user for user in users[view[0]] if user.name == "permute")
        work += [(user.result, tuple(view[1][axis] for axis in user.attrs["order"])) for user in permutes]


def _all_reads(tile: Value, users: Users) -> list[_Read]:
    """Also those of its transposes, in terms of the tile's own axes."""
    reads = []
    for view, order in _views(tile, users):
        back = [order.index(axis) for axis in range(len(order))]
        reads += [read.permuted(back) for user in users[view] for read in _reads(user, view)]
    return list(dict.fromkeys(reads))


def _best_layout(tile: Value, source: Layout, targets: Sequence[_Read], hardware: AmdHardware) -> SharedLayout:
    itemsize = tile.dtype.itemsize

    def copies(vector: Sequence[int]) -> list[Copy]:
        write = best_copy("shared.store", source, vector, itemsize, (), source.registers)
        reads = (best_copy("shared.load", t.layout, vector, itemsize, hardware.shared_loads, t.bits) for t in targets)
        return [write, *reads]

    def instructions(vector: Sequence[int]) -> int:
        layouts = (source, *(target.layout for target in targets))
        return sum(layout.count >> len(copy.registers) for layout, copy in zip(layouts, copies(vector)))

    widths = range(log2(WIDEST_ACCESS // itemsize) + 1)
    vectors = sorted(
        {axis_bits(tile.shape, axis)[:width]: 0 for width in widths for axis in (-1, -2)}, key=instructions
    )
    for vector in vectors:
        write, *reads = copies(vector)
        # Up to here, narrower instructions cost less than conflicts would.
        if instructions(vector) < 2 * instructions(vectors[0]):
            if layout := swizzle(hardware.target, tile.shape, vector, write, reads):
                return layout
    return swizzled(tile.shape, itemsize, -1 if set(vectors[0]) <= set(axis_bits(tile.shape, -1)) else -2)


@compiler_pass
def swizzle_operands(function: Function, hardware: AmdHardware) -> Function:
    """In place. Lays out each operand in LDS anew, now that it is known which lanes write it and which read it.

        %b in <shared, along N> = convert %loaded   →   %b in <shared, along K, with no conflicts> = convert %loaded

    Its transposes follow it.
    """
    if not function.allows("operand-swizzling"):
        return function
    users = function.body.users()
    for op in function.body.walk():
        if op.name != "convert" or not isinstance(op.result.layout, SharedLayout):
            continue
        views, targets = list(_views(op.result, users)), _all_reads(op.result, users)
        if targets and not any(user.name == "gather" for view, _ in views for user in users[view]):
            best = _best_layout(op.result, op.operands[0].layout, targets, hardware)
            for view, order in views:
                view.layout = best.permuted(order)
    return function


def _slot_layout(copy: Op, order: Sequence[int], reads: Sequence[_Read], hardware: AmdHardware) -> SharedLayout:
    shape, itemsize, columns = copy.tile.shape, copy.tile.dtype.itemsize, axis_bits(copy.tile.shape, copy.attrs["axis"])
    whole = min(len(columns), log2(WIDEST_ACCESS // itemsize))
    readers = [
        best_copy("shared.load", r.layout, order[:whole], itemsize, hardware.shared_loads, r.bits) for r in reads
    ]
    movable = [bit for bit in columns[whole:] if bit in copy.pointer.layout.lanes]
    return swizzle_rows(hardware.target, shape, order, whole, movable, readers)


@compiler_pass
def lay_out_rings(function: Function, hardware: AmdHardware) -> Function:
    """In place. Lays out each slot in the order in which direct loads fill it, with a swizzle for its readers.

        %slot in <shared, by rows> = ring.acquire   →   %slot in <shared, by vector, lane and wave> = ring.acquire

    A copy that cannot be direct keeps its layout. All of a ring's waits share one.
    """
    users = function.body.users()
    for ring in (op.result for op in function.body.walk() if op.name == "ring.new"):
        waits, acquires = ([op for op in users[ring] if op.name == name] for name in ("ring.wait", "ring.acquire"))
        for tiles, slots in zip(zip(*(op.results for op in waits)), zip(*(op.results for op in acquires))):
            (copy,) = users[slots[-1]]  # the steady state's
            if order := lds_order(copy):
                reads = list(dict.fromkeys(read for tile in tiles for read in _all_reads(tile, users)))
                layout = _slot_layout(copy, order, reads if function.allows("operand-swizzling") else [], hardware)
                for view, axes in (view for each in (*tiles, *slots) for view in _views(each, users)):
                    view.layout = layout.permuted(axes)
    return function
