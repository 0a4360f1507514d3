"""Philox, against published vectors and NumPy's own implementation."""

import numpy as np
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def first_numbers():
    return tl.randint(0, tl.arange(0, 4)), tl.rand(0, tl.arange(0, 4))


def test_the_numbers_that_triton_gives(check):
    words = np.array([1713891541, 4175744164, 83534633, 3381718825], "u4")
    check(first_numbers, [], [words, torch.tensor([0.7980929, 0.05551759, 0.03889884, 0.42526442])])


@tw.jit
def four_words(seed, c0, c1, c2, c3):
    return tl.philox(seed, c0, c1, c2, c3)


def test_the_known_answer_of_philox4x32(check):
    counter, key = np.array([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], "u4"), np.array(0x299F31D0A4093822, "u8")
    answer = np.array([0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1], "u4")
    check(four_words, [key, *counter[:, None]], answer[:, None])


def test_philox4x64_agrees_with_numpy(check):
    # NumPy advances the counter before each block.
    words = np.random.Philox(key=12345, counter=np.array([0, 5, 6, 7], "u8")).random_raw(32).reshape(8, 4).T
    check(four_words, [12345, np.arange(1, 9), 5, 6, 7], words.copy())


@tw.jit
def derived(seed, offsets):
    words = tl.philox(seed, offsets.to(tl.int32), (offsets >> 32).to(tl.int32), 0, 0)
    agree = [(word == other).to(tl.int32).min() for word, other in zip(words, tl.randint4x(seed, offsets))]
    normal = tl.randn4x(seed, offsets)
    moments = [tl.sum(x) / x.numel for x in (normal[0], normal[3] * normal[3], normal[1] * normal[2])]
    return agree + moments + (tl.max(tl.abs(tl.randn(seed, offsets) - normal[0])),)


def test_wide_offsets_and_the_moments_of_normal_numbers(check):
    expected = [*torch.ones(4, dtype=torch.int32), *torch.tensor([0.0, 1, 0, 0])]
    check(derived, [-7, torch.arange(256) * (2**31 + 1)], expected, atol=0.25, num_warps=8)


@tw.jit
def conversions(words, u1, u2):
    return tl.uint_to_uniform_float(words), *tl.pair_uniform_to_normal(u1, u2)


def test_uniform_and_normal_conversions(check):
    words, u1, u2 = np.array([0, 2**31 - 1, 2**31, 2**32 - 1], "u4"), torch.tensor([0, 0.1, 0.5, 0.9]), torch.rand(4)
    radius, angle = (-2 * u1.clamp(min=1e-7).log()).sqrt(), 2 * torch.pi * u2
    uniform = torch.tensor([0, 1 - 2**-24, 1 - 2**-24, 0])
    check(conversions, [words, u1, u2], [uniform, radius * angle.cos(), radius * angle.sin()], atol=1e-5)
