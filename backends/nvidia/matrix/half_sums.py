"""Gives a dot the fp16 accumulator that its kernel asked for, which takes half the registers, and on GeForce cards half
the time.

    kernel product(%a: fp16[16, 32], %b: fp16[32, 16], %c: fp16[16, 16]):
      %wide = cast %c, to=fp32
      %sum = dot %a, %b, %wide, precision='ieee', half_sums=True
      %d = cast %sum, to=fp16

becomes

    kernel product(%a: fp16[16, 32], %b: fp16[32, 16], %c: fp16[16, 16]):
      %d = dot %a, %b, %c, precision='ieee'

The sum is then rounded to fp16 after each instruction, as in Triton, which `out_dtype=tl.float16` allows.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.types import float16
from ....compiler.passes.simplify import simplify
from .atoms import NvidiaHardware


class _Narrower(Rewriter):
    def __init__(self, function: Function, dots: set[Op]) -> None:
        super().__init__(function)
        self.dots = dots

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.dots:
            a, b, c = self.mapped(op.operands)
            total = self.op("dot", a, b, self.cast(c, float16), precision=op.attrs["precision"])
            return [self.cast(total, op.result.dtype)]
        return self.copy(op)


@compiler_pass
def narrow_accumulators(function: Function, hardware: NvidiaHardware) -> Function:
    asked = [op for op in function.body.walk() if op.attrs.get("half_sums")]
    dots = {dot for dot in asked if (atom := hardware.mma_atom(dot)) and atom.op in ("nv.mma", "nv.wgmma")}
    return simplify(_Narrower(function, dots).run()) if dots and function.allows("half-sums") else function
