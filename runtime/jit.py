"""`@jit`: a function that compiles for its arguments and launches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..backends import registry
from ..backends.interface import Artifact
from ..compiler.evaluate.memory import Buffer, Memory
from ..compiler.frontend import Known, is_constexpr, trace
from ..compiler.ir import Options, Parameter
from ..compiler.ir import types as t
from ..language.source import SourceFunction
from .targets import chosen_target

_DTYPES = {
    **{getattr(torch, name): getattr(t, name) for name in "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()},
    **{getattr(torch, name): getattr(t, name) for name in "float16 bfloat16 float32 float64".split()},
    **{torch.bool: t.int1, torch.float8_e4m3fn: t.float8e4nv, torch.float8_e5m2: t.float8e5},
}


def _describe(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Parameter(name, t.PointerType(_DTYPES[value.dtype]), (value.data_ptr() | 16) & -(value.data_ptr() | 16))
    if isinstance(value, bool | float):
        return Parameter(name, t.int1 if isinstance(value, bool) else t.float32)
    if isinstance(value, int):
        type = t.int32 if t.int32.holds(value) else t.int64
        return Known(1, type) if value == 1 else Parameter(name, type, (value | 16) & -(value | 16), value >= 0)
    return value


class JITFunction(SourceFunction):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        self._ready: dict[Any, Any] = {}

    def _bind(self, args: Any, kwargs: Any) -> Any:
        names = [field.name for field in dataclasses.fields(Options)]
        options = Options(**{name: kwargs[name] for name in names if name in kwargs})
        bound = self.signature.bind(*args, **{k: v for k, v in kwargs.items() if k not in names})
        bound.apply_defaults()
        described = {
            name: value if is_constexpr(self.signature.parameters[name].annotation) else _describe(name, value)
            for name, value in bound.arguments.items()
        }
        return bound.arguments, described, options

    def compile(self, *args: Any, target: str, **kwargs: Any) -> Artifact:
        _, described, options = self._bind(args, kwargs)
        backend, resolved = registry.by_name(target)
        return backend.compile(trace(self, described, resolved, options)[0], resolved, options)

    def run(self, grid: Any, *args: Any, **kwargs: Any) -> Artifact:
        arguments, described, options = self._bind(args, kwargs)
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        device, name = next(iter(tensors.values())).device if tensors else torch.device("cpu"), chosen_target()
        key = (*described.values(), options, device, name)
        if key not in self._ready:
            backend, target = registry.by_name(name) if name else registry.by_device(device)
            function = trace(self, described, target, options)[0]
            artifact = backend.compile(function, target, options)
            simulate = backend.simulator(function, target, options) if device.type == "cpu" else None
            self._ready[key] = artifact, simulate, simulate or backend.load(artifact, target, device)
        artifact, simulate, launch = self._ready[key]
        grid = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
        values = [arguments[name] for name, d in described.items() if isinstance(d, Parameter)]
        values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
        if simulate:
            storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
            simulate(grid, values, Memory(Buffer(name, s.data_ptr(), s.nbytes()) for name, s in storages.items()))
        else:
            launch(*grid, *values)
        return artifact

    def __getitem__(self, grid: Any) -> Callable[..., Artifact]:
        return partial(self.run, grid)


jit = JITFunction
