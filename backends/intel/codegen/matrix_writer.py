"""DPAS and the 2D block copies as calls of Intel's OpenCL built-ins, which the driver supplies."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.types import Type
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed
from .atomic_writer import AtomicWriter
from .spirv import code_of


class MatrixWriter(AtomicWriter):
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

    def _block_copy(self, name: str, operands: Sequence[Registers], array: Typed | None = None, item: str = "") -> None:
        base, width, height, pitch, x, y = (registers[0] for registers in operands)
        arguments = [self.pointer(base), width, height, pitch, self.vector([x, y]), *filter(None, [array])]
        codes = ["PU3AS1v", *"iii", "Dv2_i", *([f"P{code_of(item, unsigned=True)}"] if array else [])]
        self.builtin("void", f"intel_sub_group_2d_block_{name}", *arguments, codes=codes)

    def _items(self, item: str, count: int) -> Registers:
        """Pointers into a new private array, which the driver's compiler turns into registers."""
        type = f"[{count} x {item}]"
        array = self.variable(type)
        return [self.effect("ptr", f"getelementptr inbounds {type}, {array}, i32 0, i32 {n}") for n in range(count)]

    def write_xe_block_read(self, op: Op, *operands: Registers) -> Registers:
        atom = op.attrs["atom"]
        word = t.integer(8 * atom.word)
        item = self.type(word)
        items = self._items(item, op.result.type.numel * atom.itemsize // atom.word)
        self._block_copy(atom.name, operands, items[0], item)
        return self.repacked([self.effect(item, f"load {item}, {pointer}") for pointer in items], word, op.result.dtype)

    def write_xe_block_write(self, op: Op, *operands: Registers) -> None:
        atom = op.attrs["atom"]
        words = self.repacked(operands[-1], op.operands[-1].dtype, t.integer(8 * atom.word))
        items = self._items(words[0].type, len(words))
        for word, pointer in zip(words, items):
            self.line(f"store {word}, {pointer}")
        self._block_copy(atom.name, operands[:-1], items[0], words[0].type)

    def write_xe_block_prefetch(self, op: Op, *operands: Registers) -> None:
        self._block_copy(op.attrs["builtin"], operands)
