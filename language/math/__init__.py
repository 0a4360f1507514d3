"""`tl.math`. Maths is written once, in the language, so that it needs no vendor's library and runs on every target.

As in Triton, `exp`, `exp2`, `sqrt`, `rsqrt`, `sigmoid` and `fdiv` are fast, and the rest are libdevice's accurate
functions. docs/maths.md has the error bounds. `expm1`, `fmod`, `log1p`, `pow` and `tanh` were here in Triton 2, and
libraries still reach for them.
"""

# ruff: noqa: F401

from ..semantics.values import method
from .exact import abs, ceil, floor, fma, fmod
from .exponentials import expm1, tanh
from .fast import exp, exp2, fdiv, sigmoid, sqrt
from .integers import umulhi
from .logarithms import log, log1p, log2
from .powers import pow, rsqrt, sqrt_rn
from .rounding import arithmetic as _arithmetic
from .special import erf
from .trigonometry import cos, sin

div_rn = _arithmetic("div", "rn")

for _function in (cos, erf, log, log2, rsqrt, sin, sqrt_rn):
    method(_function)
