"""`tl.standard`: the names that Triton keeps in this module, with the private ones that libraries import."""

# ruff: noqa: F401

from .core import add as _sum_combine
from .core import argmax as argmax
from .core import argmin as argmin
from .core import bitonic_merge as bitonic_merge
from .core import cdiv as cdiv
from .core import cumprod as cumprod
from .core import cumsum as cumsum
from .core import flip as flip
from .core import get_int_dtype as _get_int_dtype
from .core import interleave as interleave
from .core import max as max
from .core import maximum as _elementwise_max
from .core import min as min
from .core import minimum as _elementwise_min
from .core import mul as _prod_combine
from .core import ravel as ravel
from .core import reduce_or as reduce_or
from .core import sigmoid as sigmoid
from .core import softmax as softmax
from .core import sort as sort
from .core import squeeze as squeeze
from .core import sum as sum
from .core import swizzle2d as swizzle2d
from .core import topk as topk
from .core import unsqueeze as unsqueeze
from .core import xor_sum as xor_sum
from .core import zeros as zeros
from .core import zeros_like as zeros_like
from .semantics.values import is_power_of_two as _is_power_of_two
from .semantics.values import known_int as known_int


def _log2(i: int) -> int:
    return (known_int(i, "the argument of _log2") | 1).bit_length() - 1
