"""The names that may annotate a kernel's parameter, as editors and type checkers see them. Nothing runs this file.

In a kernel `BLOCK: tl.constexpr` holds a number, a string or a dtype, and `n: tl.int64` holds a tensor. Python's types
cannot say that, so each name here stands for any type. It gets there through a variable, because pyright would refuse
to call an alias of `Any` itself, as `tl.constexpr(4)` does.
"""

from typing import Any, TypeAlias

_Anything: Any = object

constexpr: TypeAlias = _Anything
"""Marks a parameter or a global as known at compile time. Inside a kernel it is just its Python value."""
const: TypeAlias = _Anything
"""Annotates a pointer parameter that the kernel only reads. A store or an atomic through it is an error."""
int1: TypeAlias = _Anything
"""A boolean."""
int8: TypeAlias = _Anything
"""A signed integer of 8 bits."""
int16: TypeAlias = _Anything
"""A signed integer of 16 bits."""
int32: TypeAlias = _Anything
"""A signed integer of 32 bits."""
int64: TypeAlias = _Anything
"""A signed integer of 64 bits."""
uint8: TypeAlias = _Anything
"""An unsigned integer of 8 bits."""
uint16: TypeAlias = _Anything
"""An unsigned integer of 16 bits."""
uint32: TypeAlias = _Anything
"""An unsigned integer of 32 bits."""
uint64: TypeAlias = _Anything
"""An unsigned integer of 64 bits."""
float8e4nv: TypeAlias = _Anything
"""An 8-bit float with 4 bits of exponent and no infinities: `torch.float8_e4m3fn`."""
float8e4b8: TypeAlias = _Anything
"""An 8-bit float with 4 bits of exponent and a bias of 8: `torch.float8_e4m3fnuz`."""
float8e4b15: TypeAlias = _Anything
"""An 8-bit float with 4 bits of exponent, a bias of 15, and no infinities or NaNs."""
float8e5: TypeAlias = _Anything
"""An 8-bit float with 5 bits of exponent: `torch.float8_e5m2`."""
float8e5b16: TypeAlias = _Anything
"""An 8-bit float with 5 bits of exponent and a bias of 16: `torch.float8_e5m2fnuz`."""
float16: TypeAlias = _Anything
"""IEEE half precision: 5 bits of exponent and 10 of mantissa."""
bfloat16: TypeAlias = _Anything
"""A 16-bit float with the range of `float32` and 7 bits of mantissa."""
float32: TypeAlias = _Anything
"""IEEE single precision."""
float64: TypeAlias = _Anything
"""IEEE double precision."""
