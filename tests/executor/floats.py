"""Arithmetic, comparisons and conversions of floats. An approximate function gives the rounded exact value."""

from functools import reduce

import numpy as np

from tilewright.backends.nvidia.simulation.matrices import DTYPES, code_values
from tilewright.compiler.ir import types as t
from tilewright.compiler.ir.numbers import decode, encode, fused_multiply_add, storage

from .decoding import INTEGERS, TYPES, rule
from .integers import LOGIC, integer_arithmetic

_FORMATS = DTYPES | {"f32": t.float32}
_SMALLEST_NORMAL = np.float32(2.0**-126)


def numbers_of(held, type):
    """A register's one or two numbers, the lanes' side by side."""
    if type in ("f32", "f64"):
        return held
    format, held = type.removesuffix("x2"), np.ascontiguousarray(held)
    if format == "e2m1":
        return code_values(format)[np.stack([held & 15, held >> 4], 1).ravel()]
    if format == "ue8m0":
        return code_values(format)[held.view("u1")]
    values = decode(held.view(storage(_FORMATS[format])), _FORMATS[format])
    return values if format == "f32" else values.astype("f8")


def held_as(values, type, toward_zero=False):
    """The inverse, which rounds."""
    if type == "e2m1x2":  # it saturates, and a tie goes to the even code
        size, grid = np.minimum(np.nan_to_num(np.abs(values), nan=6), 6), code_values("e2m1")[:8]
        order = np.array([0, 2, 4, 6, 1, 3, 5, 7])
        codes = order[np.abs(size[:, None] - grid[order]).argmin(1)] + 8 * (np.signbit(values) & ~np.isnan(values))
        return (codes[::2] | codes[1::2] << 4).astype("u1")
    return encode(values, _FORMATS[type.removesuffix("x2")], toward_zero).view(TYPES[type])


def _flushed(values):
    return np.where(np.abs(values) < _SMALLEST_NORMAL, values * 0, values)


def _extreme(pick, keeps_nan):
    def of_two(a, b):
        """-0 is less than 0."""
        zero = -(-a - b) if pick is np.fmin else a + b
        result = np.where((a == 0) & (b == 0), zero, pick(a, b))
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if keeps_nan else result

    return lambda *values: reduce(of_two, values)


def _through_doubles(function):
    return lambda a: function(a.astype("f8")).astype(a.dtype)


_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _through_doubles(lambda a: 1 / np.sqrt(a)),
    "ex2": _through_doubles(np.exp2),
    "lg2": _through_doubles(np.log2),
    "sin": _through_doubles(np.sin),
    "cos": _through_doubles(np.cos),
    "tanh": _through_doubles(np.tanh),
}


def _in_mixed_precision(d, function, narrow):
    """All sources but the last have 16 bits, and are widened first."""

    def compute(*held):
        return function(*(numbers_of(each, narrow).astype("f4") for each in held[:-1]), held[-1])

    return d.pure(compute, "f32", *[narrow] * (len(d.operands) - 2), "f32")


@rule(*_FUNCTIONS, "min", "max", "mad", "rem")
def arithmetic(d):
    type = d.type()
    if type.removesuffix("x2") in INTEGERS:
        return integer_arithmetic(d, type)
    d.allow("rn", "approx", "full")
    if d.opcode in ("min", "max"):
        function = _extreme(np.fmin if d.opcode == "min" else np.fmax, d.take("NaN"))
    else:
        function = _FUNCTIONS.get(d.opcode) or d.refuse("there is no model of it for floats")
    if type == "f32" and d.opcode in ("add", "sub", "fma") and (narrow := d.take("f16", "bf16")):
        return _in_mixed_precision(d, function, narrow)
    flush = _flushed if d.take("ftz") else None

    def compute(*held):
        values = [numbers_of(each, type) for each in held]
        return held_as(flush(function(*map(flush, values))) if flush else function(*values), type)

    return d.pure(function if type in ("f32", "f64") and not flush else compute, type, *[type] * (len(d.operands) - 1))


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@rule("setp")
def compare(d):
    test, joiner, type = d.need(*_ORDERED, *_OPPOSITES, *_UNSIGNED), d.take(*LOGIC), d.type()
    ordered = _ORDERED[_OPPOSITES.get(test) or _UNSIGNED.get(test) or test]

    def holds(a, b, flag=None):
        result = ordered(a, b) if type in INTEGERS else ordered(numbers_of(a, type), numbers_of(b, type))
        result = ~result if test in _OPPOSITES else result
        return LOGIC[joiner](result, flag) if joiner else result

    if type.endswith("x2") and not joiner:
        write, (a, b) = d.vector_writer(d.operands[0], "pred"), d.readers(d.operands[1:], type)
        return lambda warp, lanes: write(warp, holds(a(warp), b(warp)).reshape(32, 2).T, lanes)
    return d.pure(holds, "pred", type, type, *["pred"] * bool(joiner))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _saturated(values, dtype, is_nan_zero):
    limits = np.iinfo(dtype)
    nan = 0 if is_nan_zero else np.array(1 << limits.bits - 1, "u8").astype(dtype).item()
    clamped = [nan if x != x else int(min(max(x, limits.min), limits.max)) for x in values.tolist()]
    return np.array(clamped, dtype)


def _as_tf32(values, rounding):
    bits = values.view("u4")
    increment = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[rounding]
    return np.where(np.isfinite(values), (bits + increment) & 0xFFFF_E000, bits)


@rule("cvt")
def convert(d):
    to, source, whole = d.type(), d.type(), _TO_WHOLE.get(d.take(*_TO_WHOLE))
    if to in INTEGERS and source in INTEGERS:
        return d.pure((lambda a: _saturated(a, TYPES[to], True)) if d.take("sat") else lambda a: a, to, source)
    if to in INTEGERS:
        is_nan_zero = "64" not in to + source
        return d.pure(lambda a: _saturated(whole(numbers_of(a, source)), TYPES[to], is_nan_zero), to, source)
    if to == "tf32":
        rounding = d.need("rna", "rn", "rz")
        return d.pure(lambda a: _as_tf32(a, rounding), to, source)
    toward_zero, clamps = d.take("rn", "rz") == "rz", d.take("sat")
    if to in ("e4m3x2", "e5m2x2", "e2m1x2"):
        d.need("satfinite")
    if source in INTEGERS and to in ("f32", "f64") and not toward_zero:
        return d.pure(lambda a: a, to, source)  # by way of fp64 it would round twice

    def converted(*held):
        """Of two sources, the first goes to the upper half."""
        values = np.stack(held[::-1], 1).ravel() if len(held) == 2 else held[0]
        values = values.astype("f8") if source in INTEGERS else numbers_of(values, source)
        values = whole(values) if whole else values
        return held_as(np.fmin(np.fmax(values, 0), 1) if clamps else values, to, toward_zero)

    return d.pure(converted, to, *[source] * (len(d.operands) - 1))
