"""Recognises a recorded call without building its key, which takes longer than the launch itself.

A shortcut holds one call's numbers and one of Dynamo's guards, which compares the tensors' classes, dtypes, devices,
shapes, strides and dispatch keys in C++. It may turn down a call that has the same key, but never takes another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._dynamo.guards import TensorGuards

from ...runtime.hooks import HOOKS
from ...runtime.launch.arguments import PLAIN_TENSORS
from ...runtime.launch.generated import TARGET_KEY, generate
from .writer import Body

Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]

chosen_settings = generate("settings", [f"def $function(): return {TARGET_KEY}"], {})
_MISSING = object()


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


class _Comparison:
    """Statements that take a call's arguments apart, and return None if one that is no tensor differs."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self.statements: list[str] = []
        self.tensors: dict[str, Tensor] = {}

    def named(self, value: Any) -> str:
        self.names[name := f"known{len(self.names)}"] = value
        return f"${name}"

    def require(self, condition: str) -> None:
        self.statements.append(f"if not ({condition}): return None")

    def items(self, name: str, values: Sequence[Any]) -> None:
        parts = [f"{name}_{n}" for n in range(len(values))]
        self.statements += [f"try: [{', '.join(parts)}] = {name}", "except ValueError: return None"]
        for part, value in zip(parts, values):
            self.value(part, value)

    def value(self, name: str, value: Any) -> None:
        if type(value) in PLAIN_TENSORS:
            self.statements.append(f"a{len(self.tensors)} = {name}")  # as a replay calls it
            self.tensors[f"a{len(self.tensors)}"] = value
            return
        same_type = f"type({name}) is {self.named(type(value))}"
        if isinstance(value, tuple | list):
            self.require(same_type)
            return self.items(name, value)
        known = self.named(value)
        is_zero = type(value) is float and not value  # -0.0 equals 0.0
        equal = f"repr({name}) == '{value}'" if is_zero else f"{name} == {known}"
        self.require(f"{name} is {known} or {same_type} and {equal}")


def write_shortcut(args: Sequence[Any], kwargs: Mapping[str, Any], replay: Body) -> Shortcut | None:
    """`shortcut(args, kwargs)` replays a call like this one. For any other it returns None, having done nothing."""
    same = _Comparison()
    same.items("args", args)
    same.require(f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
    for n, (keyword, value) in enumerate(kwargs.items()):
        same.statements.append(f"keyword{n} = kwargs.get({same.named(keyword)}, {same.named(_MISSING)})")
        same.value(f"keyword{n}", value)
    tensors, listed = list(same.tensors.values()), ", ".join(same.tensors)
    guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if not guard.check(*tensors):  # it turns down a tensor that comes twice
        return None
    same.require(f"{same.named(guard.check)}({listed})")
    same.require(f"not {same.named(HOOKS)}")
    same.require(f"{same.named(is_grad_enabled)}() is {is_grad_enabled()}")
    same.require(f"({TARGET_KEY}) == {same.named(chosen_settings())}")
    if _is_any_autocast_enabled():  # whether it is on shows in the dispatch keys, but its dtype does not
        kind = tensors[0].device.type
        same.require(f"{same.named(autocast_dtype)}({kind!r}) is {same.named(autocast_dtype(kind))}")
    lines = ["def $function(args, kwargs):", *(f" {line}" for line in (*same.statements, *replay.statements))]
    return generate("shortcut", lines, {**same.names, **replay.names})
