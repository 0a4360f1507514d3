"""Epilogues for `matmul` and `linear` that come with a gradient, and the way to give one to your own.

Programs saved by `torch.export` hold hashes of these functions' source, so a new docstring is marked `# not hashed`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import language as tl
from ..language.semantics.source import SourceFunction
from ..runtime.jit import jit

__all__ = ["gelu", "gelu_tanh", "gradient_of", "relu", "residual", "scale_and_add", "silu"]


def gradient_of(epilogue: Any) -> Callable[[SourceFunction], SourceFunction]:
    """Decorates a `@tw.jit` function of `(upstream, acc, *args)` for an elementwise epilogue of `(acc, *args)`.

    It returns a tuple: the gradient for `acc`, then one for each tensor among `args`.
    """

    def attach(gradient: SourceFunction) -> SourceFunction:
        if not (isinstance(epilogue, SourceFunction) and isinstance(gradient, SourceFunction)):
            raise TypeError("an epilogue and its gradient must both be @tw.jit functions")
        vars(epilogue)["gradient"] = gradient
        return gradient

    return attach


@jit
def residual(acc, skip):
    """acc + skip, for a tensor that broadcasts to the result."""  # not hashed
    return acc + skip


@gradient_of(residual)
@jit
def _residual_gradient(upstream, acc, skip):
    return upstream, upstream


@jit
def scale_and_add(acc, alpha, beta, c):
    """`alpha` and `beta` are numbers."""
    return alpha * acc + beta * c


@gradient_of(scale_and_add)
@jit
def _scale_and_add_gradient(upstream, acc, alpha, beta, c):
    return alpha * upstream, beta * upstream


@jit
def relu(acc):
    """max(acc, 0)."""  # not hashed
    return tl.where(acc < 0, 0, acc)


@gradient_of(relu)
@jit
def _relu_gradient(upstream, acc):
    return (tl.where(acc <= 0, 0, upstream),)


@jit
def silu(acc):
    """acc * sigmoid(acc)."""  # not hashed
    return acc * tl.sigmoid(acc)


@gradient_of(silu)
@jit
def silu_gradient(upstream, acc):
    gate = tl.sigmoid(acc)
    return (upstream * gate * (1 + acc * (1 - gate)),)


@jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@jit
def gelu(acc):
    """GELU in its exact form, by the error function."""  # not hashed
    return acc * _normal_cdf(acc)


@gradient_of(gelu)
@jit
def _gelu_gradient(upstream, acc):
    return (upstream * (_normal_cdf(acc) + acc * tl.exp(-0.5 * acc * acc) * 0.3989422804014327),)


# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x**3), since (1 + tanh(u)) / 2 = sigmoid(2u).
_LINEAR = 1.5957691216057308
_CUBIC = _LINEAR * 0.044715


@jit
def gelu_tanh(acc):
    """GELU in its tanh approximation."""  # not hashed
    return acc * tl.sigmoid(acc * (_LINEAR + _CUBIC * acc * acc))


@gradient_of(gelu_tanh)
@jit
def _gelu_tanh_gradient(upstream, acc):
    gate = tl.sigmoid(acc * (_LINEAR + _CUBIC * acc * acc))
    return (upstream * gate * (1 + acc * (1 - gate) * (_LINEAR + 3 * _CUBIC * acc * acc)),)
