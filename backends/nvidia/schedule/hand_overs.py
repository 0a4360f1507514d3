"""Gets tcgen05's operands to the MMA warp, and fits all that passes between it and the consumers into tensor memory.

The tensor cores read a fetched tile where it lands, if they can. Any other operand, such as attention's probabilities
or weights that are unpacked, the consumers hand over through a ring: A in tensor memory, and B in shared memory.

    %p = cast %weights, to=fp16                 %p = cast %weights, to=fp16
    ...                                 →       %handed = nv.hand_over %p, ring=#p
    %d = nv.tensor_dot %p, %v, %c               ...
                                                %d = nv.tensor_dot %handed, %v, %c
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Block, Function, Op, Value, compiler_pass
from ....compiler.ir.planned import Ring
from ....compiler.layout.accesses import describe_access
from ....compiler.layout.mma import OPERANDS, MmaAtom
from ....compiler.layout.shared import WIDEST_ACCESS, SharedLayout
from ..matrix.atoms import NvidiaHardware
from ..matrix.descriptors import derive_descriptor
from ..matrix.tcgen05 import COLUMNS, matrix_layout
from ..targets import CONSUMERS, MMA_WARP
from .fetches import Fetch

_COLUMN_STEP = 8  # at which slots start; no instruction asks for more


def slot_columns(ring: Ring) -> int:
    """Of tensor memory."""
    columns = ring.layouts[0].columns(ring.types[0].scalar.itemsize) if ring.space == "tensor" else 0
    return -(-columns // _COLUMN_STEP) * _COLUMN_STEP


def rings_in(block: Block) -> list[Ring]:
    return list(dict.fromkeys(op.attrs["ring"] for op in block.walk() if "ring" in op.attrs))


class _HandOvers:
    def __init__(self, function: Function, fetches: Sequence[Fetch], hardware: NvidiaHardware) -> None:
        self.function, self.hardware, self.facts = function, hardware, IndexAnalysis(function)
        self.slots = {load: layout for fetch in fetches for load, layout in zip(fetch.loads, fetch.ring.layouts)}
        self.handed: dict[tuple[Value, str], Op] = {}

    def _in_slot(self, tile: Value) -> SharedLayout | None:
        if view := tile.made_by("permute"):
            layout = self._in_slot(view.source)
            return layout and layout.permuted(view.attrs["order"])
        return self.slots.get(tile.op) if tile.op else None

    def _loaded_along(self, tile: Value) -> int | None:
        """The contiguous axis of the load that a tile is computed from, element by element."""
        axes = [0, 1]
        while (op := tile.op) and (op.definition.elementwise or op.name == "permute"):
            axes = [op.attrs["order"][axis] for axis in axes] if op.name == "permute" else axes
            tile = op.operands[op.name == "select"]
        return axes.index(describe_access(op, self.facts).axis) if op and op.name == "load" else None

    def _through_shared(self, tile: Value, atom: MmaAtom) -> dict[str, object]:
        """For B, whose rows are along K unless the tensor cores can read it as it comes."""
        itemsize, axis = tile.dtype.itemsize, self._loaded_along(tile)
        layout, attrs = self.hardware.shared_layout(tile.shape, itemsize, 1 if axis is None else axis), {}
        if not derive_descriptor(layout, atom, "b"):
            layout = self.hardware.shared_layout(tile.shape, itemsize, 0)
            if axis == 1:
                attrs["layout"] = self.hardware.team.transposing(tile.shape, 1, 0, WIDEST_ACCESS // itemsize)
        return {"ring": Ring((tile.type,), (layout,), 1, True, "shared", CONSUMERS, (MMA_WARP,)), **attrs}

    def _hand_over(self, tile: Value, name: str, dot: Op) -> Op:
        if name == "b":
            attrs = self._through_shared(tile, dot.attrs["mma"].atom)
        else:
            layout = matrix_layout(tile.shape)
            attrs = {"ring": Ring((tile.type,), (layout,), 1, True, "tensor", CONSUMERS, (MMA_WARP,))}
        text = f"the consumer warps hand {name.capitalize()} over to the MMA warp, since it is not read where it lands"
        self.function.remark("dot", text, dot.location)
        return Op("nv.hand_over", [tile], attrs, location=dot.location)

    def visit(self, block: Block, outer: Sequence[tuple[Block, Op]] = ()) -> None:
        """`outer` are the blocks around this one, each with its operation that leads here."""
        for op in list(block.ops):
            for region in op.regions:
                self.visit(region, [*outer, (block, op)])
            for position, (name, tile) in enumerate(zip(OPERANDS, op.operands)) if op.name == "nv.tensor_dot" else ():
                slot = self._in_slot(tile)
                if name == "c" or name in "ab" and slot and derive_descriptor(slot, op.attrs["mma"].atom, name):
                    continue
                if (tile, name) not in self.handed:
                    self.handed[tile, name] = self._hand_over(tile, name, op)
                    _insert(self.handed[tile, name], [*outer, (block, op)])
                op.operands[position] = self.handed[tile, name].result


def _insert(hand_over: Op, path: Sequence[tuple[Block, Op]]) -> None:
    """In the tile's own block, so once for a whole loop if it can be. A computed tile goes at once, and frees its
    registers. A fetched one must not be asked for before its first user would ask, or the partitions may deadlock."""
    tile = hand_over.source
    block, user = next((block, user) for block, user in path if tile in block.args or tile.op in block.ops)
    is_computed = tile.op is not None and tile.op.definition.elementwise
    block.ops.insert(block.ops.index(tile.op) + 1 if tile.op and is_computed else block.ops.index(user), hand_over)


def _replace_rings(function: Function, replacements: Mapping[Ring, Ring]) -> None:
    for op in (op for op in function.body.walk() if op.attrs.get("ring") in replacements):
        op.attrs["ring"] = replacements[op.attrs["ring"]]


def _share_rings(function: Function) -> None:
    """Rings of one kind become one if each is done with before the next begins, as those of two loops are."""
    order, users = {op: n for n, op in enumerate(function.body.walk())}, function.body.users()
    ends = {op.attrs["ring"]: position for op, position in order.items() if "ring" in op.attrs}
    for block in (function.body, *(region for op in order for region in op.regions)):
        for hand_over in (op for op in block.ops if op.name == "nv.hand_over"):
            last = next(op for op in reversed(block.ops) if not set(op.walk()).isdisjoint(users[hand_over.result]))
            ends[hand_over.attrs["ring"]] = max(order[op] for op in last.walk())
    starts = {op.attrs["ring"]: order[op] for op in reversed(order) if "ring" in op.attrs}
    free_from: dict[Ring, int] = {}
    shared = {}
    for ring in sorted(starts, key=starts.__getitem__):
        idle = (other for other, end in free_from.items() if end < starts[ring] and vars(other) == vars(ring))
        shared[ring] = next(idle, ring)
        free_from[shared[ring]] = ends[ring]
    _replace_rings(function, shared)


@compiler_pass
def hand_over_operands(function: Function, fetches: Sequence[Fetch], hardware: NvidiaHardware) -> None:
    """In place, once accumulators are placed. Where tensor memory is short, A goes through shared memory too."""
    _HandOvers(function, fetches, hardware).visit(function.body)
    _share_rings(function)
    users = function.body.users()
    for op in (op for op in function.body.walk() if op.name == "nv.hand_over" and op.attrs["ring"].space == "tensor"):
        if users[op.result][0].a is op.result and sum(map(slot_columns, rings_in(function.body))) > COLUMNS:
            layout = hardware.shared_layout(op.result.shape, op.result.dtype.itemsize, 1)
            _replace_rings(function, {op.attrs["ring"]: replace(op.attrs["ring"], layouts=(layout,), space="shared")})


def hand_over_stages(function: Function, columns: int, persistent: bool) -> dict[Ring, int] | None:
    """The depth of each ring between the consumers and the MMA warp, or None if they do not fit in so many columns.
    A second slot lets one side work while the other has the first. Those that are used most often get theirs first."""
    stages = dict.fromkeys(rings_in(function.body), 1)
    loops = [op for op in function.body.walk() if op.name in ("for", "while")]
    repeated = [op for loop in loops for op in loop.walk()] + [op for op in function.body.walk() if persistent]
    spare = columns - sum(map(slot_columns, stages))
    for ring in (op.attrs["ring"] for op in repeated if op.name in ("nv.accumulator_open", "nv.hand_over")):
        if stages[ring] == 1 and not ring.is_lent and slot_columns(ring) <= spare:
            stages[ring], spare = 2, spare - slot_columns(ring)
    return stages if spare >= 0 else None
