"""The vector unit's arithmetic, and the scalar unit's on floats. An approximate instruction gives the rounded value."""

from functools import partial, reduce

import numpy as np

from tilewright.compiler.ir import types as t
from tilewright.compiler.ir.numbers import decode, encode, fused_multiply_add

from .decoding import Decoder, dtype_of, registers_in, rule, then
from .scalars import COMPARISONS

_TYPE = r"[biuf](?:16|32|64)"


def _bits(values):
    return values.view(f"u{values.itemsize}")


def _amount(shift, like):
    return (_bits(shift) % (8 * like.itemsize)).astype(like.dtype)


def _wide(values):
    return values.astype(f"{values.dtype.kind}8")


def _extreme(choose, on_tie, a, b):
    """A NaN loses, and -0 is below +0."""
    chosen = choose(a, b)
    return np.where(a == b, on_tie(_bits(a), _bits(b)).view(a.dtype), chosen) if a.dtype.kind == "f" else chosen


_least, _most = partial(_extreme, np.fmin, np.bitwise_or), partial(_extreme, np.fmax, np.bitwise_and)
_least_or_nan = partial(_extreme, np.minimum, np.bitwise_or)
_most_or_nan = partial(_extreme, np.maximum, np.bitwise_and)


def _median(a, b, c):
    middle = _most(_least(a, b), _least(_most(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), _least(_least(a, b), c), middle)


def _approximate(function):
    """In fp32 it neither takes nor gives subnormals."""

    def flushed(x):
        return np.where(abs(x) < 2.0**-126, np.copysign(0 * x, x), x) if x.itemsize == 4 else x

    return lambda x: flushed(function(flushed(x).astype("f8")).astype(x.dtype))


def _leading_zeros(x):
    return np.where(x == 0, -1, 32 - np.frexp(x.astype("f8"))[1])


def _leading_like_sign(x):
    return _leading_zeros(x ^ x >> 31 if x.dtype.kind == "i" else x)


def _field(value, first, width):
    width = width & 31
    return np.where(width == 0, 0, value >> (first & 31) << 32 - width >> 32 - width)


def _permuted(high, low, selectors):
    both, result = high.astype("u8") << 32 | low, 0
    for n in range(4):
        selector = (selectors >> 8 * n & 255).astype("u8")
        sign = (both >> selector % 4 * 16 + 15 & 1) * 255
        result |= np.select([selector < 8, selector < 12], [both >> selector % 8 * 8 & 255, sign], 0) << 8 * n
        result |= (selector > 12) * np.uint64(255 << 8 * n)
    return result


def _reversed(x):
    return np.packbits(np.unpackbits(x.astype(">u4").view("u1"), bitorder="little")).view("<u4")


def _population(x):
    return np.unpackbits(np.ascontiguousarray(x)[:, None].view("u1"), 1).sum(1, "u4")


_OPERATIONS = {
    "mov": lambda a: a,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "subrev": lambda a, b: b - a,
    **dict.fromkeys(("mul", "mul_lo"), np.multiply),
    "mul_hi": lambda a, b: _wide(a) * _wide(b) >> 32,
    **dict.fromkeys(("fma", "fmaak", "fmamk", "fmac", "div_fmas"), fused_multiply_add),
    **dict.fromkeys(("mad", "madak", "madmk", "mac", "mad_legacy"), lambda a, b, c: a * b + c),
    "div_fixup": lambda quotient, divisor, dividend: dividend / divisor,  # LLVM's steps before it are not followed
    "min": _least,
    "max": _most,
    "min3": lambda *values: reduce(_least, values),
    "max3": lambda *values: reduce(_most, values),
    **dict.fromkeys(("minimum", "minimum3"), lambda *values: reduce(_least_or_nan, values)),
    **dict.fromkeys(("maximum", "maximum3"), lambda *values: reduce(_most_or_nan, values)),
    "minmax": lambda a, b, c: _most(_least(a, b), c),
    "maxmin": lambda a, b, c: _least(_most(a, b), c),
    "med3": _median,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xnor": lambda a, b: ~(a ^ b),
    "add3": lambda a, b, c: a + b + c,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    "lshlrev": lambda shift, a: a << _amount(shift, a),
    **dict.fromkeys(("lshrrev", "ashrrev"), lambda shift, a: a >> _amount(shift, a)),
    "lshl_add": lambda a, shift, c: (a << _amount(shift, a)) + c,
    "lshl_or": lambda a, shift, c: a << _amount(shift, a) | c,
    "add_lshl": lambda a, b, shift: a + b << _amount(shift, a),
    "alignbit": lambda high, low, shift: (_wide(high) << 32 | low) >> (shift & 31),
    "alignbyte": lambda high, low, shift: (_wide(high) << 32 | low) >> 8 * (shift & 3),
    "bfe": _field,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfm": lambda width, first: (1 << (width & 31)) - 1 << (first & 31),
    "bfrev": _reversed,
    "perm": _permuted,
    "bcnt_u32": lambda a, b: _population(a) + b,
    **dict.fromkeys(("ffbh", "clz_i32", "cls"), _leading_like_sign),
    **dict.fromkeys(("ffbl", "ctz_i32"), lambda a: np.frexp((a & -a).astype("f8"))[1] - 1),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
    "fract": lambda a: np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0))),
    "ldexp": np.ldexp,
    "frexp_mant": lambda a: np.frexp(a)[0],
    **dict.fromkeys(("rcp", "rcp_iflag"), _approximate(np.reciprocal)),
    "rsq": _approximate(lambda a: 1 / np.sqrt(a)),
    "sqrt": _approximate(np.sqrt),
    "exp": _approximate(np.exp2),
    "log": _approximate(np.log2),
}
_SHIFTS = {"lshlrev": 0, "lshrrev": 0, "ashrrev": 0, "lshl_add": 1}  # which source, since it never has 64 bits


def computing(d, function, result, types, texts=None, keeps_other_half=False):
    """`function` gets the sources as these types, and what it returns is cast to the type `result`."""
    reads = d.sources(texts or d.operands[1:], types)
    write = d.writer(d.operands[0], result, keeps_other_half)
    if d.flag("clamp"):
        function = _clamped(function, dtype_of(result))
    return lambda wave: write(wave, function(*[read(wave) for read in reads]))


def _clamped(function, dtype):
    if dtype.kind == "f":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    limits = np.iinfo(dtype)
    return lambda *values: function(*(value.astype("i8") for value in values)).clip(limits.min, limits.max)


def _operation(name):
    return _OPERATIONS.get(name.removesuffix("_nc").removesuffix("_num"))


@rule(r"v_dual_\w+")
def dual(d):
    """Both halves read their sources before either writes."""
    halves = [Decoder(half.replace("v_dual_", "v_"), d.executable) for half in d.text.split(" :: ")]
    (first, second), written = map(Decoder.step, halves), registers_in(halves[0].operands[0])[0]
    d.registers, d.modifiers = first.registers | second.registers, {}

    def run(wave):
        old = wave.v[written].copy()
        first.run(wave)
        new, wave.v[written] = wave.v[written].copy(), old
        second.run(wave)
        wave.v[written] = new

    return run


@rule(r"v_accvgpr_(?:read|write|mov)_b32")
def move_accumulator(d):
    return computing(d, _OPERATIONS["mov"], "b32", ["b32"])


@rule(r"v_swap_(b16|b32)")
def swap(d, type):
    reads, writes = ([make(text, type) for text in d.operands] for make in (d.source, d.writer))

    def run(wave):
        for write, values in zip(writes[::-1], [read(wave).copy() for read in reads]):
            write(wave, values)

    return run


@rule(r"v_cndmask_(b16|b32)")
def select(d, type):
    chosen, (other, own) = d.mask([*d.operands, d.vcc][3]), d.sources(d.operands[1:3], [type] * 2)
    write = d.writer(d.operands[0], type)
    return lambda wave: write(wave, np.where(chosen(wave), own(wave), other(wave)))


def _in_class(values, classes):
    """From bit 0: signalling and quiet NaN, and then from minus to plus infinity."""
    size, info = abs(values), np.finfo(values.dtype)
    rank = (size > 0).astype("u4") + (size >= info.smallest_normal) + np.isinf(size)
    place = np.where(np.signbit(values), 5 - rank, 6 + rank)
    return classes >> np.where(np.isnan(values), _bits(values) >> info.nmant - 1 & 1, place).astype("u4") & 1 == 1


def _comparison(name, type):
    on_floats = {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b), "class": _in_class}
    known = COMPARISONS | (on_floats if type[0] == "f" else {})
    opposite = known.get("o" if name == "u" else name.removeprefix("n"))
    return known.get(name) or opposite and (lambda a, b: ~opposite(a, b))


@rule(rf"v_cmp(x?)_([a-z]+)_({_TYPE})")
def compare(d, to_exec, name, type):
    if not (holds := _comparison(name, type)) or to_exec and not d.is_rdna:
        return None
    a, b = d.sources(d.operands[-2:], [type, "u32" if name == "class" else type])
    write = d.mask_writer(d.exec if to_exec else d.operands[0])
    return lambda wave: write(wave, holds(a(wave), b(wave)))


@rule(r"s_cmp_([a-z]+)_(f16|f32)")
def compare_scalars(d, name, type):
    holds, (a, b) = _comparison(name, type), d.sources(d.operands, [type] * 2)

    def run(wave):
        wave.scc = bool(holds(a(wave), b(wave))[0])

    return holds and run


def _with_carry_out(d, function, result, reads):
    write, write_carry = d.writer(d.operands[0], result), d.mask_writer(d.operands[1])

    def run(wave):
        values, carry = function(*[read(wave) for read in reads])
        write(wave, values)
        write_carry(wave, carry)

    return run


@rule(r"v_(add|sub)[cb]?(rev)?_co(?:_ci)?_u32")
def add_with_carry(d, name, reverse):
    def total(a, b, carry=0):
        exact = a.astype("i8") + (1 if name == "add" else -1) * (b.astype("i8") + carry)
        return exact, exact >> 32 != 0

    reads = d.sources(d.operands[2:4], ["u32"] * 2)[:: -1 if reverse else 1]
    return _with_carry_out(d, total, "u32", [*reads, *map(d.mask, d.operands[4:])])


@rule(r"v_mad(?:_co)?_([iu]64)_([iu]32)")
def multiply_wide(d, wide, type):
    def total(a, b, c):
        result = _wide(a) * _wide(b) + c
        return result, _bits(result) < _bits(c)

    return _with_carry_out(d, total, wide, d.sources(d.operands[2:], [type, type, wide]))


@rule(r"v_div_scale_(f32|f64)")
def scale_for_division(d, type):
    return _with_carry_out(d, lambda a: (a, False), type, d.sources(d.operands[2:3], [type]))


@rule(r"v_(mul|mul_hi|mad)_([iu]32)_[iu](24|16)")
def multiply_narrow(d, name, type, bits):
    def product(a, b, c=0):
        a, b = (_wide(each << 8 >> 8 if bits == "24" else each) for each in (a, b))
        return (a * b >> 32 * (name == "mul_hi")) + c

    factor = type if bits == "24" else f"{type[0]}16"
    return computing(d, product, type, [factor, factor, type])


@rule(r"v_bitop3_(b16|b32)")
def truth_table(d, type):
    table = d.number("bitop3")

    def look_up(*values):
        terms = ([x if row & 4 >> n else ~x for n, x in enumerate(values)] for row in range(8) if table >> row & 1)
        return reduce(np.bitwise_or, (a & b & c for a, b, c in terms), 0 * values[0])

    return computing(d, look_up, type, [type] * 3, keeps_other_half=True)


@rule(r"v_dot(2|4)(c?)_[iu]32_(i|u|iu)(?:8|16)")
def integer_dot(d, count, accumulates, kind):
    parts = [f"{'i' if kind == 'i' or d.bit('neg_lo', n) else 'u'}{4 // int(count)}" for n in range(2)]

    def total(a, b, c):
        a, b = (np.ascontiguousarray(each)[:, None].view(part).astype("i8") for each, part in zip((a, b), parts))
        return (a * b).sum(1) + c

    return computing(d, total, "b32", ["b32"] * 3, [*d.operands[1:], d.operands[0]][:3])


def _converted(values, dtype):
    """A float becomes the nearest integer that the type has, toward zero, and NaN becomes 0."""
    if values.dtype.kind == "f" and dtype.kind != "f":
        return np.nan_to_num(values.astype("f8")).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return values


@rule(rf"[vs]_cvt_({_TYPE})_({_TYPE})")
def convert(d, to, type):
    return computing(d, lambda values: _converted(values, dtype_of(to)), to, [type])


@rule(r"s_cvt_hi_f32_f16|v_cvt_f32_bf16")
def widen(d):
    if d.name.endswith("bf16"):
        return computing(d, lambda bits: bits.astype("u4") << 16, "b32", ["b16"])
    return computing(d, lambda words: (words >> 16).astype("u2").view("f2"), "f32", ["b32"])


@rule(r"v_cvt_f32_ubyte(\d)")
def convert_byte(d, byte):
    return computing(d, lambda words: words >> 8 * int(byte) & 255, "f32", ["b32"])


@rule(r"v_frexp_exp_(i16|i32)_(f16|f32|f64)")
def exponent(d, to, type):
    return computing(d, lambda values: np.frexp(values)[1], to, [type])


def _paired(low, high):
    return _bits(high).astype("u4") << 8 * high.itemsize | _bits(low)


@rule(r"v_pack_b32_f16")
def pack(d):
    return computing(d, _paired, "b32", ["f16"] * 2)


@rule(r"[vs]_cvt_pk(_?rtz)?_(f16|bf16|fp8|bf8)_f32")
def narrow_a_pair(d, toward_zero, name):
    dtype = {"f16": t.float16, "bf16": t.bfloat16}.get(name) or d.family.fp8[name == "bf8"]

    def pair(*values):
        codes = [encode(each, dtype, bool(toward_zero)) for each in values]
        if dtype.bits == 8:  # it does not saturate
            largest = np.nanmax(np.nan_to_num(decode(np.arange(128, dtype="u1"), dtype), posinf=0))
            nan = encode(np.float32("nan"), dtype)
            codes = [np.where(abs(each) > 1.0625 * largest, nan, code) for each, code in zip(values, codes)]
        return _paired(*codes)

    return computing(d, pair, f"b{2 * dtype.bits}", ["f32"] * 2, keeps_other_half=True)


@rule(r"v_cvt(_pk)?_f32_(fp8|bf8)")
def widen_fp8(d, packed, name):
    dtype = d.family.fp8[name == "bf8"]
    shift = 0 if packed else 8 * d.number("byte_sel")

    def widened(bits):
        low, high = (decode((bits >> at).astype("u1"), dtype).astype("f4").view("u4") for at in (shift, 8))
        return _wide(high) << 32 | low if packed else low

    return computing(d, widened, *(("b64", ["b16"]) if packed else ("b32", ["b32"])))


@rule(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def mixed_fma(d, form):
    types = ["f16" if d.bit("op_sel_hi", n) else "f32" for n in range(3)]
    reads = [then(read, lambda values: values.astype("f4")) for read in d.sources(d.operands[1:], types)]
    d.bit("op_sel", 0)
    old, write, clamps = d.words(d.operands[0]), d.writer(d.operands[0], "b32"), d.flag("clamp")
    function = _clamped(fused_multiply_add, np.dtype("f4")) if clamps else fused_multiply_add
    shift = 16 * (form == "hi_f16")

    def run(wave):
        result = function(*[read(wave) for read in reads])
        half = _bits(result.astype("f2")).astype("u4") << shift | old(wave) & 0xFFFF0000 >> shift
        write(wave, _bits(result) if form == "_f32" else half)

    return run


def _packed_source(d, text, type, position):
    """Its halves as the two rows of an array, as the modifiers choose and negate them."""
    bits, dtype = int(type[1:]), dtype_of(type)
    read = d.words(text, f"b{2 * bits}" if registers_in(text) else type)
    halves = [d.bit("op_sel", position), d.bit("op_sel_hi", position, default=1)]
    signs = np.array([[d.bit(name, position) << bits - 1] for name in ("neg_lo", "neg_hi")], f"u{bits // 8}")
    shifts = np.array(halves, "u8")[:, None] * bits
    return then(read, lambda words: ((words >> shifts).astype(signs.dtype) ^ signs).view(dtype))


@rule(r"v_pk_(\w+)_([biuf]16|f32|b32)")
def packed(d, name, type):
    function = (lambda a, b: np.stack(np.broadcast_arrays(a[0], b[0]))) if name == "mov" else _operation(name)
    if not function or name == "fmac":
        return None
    dtype, reads = dtype_of(type), [_packed_source(d, text, type, n) for n, text in enumerate(d.operands[1:])]
    write = d.writer(d.operands[0], f"b{16 * dtype.itemsize}")
    function = _clamped(function, dtype) if d.flag("clamp") else function

    def run(wave):
        low, high = _bits(function(*[read(wave) for read in reads]).astype(dtype, copy=False))
        write(wave, high.astype("u8") << 8 * dtype.itemsize | low)

    return run


@rule(rf"v_(?:s_)?(\w+)_({_TYPE})")
@rule(r"s_(\w+)_(f16|f32)")
def arithmetic(d, name, type):
    if not (function := _operation(name)):
        return None
    texts, types = [*d.operands[1:], *d.operands[:1] * name.endswith("mac")], [type] * 3
    if type[1:] == "64" and name in _SHIFTS:
        types[_SHIFTS[name]] = "u32"
    if name == "ldexp":
        types[1] = "i16" if type == "f16" else "i32"
    has_op_sel = len(d.operands) == 4 and not name.endswith(("legacy", "ak", "mk"))
    return computing(d, function, type, types, texts, keeps_other_half=has_op_sel)
