"""A step of the online softmax with one quick exponential, in place of Inductor's, which is bound by its two."""

from .. import language as tl
from ..runtime.jit import jit

_LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def online_softmax_combine(lhs_max, lhs_sum, rhs_max, use_fast_math: tl.constexpr):
    """Takes one more element into a running maximum, and a sum of exponentials that is relative to it.

    One of the two is the new maximum and is scaled by exp(0), so only the other needs an exponential. That one need not
    be libdevice's: rounding its argument costs no more than the subtraction has, and a subnormal is lost in a sum that
    is at least 1. `minimum` puts equal infinities a distance of 0 apart. A NaN stays in the maximum, and from there
    reaches the sum when the threads' parts are added up.
    """
    scale = tl.exp2(tl.minimum(tl.abs(lhs_max - rhs_max) * -_LOG2_E, 0.0))
    is_new = (rhs_max > lhs_max) | (rhs_max != rhs_max)
    return tl.where(is_new, rhs_max, lhs_max), tl.where(is_new, lhs_sum * scale + 1.0, lhs_sum + scale)
