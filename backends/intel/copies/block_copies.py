"""Rewrites the planned accesses as 2D block copies, and keeps the general path for the tiles that cannot be.

A loop whose loads can be tested at the top of an iteration becomes two: the first runs on block copies, prefetching,
for as long as the tiles are legal, and the second is the loop as written, for whatever iterations are left. The first
then has no branch in it, and none of the general path's registers. Any other access gets a branch of its own.

It assumes nothing of a tile that `Surface.legal` does not test. A prefetch is only for an iteration that exists.

    for i in range(n):                    while i < n and is_legal(surface(i)):
        prefetch(p + i + 2)       →           xe.tile_prefetch(surface(i + 2)), if that is legal
        x = load(p + i)                       x = xe.tile_load(surface(i))
                                          for i in range(i, n):
                                              x = load(p + i)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.analysis.sources import is_index_arithmetic, sources
from ....compiler.ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.passes.dead_code import remove_dead_code
from ....compiler.schedule.addressing import Addressing
from .block_plan import is_aligned_block_copy
from .surfaces import Surface, read_surface


def _addressing(loop: Op, loads: Sequence[Op]) -> Addressing:
    return Addressing.of(loop, (value for load in loads for value in load.operands[:2]))


class _BlockCopier(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.facts = IndexAnalysis(function)
        self.legal: dict[Op, bool] = {}  # where the loop has decided: True in the first, False in the second

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "prefetch":
            if self.legal.get(op, True):
                self._prefetch(op)
            return ()
        if "copy" in op.attrs and self.legal.get(op, True):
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
        return surface if isinstance(surface, Surface) and surface.axis == op.attrs["copy"].axis else None

    def _rebuild(self, values: Iterable[Value]) -> None:
        """Build tiles of indices again here, so that they hold no registers while the block copies run."""
        for op in sources(values, is_index_arithmetic):
            (self.mapping[op.result],) = self.visit(op)

    def _access(self, op: Op) -> Sequence[Value]:
        copy, surface = op.attrs["copy"], self.surface(op)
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
        if any("copy" in inner.attrs for op in body.walk() if op.is_loop for inner in op.walk()):
            return []

        # One load that is likely to be misaligned would send the others down the general path with it.
        aligned = [op for op in body.ops if op.name == "load" and is_aligned_block_copy(op, self.facts)]
        return [load for load in aligned if _addressing(loop, [load]).is_pure]

    def _prefetch(self, op: Op) -> None:
        if surface := self.surface(op):
            shape, itemsize = op.pointer.shape, op.pointer.dtype.element_ty.itemsize
            size = shape[1 - surface.axis], shape[surface.axis] * itemsize
            self.branch(surface.legal, lambda: self.emit("xe.tile_prefetch", *surface.operands, size=size).results)

    def _two_loops(self, loop: Op, loads: list[Op]) -> Sequence[Value]:
        (body,), (iterations, *initial), addressing = loop.regions, self.mapped(loop.operands), _addressing(loop, loads)
        prefetches = [op for op in body.ops if op.name == "prefetch"]

        def test(index: Value, *values: Value) -> list[Value]:
            legal = self.lt(index, iterations)
            with self.own_mapping():
                self.mapping |= addressing.at_iteration(index, addressing.state_in(values))
                self.copy_ops(addressing.ops)
                for surface in filter(None, [self.surface(load) for load in loads]):
                    legal = self.and_(legal, surface.legal)
            return [legal]

        def block_iteration(index: Value, *values: Value) -> list[Value]:
            return [self.add(index, 1), *self.inline(body, [index, *values])]

        self.legal |= dict.fromkeys([*loads, *prefetches], True)
        start = [self.constant(0, iterations.type), *initial]
        regions = [self.region([value.type for value in start], build) for build in (test, block_iteration)]
        done, *values = self.emit("while", *start, regions=regions).results
        self.legal |= dict.fromkeys([*loads, *prefetches], False)
        with self.own_mapping():
            inside = body.defined()
            used = [value for op in addressing.ops for value in op.operands]
            used += [value for load in loads for value in load.operands[:2]]
            self._rebuild(value for value in used if value not in inside)

            def general_iteration(index: Value, *values: Value) -> list[Value]:
                return self.inline(body, [self.add(done, index), *values])

            return self.loop(self.sub(iterations, done), values, general_iteration)


@compiler_pass
def use_block_copies(function: Function) -> Function:
    """For the accesses and the prefetches that have a `copy`."""
    has_any = any("copy" in op.attrs for op in function.body.walk())
    return remove_dead_code(_BlockCopier(function).run()) if has_any else function
