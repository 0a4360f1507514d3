"""Lane IR as LLVM for NVPTX: the tensor cores, and the copies that feed them."""

from __future__ import annotations

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.types import Type
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed
from ..targets import WARP
from .inline_assembly import AssemblyWriter
from .writer import operand_list


class MatrixWriter(AssemblyWriter):
    def hardware_addresses(self, op: Op, addresses: Registers) -> list[tuple[Typed, str]]:
        """For each access, its register and the text of the constant that PTX adds to it."""
        offsets = op.attrs.get("offsets") or [0] * len(addresses)
        return [
            (self.write_nv_shared_address(op, [address])[0], f"+{offset}")
            for address, offset in zip(addresses, offsets)
        ]

    def write_nv_shared_address(self, op: Op, offsets: Registers) -> Registers:
        self.declarations.setdefault("shared", self.declare_shared())
        base = self.convert("ptrtoint", Typed(self.shared_pointer, "@shared"), "i32")
        return [self.binary("add", base, offset) for offset in offsets]

    def _as_words(self, registers: Registers, dtype: Type) -> Registers:
        return registers if dtype is t.float64 else self.repacked(registers, dtype, t.int32)

    def write_nv_mma(self, op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
        atom, results = op.attrs["atom"], []
        count = len(c) >> len(atom.c.registers)
        a, b = self._as_words(a, atom.dtypes[0]), self._as_words(b, atom.dtypes[1])
        for left, right, total in zip(*(chunks(registers, count) for registers in (a, b, c))):
            d, first = operand_list(0, len(total)), len(total)
            factors = f"{operand_list(first, len(left))}, {operand_list(first + len(left), len(right))}"
            results += self.ptx(f"{atom.name} {d}, {factors}, {d};", *left, *right, updated=total)
        return results

    def _matrices(self, op: Op, count: int) -> str:
        return f"{op.name[3:]}.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}.shared.b16"

    def write_nv_ldmatrix(self, op: Op, addresses: Registers) -> Registers:
        count, words = op.result.type.numel * op.result.dtype.itemsize // 4 // len(addresses), []
        for address, offset in self.hardware_addresses(op, addresses):
            text = f"{self._matrices(op, count)} {operand_list(0, count)}, [${count}{offset}];"
            words += self.ptx(text, address, outputs=["i32"] * count)
        return self.repacked(words, t.int32, op.result.dtype)

    def write_nv_stmatrix(self, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
        shares = chunks(self._as_words(values, op.operands[1].dtype), len(addresses))
        for (address, offset), words in zip(self.hardware_addresses(op, addresses), shares):
            self.ptx(f"{self._matrices(op, len(words))} [$0{offset}], {operand_list(1, len(words))};", address, *words)

    def write_nv_cp_async(self, op: Op, pointers: Registers, masks: Registers, addresses: Registers) -> None:
        size = op.attrs["size"]
        for pointer, mask, (address, offset) in zip(pointers, masks, self.hardware_addresses(op, addresses)):
            text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0{offset}], [$1], {size}, $2;"
            self.ptx(text, address, pointer, self.binary("xor", mask, 1))  # true for zeros, with nothing read

    def write_nv_cp_async_commit(self, op: Op) -> None:
        self.ptx("cp.async.commit_group;")

    def write_nv_cp_async_wait(self, op: Op) -> None:
        self.ptx(f"cp.async.wait_group {op.attrs['pending']};")

    def write_nv_proxy_fence(self, op: Op) -> None:
        self.ptx("fence.proxy.async.shared::cta;")

    def _passing(self, op: Op, text: str, operands: tuple[Registers, ...]) -> Registers | list[Registers]:
        words = self.packed(op.operands, operands)
        results = self.unpacked(op.results, self.ptx(text, updated=words))
        return results[0] if len(results) == 1 else results

    def write_nv_wgmma_fence(self, op: Op, *operands: Registers) -> Registers | list[Registers]:
        return self._passing(op, "wgmma.fence.sync.aligned;", operands)

    def write_nv_renew(self, op: Op, *operands: Registers) -> Registers | list[Registers]:
        """Each lane takes its own registers by a shuffle, behind a branch that nearly every grid skips."""
        count = len(self.packed(op.operands, operands))
        shuffles = " ".join(f"shfl.sync.idx.b32 ${n}, ${n}, own, {WARP - 1}, -1;" for n in range(count))
        skip = "mov.u32 own, %nctaid.z; setp.ne.u32 usual, own, 65535; @usual bra.uni kept;"
        text = f"{{ .reg .b32 own; .reg .pred usual; {skip} mov.u32 own, %laneid; {shuffles} kept: }}"
        return self._passing(op, text, operands)

    def write_nv_computed(self, op: Op, *operands: Registers) -> None:
        self.ptx("", *self.packed(op.operands, operands))

    def write_nv_wgmma_commit(self, op: Op) -> None:
        self.ptx("wgmma.commit_group.sync.aligned;")

    def write_nv_wgmma_wait(self, op: Op, *operands: Registers) -> Registers | list[Registers]:
        return self._passing(op, f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", operands)

    def write_nv_wgmma(self, op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
        atom, accumulate, in_registers = op.attrs["atom"], op.attrs["accumulate"], op.attrs["a_high"] is None

        def descriptor(low: Typed, high: int) -> Typed:
            return self.convert("bitcast", self.vector([low, self.int32(high)]), "i64")

        left = self._as_words(a, atom.dtypes[0]) if in_registers else [descriptor(a[0], op.attrs["a_high"])]
        parts = [
            operand_list(0, len(c)),
            operand_list(len(c), 4) if in_registers else f"${len(c)}",
            f"${len(c) + len(left)}",
        ]
        parts += [str(int(accumulate))] + ["1", "1"] * atom.dtypes[2].is_floating()
        if atom.dtypes[0].bits == 16:
            parts += [str(int(flag)) for flag in op.attrs["transposed"][in_registers:]]
        text, inputs = f"{atom.name} {', '.join(parts)};", [*left, descriptor(b[0], op.attrs["b_high"])]
        if accumulate:
            return self.ptx(text, *inputs, updated=c)
        return self.ptx(text, *inputs, outputs=[register.type for register in c])
