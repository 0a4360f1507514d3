"""Picks the accesses that are worth prefetching, other than those that feed a `dot`.

These are guesses, and no result depends on them: a prefetch never faults.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ....compiler.analysis.alias import AliasAnalysis, Roots
from ....compiler.analysis.index import Steps
from ....compiler.ir import Block, Function, Op, Value
from .indexing import row_axis

# The processor itself keeps ahead of shorter rows that follow one another, and longer ones would push one another out
# of the cache.
_SHORTEST_ROW, _LONGEST_ROW = 1 << 10, 1 << 18  # bytes
_LONGEST_STRIP = 2 << 10
_MOST_ROWS = 8  # in a block, since several of its loops each ask for all of them


@dataclass(frozen=True)
class Streams:
    # A row that is reduced is read, worked on and written in separate loops, which would leave memory idle in turn.
    # These are the accesses to such rows, or to a few that lie together, by the block that runs once for each.
    rows: dict[Block, list[Op]] = field(default_factory=dict)
    hops: set[Op] = field(default_factory=set)  # shorter ones, where a loop may take them from far apart
    strips: set[Op] = field(default_factory=set)  # many short rows, each over before the processor has noticed it


def itemsize(access: Op) -> int:
    return access.operands[2].dtype.itemsize


def tile_bytes(access: Op) -> int:
    return access.operands[0].type.numel * itemsize(access)


def _varying(block: Block, seeds: set[Value]) -> set[Value]:
    for op in block.walk():
        if not seeds.isdisjoint(op.operands):
            seeds.update(op.results)
    return seeds


def _is_pass(op: Op) -> bool:
    return any(inner.name in ("reduce", "scan", "store") and inner.operands[0].shape for inner in op.walk())


class _Finder:
    def __init__(self, function: Function, steps: Steps) -> None:
        self.function, self.roots, self.streams = function, AliasAnalysis(function), Streams()
        self.has_dot = any(op.name == "dot" for op in function.body.walk())
        self.row_bytes: dict[Op, int] = {}  # of each access whose rows are contiguous
        for op in function.body.walk():
            if op.name in ("load", "store") and (shape := op.operands[0].shape):
                step = steps.along(op.operands[0], row_axis(shape))
                if step and step.amount == 1:
                    self.row_bytes[op] = shape[row_axis(shape)] * itemsize(op)

    def _is_one_row(self, access: Op) -> bool:
        return tile_bytes(access) == self.row_bytes[access]

    def find_rows(self, block: Block, seeds: set[Value]) -> None:
        """`seeds` are what differs between one run of the block and the next."""
        passes = list(filter(_is_pass, block.ops))
        combinations = [op for op in block.walk() if op.name in ("reduce", "scan")]
        if len(passes) < 2 or not combinations:
            for region in (region for op in passes for region in op.regions):
                self.find_rows(region, set(region.args) or seeds)
            return
        by_rows = not self.has_dot and all(op.attrs["axis"] == row_axis(op.operands[0].shape) for op in combinations)
        varying = _varying(block, set(seeds))
        first: dict[tuple[str, Roots], Op] = {}
        for outer in block.ops:
            for op in outer.walk():
                if op not in self.row_bytes or op.operands[0] not in varying or tile_bytes(op) > _LONGEST_ROW:
                    continue
                # A later loop over the same argument is presumably going over the same row again.
                is_new = first.setdefault((op.name, self.roots[op.operands[0]]), outer) is outer or op is outer
                if not is_new or not (self._is_one_row(op) or by_rows and op is outer):
                    continue
                if tile_bytes(op) >= _SHORTEST_ROW:
                    if len(rows := self.streams.rows.setdefault(block, [])) < _MOST_ROWS:
                        rows.append(op)
                elif block is not self.function.body and op is outer:
                    self.streams.hops.add(op)

    def find_strips(self) -> None:
        taken = {op for rows in self.streams.rows.values() for op in rows} | self.streams.hops
        short = {op for op, size in self.row_bytes.items() if size <= _LONGEST_STRIP and not self._is_one_row(op)}
        self.streams.strips.update(short - taken)


def find_streams(function: Function, steps: Steps) -> Streams:
    finder = _Finder(function, steps)
    finder.find_rows(function.body, {op.result for op in function.body.walk() if op.name == "program_id"})
    if not finder.has_dot:
        finder.find_strips()
    return finder.streams
