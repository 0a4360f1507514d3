"""Loads a dot's operands as late as possible. Prefetches hide the latency, and a block copy needs many registers.

Each subgroup holds all of B. In attention that is half of its registers, so a tile is loaded again for each dot that
reads it, and each block of it just before the DPAS that needs it. Where accumulators fill a loop's registers, an
invariant A is loaded again in each iteration. All this assumes only that the program writes nothing in between.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.index.views import untransposed
from ....compiler.analysis.sources import sources
from ....compiler.cost.registers import registers_of
from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.layout.registers import Team
from ..chips import registers_of_a_lane
from .block_atoms import WORD
from .block_plan import comes_by_block_copy

_MOST_KEPT = 5 / 8  # of the registers, through a loop; with 3 / 4, Intel's compiler spills in attention


def _may_write(op: Op) -> bool:
    return any(inner.effect is Effect.WRITE for inner in op.walk())


def _path_from_load(operand: Value) -> list[Op]:
    """A load and the transposes that make a dot's operand of it, or nothing."""
    load = untransposed(operand)[0].made_by("load")
    return [load, *sources([operand], lambda op: op.name == "permute")] if load else []


class _Reloader(Rewriter):
    def __init__(self, function: Function, paths: Mapping[Op, Sequence[Op]]) -> None:
        super().__init__(function)
        self.paths = paths

    def visit(self, op: Op) -> Sequence[Value]:
        with self.own_mapping():
            self.copy_ops(self.paths.get(op, ()))
            return self.copy(op)


def _is_crowded(loop: Op, team: Team) -> bool:
    """Whether what it carries and the invariant A operands of its dots would leave too few registers to work in."""
    inside = loop.body.defined()
    dots = [op for op in loop.body.ops if op.name == "dot" and op.attrs["mma"] and op.a not in inside]
    held = sum(dot.attrs["mma"].layout("a").count * dot.a.dtype.itemsize for dot in dots) // WORD
    return held + registers_of(loop.body.args, team.size) > _MOST_KEPT * registers_of_a_lane(team)


@compiler_pass
def load_for_each_dot(function: Function, team: Team) -> Function:
    """For operands that come by block copies: B always, and in a crowded loop A. Remove dead code afterwards.

        k = load(p); s = dot(q, k.T); o = dot(s, k)   →   s = dot(q, load(p).T); o = dot(s, load(p))

    A load that a write follows stays where it is.
    """
    paths: dict[Op, list[Op]] = {}
    facts = IndexAnalysis(function)

    def visit(block: Block, invariant: set[Op]) -> None:
        unchanged: set[Op] = set()  # the loads of this block that would still give the same tile
        for op in block.ops:
            if _may_write(op):
                unchanged.clear()
            for region in op.regions:
                visit(region, set(unchanged) if op.name == "for" and _is_crowded(op, team) else set())
            if op.name == "load":
                unchanged.add(op)
            elif op.name == "dot":
                for name, loads in (("a", invariant), ("b", unchanged)):
                    path = _path_from_load(op.operand(name))
                    if path and path[0] in loads and comes_by_block_copy(path[0], op, name, facts):
                        paths.setdefault(op, []).extend(path)

    visit(function.body, set())
    return _Reloader(function, paths).run() if paths else function


def _drop_unused_operands(take: Op) -> None:
    places = [(value, n) for value in take.operands for n in range(value.type.numel)]
    taken = [places[index] for index in take.attrs["indices"]]
    take.operands = list(dict.fromkeys(value for value, _ in taken))
    starts = dict(zip(take.operands, accumulate((value.type.numel for value in take.operands), initial=0)))
    take.attrs["indices"] = tuple(starts[value] + n for value, n in taken)


def _sink(block: Block) -> None:
    ops: list[Op] = []
    waiting: dict[Value, Op] = {}

    def release(values: Sequence[Value]) -> None:
        for value in values:
            if op := waiting.pop(value, None):
                release(op.operands)
                ops.append(op)

    for op in block.ops:
        picks_blocks = op.name == "take" and op.result.shape and any(value in waiting for value in op.operands)
        if picks_blocks:
            _drop_unused_operands(op)
        if picks_blocks or op.name == "xe.block_read":
            waiting[op.result] = op
        else:
            release(list(waiting) if op.regions or _may_write(op) else op.operands)
            ops.append(op)
    release(list(waiting))
    block.ops = ops


@compiler_pass
def sink_block_reads(function: Function) -> Function:
    """In place, on lane IR whose barriers are placed. A read moves down to its first use, or to the next write.

        x = read; y = read; dpas(x); dpas(y)   →   x = read; dpas(x); y = read; dpas(y)

    No read passes a branch or a loop.
    """
    for block in function.body.blocks():
        _sink(block)
    return function
