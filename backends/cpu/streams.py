"""Picks the accesses that are worth prefetching, other than those that feed a `dot`."""

from __future__ import annotations

from dataclasses import dataclass

from ...compiler.analysis.roots import RootAnalysis, Roots
from ...compiler.ir import Block, Function, Op, Value
from .indexing import row_axis
from .steps import Steps

# The processor itself keeps ahead of rows that are shorter, and longer ones would push one another out of the cache.
_ROW_BYTES = range(1 << 10, (1 << 16) + 1)
_LONGEST_STRIP = 2 << 10  # bytes


@dataclass(frozen=True)
class Streams:
    # A row that is reduced is read, worked on and written in separate loops, which would leave memory idle in turn.
    # These are the accesses to such rows, by the block that runs once for each.
    rows: dict[Block, list[Op]]
    # Tiles of many short rows, each of which ends before the processor has noticed it.
    strips: set[Op]


def itemsize(access: Op) -> int:
    return access.operands[2].dtype.itemsize


def _varying(block: Block, seeds: set[Value]) -> set[Value]:
    for op in block.walk():
        if not seeds.isdisjoint(op.operands):
            seeds.update(op.results)
    return seeds


def find_streams(function: Function, steps: Steps) -> Streams:
    roots, ops, streams = RootAnalysis(function), list(function.body.walk()), Streams({}, set())
    row_bytes: dict[Op, int] = {}
    for op in ops:
        if op.name in ("load", "store") and (shape := op.operands[0].shape):
            step = steps.along(op.operands[0], row_axis(shape))
            if step and step.amount == 1:
                row_bytes[op] = shape[row_axis(shape)] * itemsize(op)
    alone = {op for op, size in row_bytes.items() if op.operands[0].type.numel * itemsize(op) == size}
    if not any(op.name == "dot" for op in ops):
        streams.strips.update(op for op, size in row_bytes.items() if op not in alone and size <= _LONGEST_STRIP)

    def visit(block: Block, seeds: set[Value]) -> None:
        passes = [
            op
            for op in block.ops
            if any(i.name in ("reduce", "scan", "store") and i.operands[0].shape for i in op.walk())
        ]
        if len(passes) < 2 or not any(op.name in ("reduce", "scan") for op in block.walk()):
            for region in (region for op in passes for region in op.regions):
                visit(region, set(region.args) or seeds)
            return
        varying = _varying(block, set(seeds))
        first: dict[tuple[str, Roots], Op] = {}
        for outer in block.ops:
            for op in outer.walk():
                if op in alone and row_bytes[op] in _ROW_BYTES and op.operands[0] in varying:
                    # A later loop over the same argument is presumably going over the same row again.
                    if first.setdefault((op.name, roots[op.operands[0]]), outer) is outer or op is outer:
                        streams.rows.setdefault(block, []).append(op)

    visit(function.body, {op.result for op in ops if op.name == "program_id"})
    return streams
