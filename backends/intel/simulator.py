"""DPAS and the 2D block copies, written from Intel's extension specifications and not from the compiler's tables."""

from __future__ import annotations

import numpy as np

from ...compiler.evaluate.simulator import Simulator
from ...compiler.ir import Op
from ...compiler.ir.numbers import Array, decode

_M, _N = 8, 16
_TF32_BITS = np.uint32(0xFFFFE000)


class XeSimulator(Simulator):
    def do_xe_dpas(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        a_type, b_type = (value.dtype for value in op.operands[:2])
        a, b, c = self.full(a), self.full(b), self.full(c)
        if a_type.is_fp32():
            a, b = ((x.view("u4") & _TF32_BITS).view("f4") for x in (a, b))
        a, b, depth = decode(a, a_type).astype("f8"), decode(b, b_type).astype("f8"), 256 // a_type.bits
        if a_type.bits == 8:  # a lane's 16 bits of a row are two neighbouring columns
            a = a.reshape(-1, 2, _N).transpose(0, 2, 1)
        # Otherwise the matrix is dealt to the lanes in row-major order, so that a register holds one row or two.
        total = a.reshape(-1, _M, depth) @ b.reshape(-1, depth, _N) + c.reshape(-1, _M, _N)
        return (total if c.dtype.kind == "f" else total.astype("i8")).astype(c.dtype).reshape(c.shape)
