"""Lane IR as LLVM for NVPTX: approximate functions, 16-bit arithmetic and conversions of narrow floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.numbers import bits_of
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import DType
from ....compiler.llvm.registers import Registers, pairs_of
from ....compiler.llvm.writer import Typed
from ..ops import digit_base
from ..targets import AMPERE, NvidiaTarget
from .ptx import operand_list

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()

APPROXIMATE = {
    "exp2": "ex2.approx.ftz",
    "log2": "lg2.approx",
    "rsqrt": "rsqrt.approx.ftz",
    "sqrt": "sqrt.approx.ftz",
    "sin": "sin.approx",
    "cos": "cos.approx",
    "tanh": "tanh.approx",
    "div": "div.full",
}
_UNIT_STEPS = 2.0**23
PAIRED = {t.float16: "f16x2", t.bfloat16: "bf16x2", t.float8e4nv: "e4m3x2", t.float8e5: "e5m2x2"}


def converts_natively(target: NvidiaTarget, source: DType, to: DType, toward_zero: bool) -> bool:
    narrow = to if source is t.float32 else source
    if to is t.bfloat16 and target.architecture < AMPERE:
        return False
    available = narrow in PAIRED and (not narrow.is_fp8() or "fp8" in target.capabilities)
    return available and not toward_zero


def approximation(w: NvidiaWriter, name: str, operands: Sequence[Typed]) -> Typed:
    text = f"{APPROXIMATE[name]}.f32 {operand_list(0, len(operands) + 1)[1:-1]};"
    return w.ptx(text, *operands, outputs=["float"], pure=True)[0]


def in_pairs(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers:
    """16-bit floats compute two at a time. Each step rounds, exactly as it would by way of fp32."""
    dtype, count = op.result.dtype, len(operands[0])
    pairs = zip(*(w.repacked(registers * (1 + count % 2), dtype, t.int32) for registers in operands))
    text = f"{op.name}.rn.{PAIRED[dtype]} $0, $1, $2;"
    words = [w.ptx(text, *pair, outputs=["i32"], pure=True)[0] for pair in pairs]
    return w.repacked(words, t.int32, dtype)[:count]


def _bytes_as_floats(w: NvidiaWriter, values: Registers, source: DType) -> Registers:
    """Puts each byte at the low end of 2²³, where floats are 1 apart. `cvt` runs at a quarter of this speed."""
    excess, floats = 128 * source.is_int_signed(), []
    base = w.int32(bits_of(_UNIT_STEPS, t.float32))
    for pair in pairs_of(values):
        word = w.convert("zext", w.convert("bitcast", w.vector(pair), "i16"), "i32")
        unsigned = w.binary("xor", word, excess * 0x0101)
        for byte in range(2):
            (placed,) = w.ptx(f"prmt.b32 $0, $1, $2, 0x765{byte};", unsigned, base, outputs=["float"], pure=True)
            floats.append(w.binary("fsub", placed, w.constant(_UNIT_STEPS + excess, t.float32)))
    return floats


def _bfloats_as_floats(w: NvidiaWriter, values: Registers) -> Registers:
    """One instruction each, from the word that holds two. Given the halves, ptxas spends two on the upper."""
    words = [w.convert("bitcast", w.vector(pair), "i32") for pair in pairs_of(values)]
    halves = [(w.binary("shl", word, 16), w.binary("and", word, -1 << 16)) for word in words]
    return [w.convert("bitcast", half, "float") for pair in halves for half in pair]


def _low_ends(w: NvidiaWriter, pair: Registers, dtype: DType) -> Typed:
    """Those of two integers, as the halves of a word."""
    if dtype.bits == 16:
        return w.repacked(pair, dtype, t.int32)[0]
    if dtype.bits == 8:
        sources, selector = [w.convert("zext", w.convert("bitcast", w.vector(pair), "i16"), "i32"), w.int32(0)], 0x4140
    else:
        sources, selector = [w.convert("trunc", each, "i32") for each in pair], 0x5410
    return w.ptx(f"prmt.b32 $0, $1, $2, {selector:#x};", *sources, outputs=["i32"], pure=True)[0]


@RULES.on("nv.digit")
def write_digit(w: NvidiaWriter, op: Op, values: Registers) -> Registers:
    """One instruction puts the low ends of two integers in a word, and one more masks both and adds the bases."""
    mask, base = (w.int32(half * 0x10001) for half in (op.attrs["mask"], digit_base(op.result.dtype)))
    words = []
    for pair in pairs_of(values):
        both = _low_ends(w, pair, op.source.dtype)
        words += w.ptx("lop3.b32 $0, $1, $2, $3, 0xea;", both, mask, base, outputs=["i32"], pure=True)  # a & b | c
    return w.repacked(words, t.int32, op.result.dtype)[: len(values)]


@RULES.on("nv.byte")
def write_byte(w: NvidiaWriter, op: Op, words: Registers, places: Registers) -> Registers:
    selectors = (w.binary("or", place, 0x4440) for place in places)  # byte 4 is the first of the zero
    return [w.ptx("prmt.b32 $0, $1, 0, $2;", *each, outputs=["i32"], pure=True)[0] for each in zip(words, selectors)]


@RULES.on("cast")
def write_cast(w: NvidiaWriter, op: Op, values: Registers) -> Registers:
    """Narrow floats convert two at a time."""
    source, to, count = op.source.dtype, op.result.dtype, len(values)
    if to is t.float32 and source.is_int() and source.bits == 8:
        return _bytes_as_floats(w, values, source)[:count]
    if source is t.bfloat16:
        return _bfloats_as_floats(w, values)[:count]
    if not (to in PAIRED or source.is_fp8()) or w.target.architecture < AMPERE:
        return w.each(op, values)
    converted: Registers = []
    for low, high in pairs_of(values):
        if source.is_fp8():
            pair = w.convert("bitcast", w.vector([low, high]), "i16")
            (word,) = w.ptx(f"cvt.rn.f16x2.{PAIRED[source]} $0, $1;", pair, outputs=["i32"], pure=True)
            converted += [w.convert("fpext", half, "float") for half in w.elements(word, "half", 2)]
        else:
            text = f"cvt.rn{'.satfinite' * to.is_fp8()}.{PAIRED[to]}.f32 $0, $2, $1;"
            (word,) = w.ptx(text, low, high, outputs=[f"i{2 * to.bits}"], pure=True)
            converted += w.elements(word, w.type(to), 2)
    return converted[:count]
