"""Decides which tiles are stored in scratch. Every other tile is computed inside the loops that read it.

A load is left to the loops that read it only if nothing is written in between. The one exception is the store that
consumes it, which tests for overlap when it runs.

A tile that is not stored is computed again by each reader, so its operands live until its last reader, and it is
assumed to come out the same each time. A loop's next tile is written over the last only if every later read of that is
of the element being replaced.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate

from ....compiler.analysis.index import Steps
from ....compiler.analysis.index.views import is_view
from ....compiler.ir import Block, Effect, Function, Op, Value
from ....compiler.ir.effects import CONTROL_FLOW
from .indexing import row_axis
from .streams import find_streams

# The cost of one element, in simple instructions.
_COSTS = {"bitcast": 0, "div": 8, "div_rn": 8, "sqrt": 8, "sqrt_rn": 8}
_CHEAP = 8  # to compute again, rather than to store and read back
_LONGEST_PREFETCHED_ROW = 512
_LONGEST_CHAIN = 100  # of operations computed at once, which bounds the depth of recursion


@dataclass(frozen=True)
class Reader:
    """A loop that reads a tile. It stands for the operation at `position`; past the last, for the block's yields."""

    block: Block
    position: int
    aligned: bool = True  # it reads each element once, at the index that it is working on
    may_load: bool = True


def own_cost(op: Op) -> int:
    if op.name in ("quot", "rem") and op.operands[1].constant is None:
        return 64 if op.result.dtype.bits > 32 else 16
    return _COSTS.get(op.name, 1) if op.definition.elementwise or op.name == "load" else 0


def has_formula(op: Op) -> bool:
    """Whether any element of the result can be computed by itself."""
    if op.name == "load":
        return not op.attrs.get("volatile")
    return op.definition.elementwise or is_view(op) or op.name in ("constant", "arange", "butterfly", "gather", "split")


class Plan:
    def __init__(self, function: Function, steps: Steps) -> None:
        self.function, self.steps = function, steps
        self.streams = find_streams(function, self.steps)
        self.stored: set[Value] = set()
        self.readers: defaultdict[Value, set[Reader]] = defaultdict(set)
        # For a dot in a loop: the loads since the last one, whose next tiles it prefetches.
        self.loads_before: dict[Op, list[Op]] = {}
        self._parent: dict[Block, tuple[Block, int]] = {}
        self._cost: dict[Value, int] = {}
        self._measure(function)
        self._plan(function.body)

    def _measure(self, function: Function) -> None:
        depth: dict[Value, int] = {}
        for op in function.body.walk():
            for result in op.results if has_formula(op) else ():
                inside = sum(self._cost.get(value, 0) for value in op.operands) if op.definition.elementwise else 0
                self._cost[result] = min(own_cost(op) + inside, _CHEAP + 1) if result.shape else 0
                depth[result] = 1 + max((depth.get(value, 0) for value in op.operands if value.shape), default=0)
                if depth[result] > _LONGEST_CHAIN and result not in self.steps.indices:
                    self.stored.add(result)
                    depth[result] = 0

    def position_in(self, block: Block, reader: Reader) -> int:
        """The position in `block` of the operation that is, or holds, a reader."""
        inner, position = reader.block, reader.position
        while inner is not block:
            inner, position = self._parent[inner]
        return position

    def last_read(self, value: Value, block: Block) -> int:
        return max((self.position_in(block, reader) for reader in self.readers[value]), default=-1)

    def may_overwrite(self, carried: Value, final: Value, body: Block) -> bool:
        """Whether a loop's body can compute a tile for the next iteration right over this iteration's."""
        op = final.op
        if op is None or op not in body.ops or not (op.definition.elementwise or op.name == "dot"):
            return False
        position = body.ops.index(op)
        # Elementwise neighbours may share a loop, so for them an earlier position is not enough.
        near = [r for r in self.readers[carried] if op.name != "dot" or self.position_in(body, r) == position]
        return self.last_read(carried, body) <= position and all(reader.aligned for reader in near)

    def _plan(self, block: Block, is_loop: bool = False) -> None:
        writes = list(accumulate((op.effect is Effect.WRITE for op in block.ops), initial=0))
        inside = {result for op in block.ops for result in op.results} if is_loop else set()
        for value in block.yields:
            self._read(value, Reader(block, len(block.ops)), stored=value in inside)
        next_dot = None
        for position, op in reversed(list(enumerate(block.ops))):
            here = Reader(block, position)
            if op.name == "dot" and is_loop:
                next_dot = position
            for load in op.regions[0].ops if op.name == "keep" else [op]:
                if next_dot is not None and self._is_worth_prefetching(load):
                    self.loads_before.setdefault(block.ops[next_dot], []).append(load)
                    self._read(load.operands[0], Reader(block, next_dot, aligned=False))
            for region in op.regions if op.name in (*CONTROL_FLOW, "keep") else ():
                self._parent[region] = block, position
                self._plan(region, op.is_loop)
            if has_formula(op) and op.results[0].shape:
                self._plan_formula(op, here, writes)
            else:
                self.stored.update(result for result in op.results if result.shape)
                self._plan_reads(op, here)

    def _is_worth_prefetching(self, op: Op) -> bool:
        if op.name != "load" or len(op.result.shape) != 2 or not has_formula(op):
            return False
        step = self.steps.along(op.operands[0], 1)
        return step is not None and step.amount == 1 and op.result.shape[1] <= _LONGEST_PREFETCHED_ROW

    def _read(self, value: Value, *readers: Reader, stored: bool = False) -> None:
        if value.shape:
            self.readers[value].update(readers)
            if stored:
                self.stored.add(value)

    def _plan_reads(self, op: Op, here: Reader) -> None:
        anywhere = replace(here, aligned=False)
        if op.name == "dot":
            a, b, c = op.operands
            self._read(a.op.operands[0] if a.op and a.op.name == "permute" else a, anywhere, stored=True)
            self._read(b, anywhere, stored=True)
            self._read(c, replace(here, may_load=False), stored=self._cost.get(c, 0) > _CHEAP)
        elif op.name == "store":
            pointer, mask, value = op.operands
            self._read(pointer, replace(here, may_load=False))
            self._read(mask, replace(here, may_load=False))
            self._read(value, replace(here, may_load=self._steps_evenly(pointer)))
        elif op.name in ("reduce", "scan", "reshape", "join", *CONTROL_FLOW):
            for value in op.operands:
                self._read(value, here if op.name != "reshape" or op.result.shape else anywhere)
        else:
            # These go one element at a time, so anything but index arithmetic is better done in vectors first.
            for value in op.operands:
                self._read(value, anywhere)

    def _steps_evenly(self, index: Value) -> bool:
        return self.steps.along(index, row_axis(index.shape) if index.shape else None) is not None

    def _plan_formula(self, op: Op, here: Reader, writes: list[int]) -> None:
        readers = set()
        for result in op.results:
            if self._should_store(op, result, here, writes):
                self.stored.add(result)
            if result in self.stored:
                readers.add(here)
            if result not in self.stored or result in self.steps.indices:  # runs.py looks inside stored indices
                readers |= self.readers[result]
        if not (op.definition.elementwise or op.name == "load"):
            readers = {replace(reader, aligned=False) for reader in readers}
        for value in op.operands:
            moved = op.name in ("butterfly", "gather", "split") and value is op.operands[0]
            self._read(value, *readers, stored=moved or self.is_transposition(op))

    def is_transposition(self, op: Op) -> bool:
        """Whether a permutation turns rows of data into columns."""
        if op.name != "permute" or op.operands[0] in self.steps.indices:
            return False
        return op.attrs["order"][row_axis(op.result.shape)] != row_axis(op.operands[0].shape)

    def _should_store(self, op: Op, result: Value, here: Reader, writes: list[int]) -> bool:
        readers = self.readers[result]
        if not readers or not op.operands:
            return False
        if is_view(op):
            return self.is_transposition(op)
        reread = any(not reader.aligned or reader.block is not here.block for reader in readers)
        if result in self.steps.indices:
            # An index that steps evenly is worked out only where each stretch begins.
            return own_cost(op) > _CHEAP and (reread or len(readers) > 1 and not self._steps_evenly(result))
        if op.name != "load":
            return reread or len(readers) > 1 and self._cost[result] > _CHEAP
        if reread or not all(r.may_load and writes[r.position] == writes[here.position] for r in readers):
            return True
        ops = here.block.ops
        stores = any(r.position < len(ops) and ops[r.position].name == "store" for r in readers)
        return (stores or len(readers) > 1) and not self._steps_evenly(op.operands[0])
