"""Chooses non-temporal stores, which go past the cache and so save reading each line before overwriting it.

Only speed depends on the guesses of the size, and of whether the output is also an input. A thread sees its own such
stores, and a fence ends its share of the launch; so kernels whose programs signal one another get none. Alignment is
tested for each stretch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from ....compiler.analysis.alias import UNKNOWN, AliasAnalysis
from ....compiler.ir import Function, Op, Value
from ....compiler.llvm.writer import Typed
from ..analysis.indexing import row_axis
from ..codegen.writer import FALSE, VectorWriter
from ..runtime.job import signals

_TOO_LARGE_TO_CACHE = 16 << 20  # bytes of output, which with as much input overflow a usual last-level cache
_LONG_ROW = 1 << 10  # bytes


class NonTemporalStores:
    def __init__(self, w: VectorWriter, function: Function, scalars: Mapping[Value, Typed], merged: int) -> None:
        self.w, self.args, self.scalars, self.roots = w, function.body.args, scalars, AliasAnalysis(function)
        self.merged, ops = merged, list(function.body.walk())
        self.loops = [op for op in ops if op.name == "for"]
        self.read = {root for op in ops if op.name == "load" for root in self.roots[op.operands[0]]}
        # Such stores are ordered only at the end of a launch, which is too late if programs signal one another.
        self.allowed = w.processor.is_x86 and not any(map(signals, ops)) and function.allows("non-temporal-stores")

    def for_store(self, store: Op, grid: Sequence[Typed]) -> Typed:
        """True for a large output. Not for one that is also an input, whose lines have been read anyway."""
        w, (pointer, _, value) = self.w, store.operands
        written, itemsize = self.roots[pointer], value.dtype.itemsize
        if not self.allowed or value.shape[row_axis(value.shape)] * itemsize < _LONG_ROW:
            return FALSE
        if written & self.read or UNKNOWN in written | self.read:
            return FALSE
        iterations = [loop.operands[0] for loop in self.loops if store in loop.walk()]
        counts = [w.convert("sext", count, "i64") for count in (*grid, *map(self.scalars.__getitem__, iterations))]
        size = value.type.numel * itemsize // self.merged
        large = w.test("sge", reduce(partial(w.binary, "mul"), counts), -(-_TOO_LARGE_TO_CACHE // size))
        pairs = [[self.scalars[self.args[n]] for n in (x, y)] for x in sorted(written) for y in sorted(self.read)]
        return w.all_of([large, *(w.test("ne", *pair) for pair in pairs)])
