"""Decodes the operands of dots that no matrix instruction takes as they are.

`decompose_scaled_dots` unpacks and scales those of a `dot_scaled`, for a plain dot in a 16-bit type. It assumes that
the scaled values fit that type, as the language asks.
`widen_dot_operands` turns fp8 into fp16, which holds all its values; or into bf16, where some would be subnormal
in fp16 and the hardware would flush them:

    kernel product(%a: fp8e5[16, 32], %b: fp8e5[32, 16], %c: fp32[16, 16]):
      %d = dot %a, %b, %c, precision='ieee'

becomes

    kernel product(%a: fp8e5[16, 32], %b: fp8e5[32, 16], %c: fp32[16, 16]):
      %a32 = cast %a, to=fp32
      %a16 = cast %a32, to=fp16
      %b32 = cast %b, to=fp32
      %b16 = cast %b32, to=fp16
      %d = dot %a16, %b16, %c, precision='ieee'
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.microscaling import ALONG_K, E8M0_NAN, FORMATS, is_unit_scale, packing, product_dtype, unpacked_shape
from ..ir.remarks import because
from ..ir.types import DType, bfloat16, float16, float32, int32, uint8, uint16, uint32
from ..layout.hardware import Hardware


def _least_exponent(dtype: DType) -> int:
    """That of its smallest subnormal."""
    return 1 - dtype.exponent_bias - dtype.fp_mantissa_width


class _Widener(Rewriter):
    def __init__(self, function: Function, dots: set[Op], hardware: Hardware) -> None:
        super().__init__(function)
        self.dots, self.hardware = dots, hardware

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.dots:
            return self.copy(op)
        a, b, c = self.mapped(op.operands)
        has_tiny = any(_least_exponent(value.dtype) < 1 - float16.exponent_bias for value in (a, b))
        half = bfloat16 if has_tiny and self.hardware.flushes_half_operands else float16
        return self.copy(op, [*(self.cast(self.cast(value, float32), half) for value in (a, b)), c])


@compiler_pass
def widen_dot_operands(function: Function, hardware: Hardware) -> Function:
    dots = {op for op in function.body.walk() if op.name == "dot" and op.a.dtype.is_fp8()}
    dots = {dot for dot in dots if "formats" not in dot.attrs and hardware.mma_atom(dot) is None}
    return _Widener(function, dots, hardware).run() if dots else function


class _Decomposer(Rewriter):
    def __init__(self, function: Function, hardware: Hardware | None) -> None:
        super().__init__(function)
        self.hardware = hardware

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "dot_scaled":
            return self.copy(op)
        if dot := self._as_instruction(op):
            return self.append(dot).results
        a, b, c, a_scale, b_scale = self.mapped(op.operands)
        a, b = map(self._elements, (a, b), op.attrs["formats"], op.attrs["packed_axes"])
        if not is_unit_scale(a_scale):
            a = self.mul(self.cast(a, float32), self._factors(a_scale, a.shape[-1], op.attrs["fast_math"]))
        if not is_unit_scale(b_scale):
            b = self.cast(b, float32)
            b = self.mul(b, self._transposed(self._factors(b_scale, b.shape[-2], op.attrs["fast_math"])))
        narrow = product_dtype(op.attrs["formats"])
        a, b = (self._narrowed(value, format, narrow) for value, format in zip((a, b), op.attrs["formats"]))
        return [self.op("dot", a, b, c, precision="ieee")]

    def _narrowed(self, scaled: Value, format: str, narrow: DType) -> Value:
        if scaled.dtype is narrow:
            return scaled
        wide = self.cast(scaled, float32)
        if narrow is bfloat16 and format != "bf16" and self.hardware and not self.hardware.rounds_to_bf16:
            # Four significant bits or fewer, times as many of a scale, fit in the upper half, unless it is subnormal.
            return self.bitcast(self.cast(self.shr(self.bitcast(wide, uint32), 16), uint16), bfloat16)
        return self.cast(wide, narrow)

    def _as_instruction(self, op: Op) -> Op | None:
        """Sizes that need padding are decoded, since the padding of a scale might be NaN."""
        formats, allows = op.attrs["formats"], self.function.allows
        if self.hardware is None or not (allows("scaled-instructions") and allows("matrix-instructions")):
            return None
        axes = zip(formats, op.attrs["packed_axes"], ALONG_K)
        if any(packing(format) > 1 and axis != wanted for format, axis, wanted in axes):
            return None
        if any(value.type.numel.bit_count() > 1 for value in op.operands):
            return None
        dot = Op("dot", self.mapped(op.operands), {"precision": "ieee", "formats": formats}, (), op.location)
        if not self.hardware.scaled_atom(dot):
            return None
        if op.operand("a_scale").dtype is not uint8 and not op.attrs["fast_math"]:
            cause = "the matrix units ignore the sign of an e4m3 scale; if none is negative, pass fast_math=True"
            self.function.remark("dot", because("its operands are decoded first, which is slow", cause), op.location)
            return None
        return dot

    def _transposed(self, tile: Value) -> Value:
        rank = len(tile.shape)
        return self.op("permute", tile, order=(*range(rank - 2), rank - 1, rank - 2))

    def _elements(self, stored: Value, format: str, packed_axis: int) -> Value:
        if format != "e2m1":
            return self.bitcast(stored, FORMATS[format])
        if packed_axis == -2:
            return self._transposed(self._elements(self._transposed(stored), format, -1))
        pairs = self.op("join", self.and_(stored, 15), self.shr(stored, 4))
        nibbles = self.cast(self.reshape(pairs, unpacked_shape(stored.shape, format, -1)), uint16)
        # The four bits go where fp16 keeps its sign, its lowest exponent bits and its first fraction bit.
        bits = self.or_(self.shl(self.and_(nibbles, 7), 9), self.shl(self.and_(nibbles, 8), 12))
        return self.mul(self.cast(self.bitcast(bits, float16), float32), 2.0**14)

    def _factors(self, scale: Value, depth: int, fast_math: bool) -> Value:
        """In fp32, for each of the `depth` elements of a row."""
        if scale.dtype is uint8:
            exponent = self.cast(scale, int32)
            factor = self.bitcast(self.max(self.shl(exponent, 23), 1 << 22), float32)  # 0 is the subnormal 2^-127
            factor = factor if fast_math else self.select(self.eq(exponent, E8M0_NAN), float("nan"), factor)
        else:
            factor = self.cast(scale, float32)
        spread = self.broadcast(self.reshape(factor, (*scale.shape, 1)), (*scale.shape, depth // scale.shape[-1]))
        return self.reshape(spread, (*scale.shape[:-1], depth))


@compiler_pass
def decompose_scaled_dots(function: Function, hardware: Hardware | None = None) -> Function:
    """Leaves no `dot_scaled`. Where `hardware` has a scaled atom for it,

        %d = dot_scaled %a, %b, %c, %a_scale, %b_scale, formats=('e4m3', 'e2m1'), packed_axes=(-1, -2)

    becomes `dot %a, %b, %c, %a_scale, %b_scale, formats=('e4m3', 'e2m1')`, which later passes schedule like any other
    dot. Elsewhere it becomes `dot(bf16(decode(a) * a_scale), bf16(decode(b) * b_scale), c)`."""
    has_any = any(op.name == "dot_scaled" for op in function.body.walk())
    return _Decomposer(function, hardware).run() if has_any else function
