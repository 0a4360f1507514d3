"""The rest of Triton's vocabulary of types: `void`, `const`, and finding a type from its name or width."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from .values import unwrap


class _Void(t.Type):
    name, bits = "void", 0


void = _Void()
pi32_t = t.PointerType(t.int32)


class const:
    """Annotates a pointer parameter that the kernel only reads."""


def get_int_dtype(bitwidth: int, signed: bool) -> t.DType:
    return t.integer(*unwrap((bitwidth, signed)))


def str_to_ty(name: str, c: Any = None) -> t.Type:
    """The type that a signature spells `i32`, `u8`, `fp16` or `*bf16`."""
    if name.startswith("*"):
        return t.PointerType(str_to_ty(name[1:].removeprefix("k")))
    if name[1:].isdigit() and name[0] in "iu":
        return t.integer(int(name[1:]), signed=name[0] == "i")
    return t.int1 if name == "B" else t.DType(name)
