"""Makes floats narrower than 32 bits mere storage.

They compute in fp32, and convert by integer arithmetic where the target has no instruction for it. That assumes that
rounding twice equals rounding once, which holds of a sum, a product, a quotient and a root, since fp32 has more than
twice their bits. It works on either dialect. On a target that can round to bf16, but not widen it:

    kernel root(%out: pointer<bf16>, %live: int1, %x: bf16):
      %y = sqrt %x
      store %out, %live, %y

becomes

    kernel root(%out: pointer<bf16>, %live: int1, %x: bf16):
      %bits = bitcast %x, to=uint16
      %word = cast %bits, to=uint32
      %sixteen: uint32 = constant value=16
      %shifted = shl %word, %sixteen
      %wide = bitcast %shifted, to=fp32
      %root = sqrt %wide
      %y = cast %root, to=bf16
      store %out, %live, %y
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ..ir import Builder, Function, Op, Rewriter, Value, compiler_pass
from ..ir.numbers import largest_code, nan_code
from ..ir.types import DType, Type, bfloat16, float32, integer, uint32

_MANTISSA, _BIAS, _MAGNITUDE, _INFINITY = 23, 127, 0x7FFFFFFF, 0x7F800000  # of fp32


def is_narrow(scalar: Type) -> bool:
    return scalar.is_floating() and scalar.bits < 32


def widen(b: Builder, value: Value) -> Value:
    """A narrow float as fp32."""
    dtype: DType = value.dtype
    code = b.cast(b.bitcast(value, integer(dtype.bits, signed=False)), uint32)
    if dtype is bfloat16:
        return b.bitcast(b.shl(code, 16), float32)
    sign_bit = 1 << dtype.bits - 1
    magnitude = b.and_(code, sign_bit - 1)
    placed = b.shl(magnitude, _MANTISSA - dtype.fp_mantissa_width)
    normal = b.bitcast(b.add(placed, _BIAS - dtype.exponent_bias << _MANTISSA), float32)
    # Read as a normal number, a subnormal gains a leading one and half the scale; undoing that makes only subnormals
    # smaller. No fp32 subnormal arises on the way, which a processor might flush or be slow with.
    subnormal = b.apply("fma", normal, 2.0, -(2.0 ** (1 - dtype.exponent_bias)))
    bits = b.min(b.bitcast(normal, uint32), b.bitcast(subnormal, uint32))
    if dtype.specials in ("ieee", "fn"):
        bits = b.select(b.lt(largest_code(dtype), magnitude), b.or_(placed, _INFINITY), bits)
    bits = b.or_(bits, b.shl(b.and_(code, sign_bit), 32 - dtype.bits))
    if dtype.specials == "fnuz":
        bits = b.select(b.eq(code, sign_bit), _MAGNITUDE, bits)
    return b.bitcast(bits, float32)


def narrow(b: Builder, value: Value, dtype: DType, toward_zero: bool) -> Value:
    """An fp32 rounded to a narrow float. The fp8 types saturate."""
    bits, width, bias = b.bitcast(value, uint32), dtype.fp_mantissa_width, dtype.exponent_bias
    magnitude, dropped = b.and_(bits, _MAGNITUDE), _MANTISSA - width
    rebiased = b.sub(magnitude, _BIAS - bias << _MANTISSA)
    if not toward_zero:
        rebiased = b.add(b.add(rebiased, (1 << dropped - 1) - 1), b.and_(b.shr(rebiased, dropped), 1))
    code = b.shr(rebiased, dropped)
    if dtype is not bfloat16:
        steps = b.apply("mul", b.bitcast(magnitude, float32), 2.0 ** (bias + width - 1), exact=True)
        # Adding 2**23 leaves the nearest integer in the low bits.
        nearest = b.apply("add", b.apply("trunc", steps) if toward_zero else steps, 2.0**_MANTISSA, exact=True)
        subnormal = b.and_(b.bitcast(nearest, uint32), (2 << width) - 1)
        code = b.select(b.lt(magnitude, _BIAS + 1 - bias << _MANTISSA), subnormal, code)
        top = b.constant(largest_code(dtype), uint32)
        if not dtype.is_fp8():
            top = b.select(b.eq(magnitude, _INFINITY), b.add(top, 1), top) if toward_zero else b.add(top, 1)
        code = b.min(code, top)
    signed = b.or_(code, b.and_(b.shr(bits, 32 - dtype.bits), 1 << dtype.bits - 1))
    if dtype.specials == "fnuz":
        signed = b.select(b.eq(code, 0), code, signed)
    code = b.select(b.lt(_INFINITY, magnitude), nan_code(dtype), signed)
    return b.bitcast(b.cast(code, integer(dtype.bits, signed=False)), dtype)


# (from, to, toward_zero) -> whether the target converts by itself. One of the two types is fp32.
NativeCast = Callable[[DType, DType, bool], bool]


class _Widener(Rewriter):
    def __init__(self, function: Function, is_native: NativeCast, computed: Collection[str]) -> None:
        super().__init__(function)
        self.is_native, self.computed = is_native, computed

    def convert(self, value: Value, to: DType, toward_zero: bool = False) -> Value:
        if value.dtype is to or value.constant is not None or self.is_native(value.dtype, to, toward_zero):
            return self.op("cast", value, to=to, **({"toward_zero": True} if toward_zero else {}))
        return widen(self, value) if to is float32 else narrow(self, value, to, toward_zero)

    def target_lacks(self, op: Op) -> bool:
        is_common = "." not in op.name  # a back end's own operations give what its hardware has
        if not (op.definition.elementwise and is_common) or op.name in ("select", "bitcast"):
            return False
        source, to, toward_zero = op.operands[0].dtype, op.result.dtype, op.attrs.get("toward_zero", False)
        if not (is_narrow(source) or is_narrow(to)):
            return toward_zero
        if op.name == "cast":
            return toward_zero or float32 not in (source, to) or not self.is_native(source, to, False)
        return op.name not in ("add", "sub", "mul") or to.name not in self.computed

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.target_lacks(op):
            return self.copy(op)
        operands, to = self.mapped(op.operands), op.result.dtype
        if is_narrow(operands[0].dtype):
            operands = [self.convert(value, float32) for value in operands]
        if op.name == "cast" and is_narrow(to):
            return [self.convert(self.cast(operands[0], float32), to, op.attrs.get("toward_zero", False))]
        if op.name == "cast" and op.attrs.get("toward_zero") and operands[0].dtype.bits > to.bits:
            return [self._double_toward_zero(operands[0])]
        result = self.op(op.name, *operands, **op.attrs)
        return [self.convert(result, to) if is_narrow(to) else result]

    def _double_toward_zero(self, value: Value) -> Value:
        nearest = self.cast(value, float32)
        grew = self.lt(self.apply("abs", value), self.apply("abs", self.cast(nearest, value.dtype)))
        return self.bitcast(self.sub(self.bitcast(nearest, uint32), self.cast(grew, uint32)), float32)


@compiler_pass
def widen_narrow_floats(function: Function, is_native: NativeCast, computed: Collection[str] = ()) -> Function:
    """`computed` names the narrow types that the target adds, subtracts and multiplies as they are. Returns its
    argument where there is nothing to do."""
    widener = _Widener(function, is_native, computed)
    return widener.run() if any(map(widener.target_lacks, function.body.walk())) else function
