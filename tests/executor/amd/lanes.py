"""Instructions that move registers between lanes, and the matrix instructions, through the simulator's models."""

import re

import numpy as np

from tilewright.backends.amd.models import UnequalCopies, swapped_groups
from tilewright.compiler.evaluate.simulator import as_bytes, as_registers
from tilewright.compiler.ir import types as t
from tilewright.compiler.ir.numbers import storage

from .decoding import lanes_of, registers_in, rule

_DTYPES = {"f16": t.float16, "bf16": t.bfloat16, "f32": t.float32, "xf32": t.float32, "f64": t.float64}
_DTYPES |= {"i8": t.int8, "i32": t.int32}
_UNIT_SCALE = np.full((1, 64), 127, "u1")


@rule(r"v_(readlane|readfirstlane)_b32")
def read_lane(d, name):
    write, read = d.scalar_writer(d.operands[0]), d.words(d.operands[1])
    lane = d.scalar(d.operands[2]) if name == "readlane" else lambda wave: wave.active.argmax()
    return lambda wave: write(wave, int(read(wave)[lane(wave) % d.lanes]))


@rule(r"v_writelane_b32")
def write_lane(d):
    (register,), (read, lane) = d.used(d.operands[0]), map(d.scalar, d.operands[1:])

    def run(wave):
        wave.v[register, lane(wave) % d.lanes] = read(wave)

    return run


@rule(r"v_mbcnt_(lo|hi)_u32_b32")
def count_lanes_below(d, half):
    mask, start, write = d.scalar(d.operands[1]), d.words(d.operands[2]), d.writer(d.operands[0], "b32")

    def run(wave):
        counted = lanes_of(mask(wave) << 32 * (half == "hi"), d.lanes)
        write(wave, counted.cumsum() - counted + start(wave))

    return run


@rule(r"v_permlane(x?)16_b32")
def permute_rows(d, crosses):
    read, (low, high), lane = d.words(d.operands[1]), map(d.scalar, d.operands[2:]), d.model.lane
    write, reads_inactive, reads_zero = d.writer(d.operands[0], "b32"), d.bit("op_sel", 0), d.bit("op_sel", 1)
    old = d.words(d.operands[0])

    def run(wave):
        places = np.uint64(high(wave) << 32 | low(wave)) >> (lane % 16 * 4).astype("u8") & 15
        sources = (lane // 16 ^ bool(crosses)) * 16 + places.astype("i8")
        write(wave, np.where(wave.active[sources] | reads_inactive, read(wave)[sources], old(wave) * (not reads_zero)))

    return run


@rule(r"v_permlane64_b32")
def swap_halves(d):
    read, write = d.words(d.operands[1]), d.writer(d.operands[0], "b32")
    return lambda wave: write(wave, np.roll(read(wave), 32))


def _whole_wave(d, wave):
    if wave.enabled is not True:
        raise d.fault(f"only some lanes of a wave execute {d.name}")


@rule(r"v_permlane(16|32)_swap_b32")
def swap_groups(d, distance):
    first, second = map(d.rows, d.operands)

    def run(wave):
        _whole_wave(d, wave)
        wave.v[first], wave.v[second] = swapped_groups(wave.v[first], wave.v[second], int(distance))

    return run


def _swizzle_control(d):
    text = d.modifiers.pop("offset")
    if found := re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", text):
        return int(found[2]) - (found[1] == "REVERSE") << 10 | 31
    if found := re.fullmatch(r"swizzle\(BROADCAST,(\d+),(\d+)\)", text):
        return int(found[2]) << 5 | 32 - int(found[1])
    if found := re.fullmatch(r'swizzle\(BITMASK_PERM,"([01pi]{5})"\)', text):
        fields = {"0": 0, "1": 1 << 5, "p": 1, "i": 1 << 10 | 1}
        return sum(fields[letter] << n for n, letter in enumerate(found[1][::-1]))
    d.refuse("there is no model of this swizzle")


@rule(r"ds_(swizzle|bpermute)_b32")
def exchange(d, name):
    """It touches no memory, but is waited for as an access to LDS is. A lane that is not active sends 0."""
    read, results = d.words(d.operands[-1]), registers_in(d.operands[0])
    fixed = d.model.swizzle_sources(_swizzle_control(d)) if name == "swizzle" else None
    address, offset = d.words(d.operands[1]), d.number("offset")

    def run(wave):
        sources = d.model.bpermute_sources(address(wave) + offset) if fixed is None else fixed
        np.copyto(wave.v[results[0]], (read(wave) * wave.active)[sources], where=wave.enabled)
        wave.counters.start(d, "lds", results)

    return run


def _elements(d, text, dtype, count=None):
    """A function from a wave to its (elements, lanes). A constant stands for `count` of them."""
    if not registers_in(text):
        bits = np.full((count, d.lanes), d.constant(text, f"b{dtype.bits}"), f"u{dtype.itemsize}")
        return lambda wave: bits.view(storage(dtype))
    rows = d.rows(text)
    return lambda wave: as_registers(as_bytes(wave.v[rows], 1), storage(dtype))


def _product(d, dtypes, multiply):
    results = d.rows(d.operands[0])
    count = (results.stop - results.start) * 32 // dtypes[2].bits
    reads = [_elements(d, text, dtype, count) for text, dtype in zip(d.operands[1:], dtypes)]

    def run(wave):
        _whole_wave(d, wave)
        try:
            wave.v[results] = as_registers(as_bytes(multiply(wave, *[read(wave) for read in reads]), 1), "u4")
        except UnequalCopies as error:
            raise d.fault(str(error)) from None

    return run


@rule(r"v_mfma(_scale)?_f32_(16|32)x\d+x\d+_f8f6f4")
def scaled_product(d, scaled, size):
    def scale(n):
        read, byte = d.words(d.operands[4 + n]), d.bit("op_sel", n) | d.bit("op_sel_hi", n) << 1
        return lambda wave: np.broadcast_to(read(wave) >> 8 * byte & 255, (1, 64))

    codes, scales = (d.number("cbsz"), d.number("blgp")), [scale(0), scale(1)] if scaled else None
    if not {0, 1, 4}.issuperset(codes):
        d.refuse("there is no model of fp6")

    def multiply(wave, *operands):
        exponents = [read(wave) for read in scales] if scales else [_UNIT_SCALE] * 2
        return d.model.multiply_scaled(int(size), codes, *operands, *exponents)

    return _product(d, (t.uint8, t.uint8, t.float32), multiply)


@rule(r"v_(?:mfma|wmma)_(f32|f64|i32)_(16|32)x\2x(\d+)_?(x?b?f16|x?f32|f64|iu?8|[fb][pf]8_[fb][pf]8)(?:_1k)?")
def product(d, total, size, depth, kind):
    if kind == "iu8":
        factors = [t.int8 if d.bit("neg_lo", n) else t.uint8 for n in range(2)]
    else:
        factors = [_DTYPES.get(name) or d.family.fp8[name == "bf8"] for name in (kind.split("_") * 2)[:2]]
    dtypes, shape = (*factors, _DTYPES[total]), (int(size), int(size), int(depth))
    return _product(d, dtypes, lambda wave, *operands: d.model.multiply(d.name, shape, dtypes, *operands))
