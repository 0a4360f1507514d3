"""Makes operators known to PyTorch, under `torch.ops.tilewright`.

A public operator checks and reshapes its arguments, which tracing can see through, and then calls primitives, which
launch kernels and are opaque. A trip from Python through the dispatcher and back costs several launches, so a
primitive makes it only when something there has to see the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from .replay import Replays, note_node

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)


def _is_watched() -> bool:
    """Whether a mode, a transform or the tracer expects to see each call."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def _has_dtensor(arguments: Iterable[Any]) -> bool:
    for x in arguments:
        if type(x) not in _PLAIN and isinstance(x, Tensor) and hasattr(x, "device_mesh"):
            return True
        if type(x) in (tuple, list) and _has_dtensor(x):
            return True
    return False


def public(schema: str, for_shards: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """A DTensor's shards go to the operator itself, or else to `for_shards`."""

    def register(function: F) -> F:
        name = _LIBRARY.define(schema)

        def general(*args: Any, **kwargs: Any) -> Any:
            if _has_dtensor(args) or (kwargs and _has_dtensor(kwargs.values())):
                from .pytorch import sharding_rules

                return getattr(sharding_rules, name)(for_shards or call, *args, **kwargs)
            return function(*args, **kwargs)

        _LIBRARY.impl(name, general, "CompositeImplicitAutograd")
        replays = Replays(general)

        def call(*args: Any, **kwargs: Any) -> Any:
            # A shortcut's guard turns down a call under a transform or the tracer, as both add a dispatch key.
            if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_torch_function_mode_enabled():
                return general(*args, **kwargs)
            if forward_ad._current_level < 0 and (result := replays.latest(args, kwargs)) is not None:
                return result
            if _is_watched() or forward_ad._current_level >= 0:
                return general(*args, **kwargs)
            return replays.call(args, kwargs)

        # Dynamo limits the compilations of each code object, so the operators must not share one.
        call.__code__ = call.__code__.replace(co_name=name)
        return cast(F, wraps(function)(call))

    return register


def save_with_statistics(ctx: Any, statistics: Tensor, *tensors: Tensor | None) -> None:
    """For a primitive whose second result is only for its backward pass. That gets None for an undefined gradient."""
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(statistics, *tensors)


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    for x in arguments:
        if type(x) in _PLAIN:
            if x.is_meta or x.is_neg():
                return True
        elif isinstance(x, Tensor) or (type(x) is list and _needs_dispatcher(x)):
            return True
    return _is_watched()


def _with_gradient(name: str, compute: Callable[..., Any], save: Any, backward: Any) -> Callable[..., Any]:
    """Autograd looks for tensors only among plain arguments, so a last one that is a list is spread out for it."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        *flat, compute = arguments
        outputs = compute(*flat)
        if save:
            save(ctx, flat, outputs)
        return outputs

    def gradients(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        if backward is None:
            raise NotImplementedError(f"ops.{name.strip('_').removesuffix('_backward')} has no second derivative")
        return *backward(ctx, *upstream), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    node: Any = type(name, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        # Tangents of forward-mode AD must reach the node too, which refuses them; here they would be dropped.
        if not (is_grad_enabled() and _any_requires_grad(*arguments)) and forward_ad._current_level < 0:
            return compute(*arguments)
        if type(arguments[-1]) is list:
            count = len(arguments) - 1
            return node.apply(*arguments[:-1], *arguments[-1], lambda *flat: compute(*flat[:count], flat[count:]))
        outputs = node.apply(*arguments, compute)
        note_node(name, save, gradients, arguments, outputs)
        return outputs

    return call


def primitive(
    schema: str,
    allocate: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., None]], Any]:
    """Decorates `fill(outputs, *arguments)`. Tracing runs only `allocate(*arguments)`, so the two cannot disagree."""

    def register(fill: Callable[..., None]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(torch.ops.tilewright, name).default

        def run(*arguments: Any) -> Any:
            outputs = allocate(*arguments)
            fill(outputs, *arguments)
            return outputs

        def redispatch(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)

        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, _with_gradient(name, redispatch, save, backward), "Autograd")
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        replay = Replays(run).call
        direct = _with_gradient(name, lambda *arguments: replay(arguments, {}), save, backward)

        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_compiling() or _needs_dispatcher(arguments) else direct(*arguments)

        return call

    return register
