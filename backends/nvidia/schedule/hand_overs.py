"""Gets tcgen05's operands to the MMA warp, and fits all that passes between it and the consumers into tensor memory.

The tensor cores read a fetched tile where it lands, if they can. Any other operand, such as attention's probabilities
or weights that are unpacked, the consumers hand over through a ring: A in tensor memory, and B in shared memory.
All that a block-scaled dot takes goes through shared memory, padded if the instruction reads more than there is.

    %p = cast %weights, to=fp16                 %p = cast %weights, to=fp16
    ...                                 →       %handed = ring.hand_over %p, ring=#p
    %d = nv.tensor_dot %p, %v, %c               ...
                                                %d = nv.tensor_dot %handed, %v, %c
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.index.views import untransposed
from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.planned import Ring
from ....compiler.layout.accesses import describe_access
from ....compiler.layout.mma import OPERANDS, SCALES, MmaAtom
from ....compiler.layout.shared import WIDEST_ACCESS, SharedLayout
from ....compiler.schedule.fetches import Fetch
from ..matrix.atoms import NvidiaHardware
from ..matrix.descriptors import derive_descriptor
from ..matrix.tcgen05 import COLUMNS, LANES, SCALE_CHUNK, matrix_layout, register_layout, scale_layout
from ..targets import CONSUMERS, MMA_WARP

_COLUMN_STEP = 8  # at which slots start; no instruction asks for more
_FP4_RUN = 8  # bytes; beside an fp8 operand, as many bytes of padding follow each such run of fp4 pairs


def slot_columns(ring: Ring) -> int:
    """Of tensor memory."""
    columns = ring.layouts[0].columns(ring.types[0].scalar.itemsize) if ring.space == "tensor" else 0
    return -(-columns // _COLUMN_STEP) * _COLUMN_STEP


def scale_columns(function: Function) -> int:
    """Of tensor memory, into which each block-scaled dot first copies its scales. The tensor cores do that in turn."""
    dots = [
        op
        for op in function.body.walk()
        if op.name in ("nv.tensor_dot", "nv.tensor_mma") and op.attrs["mma"].atom.block
    ]
    return max((sum(scale.type.numel for scale in dot.operands[-2:]) // LANES for dot in dots), default=0)


def _repeated(b: Builder, tile: Value, axis: int, run: int, times: int) -> Value:
    """Each `run` of elements along an axis, so many times over."""
    if times <= 1:
        return tile
    before, size, after = tile.shape[:axis], tile.shape[axis], tile.shape[axis + 1 :]
    runs = b.reshape(tile, (*before, size // run, 1, run, *after))
    return b.reshape(b.broadcast(runs, (*before, size // run, times, run, *after)), (*before, size * times, *after))


def rings_in(block: Block) -> list[Ring]:
    return list(dict.fromkeys(op.attrs["ring"] for op in block.walk() if "ring" in op.attrs))


def _fewest_columns(function: Function) -> int:
    return sum(map(slot_columns, rings_in(function.body))) + scale_columns(function)


class _HandOvers:
    def __init__(self, function: Function, fetches: Sequence[Fetch], hardware: NvidiaHardware) -> None:
        self.function, self.hardware, self.facts = function, hardware, IndexAnalysis(function)
        self.slots = {load: layout for fetch in fetches for load, layout in zip(fetch.loads, fetch.ring.layouts)}
        self.handed: dict[tuple[Value, str, str], Value] = {}

    def _in_slot(self, tile: Value) -> SharedLayout | None:
        source, order = untransposed(tile)
        layout = self.slots.get(source.op) if source.op else None
        return layout and layout.permuted(order)

    def _loaded_along(self, tile: Value) -> int | None:
        """The contiguous axis of the load that a tile is computed from, element by element."""
        axes = [0, 1]
        while (op := tile.op) and (op.definition.elementwise or op.name == "permute"):
            axes = [op.attrs["order"][axis] for axis in axes] if op.name == "permute" else axes
            tile = op.operands[op.name == "select"]
        return axes.index(describe_access(op, self.facts).axis) if op and op.name == "load" else None

    def _through_shared(self, tile: Value, padded: Value, name: str, atom: MmaAtom) -> dict[str, Any]:
        """Its rows are along K, unless the tensor cores can read it as it comes."""
        along_k, axis = 1 - "ab".index(name), self._loaded_along(tile)
        shape, itemsize, attrs = padded.shape, tile.dtype.itemsize, {}
        layout = self.hardware.shared_layout(shape, itemsize, 1 if axis is None else axis)
        if not derive_descriptor(layout, atom, name):
            layout = self.hardware.shared_layout(shape, itemsize, along_k)
            if axis == 1 - along_k and padded is tile:
                attrs["layout"] = self.hardware.team.transposing(shape, axis, along_k, WIDEST_ACCESS // itemsize)
        return {"ring": _ring(padded, layout, "shared"), **attrs}

    def _hand_over(self, b: Builder, tile: Value, name: str, atom: MmaAtom) -> Value:
        scaling = atom.detail.scaling
        if name in SCALES:
            for axis, (size, least) in enumerate(zip(tile.shape, SCALE_CHUNK)):
                tile = _repeated(b, tile, axis, size, least // size)
            return b.op("ring.hand_over", tile, ring=_ring(tile, scale_layout(tile.shape), "shared"))
        if name == "a" and not scaling:
            layout = matrix_layout(tile.shape)
            own = register_layout(layout, tile.dtype, self.hardware.team)
            return b.op("ring.hand_over", tile, ring=_ring(tile, layout, "tensor"), layout=own)
        padded = _repeated(b, tile, 1 - "ab".index(name), _FP4_RUN, 2) if scaling and scaling.is_padded(name) else tile
        return b.op("ring.hand_over", padded, **self._through_shared(tile, padded, name, atom))

    def _is_read_in_place(self, tile: Value, name: str, atom: MmaAtom) -> bool:
        if not (slot := self._in_slot(tile)):
            return False
        if name in SCALES:
            return slot == scale_layout(tile.shape)
        is_padded = atom.detail.scaling and atom.detail.scaling.is_padded(name)
        return not is_padded and derive_descriptor(slot, atom, name) is not None

    def _connect(self, dot: Op, path: Sequence[tuple[Block, Op]]) -> None:
        atom = dot.attrs["mma"].atom
        for position, (name, tile) in enumerate(zip(OPERANDS, dot.operands)):
            if name == "c" or self._is_read_in_place(tile, name, atom):
                continue
            if (key := (tile, name, atom.detail.kind)) not in self.handed:
                builder = Builder()
                builder.location = dot.location
                self.handed[key] = self._hand_over(builder, tile, name, atom)
                _insert(builder.block.ops, tile, path)
                what = name.capitalize().replace("_scale", "'s scales")
                text = (
                    f"the consumer warps hand {what} over to the MMA warp, which cannot take that straight from a load"
                )
                self.function.remark("dot", text, dot.location)
            dot.operands[position] = self.handed[key]

    def visit(self, block: Block, outer: Sequence[tuple[Block, Op]] = ()) -> None:
        """`outer` are the blocks around this one, each with its operation that leads here."""
        for op in list(block.ops):
            for region in op.regions:
                self.visit(region, [*outer, (block, op)])
            if op.name == "nv.tensor_dot":
                self._connect(op, [*outer, (block, op)])


def _ring(tile: Value, layout: object, space: str) -> Ring:
    return Ring((tile.type,), (layout,), 1, True, space, CONSUMERS, (MMA_WARP,))


def _insert(hand_over: Sequence[Op], tile: Value, path: Sequence[tuple[Block, Op]]) -> None:
    """In the tile's own block, so once for a whole loop if it can be. A computed tile goes at once, and frees its
    registers. A fetched one must not be asked for before its first user would ask, or the partitions may deadlock."""
    block, user = next((block, user) for block, user in path if tile in block.args or tile.op in block.ops)
    is_computed = tile.op is not None and tile.op.definition.elementwise
    place = block.ops.index(tile.op) + 1 if tile.op and is_computed else block.ops.index(user)
    block.ops[place:place] = hand_over


def _replace_rings(function: Function, replacements: Mapping[Ring, Ring]) -> None:
    for op in (op for op in function.body.walk() if op.attrs.get("ring") in replacements):
        op.attrs["ring"] = replacements[op.attrs["ring"]]


def _share_rings(function: Function) -> None:
    """Rings of one kind become one if each is done with before the next begins, as those of two loops are."""
    order, users = {op: n for n, op in enumerate(function.body.walk())}, function.body.users()
    ends = {op.attrs["ring"]: position for op, position in order.items() if "ring" in op.attrs}
    for block in (function.body, *(region for op in order for region in op.regions)):
        for hand_over in (op for op in block.ops if op.name == "ring.hand_over"):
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
    handed = [op for op in function.body.walk() if op.name == "ring.hand_over" and op.attrs["ring"].space == "tensor"]
    for op in (op for op in handed if op.attrs["ring"].space == "tensor"):
        if users[op.result][0].a is op.result and _fewest_columns(function) > COLUMNS:
            layout = hardware.shared_layout(op.result.shape, op.result.dtype.itemsize, 1)
            _replace_rings(function, {op.attrs["ring"]: replace(op.attrs["ring"], layouts=(layout,), space="shared")})
    for op in (op for op in handed if op.attrs["ring"].space == "shared"):
        del op.attrs["layout"]


def hand_over_stages(function: Function, columns: int, persistent: bool) -> dict[Ring, int] | None:
    """The depth of each ring between the consumers and the MMA warp, or None if they do not fit in so many columns.
    A second slot lets one side work while the other has the first. Those that are used most often get theirs first."""
    stages = dict.fromkeys(rings_in(function.body), 1)
    loops = [op for op in function.body.walk() if op.is_loop]
    repeated = [op for loop in loops for op in loop.walk()] + [op for op in function.body.walk() if persistent]
    spare = columns - _fewest_columns(function)
    for ring in (op.attrs["ring"] for op in repeated if op.name in ("nv.accumulator_open", "ring.hand_over")):
        if stages[ring] == 1 and not ring.is_lent and slot_columns(ring) <= spare:
            stages[ring], spare = 2, spare - slot_columns(ring)
    return stages if spare >= 0 else None
