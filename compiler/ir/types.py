"""The types of IR values. Kernels see the same objects as `tl.float32`, `tl.pointer_type` and `tl.block_type`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

Shape = tuple[int, ...]


def _named(*names: str) -> Callable[[Type], bool]:
    def is_named(self: Type) -> bool:
        """Whether it is the type that this method is named for."""
        return self.name in names

    return is_named


class Type:
    """What scalars, pointers and tiles have in common: the questions that a kernel may ask of a type."""

    name: str
    bits: int
    kind: str = ""
    shape: Shape = ()
    scalar: Any  # the type of one element

    @property
    def numel(self) -> int:
        """How many elements it has: 1 unless it is a tile."""
        return math.prod(self.shape)

    @property
    def primitive_bitwidth(self) -> int:
        """The bits in one element."""
        return self.bits

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes in memory."""
        return max(1, self.bits // 8)

    def with_shape(self, shape: Shape) -> Type:
        """A tile of the same elements in this shape; for (), one element."""
        return TileType(self.scalar, shape) if shape else self.scalar

    def with_element_ty(self, element: Type) -> Type:
        """The same shape with other elements."""
        return element.with_shape(self.shape)

    def is_floating(self) -> bool:
        """Whether it is a float of any width."""
        return self.kind == "float"

    def is_int(self) -> bool:
        """Whether it is an integer, signed or not, or a boolean."""
        return self.kind in ("int", "uint")

    def is_int_signed(self) -> bool:
        """Whether it is a signed integer."""
        return self.kind == "int"

    def is_int_unsigned(self) -> bool:
        """Whether it is an unsigned integer or a boolean."""
        return self.kind == "uint"

    def is_fp8(self) -> bool:
        """Whether it is one of the 8-bit floats."""
        return self.kind == "float" and self.bits == 8

    def is_ptr(self) -> bool:
        """Whether it is a pointer."""
        return self.kind == "pointer"

    def is_block(self) -> bool:
        """Whether it is a tile."""
        return bool(self.shape)

    def is_const(self) -> bool:
        """Whether it is a pointer that is only for reading."""
        return False

    is_bool = is_int1 = _named("int1")
    is_int8, is_int16, is_int32, is_int64 = (_named(f"int{bits}") for bits in (8, 16, 32, 64))
    is_uint8, is_uint16, is_uint32, is_uint64 = (_named(f"uint{bits}") for bits in (8, 16, 32, 64))
    is_fp16, is_bf16, is_fp32, is_fp64 = (_named(name) for name in ("fp16", "bf16", "fp32", "fp64"))
    is_fp8e4nv, is_fp8e4b8, is_fp8e4b15 = (_named(name) for name in ("fp8e4nv", "fp8e4b8", "fp8e4b15"))
    is_fp8e5, is_fp8e5b16 = _named("fp8e5"), _named("fp8e5b16")
    is_standard_floating = _named("fp16", "bf16", "fp32", "fp64")

    def __repr__(self) -> str:
        return self.name


class DType(Type):
    """A number type. There is one object per name, so `DType("fp32") is float32`."""

    by_name: ClassVar[dict[str, DType]] = {}
    fp_mantissa_width: int
    exponent_bias: int
    # How a float spends its extreme codes: "ieee" has infinities and NaNs, "fn" only the all-ones NaN,
    # "fnuz" only a NaN in place of -0, and "finite" neither.
    specials: str

    def __new__(cls, name: str) -> DType:
        if name not in cls.by_name:
            raise ValueError(f"unknown dtype {name!r}; the dtypes are {', '.join(cls.by_name)}")
        return cls.by_name[name]

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DType, (self.name,)

    @property
    def int_bitwidth(self) -> int:
        """The bits in an integer."""
        return self.bits

    def get_int_min_value(self) -> int:
        """The least value of an integer type."""
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    def get_int_max_value(self) -> int:
        """The greatest value of an integer type."""
        return (1 << self.bits - (self.kind == "int")) - 1

    def holds(self, value: int) -> bool:
        """Whether an integer type can represent `value`."""
        return self.get_int_min_value() <= value <= self.get_int_max_value()


def _dtype(name: str, kind: str, bits: int, mantissa: int = 0, bias: int = 0, specials: str = "ieee") -> DType:
    dtype = DType.by_name[name] = object.__new__(DType)
    dtype.name, dtype.kind, dtype.bits, dtype.scalar = name, kind, bits, dtype
    dtype.fp_mantissa_width, dtype.exponent_bias, dtype.specials = mantissa, bias, specials
    return dtype


int1 = _dtype("int1", "uint", 1)
int8, int16, int32, int64 = (_dtype(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_dtype(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float8e4nv = _dtype("fp8e4nv", "float", 8, 3, 7, "fn")
float8e4b8 = _dtype("fp8e4b8", "float", 8, 3, 8, "fnuz")
float8e4b15 = _dtype("fp8e4b15", "float", 8, 3, 15, "finite")
float8e5 = _dtype("fp8e5", "float", 8, 2, 15)
float8e5b16 = _dtype("fp8e5b16", "float", 8, 2, 16, "fnuz")
float16 = _dtype("fp16", "float", 16, 10, 15)
bfloat16 = _dtype("bf16", "float", 16, 7, 127)
float32 = _dtype("fp32", "float", 32, 23, 127)
float64 = _dtype("fp64", "float", 64, 52, 1023)


def integer(bits: int, signed: bool = True) -> DType:
    return int1 if bits == 1 else DType(f"int{bits}" if signed else f"uint{bits}")


@dataclass(frozen=True, repr=False, init=False)
class PointerType(Type):
    """A 64-bit address in global memory."""

    element_ty: Type
    # Only the front end heeds this, so it plays no part in whether two types are equal.
    const: bool = field(compare=False)
    kind = "pointer"
    bits = 64

    def __init__(self, element_ty: Type, address_space: int = 1, const: bool = False) -> None:
        if not isinstance(element_ty, Type):
            raise TypeError(f"a pointer's element must be a dtype, not {element_ty!r}")
        object.__setattr__(self, "element_ty", element_ty)
        object.__setattr__(self, "name", f"pointer<{element_ty}>")
        object.__setattr__(self, "const", bool(const))

    @property
    def scalar(self) -> Any:
        return self

    def is_const(self) -> bool:
        return self.const


class TileType(Type):
    """A tile in block IR; one lane's registers in lane IR."""

    kind = "tile"

    def __init__(self, element_ty: Type, shape: Shape) -> None:
        self.element_ty = self.scalar = element_ty
        self.shape, self.bits = tuple(shape), element_ty.bits

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.element_ty}[{', '.join(map(str, self.shape))}]"

    def get_block_shapes(self) -> Shape:
        """The tile's shape."""
        return self.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TileType) and self.shape == other.shape and self.element_ty == other.element_ty

    def __hash__(self) -> int:
        return hash((self.element_ty, self.shape))


SPACES = ("registers", "shared", "tensor")


class PlacedType(TileType):
    """A tile that threads cannot compute on as it is: `shared<T>` and `tensor<T>` are in those memories, and
    `future<T>` is still being written by a copy or a dot. An operation takes one only where its schema says."""

    def __init__(self, tile: Type, space: str, is_future: bool) -> None:
        super().__init__(tile.scalar, tile.shape)
        self.space, self.is_future = space, is_future

    @property
    def name(self) -> str:  # type: ignore[override]
        name = super().name if self.space == "registers" else f"{self.space}<{super().name}>"
        return f"future<{name}>" if self.is_future else name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacedType) and self.name == other.name

    __hash__ = TileType.__hash__


def placed(tile: Type, space: str = "registers", is_future: bool = False) -> Type:
    """A tile of the same shape and elements, wherever that one is."""
    if is_future or space != "registers":
        return PlacedType(tile, space, is_future)
    return tile.with_shape(tile.shape) if isinstance(tile, PlacedType) else tile


def space_of(type: Type) -> str:
    return type.space if isinstance(type, PlacedType) else "registers"


def is_future(type: Type) -> bool:
    return isinstance(type, PlacedType) and type.is_future


def future(tile: Type) -> Type:
    return placed(tile, space_of(tile), True)


def awaited(type: Type) -> Type:
    """What a wait makes of a future. Any other type stays as it is."""
    return placed(type, space_of(type))


def view_of(tile: Type, shape: Shape) -> Type:
    """Another shape in the same place."""
    return placed(tile.with_shape(shape), space_of(tile), is_future(tile))
