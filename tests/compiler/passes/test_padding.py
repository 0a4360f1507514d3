"""Seeded chains of operations on odd sizes mean the same after padding."""

import math
import random

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry
from tilewright.compiler import ir
from tilewright.compiler.evaluate.interpreter import interpret
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.frontend import trace
from tilewright.compiler.passes.padding import pad_to_powers_of_two

SIZES, LARGEST = (1, 2, 3, 4, 5, 6, 8, 12), 2048


@tw.jit
def compose(scale, shift, later_scale, later_shift):
    return scale * later_scale, shift * later_scale + later_shift


@tw.jit
def looped(x, iterations):
    for i in range(iterations):
        if tl.sum(x) % 2 == i:
            x += tl.flip(x)
    return x


def factored(count, choose):
    sizes = [choose([size for size in range(1, count + 1) if count % size == 0])]
    rest = count // sizes[0]
    sizes.append(choose([size for size in range(1, rest + 1) if rest % size == 0]))
    return [*sizes, rest // sizes[1]]


def step(x, choose):
    axis = choose(range(3))
    size, flag = x.shape[axis], choose([False, True])
    # Padding holds 0 after a load, and so infinity here.
    ones = (x.to(tl.float32) * 0 + 1) / tl.where(x == 0, 0.0, 1.0)
    odd = x | 1
    return choose(
        [
            lambda: x.reshape(factored(x.numel, choose)),
            lambda: x.permute(choose([(1, 2, 0), (0, 2, 1), (2, 1, 0)])),
            lambda: odd + choose([tl.sum, tl.max, tl.min, tl.xor_sum, tl.argmax])(odd - 500, axis, keep_dims=True),
            lambda: x + tl.reduce((odd, x), axis, tl.core.builtin(lambda a, b, c, d: (a * c, b + d + 1)), True)[flag],
            lambda: tl.associative_scan((odd, x), axis, compose, reverse=flag)[1],
            lambda: tl.cumsum(odd, axis, reverse=flag),
            lambda: tl.dot(tl.where(x == 0, 1.0, ones) * (x % 3), (x % 2 + 1 / odd * 0).trans()).to(tl.int32),
            lambda: tl.gather(x, (x & 255) % size, axis),
            lambda: x[(slice(None),) * axis + (slice(choose(range(size)), None, choose([1, 2, -1])),)],
            lambda: tl.cat(x, odd, dim=axis),
            lambda: tl.split(tl.interleave(x, odd).reshape(*x.shape, 2))[flag],
            lambda: tl.sort(x, axis, descending=flag),
            lambda: tl.histogram(x & 7, choose(SIZES))[None, :, None] + x[:, :1, :],
            lambda: looped(x, tl.num_programs(0) + 1),
        ]
    )()


@tl.core.builtin
def chain(source, out, seed):
    choose = random.Random(seed).choice
    shape = [choose(SIZES) for _ in range(3)]
    x = tl.load(source + tl.arange(0, math.prod(shape)).reshape(shape))
    for _ in range(4):
        following = step(x, choose)
        x = following if following.numel <= LARGEST else x
    place = out + tl.arange(0, x.numel).reshape(x.shape)
    tl.store(place, x)
    tl.atomic_add(place, 1)


@tw.jit
def kernel(source, out, seed: tl.constexpr):
    chain(source, out, seed)


def traced(function, **constants):
    pointers = {name: ir.Parameter(name, tl.pi32_t) for name in ("source", "out")}
    return trace(function, pointers | constants, registry.by_name("interpreter")[1], ir.Options())[0]


def result_of(function):
    arrays = {"source": np.random.default_rng(0).integers(-99, 99, LARGEST, "i4"), "out": np.zeros(2 * LARGEST, "i4")}
    memory = Memory(Buffer(name, array.ctypes.data, array.nbytes) for name, array in arrays.items())
    interpret(function, (1, 1, 1), [array.ctypes.data for array in arrays.values()], memory)
    return arrays["out"].tolist()


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)], ids=str)
def test_padding_changes_no_result(seeds):
    for seed in seeds:
        function = traced(kernel, seed=seed)
        ir.verify(padded := pad_to_powers_of_two(function))
        assert all(n & (n - 1) == 0 for op in padded.body.walk() for result in op.results for n in result.shape)
        assert result_of(padded) == result_of(function), seed


@tw.jit
def product(source, out, K: tl.constexpr):
    a = tl.load(source + tl.arange(0, 16 * K).reshape(16, K)).to(tl.float16)
    tl.store(out + tl.arange(0, 16), tl.dot(a, a.T)[0])


def test_powers_of_two_are_left_alone():
    assert pad_to_powers_of_two(function := traced(product, K=64)) is function


def test_a_loaded_operand_needs_no_further_masking():
    assert "select" not in {op.name for op in pad_to_powers_of_two(traced(product, K=80)).body.walk()}
