"""`tl.math`. Maths is written once, in the language, so that it needs no vendor's library and runs on every target.

As in Triton, `exp`, `exp2`, `sqrt`, `rsqrt`, `sigmoid` and `fdiv` are fast, and the rest are libdevice's accurate
functions. docs/maths.md has the error bounds. `expm1`, `fmod`, `log1p`, `pow` and `tanh` were here in Triton 2, and
libraries still reach for them.
"""

from ..semantics.values import method
from .exact import abs as abs
from .exact import ceil as ceil
from .exact import floor as floor
from .exact import fma as fma
from .exact import fmod as fmod
from .exponentials import expm1 as expm1
from .exponentials import tanh as tanh
from .fast import exp as exp
from .fast import exp2 as exp2
from .fast import fdiv as fdiv
from .fast import sigmoid as sigmoid
from .fast import sqrt as sqrt
from .integers import umulhi as umulhi
from .logarithms import log as log
from .logarithms import log1p as log1p
from .logarithms import log2 as log2
from .powers import pow as pow
from .powers import rsqrt as rsqrt
from .powers import sqrt_rn as sqrt_rn
from .rounding import arithmetic as _arithmetic
from .special import erf as erf
from .trigonometry import cos as cos
from .trigonometry import sin as sin

div_rn = _arithmetic("div", "rn")
"""x / y, correctly rounded."""

for _function in (cos, erf, log, log2, rsqrt, sin, sqrt_rn):
    method(_function)
