"""Ready-made differentiable operators, written in the language. docs/operators.md describes them."""

from . import epilogues
from .attention import scaled_dot_product_attention
from .gating import swiglu
from .losses import cross_entropy
from .norms import layer_norm, rms_norm
from .products import linear, matmul
from .pytorch.flops import register_formulas as _register_flop_formulas
from .rotary import rope
from .softmaxes import softmax

_register_flop_formulas()

__all__ = [
    "cross_entropy",
    "epilogues",
    "layer_norm",
    "linear",
    "matmul",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
    "swiglu",
]
