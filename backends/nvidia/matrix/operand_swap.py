"""Operand swap: computes A·B as the transpose of Bᵀ·Aᵀ where B cannot go straight to the tensor cores.

    dot(x, cast(load(w)), total)   →   dot(cast(load(w)).T, x.T, total.T).T

wgmma takes its left operand from registers, but its right one only from shared memory, and transposes only 16-bit
types. So weights that are converted on the way, or an fp32 or fp8 matrix whose rows run along N, belong on the left.
Otherwise they make a second trip through shared memory, between two barriers.

It assumes only that a dot may add its products in any order.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Builder, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.layout.accesses import describe_access
from ....compiler.passes.simplify import simplify
from ....compiler.passes.tile_dots import computed_from
from ....compiler.schedule.operands import dots_fed_by
from .atoms import NvidiaHardware, is_wgmma


def _swapped(b: Builder, dot: Op, operands: Sequence[Value]) -> Op:
    left, right, total = (b.op("permute", tile, order=(1, 0)) for tile in operands)
    return b.emit("dot", right, left, total, **dot.attrs)


class _OperandSwapper(Rewriter):
    def __init__(self, function: Function, hardware: NvidiaHardware) -> None:
        super().__init__(function)
        self.hardware, self.users = hardware, function.body.users()
        self.facts = IndexAnalysis(function, lazily=True)
        fetched: set[Op] = set()  # the dots of loops whose B is loaded in each iteration
        for loop in (op for op in function.body.walk() if op.name == "for"):
            for load in (op for op in loop.regions[0].ops if dots_fed_by(op, self.users)):
                uses = computed_from(load.result, self.users)
                fetched.update(user for value, user in uses if user.name == "dot" and user.operands[1] is value)
        self.dots = set(filter(self._pays, fetched))

    def _is_read_in_place(self, tile: Value, along_k: int) -> bool:
        if view := tile.made_by("permute"):
            return self._is_read_in_place(view.operands[0], view.attrs["order"][along_k])
        load = tile.made_by("load")
        return load is not None and (tile.dtype.itemsize == 2 or describe_access(load, self.facts).axis == along_k)

    def _pays(self, dot: Op) -> bool:
        a, b, _ = dot.operands
        if len(b.shape) != 2 or not is_wgmma(self.hardware.mma_atom(_swapped(Builder(), dot, dot.operands))):
            return False
        # A result that goes on to another dot, or is reduced, wants its rows kept within a warp.
        goes_on = any(user.name in ("dot", "reduce") for _, user in computed_from(dot.result, self.users))
        return not goes_on and self._is_read_in_place(a, 1) and not self._is_read_in_place(b, 0)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.dots:
            return self.copy(op)
        self.function.remark("dot", "computed transposed, so that B passes through registers", op.location)
        return [self.op("permute", _swapped(self, op, self.mapped(op.operands)).result, order=(1, 0))]


@compiler_pass
def swap_operands(function: Function, hardware: NvidiaHardware) -> Function:
    if "wgmma" in hardware.target.capabilities and any(op.name == "dot" for op in function.body.walk()):
        swapper = _OperandSwapper(function, hardware)
        return simplify(swapper.run()) if swapper.dots and function.allows("operand-swap") else function
    return function
