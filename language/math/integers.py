"""Functions on the bits of integers."""

from __future__ import annotations

from typing import Any

from ...compiler.ir import types as t
from ..operators import primitive, where
from ..semantics.promotion import cast, promote, to_tensor
from ..semantics.values import tensor


def _integers(name: str, *values: Any) -> list[tensor]:
    operands = promote(*values) if len(values) == 2 else [to_tensor(*values)]
    if not operands[0].dtype.is_int() or operands[0].dtype.bits < 32:
        raise TypeError(f"{name} needs 32-bit or 64-bit integers, not {operands[0].dtype}")
    return operands


def _unsigned(x: tensor) -> tensor:
    return cast(x, t.integer(x.dtype.bits, signed=False))


def umulhi(x: Any, y: Any) -> tensor:
    """The upper half of the full product of x and y, both read as unsigned."""
    x, y = _integers("umulhi", x, y)
    return cast(primitive("mulhi", _unsigned(x), _unsigned(y)), x.dtype)


def mulhi(x: Any, y: Any) -> tensor:
    """The upper half of the full product."""
    x, y = _integers("mulhi", x, y)
    high, top = umulhi(x, y), x.dtype.bits - 1
    return high - (x >> top & y) - (y >> top & x) if x.dtype.is_int_signed() else high


def mul24(x: Any, y: Any) -> tensor:
    """The product of the low 24 bits of each."""
    x, y = _integers("mul24", x, y)
    spare = x.dtype.bits - 24
    return (x << spare >> spare) * (y << spare >> spare)


def clz(x: Any) -> tensor:
    """The number of leading zero bits."""
    return cast(primitive("clz", *_integers("clz", x)), t.int32)


def popc(x: Any) -> tensor:
    """The number of set bits."""
    return cast(primitive("popcount", *_integers("popc", x)), t.int32)


def ffs(x: Any) -> tensor:
    """The position of the lowest set bit, counting from 1; 0 if there is none."""
    (x,) = _integers("ffs", x)
    return x.dtype.bits - clz(x & -x)


def brev(x: Any) -> tensor:
    """The bits in reverse order."""
    (x,) = _integers("brev", x)
    bits = _unsigned(x)
    for step in (1 << n for n in range(x.dtype.bits.bit_length() - 1)):
        lower_halves = bits.dtype.get_int_max_value() // ((1 << step) + 1)
        bits = (bits & lower_halves) << step | bits >> step & lower_halves
    return cast(bits, x.dtype)


def hadd(x: Any, y: Any) -> tensor:
    """(x + y) >> 1, without overflow."""
    x, y = _integers("hadd", x, y)
    return (x & y) + ((x ^ y) >> 1)


def rhadd(x: Any, y: Any) -> tensor:
    """(x + y + 1) >> 1, without overflow."""
    x, y = _integers("rhadd", x, y)
    return (x | y) - ((x ^ y) >> 1)


def sad(x: Any, y: Any, z: Any) -> tensor:
    """|x - y| + z."""
    x, y = _integers("sad", x, y)
    return where(x < y, y - x, x - y) + cast(z, x.dtype)


def _joined(high: Any, low: Any) -> tensor:
    high, low = (cast(cast(word, t.uint32), t.uint64) for word in (high, low))
    return high << 32 | low


def byte_perm(x: Any, y: Any, selector: Any) -> tensor:
    """Byte n of the result is the byte of y:x that the low three bits of the selector's nibble n name."""
    pool, selector = _joined(y, x), cast(_integers("byte_perm", selector)[0], t.uint64)
    first, *others = (cast(pool >> (selector >> 4 * n & 7) * 8 & 0xFF, t.int32) << 8 * n for n in range(4))
    return sum(others, first)


def hiloint2double(high: Any, low: Any) -> tensor:
    """The fp64 whose upper and lower 32 bits are `high` and `low`."""
    return cast(_joined(high, low), t.float64, bitcast=True)
