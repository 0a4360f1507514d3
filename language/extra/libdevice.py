"""The library under libdevice's names. All are accurate but the `fast_` ones; docs/maths.md has the bounds."""

import typing as _typing
from collections.abc import Callable as _Callable
from typing import Any as _Any

from ...compiler.ir import types as _t
from ..math import rounding as _rounding
from ..math.bessel import cyl_bessel_i0 as cyl_bessel_i0
from ..math.bessel import cyl_bessel_i1 as cyl_bessel_i1
from ..math.bessel import j0 as j0
from ..math.bessel import j1 as j1
from ..math.bessel import jn as jn
from ..math.bessel import y0 as y0
from ..math.bessel import y1 as y1
from ..math.bessel import yn as yn
from ..math.exact import abs as abs
from ..math.exact import ceil as ceil
from ..math.exact import copysign as copysign
from ..math.exact import fdim as fdim
from ..math.exact import floor as floor
from ..math.exact import fma as fma
from ..math.exact import fmod as fmod
from ..math.exact import ilogb as ilogb
from ..math.exact import isfinite as isfinite
from ..math.exact import isinf as isinf
from ..math.exact import isnan as isnan
from ..math.exact import ldexp as ldexp
from ..math.exact import logb as logb
from ..math.exact import nextafter as nextafter
from ..math.exact import remainder as remainder
from ..math.exact import rint as rint
from ..math.exact import round as round
from ..math.exact import saturatef as saturatef
from ..math.exact import signbit as signbit
from ..math.exact import trunc as trunc
from ..math.exponentials import cosh as cosh
from ..math.exponentials import exp as exp
from ..math.exponentials import exp2 as exp2
from ..math.exponentials import exp10 as exp10
from ..math.exponentials import expm1 as expm1
from ..math.exponentials import sinh as sinh
from ..math.exponentials import tanh as tanh
from ..math.fast import exp as _fast_exp
from ..math.fast import fast_cosf as fast_cosf
from ..math.fast import fast_exp10f as fast_exp10f
from ..math.fast import fast_log2f as fast_log2f
from ..math.fast import fast_log10f as fast_log10f
from ..math.fast import fast_logf as fast_logf
from ..math.fast import fast_powf as fast_powf
from ..math.fast import fast_sinf as fast_sinf
from ..math.fast import fast_tanf as fast_tanf
from ..math.fast import fast_tanhf as fast_tanhf
from ..math.fast import fdiv as _fdiv
from ..math.integers import brev as brev
from ..math.integers import byte_perm as byte_perm
from ..math.integers import clz as clz
from ..math.integers import ffs as ffs
from ..math.integers import hadd as hadd
from ..math.integers import hiloint2double as hiloint2double
from ..math.integers import mul24 as mul24
from ..math.integers import mulhi as mulhi
from ..math.integers import popc as popc
from ..math.integers import rhadd as rhadd
from ..math.integers import sad as sad
from ..math.logarithms import acosh as acosh
from ..math.logarithms import asinh as asinh
from ..math.logarithms import atanh as atanh
from ..math.logarithms import log as log
from ..math.logarithms import log1p as log1p
from ..math.logarithms import log2 as log2
from ..math.logarithms import log10 as log10
from ..math.powers import cbrt as cbrt
from ..math.powers import hypot as hypot
from ..math.powers import pow as pow
from ..math.powers import rsqrt as rsqrt
from ..math.powers import sqrt_rn as sqrt_rn
from ..math.special import erf as erf
from ..math.special import erfc as erfc
from ..math.special import erfcx as erfcx
from ..math.special import erfinv as erfinv
from ..math.special import lgamma as lgamma
from ..math.special import normcdf as normcdf
from ..math.trigonometry import acos as acos
from ..math.trigonometry import asin as asin
from ..math.trigonometry import atan as atan
from ..math.trigonometry import atan2 as atan2
from ..math.trigonometry import cos as cos
from ..math.trigonometry import cospi as cospi
from ..math.trigonometry import sin as sin
from ..math.trigonometry import sinpi as sinpi
from ..math.trigonometry import tan as tan
from ..semantics.promotion import cast as _cast
from ..semantics.promotion import convert as _convert
from ..semantics.values import tensor as _tensor

sqrt = sqrt_rn
nearbyint = rint
scalbn = ldexp
fma_rn = fma
fast_expf = _fast_exp
fast_dividef = _fdiv
finitef = isfinited = isfinite


def llrint(x: _Any) -> _tensor:
    """The nearest int64, with ties to even."""
    return _rounding.saturated(rint(x), _t.int64)


def llround(x: _Any) -> _tensor:
    """The nearest int64, with ties away from zero."""
    return _rounding.saturated(round(x), _t.int64)


def _reinterpretation(source: _t.DType, to: _t.DType) -> _Callable[[_Any], _tensor]:
    function = lambda x: _cast(_convert(x, source), to, bitcast=True)  # noqa: E731 (saved programs hash its name)
    function.__doc__ = f"The bits of {source} as {to}."
    return function


int_as_float = uint_as_float = _reinterpretation(_t.int32, _t.float32)
"""The bits of a 32-bit integer as an fp32."""
float_as_int = float_as_uint = _reinterpretation(_t.float32, _t.int32)
"""The bits of an fp32 as an int32."""
longlong_as_double = _reinterpretation(_t.int64, _t.float64)
"""The bits of an int64 as an fp64."""
double_as_longlong = _reinterpretation(_t.float64, _t.int64)
"""The bits of an fp64 as an int64."""


def double2loint(x: _Any) -> _tensor:
    """The lower 32 bits of an fp64, as an int32."""
    return _cast(double_as_longlong(x), _t.int32)


def double2hiint(x: _Any) -> _tensor:
    """The upper 32 bits of an fp64, as an int32."""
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

if _typing.TYPE_CHECKING:  # the same names, for editors and type checkers

    def _binary(x: _Any, y: _Any) -> _tensor:
        """Rounded as the name's ending says: rn to nearest, rz toward zero, rd down, ru up. It is never fused."""
        raise NotImplementedError

    def _unary(x: _Any) -> _tensor:
        """Rounded as the name's ending says: rn to nearest, rz toward zero, rd down, ru up."""
        raise NotImplementedError

    add_rn = add_rz = add_rd = add_ru = _binary
    sub_rn = sub_rz = sub_rd = sub_ru = _binary
    mul_rn = mul_rz = mul_rd = mul_ru = _binary
    div_rn = div_rz = div_rd = div_ru = _binary
    rcp_rn = rcp_rz = rcp_rd = rcp_ru = _unary
    sqrt_rz = sqrt_rd = sqrt_ru = _unary
    float2int_rn = float2int_rz = float2int_rd = float2int_ru = _unary
    float2uint_rn = float2uint_rz = float2uint_rd = float2uint_ru = _unary
    float2ll_rn = float2ll_rz = float2ll_rd = float2ll_ru = _unary
    float2ull_rn = float2ull_rz = float2ull_rd = float2ull_ru = _unary
    double2int_rn = double2int_rz = double2int_rd = double2int_ru = _unary
    double2uint_rn = double2uint_rz = double2uint_rd = double2uint_ru = _unary
    double2ll_rn = double2ll_rz = double2ll_rd = double2ll_ru = _unary
    double2ull_rn = double2ull_rz = double2ull_rd = double2ull_ru = _unary
    int2float_rn = int2float_rz = int2float_rd = int2float_ru = _unary
    int2double_rn = int2double_rz = int2double_rd = int2double_ru = _unary
    uint2float_rn = uint2float_rz = uint2float_rd = uint2float_ru = _unary
    uint2double_rn = uint2double_rz = uint2double_rd = uint2double_ru = _unary
    ll2float_rn = ll2float_rz = ll2float_rd = ll2float_ru = _unary
    ll2double_rn = ll2double_rz = ll2double_rd = ll2double_ru = _unary
    ull2float_rn = ull2float_rz = ull2float_rd = ull2float_ru = _unary
    ull2double_rn = ull2double_rz = ull2double_rd = ull2double_ru = _unary
    double2float_rn = double2float_rz = double2float_rd = double2float_ru = _unary
