"""What the tensor cores compute, and where they find their operands.

It is written from the PTX ISA manual and not from the compiler's own tables. Registers are arrays whose last axis is
a warp's lanes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from ....compiler.ir import types as t
from ....compiler.ir.numbers import Array, decode, storage

SHARED_WINDOW = 1024  # where a program's shared memory starts among the hardware's addresses
_LANE = np.arange(32)
_GROUP, _IN_GROUP = _LANE // 4, _LANE % 4  # the manual's groupID and threadID_in_group
_FP8_SUM_BITS = 14  # significant bits; the manual leaves it open, and it is measured
_FP32_PART = np.uint64(2**64 - 2**29)  # of an fp64's bits

# PTX's names for the formats that the IR has a type for.
DTYPES = {
    "f16": t.float16,
    "bf16": t.bfloat16,
    "tf32": t.float32,
    "f64": t.float64,
    "e4m3": t.float8e4nv,
    "e5m2": t.float8e5,
    "s8": t.int8,
    "u8": t.uint8,
}
NARROW_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


def numbers(elements: Array, dtype: t.DType) -> Array:
    if dtype is t.float32:  # as tf32
        elements = (elements.view("u4") & np.uint32(0xFFFFE000)).view("f4")
    return decode(elements, dtype).astype("f8")


@cache
def code_values(format: str) -> Array:
    """The value of each code of a scale's format, or of one that is narrower than a byte."""
    if format == "ue8m0":
        return np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    if format == "ue4m3":
        return numbers(np.arange(256, dtype="u1") & 127, t.float8e4nv)
    exponent_bits, fraction_bits = int(format[1]), int(format[3])
    exponent, fraction = np.divmod(np.arange(1 << exponent_bits + fraction_bits), 1 << fraction_bits)
    significand = fraction / (1 << fraction_bits) + (exponent > 0)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - (1 << exponent_bits - 1) + 1)
    return np.concatenate([magnitudes, -magnitudes])


def packed_numbers(data: Array, format: str) -> Array:
    """The elements that fill the bytes along the last axis, lowest bits first."""
    if format in DTYPES:
        return numbers(np.ascontiguousarray(data).view(storage(DTYPES[format])), DTYPES[format])
    bits = np.unpackbits(data, -1, bitorder="little").reshape(*data.shape[:-1], -1, NARROW_BITS[format])
    return code_values(format)[np.packbits(bits, -1, bitorder="little")[..., 0]]


def padded_numbers(data: Array, format: str) -> Array:
    """The same where a narrow element has a byte to itself: fp6 has its low six bits, and fp4 the middle four."""
    if format in DTYPES:
        return packed_numbers(data, format)
    return code_values(format)[data >> 2 & 15 if format == "e2m1" else data & 63]


@cache
def a_places(count: int, bits: int) -> tuple[Array, Array]:
    """The row and the column of each of a lane's elements of A."""
    packed = max(1, 32 // bits)
    register, within = np.divmod(np.arange(count)[:, None], packed)
    return _GROUP + 8 * (register % 2), (_IN_GROUP + 4 * (register // 2)) * packed + within


@cache
def b_places(count: int, bits: int) -> tuple[Array, Array]:
    packed = max(1, 32 // bits)
    register, within = np.divmod(np.arange(count)[:, None], packed)
    return (_IN_GROUP + 4 * register) * packed + within, _GROUP + 0 * register


@cache
def c_places(count: int) -> tuple[Array, Array]:
    index = np.arange(count)[:, None]
    return _GROUP + 8 * (index // 2 % 2), 8 * (index // 4) + 2 * _IN_GROUP + index % 2


def _cut_to(values: Array, exponents: Array, bits: int) -> Array:
    """Toward zero, keeping `bits` bits below 2 ** `exponents`."""
    return np.ldexp(np.trunc(np.ldexp(values, bits - exponents)), exponents - bits)


def accumulated(product: Array, c: Array) -> Array:
    """Tensor cores round an fp32 sum toward zero."""
    if c.dtype.kind != "f":
        return (product.astype("i8") + c).astype(c.dtype)
    total = product + c
    return (total if c.itemsize == 8 else (total.view("u8") & _FP32_PART).view("f8")).astype(c.dtype)


def _narrow_sum(terms: Array) -> Array:
    """How wgmma adds fp8 products and the accumulator, along the last axis: each is cut to a few bits below the
    largest, and so is their sum."""
    largest = np.frexp(np.abs(terms).max(-1, keepdims=True))[1]
    total = _cut_to(terms, largest, _FP8_SUM_BITS).sum(-1)
    return _cut_to(total, np.frexp(total)[1], _FP8_SUM_BITS).astype("f4")


def register_scales(words: Array, side: int, format: str, blocks: int, byte: int = 0, thread: int = 0) -> Array:
    """The scales of a block-scaled mma.sync, from one register of each lane: (rows of A, blocks) for side 0, and
    (columns of B, blocks) for side 1. `byte` and `thread` are the instruction's selectors. Leading axes are kept."""
    rows = np.arange(8 if side else 16)
    lanes = 4 * rows + thread if side else 4 * (rows % 8) + 2 * thread + rows // 8
    shifts = (8 * (byte + np.arange(blocks))).astype("u4")
    return code_values(format)[words.view("u4")[..., lanes, None] >> shifts & 255]


def mma_sync(
    a: Array, b: Array, c: Array, shape: tuple[int, int, int], bits: int, scales: tuple[Array, Array] | None = None
) -> Array:
    """`a`, `b` and `c` are (instructions, elements, lanes). The first two hold numbers, which took `bits` each in
    their registers. `scales` are A's and B's `register_scales`."""
    (m, n, k), count = shape, len(c)
    left, right = np.empty((count, m, k)), np.empty((count, k, n))
    left[:, *a_places(a.shape[1], bits)] = a
    right[:, *b_places(b.shape[1], bits)] = b
    if scales is not None:
        of_a, of_b = (each.repeat(k // each.shape[-1], -1) for each in scales)
        left, right = left * of_a, right * of_b.swapaxes(-1, -2)
    return accumulated((left @ right)[:, *c_places(c.shape[1])], c)


def scaled_mma_sync(name: str, a: Array, b: Array, c: Array, *words: Array) -> Array:
    """The block-scaled instruction of that name, with selectors of 0. `a` and `b` hold bytes, and `words` have one
    register of scales for each instruction."""
    ((k, kind, blocks, *formats, scale),) = re.findall(r"k(\d+).*kind::(\w+).*::(\d)X.f32.(\w+).(\w+).f32.(\w+)", name)
    unpack, bits = (padded_numbers, 8) if kind == "mxf8f6f4" else (packed_numbers, 4)
    a, b = (unpack(data.view("u1").swapaxes(1, 2), format).swapaxes(1, 2) for data, format in zip((a, b), formats))
    of_a, of_b = (register_scales(each, side, scale, int(blocks)) for side, each in enumerate(words))
    return mma_sync(a, b, c, (16, 8, int(k)), bits, (of_a, of_b))


def wgmma_rows(a: Array, bits: int) -> Array:
    """A warp's 16 rows of A, from the numbers in its registers."""
    left = np.empty((16, 2 * len(a)))
    left[a_places(len(a), bits)] = a
    return left


def wgmma_sum(left: Array, right: Array, c: Array, is_fp8: bool) -> Array:
    """A warp's registers of D, from its 16 × K of A and the N × K of B."""
    rows, columns = c_places(len(c))
    if is_fp8:
        addend = np.broadcast_to(c, rows.shape)[..., None]
        return _narrow_sum(np.concatenate([left[rows] * right[columns], addend], -1))
    return accumulated((left @ right.T)[rows, columns], c)


def swizzled_address(address: Array, swizzle: int) -> Array:
    return address ^ ((address >> 7) & (swizzle // 16 - 1)) << 4


@dataclass(frozen=True)
class SharedMatrix:
    """What a matrix descriptor says, in bytes."""

    start: int
    leading: int
    stride: int
    width: int  # of the swizzle; 16 is none

    @staticmethod
    def described(descriptor: int, width: int) -> SharedMatrix:
        """wgmma and tcgen05 differ only in where they keep the swizzle."""
        start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        return SharedMatrix(start, leading, stride, width)

    @staticmethod
    def of_wgmma(descriptor: int) -> SharedMatrix:
        return SharedMatrix.described(descriptor, (16, 128, 64, 32)[descriptor >> 62 & 3])


@cache
def operand_addresses(matrix: SharedMatrix, rows: range, depth: int, itemsize: int, transposed: bool) -> Array:
    """The offset in shared memory of each element of an M × K or N × K operand."""
    leading, stride, width = matrix.leading, matrix.stride, matrix.width
    row, k = np.array(rows, "i4")[:, None], np.arange(depth, dtype="i4")
    if not transposed:
        offset = row // 8 * stride + row % 8 * width + k * itemsize // width * leading + k * itemsize % width
    else:
        along, down = (stride, leading) if width == 16 else (leading, stride)
        offset = row * itemsize // width * along + row * itemsize % width + k // 8 * down + k % 8 * width
    return swizzled_address(matrix.start + offset, width) - SHARED_WINDOW
