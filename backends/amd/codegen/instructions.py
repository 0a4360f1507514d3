"""AMD's own operations (see ops.py) as LLVM intrinsics."""

from __future__ import annotations

from ....compiler.ir import Op
from ....compiler.ir.types import Type, int32
from ....compiler.layout.mma import MmaAtom
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed, mangled, vector_of
from .writer import CommonWriter

_WORD_BITS = {"half": 16, "bfloat": 16, "i16": 16, "float": 32, "i32": 32, "double": 64, "i64": 64}
_RESOURCE = "ptr addrspace(8)"
# The last word of a buffer's descriptor: 32-bit data, and on RDNA the mode that checks the offset against the size.
_BUFFER_FORMAT, _RDNA_RAW_BOUNDS = 7 << 12 | 4 << 15, 1 << 24 | 3 << 28
_ALL_ROWS = _ALL_BANKS = 0xF
_SAME_PLACES = 0x76543210, 0xFEDCBA98  # for each lane of a row, four bits that name its source


class InstructionWriter(CommonWriter):
    def _operand(self, registers: Registers, dtype: Type, word: str) -> Typed:
        count = len(registers) * dtype.bits // _WORD_BITS[word]
        words = self.repacked(registers, dtype, self.word_type(dtype, len(registers)))
        return self.convert("bitcast", self.vector(words), vector_of(word, count if count > 1 else None))

    def _product(self, atom: MmaAtom, a: Typed, b: Typed, c: Typed) -> Typed:
        name = atom.detail.name
        if not self.target.is_rdna:
            return self.amdgcn(c.type, name, a, b, c, *atom.detail.flags)
        name += f".{mangled(c.type)}.{mangled(a.type)}"
        if not atom.dtypes[0].is_int():
            return self.amdgcn(c.type, name, a, b, c)
        signed = atom.dtypes[0].is_int_signed()
        return self.amdgcn(c.type, name, signed, a, signed, b, c, False)

    def write_amd_mma(self, op: Op, *operands: Registers) -> Registers:
        atom, results = op.attrs["atom"], []
        count = len(operands[2]) >> len(atom.c.registers)
        for a, b, c in zip(*(chunks(registers, count) for registers in operands)):
            left, right = (self._operand(r, dtype, atom.detail.word) for r, dtype in zip((a, b), atom.dtypes))
            results += self.elements(self._product(atom, left, right, self.vector(c)), c[0].type, len(c))
        return results

    def write_amd_step(self, op: Op) -> None:
        if self.schedule.in_order:
            self.amdgcn("void", "sched.barrier", 0)

    def write_amd_read_transposed(self, op: Op, addresses: Registers) -> Registers:
        pointers = self.shared_pointers(op, addresses)
        loaded = (self.amdgcn("<4 x i16>", "ds.read.tr16.b64.v4i16", pointer, pure=False) for pointer in pointers)
        return self.repacked(
            [word for vector in loaded for word in self.elements(vector, "i32", 2)], int32, op.result.dtype
        )

    def _resource(self, base: Registers, size: Registers) -> Typed:
        flags = _BUFFER_FORMAT | _RDNA_RAW_BOUNDS * self.target.is_rdna
        records = self.convert("zext", size[0], "i64")
        return self.amdgcn(_RESOURCE, "make.buffer.rsrc.p8.p1", base[0], Typed("i16", "0"), records, flags)

    def write_amd_buffer_load(self, op: Op, base: Registers, size: Registers, offsets: Registers) -> Registers:
        dtype, count, results = op.result.dtype, op.result.type.numel // len(offsets), []
        word = self.word_type(dtype, count)
        words = count * dtype.bits // word.bits
        element = self.type(word)
        type = vector_of(element, words if words > 1 else None)
        for offset in offsets:
            operands = self._resource(base, size), offset, 0, 0
            loaded = self.amdgcn(type, f"raw.ptr.buffer.load.{mangled(type)}", *operands, pure=False)
            results += self.repacked(self.elements(loaded, element, words), word, dtype)
        return results

    def write_amd_buffer_store(
        self, op: Op, base: Registers, size: Registers, offsets: Registers, values: Registers
    ) -> None:
        dtype = op.operands[3].dtype
        for offset, share in zip(offsets, chunks(values, len(offsets))):
            data = self.vector(self.repacked(share, dtype, self.word_type(dtype, len(share))))
            self.amdgcn(
                "void", f"raw.ptr.buffer.store.{mangled(data.type)}", data, self._resource(base, size), offset, 0, 0
            )

    def write_amd_dpp(self, op: Op, values: Registers) -> Registers:
        control = op.attrs["control"], _ALL_ROWS, _ALL_BANKS, True
        return [self.amdgcn("i32", "update.dpp.i32", Typed("i32", "poison"), value, *control) for value in values]

    def write_amd_swizzle(self, op: Op, values: Registers) -> Registers:
        return [self.amdgcn("i32", "ds.swizzle", value, op.attrs["control"]) for value in values]

    def write_amd_bpermute(self, op: Op, values: Registers, address: Registers) -> Registers:
        return [self.amdgcn("i32", "ds.bpermute", address[0], value) for value in values]

    def write_amd_permlanex16(self, op: Op, values: Registers) -> Registers:
        return [self.amdgcn("i32", "permlanex16.i32", value, value, *_SAME_PLACES, True, False) for value in values]

    def write_amd_permlane64(self, op: Op, values: Registers) -> Registers:
        return [self.amdgcn("i32", "permlane64.i32", value) for value in values]

    def write_amd_permlane_swap(self, op: Op, values: Registers) -> Registers:
        name = f"permlane{op.attrs['distance']}.swap"
        pairs = (self.amdgcn("{i32, i32}", name, value, value, False, False) for value in values)
        return [self.fields(pair, ["i32"] * 2)[op.attrs["result"]] for pair in pairs]

    def write_amd_readlane(self, op: Op, values: Registers) -> Registers:
        return [self.amdgcn("i32", "readlane.i32", value, op.attrs["lane"]) for value in values]
