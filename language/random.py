"""Counter-based random numbers: Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from __future__ import annotations

from math import tau
from typing import Any

from ..compiler.ir import types as t
from . import math
from .operators import maximum, primitive
from .semantics.promotion import broadcast_together, cast, promote, to_tensor
from .semantics.values import known_int, tensor

Words = tuple[Any, Any, Any, Any]

# By the width of a word: the two multipliers, and the two increments of the key.
_MULTIPLIERS = {32: (0xD2511F53, 0xCD9E8D57), 64: (0xD2E7470EE14C6C93, 0xCA5A826395121157)}
_KEY_STEPS = {32: (0x9E3779B9, 0xBB67AE85), 64: (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)}
_MOST_ROUNDS = 64


def _integer(value: Any, what: str, narrowest: int = 1) -> Any:
    value = to_tensor(value)
    if not value.dtype.is_int() or value.dtype.bits < narrowest:
        raise TypeError(f"{what} must be {'a 32- or 64-bit' if narrowest > 1 else 'an'} integer, not {value.dtype}")
    return value


def philox_impl(c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = 10) -> Words:
    """Philox4 on a counter of four words and a key of two."""
    bits, rounds = _integer(c0, "Philox's counter", 32).dtype.bits, known_int(n_rounds, "n_rounds")
    if not 0 <= rounds <= _MOST_ROUNDS:
        raise ValueError(f"n_rounds must be between 0 and {_MOST_ROUNDS}, not {rounds}")
    c0, c1, c2, c3, k0, k1 = (cast(word, t.integer(bits, signed=False)) for word in (c0, c1, c2, c3, k0, k1))
    (first, second), (step0, step1) = _MULTIPLIERS[bits], _KEY_STEPS[bits]
    for _ in range(rounds):
        high0, high2 = primitive("mulhi", *promote(c0, first)), primitive("mulhi", *promote(c2, second))
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, c2 * second, high0 ^ c3 ^ k1, c0 * first
        k0, k1 = k0 + step0, k1 + step1
    c0, c1, c2, c3 = broadcast_together(c0, c1, c2, c3)
    return c0, c1, c2, c3


def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = 10) -> Words:
    """Four random words from a seed and a counter of four words."""
    seed = cast(_integer(seed, "the seed"), t.uint64)
    c0, c1, c2, c3 = (_integer(word, "Philox's counter", 32) for word in (c0, c1, c2, c3))
    return philox_impl(c0, c1, c2, c3, seed, seed >> 32 if c0.dtype.bits == 32 else 0, n_rounds)


def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> Words:
    """Four uint32 for each offset."""
    offset = _integer(offset, "the offset")
    high = cast(offset >> 32, t.uint32) if offset.dtype.bits > 32 else 0
    return philox(seed, cast(offset, t.uint32), high, 0, 0, n_rounds)


def randint(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    """One random uint32 for each offset. The same seed and offset always give the same number."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Any) -> tensor:
    """Random bits as an fp32 in [0, 1)."""
    bits = _integer(x, "the random word", 32).dtype.bits
    signed = cast(x, t.integer(bits))
    # One fp32 step short of 2^(1 - bits), so that the largest word stays below 1.
    return cast(signed ^ (signed >> (bits - 1)), t.float32) * ((1 - 2.0**-24) * 2.0 ** (1 - bits))


def rand(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    """Uniform in [0, 1)."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> tuple[tensor, ...]:
    """Four numbers for each offset, each uniform in [0, 1)."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def pair_uniform_to_normal(u1: Any, u2: Any) -> tuple[tensor, tensor]:
    """The Box-Muller transform."""
    radius, angle = math.sqrt(-2.0 * math.log(maximum(u1, 1e-7))), tau * to_tensor(u2)
    return radius * math.cos(angle), radius * math.sin(angle)


def randn(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    """Normal, with mean 0 and variance 1."""
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]


def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[tensor, ...]:
    """Four numbers for each offset, each normal with mean 0 and variance 1."""
    uniform = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:])
