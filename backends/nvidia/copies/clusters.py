"""Pairs of programs that run as a cluster, and fetch a tile that both want only once, by multicast.

The odd lanes of the producer warp work out the partner's addresses while the even lanes work out their own, so that
whether a tile is shared is one comparison at run time, whatever order the kernel visits its tiles in.
"""

from __future__ import annotations

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.sources import is_index_arithmetic, sources
from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.effects import CONTROL_FLOW
from ....compiler.passes.dead_code import needed_for, remove_dead_code
from ....compiler.schedule.addressing import address_of
from ....compiler.schedule.dependences import Dependences
from ..targets import SECTOR, SWIZZLE_ROWS

CLUSTER = 2
_FINEST_KNOWN = 16  # the largest factor of an integer argument that a binary is specialised on


def _producer(function: Function) -> Block:
    return function.body.ops[-1].regions[1]


def may_repeat_a_program(function: Function) -> bool:
    """An odd grid's last pair has an unreal program, which repeats a real one's loads and may see its stores. So no
    address, mask or branch may come from memory that the kernel writes."""
    ops, dependences = list(function.body.walk()), Dependences(function)
    steering: list[Op | Value] = [value for op in ops if op.name == "load" for value in address_of(op)]
    needed = needed_for(function.body, [*steering, *(op for op in ops if op.name in CONTROL_FLOW)], control=False)
    written = dependences.overtaken(function.body.ops)
    return not any(op in needed and dependences.conflict(op, written) for op in ops if op.name == "load")


def pairing_pays(function: Function) -> bool:
    """For a specialised, persistent kernel whose copies have been given to TMA.

    Rows that start in the middle of a sector double the requests that the L2 cache must serve. When all of a kernel's
    do, the cache limits it; otherwise keeping two programs in step costs more than it saves. So it does for a tile that
    is wider than it is tall, whose many boxes the producer cannot start quickly enough. A launch only tells whether a
    pitch is a multiple of 16, so rows of bytes are taken to start at whole sectors.
    """
    facts, loads = IndexAnalysis(function), [op for op in _producer(function).walk() if op.name == "nv.tma_load"]
    return bool(loads) and all(
        facts[op.operands[3]].common_divisor < min(_FINEST_KNOWN, SECTOR // op.operands[4].dtype.itemsize)
        and op.attrs["sizes"][1] >= max(SWIZZLE_ROWS * CLUSTER, op.attrs["sizes"][0])
        for op in loads
    )


def _rare_arm(op: Op) -> Op | None:
    """The copy, if this is a branch to a rare one."""
    copy = op.regions[1].ops[-1] if op.name == "if" and op.regions[1].ops else None
    return copy if copy and copy.attrs.get("rare") else None


def _branch_together(block: Block) -> None:
    """If either program needs a rare copy then both take theirs, each with the numbers that its even lanes have."""
    ops, block.ops = block.ops, []
    for op in ops:
        for region in op.regions:
            _branch_together(region)
        if copy := _rare_arm(op):
            before, arm, own = Builder(block), Builder(op.regions[1]), dict[Value, Value]()
            op.operands[0] = before.and_(*(before.op("nv.from_lane", op.operands[0], lane=lane) for lane in (0, 1)))
            arm.block.ops.remove(copy)
            for source in sources(copy.operands[:3], is_index_arithmetic):
                operands = [own.get(v, v) if v.shape else arm.op("nv.from_lane", v, lane=0) for v in source.operands]
                own[source.result] = arm.op(source.name, *operands, **source.attrs)
            copy.operands[:3] = [own.get(value, value) for value in copy.operands[:3]]
            arm.append(copy)
        block.ops.append(op)


@compiler_pass
def paired_producer(function: Function) -> Function | None:
    """Finishes a kernel that was specialised in pairs. None if it cannot be: lanes that stand for different programs
    can share neither branches nor tiles.

        if regular: nv.tma_load    →   if nv.from_lane(regular, 0) & nv.from_lane(regular, 1): nv.tma_load
        else: copy(own tile)           else: copy(lane 0's tile)
    """
    _branch_together(_producer(function))
    function = remove_dead_code(function)
    ops = list(_producer(function).walk())
    branches = {op for op in ops if _rare_arm(op)}
    rare = {inner for op in branches for inner in op.regions[1].walk()}
    for op in (op for op in ops if op not in rare and op not in branches):
        if op.name in ("if", "while") or op.name != "ring.acquire" and any(value.shape for value in op.results):
            return None
    return function
