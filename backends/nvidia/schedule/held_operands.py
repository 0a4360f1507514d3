"""Left operands that are the same in every iteration of a loop, such as attention's queries, and wait in registers."""

from __future__ import annotations

from ....compiler.analysis.sources import is_invariant
from ....compiler.cost.registers import registers_of, result_registers
from ....compiler.ir import Block, Effect, Function, Op, Value, compiler_pass
from ....compiler.layout.registers import Layout, Team
from ....compiler.schedule.operands import slot_of
from ..matrix.atoms import uses_wgmma

_NARROW = 64  # columns of a wgmma that reads as much of A as of B, and is then bound by shared memory
_MARGIN = 16  # registers; the gain is a tenth, but where ptxas runs short it waits for each wgmma in turn


@compiler_pass
def hold_in_registers(function: Function, team: Team, room: int) -> None:
    """Says of each dot whose A is from before its loop whether that waits in registers, of which there are `room`, or
    in shared memory. One that is there already moves only for a narrow dot.

        for …: dot %queries, %keys   →   for …: dot %queries, %keys, a_in_registers=True
    """
    for body in (op.regions[0] for op in function.body.walk() if op.name == "for"):
        dots, inside = [op for op in body.ops if uses_wgmma(op)], body.defined()
        fresh = [dot.operands[0] for dot in dots if dot.operands[0] in inside and not slot_of(dot.operands[0])]
        left = room - _MARGIN - result_registers(body, team.size) - registers_of(fresh, team.size)
        for dot in (dot for dot in dots if dot.operands[0] not in inside):
            a, mma = dot.operands[0], dot.attrs["mma"]
            needed = mma.layout("a").count * a.dtype.itemsize // 4
            held = (
                function.allows("register-operands")
                and needed <= left
                and (not slot_of(a) or mma.mma_shape[1] <= _NARROW)
            )
            dot.attrs["a_in_registers"], left = held, left - needed * held


def _is_pure(op: Op) -> bool:
    return op.effect is Effect.NONE and not op.regions


def _renewed(tile: Value, block: Block, position: int) -> Value:
    block.ops.insert(position, op := Op("nv.renew", [tile], {}, location=block.ops[position].location))
    op.result.layout = tile.layout
    return op.result


def _carried(tile: Value, loop: Op) -> Value:
    """Renewed at the start of each iteration and handed on, so that it needs no second set of registers."""
    (body,), arg = loop.regions, Value(tile.type, layout=tile.layout)
    loop.operands.append(tile)
    loop.results.append(Value(tile.type, loop, tile.layout))
    body.args.append(arg)
    body.yields.append(_renewed(arg, body, 0))
    return body.yields[-1]


@compiler_pass
def renew_held_operands(function: Function) -> None:
    """In place, once tiles have layouts. ptxas 12.8 and 13.0 may give such an operand's registers to a later wgmma of
    the same iteration, and never restore them. They do not if it looks as though each iteration might change the
    tile.

        for …: dot %queries, %keys   →   for …: %queries = nv.renew %queries; dot %queries, %keys
    """
    carried: dict[tuple[Value, Op], Value] = {}

    def visit(block: Block, loop: Op | None) -> None:
        for op in list(block.ops):
            for region in op.regions:
                visit(region, op if op.is_loop else loop)
            if not (loop and uses_wgmma(op) and isinstance(op.operands[0].layout, Layout)):
                continue
            a = op.operands[0]
            if loop.name == "for" and a not in loop.regions[0].defined():
                op.operands[0] = carried[a, loop] = carried.get((a, loop)) or _carried(a, loop)
            elif is_invariant(a, {value for region in loop.regions for value in region.defined()}, _is_pure):
                op.operands[0] = _renewed(a, block, block.ops.index(op))

    visit(function.body, None)
