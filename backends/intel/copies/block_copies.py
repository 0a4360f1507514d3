"""Rewrites the planned accesses as 2D block copies, and keeps the general path for the tiles that cannot be.

A loop whose loads can be tested at the top of an iteration becomes two: the first runs on block copies, prefetching,
for as long as the tiles are legal, and the second is the loop as written, for whatever iterations are left. The first
then has no branch in it, and none of the general path's registers. Any other access gets a branch of its own.

It assumes nothing of a tile that `Surface.legal` does not test. A prefetch is only for an iteration that exists.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.analysis.sources import is_index_arithmetic, sources
from ....compiler.ir import Block, Builder, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.passes.dead_code import remove_dead_code
from ....compiler.schedule.addressing import Addressing, index_ahead
from .block_atoms import BlockCopy
from .surfaces import PITCH_ALIGNMENT, Surface, read_surface

_MOST_STAGES = 8


def _addressing(loop: Op, loads: Sequence[Op]) -> Addressing:
    return Addressing.of(loop, (value for load in loads for value in load.operands[:2]))


class _BlockCopier(Rewriter):
    def __init__(self, function: Function, copies: Mapping[Op, BlockCopy], stages: int) -> None:
        super().__init__(function)
        self.copies, self.stages, self.facts = copies, stages, IndexAnalysis(function)
        self.legal: dict[Op, bool] = {}  # for loads whose loop has decided: True in the first, False in the second

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.copies and self.legal.get(op, True):
            return self._access(op)
        if op.name == "for" and (loads := self._testable_loads(op)):
            return self._two_loops(op, loads)
        results = self.copy(op)
        for new, old in zip(results, op.results):
            self.facts.inherit(new, old)
        return results

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        for new, old in zip(args, block.args):
            self.facts.inherit(new, old)
        return super().inline(block, args)

    def surface(self, op: Op) -> Surface | None:
        surface = read_surface(AffineReader(self, self.facts), *self.mapped(op.operands[:2]))
        # Folding may have made constants of what the plan took to vary.
        return surface if isinstance(surface, Surface) and surface.axis == self.copies[op].axis else None

    def _rebuild(self, values: Iterable[Value]) -> None:
        """Build tiles of indices again here, so that they hold no registers while the block copies run."""
        for op in sources(values, is_index_arithmetic):
            (self.mapping[op.result],) = self.visit(op)

    def _access(self, op: Op) -> Sequence[Value]:
        copy, surface = self.copies[op], self.surface(op)
        if surface is None:
            return self.copy(op)

        def by_blocks() -> Sequence[Value]:
            _, mask, values = self.mapped(op.operands)
            if op.name == "store":
                return self.emit("xe.tile_store", *surface.operands, values, copy=copy, layout=copy.layout).results
            tile = self.op("xe.tile_load", *surface.operands, type=values.type, copy=copy, layout=copy.layout)
            return [tile if values.is_all_zero_bits else self.select(mask, tile, values)]

        def as_written() -> Sequence[Value]:
            with self.own_mapping():
                self._rebuild(op.operands[:2])
                # A conversion for the store's sake would be made before the branch, whichever way that goes.
                attrs = {**op.attrs, "layout": copy.layout} if op.name == "store" else op.attrs
                return self.emit(op.name, *self.mapped(op.operands), **attrs).results

        return by_blocks() if op in self.legal else self.branch(surface.legal, by_blocks, as_written)

    def _testable_loads(self, loop: Op) -> list[Op]:
        """Only in the innermost loop that has copies, or a nest would double at each level."""
        (body,) = loop.regions
        if any(inner in self.copies for op in body.walk() if op.name in ("for", "while") for inner in op.walk()):
            return []

        def is_testable(load: Op) -> bool:
            # One load that is likely to be misaligned would send the others down the general path with it.
            form = AffineReader(Builder(), self.facts).form(load.operands[0])
            assert form
            pitch = self.facts[form.strides[1 - self.copies[load].axis]]
            aligned = pitch.common_divisor * load.result.dtype.itemsize >= PITCH_ALIGNMENT
            ops = _addressing(loop, [load]).ops
            return aligned and all(op.effect is Effect.NONE and not op.regions and op.name != "dot" for op in ops)

        return [op for op in body.ops if op.name == "load" and op in self.copies and is_testable(op)]

    def _look(
        self, loop: Op, loads: Sequence[Op], index: Value, state: Sequence[Value]
    ) -> tuple[list[Surface | None], list[Value]]:
        """The surfaces of iteration `index`, given the carried values that addressing needs; and the next one's."""
        addressing = _addressing(loop, loads)
        with self.own_mapping():
            self.mapping |= addressing.at_iteration(index, state)
            self.copy_ops(addressing.ops)
            return [self.surface(load) for load in loads], self.mapped(addressing.next_state)

    def _prefetch(self, loop: Op, loads: Sequence[Op], index: Value, state: Sequence[Value]) -> list[Value]:
        def prefetch(surface: Surface, size: tuple[int, int]) -> None:
            self.emit("xe.tile_prefetch", *surface.operands, size=size)

        surfaces, following = self._look(loop, loads, index, state)
        inside = loop.body.defined()
        for load, surface in {(*load.operands,): (load, surface) for load, surface in zip(loads, surfaces)}.values():
            if surface and load.pointer in inside:  # a tile that does not move is in the cache already
                self.location, shape = load.location, load.result.shape
                size = shape[1 - surface.axis], shape[surface.axis] * load.result.dtype.itemsize
                wanted = self.and_(surface.legal, self.lt(index, self[loop.operands[0]]))
                self.branch(wanted, partial(prefetch, surface, size))
        return following

    def _two_loops(self, loop: Op, loads: list[Op]) -> Sequence[Value]:
        (body,), (iterations, *initial), addressing = loop.regions, self.mapped(loop.operands), _addressing(loop, loads)
        ahead = max(0, min(loop.attrs.get("num_stages", self.stages), _MOST_STAGES) - 1)
        ahead = ahead if self.function.allows("software-pipelining") else 0
        state = addressing.state_in(initial)
        for index in range(ahead):
            state = self._prefetch(loop, loads, self.constant(index, iterations.type), state)

        def test(index: Value, *values: Value) -> list[Value]:
            legal = self.lt(index, iterations)
            for surface in self._look(loop, loads, index, addressing.state_in(values))[0]:
                legal = self.and_(legal, surface.legal) if surface else legal
            return [legal]

        def block_iteration(index: Value, *values: Value) -> list[Value]:
            later = values[len(initial) :]
            if ahead:
                later = (*self._prefetch(loop, loads, index_ahead(self, self.facts, loop, index, ahead), later),)
            return [self.add(index, 1), *self.inline(body, [index, *values[: len(initial)]]), *later]

        self.legal |= dict.fromkeys(loads, True)
        start = [self.constant(0, iterations.type), *initial, *state]
        regions = [self.region([value.type for value in start], build) for build in (test, block_iteration)]
        done, *values = self.emit("while", *start, regions=regions).results
        self.legal |= dict.fromkeys(loads, False)
        with self.own_mapping():
            inside = body.defined()
            used = [value for op in addressing.ops for value in op.operands]
            used += [value for load in loads for value in load.operands[:2]]
            self._rebuild(value for value in used if value not in inside)

            def general_iteration(index: Value, *values: Value) -> list[Value]:
                return self.inline(body, [self.add(done, index), *values])

            return self.loop(self.sub(iterations, done), values[: len(initial)], general_iteration)


@compiler_pass
def use_block_copies(function: Function, copies: Mapping[Op, BlockCopy], stages: int) -> Function:
    """A loop prefetches `stages` - 1 iterations ahead, unless it gives its own number."""
    return remove_dead_code(_BlockCopier(function, copies, stages).run()) if copies else function
