"""Turns fp8 operands that no matrix instruction takes into fp16, which holds all their values.

    kernel product(%a: fp8e5[16, 32], %b: fp8e5[32, 16], %c: fp32[16, 16]):
      %d = dot %a, %b, %c, precision='ieee'

becomes

    kernel product(%a: fp8e5[16, 32], %b: fp8e5[32, 16], %c: fp32[16, 16]):
      %a32 = cast %a, to=fp32
      %a16 = cast %a32, to=fp16
      %b32 = cast %b, to=fp32
      %b16 = cast %b32, to=fp16
      %d = dot %a16, %b16, %c, precision='ieee'
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import float16, float32
from ..layout.hardware import Hardware


class _Widener(Rewriter):
    def __init__(self, function: Function, dots: set[Op]) -> None:
        super().__init__(function)
        self.dots = dots

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.dots:
            return self.copy(op)
        a, b, c = self.mapped(op.operands)
        return self.copy(op, [*(self.cast(self.cast(value, float32), float16) for value in (a, b)), c])


@compiler_pass
def widen_dot_operands(function: Function, hardware: Hardware) -> Function:
    dots = {op for op in function.body.walk() if op.name == "dot" and op.a.dtype.is_fp8()}
    dots = {dot for dot in dots if hardware.mma_atom(dot) is None}
    return _Widener(function, dots).run() if dots else function
