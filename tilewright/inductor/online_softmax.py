"""A step of the online softmax with one exponential, in place of Inductor's, which has two and is bound by them."""

from .. import language as tl
from ..language.extra import libdevice
from ..runtime.jit import jit


@jit
def online_softmax_combine(lhs_max, lhs_sum, rhs_max, use_fast_math: tl.constexpr):
    """Takes one more element into a running maximum, and a sum of exponentials that is relative to it.

    One of the two is the new maximum and is scaled by exp(0), so only the other needs an exponential. Equal infinities
    are a distance of 0 apart; a NaN reaches both results.
    """
    distance = tl.where(lhs_max == rhs_max, 0.0, -tl.abs(lhs_max - rhs_max))
    scale = tl.exp(distance) if use_fast_math else libdevice.exp(distance)
    total = tl.where(rhs_max > lhs_max, lhs_sum * scale + 1.0, lhs_sum + scale)
    return tl.maximum(lhs_max, rhs_max, propagate_nan=tl.PropagateNan.ALL), total
