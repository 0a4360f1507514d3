"""DPAS and the 2D block copies as calls of Intel's OpenCL built-ins, which the driver supplies."""

from __future__ import annotations

from ...compiler.ir import Op
from ...compiler.ir import types as t
from ...compiler.ir.types import Type
from ...compiler.llvm.lanes import Registers, chunks
from .spirv import code_of
from .writer import CommonWriter


class MatrixWriter(CommonWriter):
    def write_xe_dpas(self, op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
        atom, results = op.attrs["atom"], []
        count = len(c) // atom.shape[0]
        words: tuple[Type, ...] = atom.dtypes if atom.dtypes[0] is t.float32 else (t.int16, t.int32, atom.dtypes[2])
        for shares in zip(*(chunks(registers, count) for registers in (a, b, c))):
            vectors = [self.vector(self.repacked(*each)) for each in zip(shares, atom.dtypes, words)]
            codes = [code_of(vector.type, dtype.is_int_unsigned()) for vector, dtype in zip(vectors, atom.dtypes)]
            total = self.builtin(vectors[2].type, f"intel_sub_group_{atom.detail}", *vectors, codes=codes)
            results += self.elements(total, c[0].type, atom.shape[0])
        return results
