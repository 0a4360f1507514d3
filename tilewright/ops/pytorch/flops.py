"""Tells `FlopCounterMode` what the primitives do. As for PyTorch's own operators, only matrix products count."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"

Shape = Sequence[int]


def _product(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]


def _attention(q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def _attention_backward(
    upstream: Shape, out: Shape, lse: Shape, q: Shape, k: Shape, v: Shape, *_: Any, **__: Any
) -> int:
    """The five products that PyTorch counts for its own, so that the totals compare."""
    return 2 * math.prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])


def _register(counter: ModuleType) -> None:
    ours = torch.ops.tilewright
    counter.register_flop_formula([ours._product, ours._fused_product])(_product)
    counter.register_flop_formula(ours._scaled_dot_product_attention)(_attention)
    counter.register_flop_formula(ours._scaled_dot_product_attention_backward)(_attention_backward)


class _AfterImport:
    """An entry of `sys.meta_path` that registers the formulas once the counter's module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


def register_formulas() -> None:
    """Without importing the counter, which imports Triton or else warns that it is missing."""
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport())
