"""Makes operators known to PyTorch, under `torch.ops.tilewright`.

A public operator checks and reshapes its arguments, which tracing can see through, and then calls primitives, which
launch kernels and are opaque. `torch.library.custom_op` would do for those, but costs more than the launch itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")


def public(schema: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")
        return function

    return register


def primitive(
    schema: str,
    allocate: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., None]], Any]:
    """Decorates `fill(outputs, *arguments)`. Tracing runs only `allocate(*arguments)`, so the two cannot disagree."""

    def register(fill: Callable[..., None]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

        def run(*arguments: Any) -> Any:
            outputs = allocate(*arguments)
            fill(outputs, *arguments)
            return outputs

        def refuse(*_: Any) -> None:
            operator = name.strip("_").removesuffix("_backward")
            raise NotImplementedError(f"tilewright.ops.{operator} has no second derivative")

        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.tilewright, name).default
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        torch.library.register_autograd(op, backward or refuse, setup_context=save, lib=_LIBRARY)
        return op

    return register
