"""AMD's own operations (see ops.py) as LLVM intrinsics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import CompilationError, Op
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import Type, int32
from ....compiler.layout.mma import MmaAtom
from ....compiler.llvm import memory
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed, mangled, vector_of
from .waits import DIRECT_LOAD, wait

if TYPE_CHECKING:
    from .writer import AmdWriter

RULES = Rules()

_WORD_BITS = {"half": 16, "bfloat": 16, "i16": 16, "float": 32, "i32": 32, "double": 64, "i64": 64}
_RESOURCE = "ptr addrspace(8)"
# The last word of a buffer's descriptor: 32-bit data, and on RDNA the mode that checks the offset against the size.
_BUFFER_FORMAT, _RDNA_RAW_BOUNDS = 7 << 12 | 4 << 15, 1 << 24 | 3 << 28
_ALL_BUT_GLOBAL_ACCESSES = 0x78F  # what may cross a `sched.barrier`: arithmetic, MFMA and accesses to LDS
_SHORT_OFFSETS = 256  # that ds_write2 has for each of its two places, in units of what it writes there
_ALL_ROWS = _ALL_BANKS = 0xF
_SAME_PLACES = 0x76543210, 0xFEDCBA98  # for each lane of a row, four bits that name its source


def _operand(w: AmdWriter, registers: Registers, dtype: Type, word: str) -> Typed:
    count = len(registers) * dtype.bits // _WORD_BITS[word]
    words = w.repacked(registers, dtype, w.word_type(dtype, len(registers)))
    return w.convert("bitcast", w.vector(words), vector_of(word, count if count > 1 else None))


def _scale(w: AmdWriter, byte: Typed) -> tuple[int, Typed]:
    """Which byte of which register. The instruction can pick one out of the word that it was loaded in."""
    word, position = w.origins.get(byte) or (w.convert("zext", byte, "i32"), 0)
    return position, w.convert("bitcast", word, "i32")


def _product(w: AmdWriter, atom: MmaAtom, a: Typed, b: Typed, c: Typed, scales: Registers) -> Typed:
    name = atom.detail.name
    if scales:
        name += f".{mangled(a.type)}.{mangled(b.type)}"
        return w.amdgcn(c.type, name, a, b, c, *atom.detail.flags, *_scale(w, scales[0]), *_scale(w, scales[1]))
    if not w.target.is_rdna:
        return w.amdgcn(c.type, name, a, b, c, *atom.detail.flags)
    name += f".{mangled(c.type)}.{mangled(a.type)}"
    if not atom.dtypes[0].is_int():
        return w.amdgcn(c.type, name, a, b, c)
    signed = atom.dtypes[0].is_int_signed()
    return w.amdgcn(c.type, name, signed, a, signed, b, c, False)


@RULES.on("amd.mma")
def write_amd_mma(w: AmdWriter, op: Op, *operands: Registers) -> Registers:
    atom, results = op.attrs["atom"], []
    count = len(operands[2]) >> len(atom.c.registers)
    for a, b, c, *scales in zip(*(chunks(registers, count) for registers in operands)):
        left, right = (_operand(w, r, dtype, atom.detail.word) for r, dtype in zip((a, b), atom.dtypes))
        results += w.elements(
            _product(w, atom, left, right, w.vector(c), [byte for (byte,) in scales]), c[0].type, len(c)
        )
    return results


@RULES.on("amd.step")
def write_amd_step(w: AmdWriter, op: Op) -> None:
    if w.schedule.in_order:
        w.amdgcn("void", "sched.barrier", 0)


@RULES.on("amd.read_transposed")
def write_amd_read_transposed(w: AmdWriter, op: Op, addresses: Registers) -> Registers:
    pointers = w.shared_pointers(op, addresses)
    loaded = [w.amdgcn("<4 x i16>", "ds.read.tr16.b64.v4i16", pointer, pure=False) for pointer in pointers]
    return w.repacked([word for vector in loaded for word in w.elements(vector, "i32", 2)], int32, op.result.dtype)


def buffer_resource(w: AmdWriter, base: Registers, size: Registers) -> Typed:
    flags = _BUFFER_FORMAT | _RDNA_RAW_BOUNDS * w.target.is_rdna
    records = w.convert("zext", size[0], "i64")
    return w.amdgcn(_RESOURCE, "make.buffer.rsrc.p8.p1", base[0], Typed("i16", "0"), records, flags)


@RULES.on("amd.buffer_load")
def write_amd_buffer_load(w: AmdWriter, op: Op, base: Registers, size: Registers, offsets: Registers) -> Registers:
    dtype, count, results = op.result.dtype, op.result.type.numel // len(offsets), []
    word = w.word_type(dtype, count)
    words = count * dtype.bits // word.bits
    element = w.type(word)
    type = vector_of(element, words if words > 1 else None)
    for offset in offsets:
        operands = buffer_resource(w, base, size), offset, 0, 0
        loaded = w.amdgcn(type, f"raw.ptr.buffer.load.{mangled(type)}", *operands, pure=False)
        results += w.repacked(w.elements(loaded, element, words), word, dtype)
    return results


@RULES.on("amd.buffer_store")
def write_amd_buffer_store(
    w: AmdWriter, op: Op, base: Registers, size: Registers, offsets: Registers, values: Registers
) -> None:
    dtype = op.value.dtype
    for offset, share in zip(offsets, chunks(values, len(offsets))):
        data = w.vector(w.repacked(share, dtype, w.word_type(dtype, len(share))))
        w.amdgcn(
            "void", f"raw.ptr.buffer.store.{mangled(data.type)}", data, buffer_resource(w, base, size), offset, 0, 0
        )


@RULES.on("amd.buffer_load_lds")
def write_amd_buffer_load_lds(
    w: AmdWriter, op: Op, base: Registers, size: Registers, sources: Registers, address: Registers
) -> None:
    for source, target in zip(sources, w.shared_pointers(op, address * len(sources))):
        operands = buffer_resource(w, base, size), target, op.attrs["size"], source, 0, 0, 0
        with w.annotated(DIRECT_LOAD):
            w.amdgcn("void", "raw.ptr.buffer.load.lds", *operands)


@RULES.on("amd.global_load_lds")
def write_amd_global_load_lds(w: AmdWriter, op: Op, pointers: Registers, masks: Registers, address: Registers) -> None:
    for pointer, mask, target in zip(pointers, masks, w.shared_pointers(op, address * len(pointers))):
        source = w.or_zeros(pointer, mask)
        with w.annotated(DIRECT_LOAD):
            w.amdgcn("void", "global.load.lds", source, target, op.attrs["size"], 0, 0)


@RULES.on("amd.commit")
def write_amd_commit(w: AmdWriter, op: Op) -> None:
    w.amdgcn("void", "sched.barrier", _ALL_BUT_GLOBAL_ACCESSES)


@RULES.on("amd.wait_loads")
def write_amd_wait_loads(w: AmdWriter, op: Op) -> None:
    wait(w, global_accesses=op.attrs["count"])


@RULES.on("amd.set_priority")
def write_amd_set_priority(w: AmdWriter, op: Op) -> None:
    w.amdgcn("void", "sched.barrier", 0)
    w.amdgcn("void", "s.setprio", Typed("i16", str(op.attrs["level"])))
    w.amdgcn("void", "sched.barrier", 0)


@RULES.on("shared.store")
def write_shared_store(w: AmdWriter, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
    """One instruction writes two words, or two pairs, if it can reach both from one register with its short offsets.
    So stores that share a register come together, and LLVM must not move the buffer's place into their offsets."""
    shares, offsets = chunks(values, len(addresses)), op.attrs.get("offsets") or [0] * len(addresses)
    size = len(shares[0]) * op.value.dtype.itemsize
    if size not in (4, 8) or len(addresses) == 1:
        return memory.write_shared_store(w, op, addresses, values, mask)
    near: dict[tuple[Typed, int], list[tuple[int, Registers]]] = {}
    for address, offset, share in zip(addresses, offsets, shares):
        window, within = divmod(offset, _SHORT_OFFSETS * size)
        near.setdefault((address, window * _SHORT_OFFSETS * size), []).append((within, share))

    def store() -> None:
        for (address, window), stores in near.items():
            (base,) = write_amd_opaque(w, op, [w.binary("add", address, window)])
            for within, share in stores:
                w.store_vector(w.shared_pointer_at(w.binary("add", base, within)), share, op.value.dtype)

    w.only_when(mask[0], store)


@RULES.on("amd.opaque")
def write_amd_opaque(w: AmdWriter, op: Op, values: Registers) -> Registers:
    return [w.assembly("i32", "", "=v,0", value, pure=True) for value in values]


@RULES.on("amd.dpp")
def write_amd_dpp(w: AmdWriter, op: Op, values: Registers) -> Registers:
    control = op.attrs["control"], _ALL_ROWS, _ALL_BANKS, True
    return [w.amdgcn("i32", "update.dpp.i32", Typed("i32", "poison"), value, *control) for value in values]


@RULES.on("amd.swizzle")
def write_amd_swizzle(w: AmdWriter, op: Op, values: Registers) -> Registers:
    return [w.amdgcn("i32", "ds.swizzle", value, op.attrs["control"]) for value in values]


@RULES.on("amd.bpermute")
def write_amd_bpermute(w: AmdWriter, op: Op, values: Registers, address: Registers) -> Registers:
    return [w.amdgcn("i32", "ds.bpermute", address[0], value) for value in values]


@RULES.on("amd.permlanex16")
def write_amd_permlanex16(w: AmdWriter, op: Op, values: Registers) -> Registers:
    return [w.amdgcn("i32", "permlanex16.i32", value, value, *_SAME_PLACES, True, False) for value in values]


@RULES.on("amd.permlane64")
def write_amd_permlane64(w: AmdWriter, op: Op, values: Registers) -> Registers:
    return [w.amdgcn("i32", "permlane64.i32", value) for value in values]


@RULES.on("amd.permlane_swap")
def write_amd_permlane_swap(w: AmdWriter, op: Op, values: Registers) -> Registers:
    name = f"permlane{op.attrs['distance']}.swap"
    pairs = (w.amdgcn("{i32, i32}", name, value, value, False, False) for value in values)
    return [w.fields(pair, ["i32"] * 2)[op.attrs["result"]] for pair in pairs]


@RULES.on("amd.readlane")
def write_amd_readlane(w: AmdWriter, op: Op, values: Registers) -> Registers:
    return [w.amdgcn("i32", "readlane.i32", value, op.attrs["lane"]) for value in values]


@RULES.on("inline_asm")
def write_inline_asm(w: AmdWriter, op: Op, *operands: Registers) -> None:
    raise CompilationError(
        f"inline assembly is not available on {w.target.name}, since llvmlite has no assembler for it: "
        "write the operation with tl's own functions",
        op.location,
    )
