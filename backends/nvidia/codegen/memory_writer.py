"""Lane IR as LLVM for NVPTX: global loads, stores and atomics, as predicated PTX where LLVM would branch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import DType, Type
from ....compiler.llvm import memory
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from .ptx import operand_list

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()

_SCOPES = {"program": "cta", "device": "gpu", "system": "sys"}


def _atomic_type(kind: str, dtype: DType, word: Type, count: int) -> str:
    """The end of the name of an atomic on `count` words."""
    if not dtype.is_floating():
        signed = kind in ("min", "max") and dtype.is_int_signed()
        return f"{'s' if signed else 'u' if kind in ('add', 'min', 'max') else 'b'}{dtype.bits}"
    vector = f"v{count}." if count > 1 else ""
    if dtype.bits > 16:
        return f"{vector}f{dtype.bits}"
    return f"noftz.{vector}{'f16' if dtype is t.float16 else 'bf16'}{'x2' if word.bits == 32 else ''}"


def _is_fenced(atomic: Op) -> bool:
    """Whether it takes several instructions, which then share their fences."""
    return atomic.pointer.type.numel > 1


def _words(w: NvidiaWriter, registers: Registers, dtype: Type) -> tuple[Registers, Type, str]:
    """Registers as PTX moves them; the type of those words; and the suffix of an instruction on them."""
    word = w.word_type(dtype, len(registers))
    words = w.repacked(registers, dtype, word) if word != dtype else registers
    words = [w.convert("zext", each, "i16") if each.type == "i8" else each for each in words]
    vector = f".v{len(words)}" if len(words) > 1 else ""
    return words, word, f"{vector}.b{word.bits}"


def load_vector(w: NvidiaWriter, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
    """LLVM would load two bytes into two registers, and then spend three instructions on joining them."""
    if (dtype.bits, count) != (8, 2):
        return memory.load_vector(w, pointer, dtype, count, volatile)
    pair = memory.load_vector(w, pointer, t.int16, 1, volatile)
    return w.repacked(w.ptx("", updated=pair, pure=True), t.int16, dtype)


def _cache_hints(op: Op) -> str:
    if op.attrs.get("cache"):
        return f".{op.attrs['cache']}"
    return f".L1::evict_{op.attrs['eviction']}" if op.attrs.get("eviction") else ""


def masked_load(w: NvidiaWriter, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
    dtype = op.result.dtype
    kind = ".volatile.global" if op.attrs.get("volatile") else f".global{_cache_hints(op)}"
    if mask.name == "1" and kind == ".global":
        return w.load_vector(pointer, dtype, len(other))
    words, word, suffix = _words(w, other, dtype)
    count = len(words)
    text = f"@${count + 1} ld{kind}{suffix} {operand_list(0, count)}, [${count}];"
    loaded = [w.convert("trunc", each, w.type(word)) for each in w.ptx(text, pointer, mask, updated=words)]
    return loaded if word == dtype else w.repacked(loaded, word, dtype)


def masked_store(w: NvidiaWriter, op: Op, pointer: Typed, mask: Typed, values: Registers) -> None:
    words, _, suffix = _words(w, values, op.value.dtype)
    text = f"@$1 st.global{_cache_hints(op)}{suffix} [$0], {operand_list(2, len(words))};"
    w.ptx(text, pointer, mask, *words)


@RULES.on("global.atomic")
def write_global_atomic(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers:
    """An ordered atomic has a fence of its own. For a whole tile, one on either side does the same."""
    order, fence = op.attrs["order"], f"fence.acq_rel.{_SCOPES[op.attrs['scope']]};"
    if _is_fenced(op) and order in ("release", "acq_rel"):
        w.ptx(fence)
    old = memory.write_global_atomic(w, op, *operands)
    if _is_fenced(op) and order in ("acquire", "acq_rel") and (w.users[op.result] or op.attrs.get("kind") == "load"):
        w.ptx(fence)
    return old


def masked_atomic(w: NvidiaWriter, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
    dtype, kind = op.result.dtype, op.attrs.get("kind", "cas")
    if dtype is t.bfloat16 and w.target.architecture < 90:
        return memory.masked_atomic(w, op, pointer, mask, *values)
    operands = [_words(w, registers, dtype)[0] for registers in values]
    count, word = len(operands[0]), w.word_type(dtype, len(values[0]))
    order, scope = "relaxed" if _is_fenced(op) else op.attrs["order"], _SCOPES[op.attrs["scope"]]
    if kind == "store":
        w.ptx(f"@$1 st.{order}.{scope}.global.b{dtype.bits} [$0], $2;", pointer, mask, *operands[0])
        return values[0]
    if kind == "load":  # the operand is 0, which a masked element keeps
        (loaded,) = w.ptx(f"@$2 ld.{order}.{scope}.global.b{dtype.bits} $0, [$1];", pointer, mask, updated=operands[0])
        return [w.convert("trunc", loaded, w.type(dtype))]
    tail = f"{order}.{scope}.global.{'exch' if kind == 'xchg' else kind}.{_atomic_type(kind, dtype, word, count)}"
    # `red` is `atom` without a result, for which the thread then does not wait.
    reduces = not w.users[op.result] and order in ("relaxed", "release") and kind not in ("xchg", "cas")
    results = 0 if reduces else count

    def listed(first: int) -> str:
        return operand_list(first, count) if count > 1 else f"${first}"

    head = f"red.{tail}" if reduces else f"atom.{tail} {listed(0)},"
    sources = ", ".join(listed(results + 2 + n * count) for n in range(len(operands)))
    text, zeros = f"@${results + 1} {head} [${results}], {sources};", [w.constant(0, word)] * count
    old = w.ptx(text, pointer, mask, *(each for words in operands for each in words), updated=zeros[:results]) or zeros
    return old if word == dtype else w.repacked(old, word, dtype)


@RULES.on("global.prefetch")
def write_global_prefetch(w: NvidiaWriter, op: Op, pointers: Registers, masks: Registers) -> None:
    for pointer, mask in zip(pointers, masks):
        w.ptx("@$0 prefetch.global.L2 [$1];", mask, pointer)
