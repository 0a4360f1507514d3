"""The rest of Triton's vocabulary of types, which kernels may use but the compiler has no need of."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from ..compiler.ir import types as t
from .semantics.values import known, known_int, one_of, unwrap


class _Void(t.Type):
    name, bits = "void", 0

    def __init__(self) -> None:
        self.scalar = self


void = _Void()
"""The type of no value."""
pi32_t = t.PointerType(t.int32)
"""A pointer to int32."""


class const:
    """Annotates a pointer parameter that the kernel only reads. A store or an atomic through it is an error."""


def get_int_dtype(bitwidth: int, signed: bool) -> t.DType:
    """The integer type of that many bits."""
    bits = one_of(known_int(bitwidth, "bitwidth"), {bits: bits for bits in (1, 8, 16, 32, 64)}, "bitwidth")
    return t.integer(bits, known(signed, "signed"))


def str_to_ty(name: str, c: Any = None) -> t.Type:
    """The type that a signature spells `i32`, `u8`, `fp16` or `*bf16`."""
    if not isinstance(name, str):
        raise TypeError('str_to_ty takes the name of a type, such as "i32" or "*bf16"')
    if name.startswith("*"):
        return t.PointerType(str_to_ty(name[1:].removeprefix("k")), const=name.startswith("*k"))
    if name[1:].isdigit() and name[0] in "iu":
        return t.integer(int(name[1:]), signed=name[0] == "i")
    return t.int1 if name == "B" else t.DType(name)


@dataclass(frozen=True)
class constexpr_type:
    """What `.type` gives for a constant."""

    value: Any

    def __eq__(self, other: object) -> bool:
        """A constant tuple is a plain tuple here, so it has both the types that Triton may give it."""
        if isinstance(other, tuple_type):
            return isinstance(self.value, tuple) and type_of(self.value).types == other.types
        return isinstance(other, constexpr_type) and self.value == other.value


@dataclass(frozen=True)
class tuple_type:
    """What `.type` gives for a tuple: the type of each item, and a named tuple's fields."""

    types: tuple[Any, ...]
    fields: tuple[str, ...] | None = None


@dataclass(frozen=True)
class tensor_descriptor_type:
    """What `.type` gives for a tensor descriptor."""

    block_type: t.Type
    shape_type: tuple_type
    strides_type: tuple_type


def type_of(value: Any) -> Any:
    """What `value.type` gives in a kernel."""
    if isinstance(value := unwrap(value), tuple):
        return tuple_type(tuple(map(type_of, value)), getattr(value, "_fields", None))
    return value.type if hasattr(value, "type") else constexpr_type(value)


KIND = enum.Enum("KIND", {"BOOLEAN": 0, "INTEGRAL": 1, "FLOATING": 2})


class _Kind(str):
    """A dtype's `kind` is a word to the compiler, and a method in Triton."""

    answer: KIND

    def __call__(self) -> KIND:
        return self.answer


def _give_types_the_rest_of_their_attributes() -> None:
    def names(test: Any) -> list[str]:
        return [name for name, dtype in t.DType.by_name.items() if test(dtype)]

    signedness = enum.Enum("signedness", {"SIGNED": 0, "UNSIGNED": 1})
    attributes = {
        "SINT_TYPES": names(t.Type.is_int_signed),
        "UINT_TYPES": names(t.Type.is_int_unsigned),
        "FP_TYPES": names(t.Type.is_floating),
        "STANDARD_FP_TYPES": names(t.Type.is_standard_floating),
        "OTHER_TYPES": [void.name],
        "SIGNEDNESS": signedness,
        "KIND": KIND,
        "int_signedness": property(lambda self: signedness(int(not self.is_int_signed()))),
        "nbytes": property(lambda self: self.numel * self.itemsize),
        "is_void": lambda self: self is void,
        "is_dtype": staticmethod(lambda name: name in t.DType.by_name or name == void.name),
        "cache_key_part": property(lambda self: self.name),
        "codegen_name": lambda self: self.name.replace("fp", "float").replace("bf", "bfloat"),
    }
    for name, attribute in attributes.items():
        setattr(t.Type, name, attribute)
    for dtype in t.DType.by_name.values():
        dtype.kind = kind = _Kind(dtype.kind)
        kind.answer = KIND.BOOLEAN if dtype is t.int1 else KIND.INTEGRAL if dtype.is_int() else KIND.FLOATING


_give_types_the_rest_of_their_attributes()
