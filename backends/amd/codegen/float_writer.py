"""Lane IR as LLVM for AMDGPU: division, packed arithmetic, and the packing and conversion of narrow registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import DType
from ....compiler.llvm.registers import Registers, pairs_of
from ....compiler.llvm.writer import Typed
from ..targets import AmdTarget

if TYPE_CHECKING:
    from .writer import AmdWriter

RULES = Rules()


def converts_natively(target: AmdTarget, source: DType, to: DType, toward_zero: bool) -> bool:
    narrow = to if source is t.float32 else source
    available = narrow in (t.float16, t.bfloat16, *target.family.fp8)
    return available and not toward_zero and source is not t.bfloat16  # widening bf16 is only a shift


def quotient(w: AmdWriter, x: Typed, y: Typed) -> Typed:
    """The reciprocal instruction neither takes nor gives subnormals, so both are scaled away from them."""
    size, scale = w.intrinsic("fabs", y), w.constant(1.0, t.float32)
    for test, limit, factor in (("ogt", 2.0**126, 0.25), ("olt", 2.0**-126, 2.0**24)):
        beyond = w.compare(f"fcmp {test}", size, w.constant(limit, t.float32))
        scale = w.select(beyond, w.constant(factor, t.float32), scale)
    reciprocal = w.amdgcn("float", "rcp.f32", w.binary("fmul", y, scale))
    return w.binary("fmul", w.binary("fmul", x, scale), reciprocal)


def gathered(w: AmdWriter, parts: Registers) -> Typed:
    """One word from two or four narrow registers."""

    def picked(low: Typed, high: Typed, *places: int) -> Typed:
        """Bytes 0 to 3 are those of `low`, and 4 to 7 those of `high`."""
        low, high = (w.convert("bitcast", word, "i32") for word in (low, high))
        return w.amdgcn("i32", "perm", high, low, int.from_bytes(bytes(places), "little"))

    words, at = zip(*(w.origins[part] for part in parts))
    if len(set(words)) == 1 and at == tuple(range(0, 4, 4 // len(parts))):
        return words[0]
    if len(parts) == 2:
        return picked(words[0], words[1], at[0], at[0] + 1, at[1] + 4, at[1] + 5)
    # Halves first: in a transposition, each of these two serves the next word as well.
    low, high = (picked(words[n], words[n + 1], at[n] & 2, at[n] | 1, at[n + 1] & 2 | 4, at[n + 1] | 5) for n in (0, 2))
    return picked(low, high, *(2 * n + place % 2 for n, place in enumerate(at)))


@RULES.on("add", "sub", "mul", "fma")
def write_arithmetic(w: AmdWriter, op: Op, *operands: Registers) -> Registers:
    """CDNA does these on two neighbouring fp32 registers at a time."""
    is_packed = op.result.dtype is t.float32 and not w.target.is_rdna and w.function.allows("packed-arithmetic")
    if not is_packed or len(operands[0]) % 2 or len(set(zip(*operands))) < len(operands[0]):
        return w.each(op, *operands)
    pairs = (w.elementwise(op, [w.vector(pair) for pair in each], 2) for each in zip(*map(pairs_of, operands)))
    return [register for pair in pairs for register in w.elements(pair, "float", 2)]


@RULES.on("cast")
def write_cast(w: AmdWriter, op: Op, values: Registers) -> Registers:
    """Narrow floats convert two at a time."""
    source, to, count = op.source.dtype, op.result.dtype, len(values)
    if not (source.is_fp8() or to.is_floating() and to.bits < 32):
        return w.each(op, values)
    converted: Registers = []
    for pair in pairs_of(values):
        if source.is_fp8():
            word = w.convert("zext", w.convert("bitcast", w.vector(pair), "i16"), "i32")
            name = f"cvt.pk.f32.{_fp8_name(w, source)}"
            converted += w.elements(w.amdgcn("<2 x float>", name, word, False), "float", 2)
        elif to.is_fp8():
            clamped = [_saturated(w, value, to) for value in pair]
            word = w.amdgcn("i32", f"cvt.pk.{_fp8_name(w, to)}.f32", *clamped, 0, False)
            converted += w.repacked([word], t.int32, to)[:2]
        else:
            word = w.convert("bitcast", w.narrow_cast(op, w.vector(pair), 2), "i32")
            converted += w.repacked([word], t.int32, to)
    return converted[:count]


def _fp8_name(w: AmdWriter, dtype: DType) -> str:
    return ("fp8", "bf8")[w.target.family.fp8.index(dtype)]


def _saturated(w: AmdWriter, value: Typed, to: DType) -> Typed:
    """The instruction would turn what is too large into NaN or infinity."""
    largest = {t.float8e4nv: 448.0, t.float8e4b8: 240.0}.get(to, 57344.0)
    limits = (w.constant(limit, t.float32) for limit in (-largest, largest))
    clamped = w.amdgcn("float", "fmed3.f32", value, *limits)
    return w.select(w.compare("fcmp uno", value, value), value, clamped)
