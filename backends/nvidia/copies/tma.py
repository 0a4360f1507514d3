"""Turns the asynchronous copies and the stores of affine tiles into TMA, and records why when one cannot be.

    ring.async_copy %pointers, %mask, …, %slot   →   if the tile is regular:
                                                         nv.tma_load %origin, %columns, %rows, %pitch, %slot
                                                     else:
                                                         ring.async_copy %pointers, %mask, …, %slot, rare=True

What it assumes of a tile (that it is affine, aligned and does not wrap) is proven, or tested at run time beside a plain
access. A TMA store lands late, so its memory may have no later access but the same store's next iteration, which waits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....compiler.analysis.alias import AliasAnalysis, may_alias
from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.analysis.sources import inputs_first
from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.effects import ACCESSES, CONTROL_FLOW
from ....compiler.ir.planned import slot_layout
from ....compiler.ir.remarks import Cause, because, reason
from ....compiler.ir.types import int64
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.schedule.addressing import loops_in
from ..matrix.atoms import NvidiaHardware
from ..targets import NARROWEST_ASYNC_COPY, SWIZZLE_ROWS
from .tensor_maps import ALIGNMENT, LARGEST_PITCH, Formula, formula_for

_MOST_ONE_BY_ONE = 2048  # elements of an iteration, for each of which a producer's thread would have to wait


class _Tile(NamedTuple):
    operands: tuple[Value, ...]  # origin, columns, rows, pitch
    axis: int
    pitch: Formula
    guard: Value
    nearly_always: bool  # whether the guard fails only on overflows and on pitches of a terabyte


def _obstacle_in_slot(tile: Value, axis: int) -> str | None:
    layout, chunk = slot_layout(tile), axis_bits(tile.shape, axis)[: log2(WIDEST_ACCESS // tile.dtype.itemsize)]
    if layout.inner_axis != axis:
        return "the compiler could not tell in advance which axis is contiguous"
    return None if layout.adjacent()[: len(chunk)] == chunk else "the tensor cores need its rows split up"


class _TmaRewriter(Builder):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function, self.facts = function, IndexAnalysis(function)
        self.repeated = {op for loop in loops_in(function.body) for op in loop.walk()}

    def read(self, op: Op) -> _Tile | str:
        """An access as TMA sees it, or why it cannot."""
        if not self.function.allows("tma"):
            return "tma is disabled"
        (pointer, mask, other), itemsize = op.operands[:3], op.operands[0].dtype.element_ty.itemsize
        reader = AffineReader(self, self.facts)
        if isinstance(matrix := reader.matrix(pointer, mask), str):
            return matrix
        form, box, axis = matrix
        if pointer.shape[axis] * itemsize < WIDEST_ACCESS or pointer.shape[1 - axis] < SWIZZLE_ROWS:
            return f"TMA wants at least {SWIZZLE_ROWS} rows of {WIDEST_ACCESS} bytes"
        pitch = form.strides[1 - axis]
        formula, known = formula_for(pitch, self.function.body.args, self.facts), self.facts[pitch]
        if formula is None or not known.likely_non_negative:
            return "the stride between rows is negative, or is not known at launch; pass it as an argument"
        if known.common_divisor * itemsize < ALIGNMENT:
            text = f"the stride between rows is not a multiple of {ALIGNMENT} bytes; pad the rows"
            return reason(Cause.UNALIGNED_ROWS, text)
        columns, rows = box.counts[axis], self.select(box.alive, box.counts[1 - axis], 0)
        guards = [*form.conditions, *box.conditions, reader.test("le", 0, pitch, likely=True)]
        guards.append(reader.test("le", pitch, LARGEST_PITCH // itemsize, likely=True))
        if self.facts[form.origin].common_divisor < ALIGNMENT:
            guards.append(self.eq(self.and_(self.bitcast(form.origin, int64), ALIGNMENT - 1), 0))
        if self.facts[columns].common_divisor * itemsize < ALIGNMENT:
            guards.append(self.eq(self.and_(columns, ALIGNMENT // itemsize - 1), 0))
        if op.name == "ring.async_copy" and not other.is_all_zero_bits:  # TMA fills with zeros
            guards += [self.eq(columns, pointer.shape[axis]), self.eq(rows, pointer.shape[1 - axis])]
        return _Tile(
            (form.origin, columns, rows, pitch), axis, formula, reader.all_of(guards), reader.are_likely(guards)
        )

    def use_tma(self, block: Block, obstacle: Callable[[Op], str | None], name: str) -> None:
        old, block.ops = block.ops, []
        for op in old:
            for region in op.regions:
                self.use_tma(region, obstacle, name)
            self.block, self.location = block, op.location
            tile = None if op.name != name or op.attrs.get("rare") else obstacle(op) or self.read(op)
            if isinstance(tile, _Tile) and name == "ring.async_copy":
                tile = _obstacle_in_slot(op.tile, tile.axis) or tile
            if isinstance(tile, _Tile):
                self._emit(op, tile)
            else:
                self.append(op)
            if tile and op.operands[0].shape:
                self.function.remark("tma", self._verdict(tile), op.location)

    @staticmethod
    def _verdict(tile: _Tile | str) -> str:
        if isinstance(tile, str):
            return because("not TMA", tile)
        return "TMA" if tile.nearly_always else "TMA for tiles that prove at run time to be plain rectangles"

    def _emit(self, op: Op, tile: _Tile) -> None:
        may_overwrite = op.name == "store" and op in self.repeated

        def by_tma() -> None:
            shape = op.operands[0].shape
            attrs = {"axis": tile.axis, "pitch": tile.pitch, "sizes": (shape[tile.axis], shape[1 - tile.axis])}
            if op.name == "store":
                self.emit("nv.tma_store", op.operands[2], *tile.operands, **attrs)
            else:
                self.emit("nv.tma_load", *tile.operands, op.operands[3], **attrs)

        def as_written() -> None:
            if tile.nearly_always:
                op.attrs = op.attrs | {"rare": True, "at_once": True}
            self.append(op)
            if may_overwrite:
                self.emit("nv.global_proxy_fence")

        if may_overwrite:  # whichever way this iteration stores, those before it must have landed, from every warp
            self.emit("nv.stores_landed")
        self.branch(tile.guard, by_tma, as_written)


def obstacle_to_tma(function: Function, loads: Sequence[Op]) -> str | None:
    """What would keep TMA from one of these loads, if producers were to fetch them."""
    return next((tile for tile in map(_TmaRewriter(function).read, loads) if isinstance(tile, str)), None)


def producers_keep_up(function: Function, loads: Sequence[Op]) -> bool:
    """Not if the rows of many of a loop's loads lie so that neither TMA nor cp.async can move them."""
    rewriter = _TmaRewriter(function)

    def goes_one_by_one(load: Op) -> bool:
        form, itemsize = AffineReader(Builder(), rewriter.facts).form(load.pointer), load.result.dtype.itemsize
        pitches = [stride for stride in form.strides if stride.constant != 1] if form else []
        return any(rewriter.facts[pitch].common_divisor * itemsize < NARROWEST_ASYNC_COPY for pitch in pitches)

    slow = list(filter(goes_one_by_one, loads))
    if sum(load.result.type.numel for load in slow) <= _MOST_ONE_BY_ONE:
        return True
    for load in slow:
        cause = tile if isinstance(tile := rewriter.read(load), str) else "its rows may not be aligned"
        function.remark("tma", because("not TMA", cause), load.location)
        function.remark("pipeline", "all warps load it, since it moves an element at a time", load.location)
    return False


@compiler_pass
def use_tma_for_loads(function: Function) -> None:
    _TmaRewriter(function).use_tma(function.body, lambda op: None, "ring.async_copy")


def _is_accumulator(tile: Value, hardware: NvidiaHardware) -> bool:
    """Whether a tile will be in the layout of a dot's result, in which each warp has whole boxes."""

    def laid_out_like(value: Value) -> list[Value]:
        if op := value.made_by(*CONTROL_FLOW):
            regions = op.regions if op.name == "if" else op.regions[-1:]
            return [region.yields[op.results.index(value)] for region in regions]
        op = value.op
        return op.operands if op and (op.definition.elementwise or op.name == "permute") else []

    makers = filter(None, (value.op for value in inputs_first([tile], laid_out_like)))
    return any(op.name == "ring.read" or hardware.is_fed_by_producers(op) for op in makers)


@compiler_pass
def use_tma_for_stores(function: Function, hardware: NvidiaHardware, slots: int, slot_size: int) -> None:
    """In the consumers' partition. A TMA store lands some time later, so nothing else may care when."""
    roots, ops = AliasAnalysis(function), list(function.body.walk())
    consumer = next(op for op in ops if op.name == "partitions").regions[0]
    accesses = [op for op in consumer.walk() if op.name in ACCESSES]
    meetings = [op for op in consumer.walk() if op.name == "rendezvous"]
    bodies = [set(loop.walk()) for loop in loops_in(consumer)]

    def obstacle(store: Op) -> str | None:
        repeated = {op for body in bodies if store in body for op in body}
        # A load that comes before it, and is not repeated, has a barrier between it and the store.
        done = [] if repeated else [op for op in accesses[: accesses.index(store)] if op.name == "load"]
        others = [op for op in accesses if op is not store and op not in done]
        if not slots:
            return "no shared memory is left to stage it in"
        if not _is_accumulator(store.operands[2], hardware):
            return "only the results of dots are stored by TMA, and not once they have been reduced or split"
        if any(op in repeated or ops.index(op) > ops.index(store) for op in meetings):
            return "the producer warps may read it afterwards"
        if any(
            op.name.startswith("atomic") or may_alias(roots[op.operands[0]], roots[store.operands[0]]) for op in others
        ):
            return "another access to the same argument, or an atomic, must stay in order with it"
        later = accesses[accesses.index(store) :]
        # The next iteration's loads come later too. A lane keeps its own order, which tells only on tiles of one shape.
        later += [op for op in accesses if op in repeated and op.operands[0].shape == store.operands[0].shape]
        return "a later load might read it through another argument" if any(op.name == "load" for op in later) else None

    _TmaRewriter(function).use_tma(consumer, obstacle, "store")
    if any(op.name == "nv.tma_store" for op in consumer.walk()):
        begin = Op("nv.staging_begin", (), {"slots": slots, "size": slot_size})
        consumer.ops = [begin, *consumer.ops, Op("nv.staging_end", (), {})]
