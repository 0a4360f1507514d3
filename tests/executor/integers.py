"""Instructions on integers, bits and predicates, and moves."""

from functools import partial, reduce

import numpy as np

from .decoding import TYPES, rule
from .parser import Register

_BIT = np.arange(64, dtype="u8")
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _width(values):
    return 8 * values.itemsize


def _unsigned(values):
    return values.view(f"u{values.itemsize}")


def _high_product(a, b):
    return np.array([x * y >> _width(a) for x, y in zip(a.tolist(), b.tolist())], a.dtype)


def _remainder(a, b):
    return np.fmod(a, np.where((b == 0) | (b + 1 == 0) & (b < 0), 1, b))


def _quotient(a, b):
    return (a - _remainder(a, b)) // b


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": _remainder,
    "neg": np.negative,
    "abs": np.abs,
}


def _never_negative(pick):
    return lambda a, b: np.maximum(pick(a, b), 0)


def integer_arithmetic(d, type):
    combine = _ARITHMETIC.get(d.opcode)
    if d.opcode in ("min", "max") and d.take("relu"):
        combine = _never_negative(combine)
    if type.endswith("x2"):
        half = TYPES[type[:-2]]
        return d.pure(lambda a, b: combine(a.view(half), b.view(half)).view("u4"), type, type, type)
    if combine:
        return d.pure(combine, type, *[type] * (len(d.operands) - 1))
    part = d.need("lo", "hi", "wide")
    result = f"{type[0]}{2 * int(type[1:])}" if part == "wide" else type
    multiply = _high_product if part == "hi" else partial(np.multiply, dtype=TYPES[result])
    if d.opcode == "mul":
        return d.pure(multiply, result, type, type)
    return d.pure(lambda a, b, c: multiply(a, b) + c, result, type, type, result)


@rule(*LOGIC)
def logic(d):
    type = d.type()
    return d.pure(LOGIC[d.opcode], type, type, type)


@rule("not")
def invert(d):
    type = d.type()
    return d.pure(np.invert, type, type)


@rule("lop3")
def three_way_logic(d):
    def combine(a, b, c, table):
        terms = [
            (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table[0] >> n & 1
        ]
        return reduce(np.bitwise_or, terms, a & 0)

    return d.pure(combine, d.need("b32"), *["b32"] * 4)


@rule("shl", "shr")
def shift(d):
    """NumPy too shifts everything out by a count that is the width or more."""
    type, move = d.type(), np.left_shift if d.opcode == "shl" else np.right_shift
    if type in ("b32", "u32", "b64", "u64") or isinstance(d.operands[2], int) and d.operands[2] in range(64):
        return d.pure(move, type, type, type if isinstance(d.operands[2], int) else "u32")
    return d.pure(lambda a, count: move(a, np.minimum(count, 64).astype(a.dtype)), type, type, "u32")


@rule("shf")
def funnel_shift(d):
    is_left, clamps = d.need("l", "r") == "l", d.need("clamp", "wrap") == "clamp"

    def shifted(low, high, count):
        both, count = high.astype("u8") << 32 | low, np.minimum(count, 32) if clamps else count & 31
        return both << count >> 32 if is_left else both >> count

    return d.pure(shifted, d.need("b32"), "b32", "b32", "u32")


def _low_bits(count, dtype):
    return ~(~np.zeros(32, dtype) << count.astype(dtype))


@rule("bfe")
def extract_field(d):
    def extract(a, start, length):
        start, length = np.minimum(start & 255, 64).astype(a.dtype), np.minimum(length & 255, _width(a))
        spare = (_width(a) - length).astype(a.dtype)
        return np.where(length == 0, 0, a >> start << spare >> spare)

    type = d.type()
    return d.pure(extract, type, type, "u32", "u32")


@rule("bfi")
def insert_field(d):
    def insert(field, into, start, length):
        mask = _low_bits(length & 255, into.dtype) << (start & 255)
        return into & ~mask | field << (start & 255) & mask

    type = d.type()
    return d.pure(insert, type, type, type, "u32", "u32")


@rule("prmt")
def permute_bytes(d):
    is_funnel = d.take("f4e")  # four bytes in a row, from the one that the selector's low bits name

    def permute(a, b, selectors):
        selectors = (selectors & 3) * 0x1111 + 0x3210 if is_funnel else selectors
        nibbles = selectors[:, None] >> 4 * _BIT[:4] & 15
        picked = ((b.astype("u8") << 32 | a)[:, None] >> 8 * (nibbles & 7)).astype("u1")
        return np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0]

    return d.pure(permute, d.need("b32"), "b32", "b32", "b32")


def _bits(values):
    return _unsigned(values)[:, None] >> _BIT[: _width(values)] & 1


@rule("popc")
def count_ones(d):
    return d.pure(lambda a: _bits(a).sum(1), "u32", d.type())


@rule("clz")
def count_leading_zeros(d):
    return d.pure(lambda a: _width(a) - (_bits(a) * (_BIT[: _width(a)] + 1)).max(1), "u32", d.type())


@rule("brev")
def reverse_bits(d):
    type = d.type()
    return d.pure(lambda a: (_bits(a)[:, ::-1] << _BIT[: _width(a)]).sum(1), type, type)


@rule("selp")
def select(d):
    type = d.type()
    return d.pure(lambda a, b, flag: np.where(flag, a, b), type, type, type, "pred")


def _part_type(type, parts):
    return f"b{8 * TYPES[type].itemsize // len(parts)}"


@rule("mov")
def move(d):
    type, (target, source) = d.type(), d.operands
    if isinstance(source, tuple):
        write, read = d.writer(target, type), d.vector(source, _part_type(type, source))
        return lambda warp, lanes: write(warp, read(warp).T.copy().view(TYPES[type])[:, 0], lanes)
    if isinstance(target, tuple):
        part, read = _part_type(type, target), d.reader(source, type)
        write = d.vector_writer(target, part)
        return lambda warp, lanes: write(warp, read(warp).copy().view(TYPES[part]).reshape(32, -1).T, lanes)
    general = d.pure(lambda a: a, type, type)
    if not isinstance(origin := d.instruction.scope.get(source), Register):
        return general
    to = d.lookup(target).index

    def rename(warp, lanes):
        """It may pass on a wgmma's unfinished result, since ptxas makes the two one register."""
        if lanes is not None:
            return general(warp, lanes)
        warp.registers[to] = warp.registers[origin.index]

    return rename
