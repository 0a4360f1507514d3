"""Elementwise operations as LLVM instructions, on scalars or on vectors of any width.

LLVM may assume nothing that the IR does not promise: sums have no `nsw`, addresses are not `inbounds`, floats have no
fast-math flags but `contract`, and a division, a shift or a cast that would be undefined is guarded or frozen.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import InvalidIR, Op, Options
from ..ir.types import DType, Type, float16, float32, int1, int64, integer
from .writer import Typed, Writer, mangled, vector_of

_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {name: name for name in ("sqrt", "fma", "floor", "ceil", "trunc")}
_FLOAT_INTRINSICS |= {"min": "minimumnum", "max": "maximumnum", "abs": "fabs", "sqrt_rn": "sqrt", "rint": "roundeven"}


class ArithmeticWriter(Writer):
    """A back end overrides `float_operation` and `narrow_cast` to use its own instructions."""

    llvm_contracts = True  # whether LLVM may fuse products into sums

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options

    def elementwise(self, op: Op, operands: Sequence[Typed], width: int | None = None) -> Typed:
        source, to = op.operands[0].dtype, op.result.dtype
        if op.name == "select":
            return self.select(*operands)
        if op.name == "offset":
            index = self.cast(operands[1], op.operand("offset").dtype, int64, width)
            step = f"i{8 * to.element_ty.itemsize}"
            return self.pure(operands[0].type, f"getelementptr {step}, {operands[0]}, {index}")
        if op.name == "bitcast":
            instruction = "ptrtoint" if source.is_ptr() else "inttoptr" if to.is_ptr() else "bitcast"
            return self.convert(instruction, operands[0], self.type(to, width))
        if op.name == "cast":
            if any(side.is_floating() and side.bits < 32 for side in (source, to)):
                return self.narrow_cast(op, operands[0], width)
            return self.cast(operands[0], source, to, width)
        if op.name in _PREDICATES:
            if source.is_floating():
                return self.compare(f"fcmp {_PREDICATES[op.name]}", *operands, width=width)
            sign = "" if op.name in ("eq", "ne") else "s" if source.is_int_signed() else "u"
            return self.compare(f"icmp {sign}{op.name}", *operands, width=width)
        operation = self.float_operation if source.is_floating() else self.integer_operation
        return operation(op, operands, width)

    def select(self, condition: Typed, chosen: Typed, other: Typed) -> Typed:
        return self.pure(chosen.type, f"select {condition}, {chosen}, {other}")

    def compare(self, instruction: str, *operands: Typed, width: int | None = None) -> Typed:
        return self.pure(self.type(int1, width), f"{instruction} {operands[0]}, {operands[1].name}")

    def intrinsic(self, name: str, *operands: Typed) -> Typed:
        """An intrinsic that is overloaded on the one type that it takes and returns."""
        return self.call(operands[0].type, f"llvm.{name}.{mangled(operands[0].type)}", *operands, pure=True)

    def cast(self, value: Typed, source: Type, to: Type, width: int | None = None) -> Typed:
        type = self.type(to, width)
        if source.is_floating() and to.is_floating():
            return self.convert("fpext" if to.bits > source.bits else "fptrunc", value, type)
        if source.is_floating():
            # Freezing makes a value out of range unspecified instead of undefined behaviour.
            return self.pure(type, f"freeze {self.convert('fptosi' if to.is_int_signed() else 'fptoui', value, type)}")
        if to.is_floating():
            return self.convert("sitofp" if source.is_int_signed() else "uitofp", value, type)
        return self.convert(
            "trunc" if to.bits < source.bits else "sext" if source.is_int_signed() else "zext", value, type
        )

    def narrow_cast(self, op: Op, value: Typed, width: int | None) -> Typed:
        """fp16 or bf16 to or from fp32, through LLVM's own types. Only the target's native casts get here."""
        to: DType = op.result.dtype
        narrow = vector_of("half" if float16 in (op.source.dtype, to) else "bfloat", width)
        if to is float32:
            return self.convert("fpext", self.convert("bitcast", value, narrow), self.type(to, width))
        return self.convert("bitcast", self.convert("fptrunc", value, narrow), self.type(to, width))

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name in ("add", "sub", "mul"):
            contract = self.llvm_contracts and self.options.enable_fp_fusion and not op.attrs.get("exact")
            return self.binary(f"f{op.name}{' contract' * contract}", *operands)
        if op.name in ("div", "div_rn"):
            return self.binary("fdiv", *operands)
        if op.name not in _FLOAT_INTRINSICS:
            raise InvalidIR(f"{op.name} on {op.result.dtype} is not an instruction of this target")
        return self.intrinsic(_FLOAT_INTRINSICS[op.name], *operands)

    def integer_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        name, dtype, x, y = op.name, op.result.dtype, operands[0], operands[-1]
        sign, right = "s" if dtype.is_int_signed() else "u", op.operands[-1].constant

        def constant(value: int, type: Type = dtype) -> Typed:
            return self.constant(value, type, width)

        if name in ("min", "max"):
            return self.intrinsic(sign + name, x, y)
        if name in ("clz", "popcount"):
            return self.intrinsic("ctlz", x, Typed("i1", "false")) if name == "clz" else self.intrinsic("ctpop", x)
        if name == "mulhi":
            wide = vector_of(f"i{2 * dtype.bits}", width)
            product = self.binary("mul", self.convert("zext", x, wide), self.convert("zext", y, wide))
            shift = str(dtype.bits) if width is None else f"splat (i{2 * dtype.bits} {dtype.bits})"
            return self.convert("trunc", self.binary("lshr", product, Typed(wide, shift)), x.type)
        if name in ("shl", "shr"):
            if name == "shr" and sign == "s":
                return self.binary("ashr", x, self.intrinsic("umin", y, constant(dtype.bits - 1)))
            shifted = self.binary("shl" if name == "shl" else "lshr", x, y)
            if right is not None and 0 <= right < dtype.bits:
                return shifted
            return self.select(self.compare("icmp ult", y, constant(dtype.bits), width=width), shifted, constant(0))
        if name in ("quot", "rem"):
            if right is None or right <= 0:
                y = self.select(self._would_trap(x, y, dtype, width), constant(1), y)
            return self.binary(sign + ("div" if name == "quot" else "rem"), x, y)
        return self.binary(name, x, y)

    def _would_trap(self, x: Typed, y: Typed, dtype: DType, width: int | None) -> Typed:
        def equals(value: Typed, number: int) -> Typed:
            return self.compare("icmp eq", value, self.constant(number, integer(dtype.bits), width), width=width)

        if not dtype.is_int_signed():
            return equals(y, 0)
        return self.binary("or", equals(y, 0), self.binary("and", equals(y, -1), equals(x, dtype.get_int_min_value())))
