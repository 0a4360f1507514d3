"""`tl.standard`: the names that Triton keeps in this module, with the private ones that libraries import."""

# ruff: noqa: F401

from .core import add as _sum_combine
from .core import (
    argmax,
    argmin,
    bitonic_merge,
    cdiv,
    cumprod,
    cumsum,
    flip,
    interleave,
    max,
    min,
    ravel,
    reduce_or,
    sigmoid,
    softmax,
    sort,
    squeeze,
    sum,
    swizzle2d,
    topk,
    unsqueeze,
    xor_sum,
    zeros,
    zeros_like,
)
from .core import get_int_dtype as _get_int_dtype
from .core import maximum as _elementwise_max
from .core import minimum as _elementwise_min
from .core import mul as _prod_combine
from .semantics.values import is_power_of_two as _is_power_of_two
from .semantics.values import known_int


def _log2(i: int) -> int:
    return (known_int(i, "the argument of _log2") | 1).bit_length() - 1
