"""The library under libdevice's names. All are accurate but the `fast_` ones; docs/maths.md has the bounds."""

# ruff: noqa: F401

from collections.abc import Callable as _Callable
from typing import Any as _Any

from ...compiler.ir import types as _t
from ..math import rounding as _rounding
from ..math.bessel import cyl_bessel_i0, cyl_bessel_i1, j0, j1, y0, y1
from ..math.exact import (
    abs,
    ceil,
    copysign,
    fdim,
    floor,
    fma,
    fmod,
    ilogb,
    isfinite,
    isinf,
    isnan,
    ldexp,
    logb,
    nextafter,
    remainder,
    rint,
    round,
    saturatef,
    signbit,
    trunc,
)
from ..math.exponentials import cosh, exp, exp2, exp10, expm1, sinh, tanh
from ..math.fast import exp as fast_expf
from ..math.fast import (
    fast_cosf,
    fast_exp10f,
    fast_log2f,
    fast_log10f,
    fast_logf,
    fast_powf,
    fast_sinf,
    fast_tanf,
    fast_tanhf,
)
from ..math.fast import fdiv as fast_dividef
from ..math.integers import brev, byte_perm, clz, ffs, hadd, hiloint2double, mul24, mulhi, popc, rhadd, sad
from ..math.logarithms import acosh, asinh, atanh, log, log1p, log2, log10
from ..math.powers import cbrt, hypot, pow, rsqrt, sqrt_rn
from ..math.special import erf, erfc, erfcx, erfinv, lgamma, normcdf
from ..math.trigonometry import acos, asin, atan, atan2, cos, cospi, sin, sinpi, tan
from ..semantics.promotion import cast as _cast
from ..semantics.promotion import convert as _convert
from ..semantics.values import tensor as _tensor

sqrt, nearbyint, scalbn, fma_rn = sqrt_rn, rint, ldexp, fma
finitef = isfinited = isfinite


def llrint(x: _Any) -> _tensor:
    return _rounding.saturated(rint(x), _t.int64)


def llround(x: _Any) -> _tensor:
    return _rounding.saturated(round(x), _t.int64)


def _reinterpretation(source: _t.DType, to: _t.DType) -> _Callable[[_Any], _tensor]:
    return lambda x: _cast(_convert(x, source), to, bitcast=True)


int_as_float = uint_as_float = _reinterpretation(_t.int32, _t.float32)
float_as_int = float_as_uint = _reinterpretation(_t.float32, _t.int32)
longlong_as_double = _reinterpretation(_t.int64, _t.float64)
double_as_longlong = _reinterpretation(_t.float64, _t.int64)


def double2loint(x: _Any) -> _tensor:
    return _cast(double_as_longlong(x), _t.int32)


def double2hiint(x: _Any) -> _tensor:
    return _cast(double_as_longlong(x) >> 32, _t.int32)


def _in_every_rounding_mode() -> dict[str, _Callable[..., _tensor]]:
    """add_rn, div_rz, float2int_rd, ull2double_ru and the like."""
    floats = {"float": _t.float32, "double": _t.float64}
    types = {**floats, "int": _t.int32, "uint": _t.uint32, "ll": _t.int64, "ull": _t.uint64}
    pairs = [(a, b) for a in types for b in types if (a in floats) != (b in floats)] + [("double", "float")]
    found: dict[str, _Callable[..., _tensor]] = {}
    for mode in _rounding.MODES:
        found |= {f"{name}_{mode}": _rounding.arithmetic(name, mode) for name in _rounding.OPERATIONS}
        found |= {f"{a}2{b}_{mode}": _rounding.conversion(types[a], types[b], mode) for a, b in pairs}
    return found


globals().update(_in_every_rounding_mode())
