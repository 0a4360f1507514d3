"""Turns a recording into a Python function that only allocates and launches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from ...runtime.caching.specialisation import is_current
from ...runtime.launch.arguments import passed, read
from ...runtime.launch.generated import generate
from ...runtime.launch.options import checked_grid
from ...runtime.launch.traces import callee_source
from ...runtime.sizes import cdiv
from ..configurations import dot_precision
from .recording import Launch, Node, Recording

_SCRATCH_ALIGNMENT = 256  # bytes
_PACKAGE = __name__.partition(".")[0]
# What Inductor's code allocates with, on the current device. It skips the dispatcher.
_ALLOCATORS = {kind: getattr(guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda", "xpu")}


class NotRepeatable(Exception):
    pass


@dataclass(frozen=True)
class Body:
    """The text of a function of a0, a1... A shortcut has it in line, to save a frame."""

    arity: int
    statements: Sequence[str]
    names: Mapping[str, Any]

    def function(self, first: str = "") -> Callable[..., Any]:
        header = f"def $function({first}{', '.join(f'a{n}' for n in range(self.arity))}):"
        return generate("replay", [header, *(f" {line}" for line in self.statements)], self.names)


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    on_current_device = _ALLOCATORS[device.type]
    if device.type == "cpu" or torch.get_device_module(device).device_count() == 1:
        return on_current_device
    current, index = torch._C._accelerator_getDeviceIndex, device.index

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if current() == index:
            return on_current_device(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if type(result) is tuple else (result,)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class _Writer:
    """The statements that compute `result` from `arguments`. They call these result0, result1... and a0, a1...,
    and their addresses result0_at and a0_at."""

    def __init__(self, arguments: Sequence[Any], result: Any, recording: Recording) -> None:
        launches = recording.launches
        self.tensors = {f"a{n}": x for n, x in enumerate(arguments) if isinstance(x, Tensor)}
        self.device = next(iter(self.tensors.values())).device
        if not launches or self.device.type not in _ALLOCATORS:
            raise NotRepeatable
        self.names: dict[str, Any] = {"empty": _allocator(self.device)}
        self.conditions: list[str] = []
        multiplies = any("PRECISION" in each.compiled.constants for each in launches)
        if multiplies and any(x.dtype == torch.float32 for x in self.tensors.values()):
            precision = dot_precision(torch.float32)
            self.conditions.append(f"{self.named(dot_precision)}({self.named(torch.float32)}) == {precision!r}")
        self.statements = [
            f"if ({name}_at := {name}.data_ptr()) & 15 != {x.data_ptr() & 15}: return None"
            for name, x in self.tensors.items()
        ]
        for check, given in recording.checks:
            self.statements.append(f"{self.named(check)}({', '.join(self.spelt(x, self.tensors) for x in given)})")
        self.fresh: dict[int, str] = {}  # by the address of a new storage, the expression for it in a replay
        self.unwritten, self.scratch_bytes = set(map(_storage, _as_tuple(result))) - {0}, 0
        for n, tensor in enumerate(_as_tuple(result)):
            self._allocate_result(f"result{n}", tensor)
        calls = [self._launch(recorded) for recorded in launches]
        if self.unwritten:
            raise NotRepeatable
        if self.scratch_bytes:
            self._allocate("scratch", (self.scratch_bytes,), (1,), torch.uint8)
        self.statements += calls

    def named(self, value: Any) -> str:
        """Sizes stay out of the text, so that Python compiles it once for all of them."""
        self.names[name := f"value{len(self.names)}"] = value
        return f"${name}"

    def spelt(self, value: Any, tensors: Mapping[str, Tensor]) -> str:
        """A constant, or the very tensor among these."""
        if not isinstance(value, Tensor):
            return self.named(value)
        found = [name for name, x in tensors.items() if x is value]
        if len(found) != 1:
            raise NotRepeatable
        return found[0]

    def _allocate(self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> None:
        tensor = f"$empty({self.named(tuple(shape))}, {self.named(tuple(strides))}, {self.named(dtype)})"
        self.statements.append(f"{name} = {tensor}; {name}_at = {name}.data_ptr()")

    def _allocate_result(self, name: str, result: Tensor) -> None:
        is_whole = result.storage_offset() == 0 and result.untyped_storage().nbytes() == result.nbytes
        if not is_whole or _storage(result) in {*self.fresh, *map(_storage, self.tensors.values())}:
            raise NotRepeatable
        self._allocate(name, result.shape, result.stride(), result.dtype)
        if result.numel():
            self.fresh[_storage(result)] = f"{name}_at"

    def _address(self, tensor: Tensor, is_written: bool) -> str:
        storage, address = _storage(tensor), tensor.data_ptr()
        owners = [name for name, x in self.tensors.items() if _storage(x) == storage]
        if len(owners) > 1:  # such as the slices of one projection. Only a lone argument is ever sliced further.
            owners = [name for name in owners if self.tensors[name].data_ptr() == address]
        if len(owners) == 1 and not is_written:
            return _plus(f"{owners[0]}_at", address - self.tensors[owners[0]].data_ptr())
        if owners or (storage not in self.fresh and not is_written):
            raise NotRepeatable
        if storage not in self.fresh:
            self.fresh[storage] = f"scratch_at + {self.named(self.scratch_bytes)}"
            self.scratch_bytes += cdiv(tensor.untyped_storage().nbytes(), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if is_written:
            self.unwritten.discard(storage)
        return _plus(self.fresh[storage], address - storage)

    def _launch(self, recorded: Launch) -> str:
        compiled = recorded.compiled
        if compiled.is_simulated_on(self.device) or not all(recorded.grid):
            raise NotRepeatable
        numbers: list[Any] = []  # None for a pointer
        addresses: list[str] = []
        arguments, _ = compiled.kernel.bind(recorded.args, recorded.kwargs)
        for argument, param in zip(arguments.values(), compiled.kernel.params):
            value, kind = read(argument, param)
            for path, part in passed(kind):
                if part[0] == "pointer":
                    tensor = reduce(operator.getitem, path, argument)
                    addresses.append(self._address(tensor, len(numbers) in compiled.build.written))
                    numbers.append(None)
                else:
                    numbers.append(reduce(operator.getitem, path, value))
        for dependency in compiled.dependencies:  # only an epilogue's globals can change
            scope = dependency.namespace.get("__name__", "") if isinstance(dependency.namespace, dict) else ""
            if scope.partition(".")[0] != _PACKAGE:
                self.conditions.append(f"{self.named(is_current)}({self.named(dependency)})")
        grid = checked_grid(recorded.grid, compiled.build.backend.grid_limits(compiled.target))
        launch, given = compiled.loaded_on(self.device), addresses
        if hasattr(launch, "prepare"):
            launch = launch.prepare(grid, numbers)
        else:
            given = [addresses.pop(0) if number is None else self.named(number) for number in (*grid, *numbers)]
        return f"{callee_source(self.named(launch), self.named(compiled.name))}({', '.join(given)})"

    def body(self, arity: int, *statements: str) -> Body:
        """It returns None, having done nothing, if an argument's alignment or a setting has changed."""
        return Body(arity, [*(f"if not {each}: return None" for each in self.conditions), *statements], self.names)


def _as_given(tensor: Tensor, given: Sequence[Tensor]) -> str:
    """A primitive's tensor, in terms of the call's. Autograd must see the very tensor, or a view that it knows."""
    found = [f"a{n}" for n, x in enumerate(given) if x is tensor]
    if not found and tensor._is_view():
        found = [f"a{n}.t()" for n, x in enumerate(given) if x.ndim == 2 and _layout(x.t()) == _layout(tensor)]
    if len(found) != 1:
        raise NotRepeatable
    return found[0]


class _Context:
    """Stands for autograd's `ctx` in a primitive's `save`. Its `vars` are the settings that `save` leaves there."""

    __slots__ = ("__dict__", "materialises_gradients", "saved")

    def __init__(self) -> None:
        self.saved: Sequence[Tensor | None] = ()
        self.materialises_gradients = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialises_gradients = value

    def mark_non_differentiable(self, statistics: Tensor) -> None:
        """A replay does not return them."""


def _bare_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply`, without its provisions for functorch. In every call, autograd's C++ looks several attributes up
    by strings that Python's cache of lookups never holds. So it gets a class that has them all, and inherits none."""
    base = torch._C._FunctionBase
    inherited = {*dir(base), "__dict__", "__weakref__"}
    members = {name: getattr(function, name) for name in dir(function) if name not in inherited}
    return type(function.__name__, (base,), members).apply  # type: ignore[attr-defined]


def _write_node(node: Node, arity: int, writer: _Writer) -> Callable[..., Tensor]:
    """The `apply` of a node for this call alone. Autograd's time goes by arguments and results, so it takes the first
    `arity` and returns one. It saves what the primitive's own does, since a checkpoint may run one for the other."""
    context, outputs = _Context(), _as_tuple(node.outputs)
    if node.save:
        node.save(context, node.arguments, node.outputs)
    tensors = writer.tensors | {f"result{n}": x for n, x in enumerate(outputs)}
    saves = [f"ctx.to_save = ({''.join(f'{writer.spelt(x, tensors)}, ' for x in context.saved)})"]
    if not context.materialises_gradients:
        saves.append("ctx.materialize_grads = False")
    forward = Body(arity, [*writer.statements, *saves, "return result0"], writer.names).function(first="ctx, ")
    gradients, undefined = node.backward, [None] * (len(outputs) - 1)

    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        return gradients(ctx, upstream, *undefined)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(node.name, (torch.autograd.Function,), methods)
    for name, setting in vars(context).items():
        setattr(function._backward_cls, name, setting)
    return _bare_apply(function)


def write_replay(recording: Recording, tensors: Sequence[Tensor], result: Any) -> Body:
    """A function of `tensors`."""
    if not any(x.requires_grad for x in _as_tuple(result)):
        writer = _Writer(tensors, result, recording)
        returned = "".join(f"result{n}, " for n in range(len(result))) if type(result) is tuple else "result0"
        return writer.body(len(tensors), *writer.statements, f"return {returned}")
    if len(recording.nodes) != 1 or result is not _as_tuple(recording.nodes[0].outputs)[0]:
        raise NotRepeatable
    node = recording.nodes[0]
    writer = _Writer(node.arguments, node.outputs, recording)
    # An optional tensor keeps its place, because a backward pass reads `needs_input_grad` by position.
    leading = list(itertools.takewhile(lambda x: x is None or isinstance(x, Tensor), node.arguments))
    if any(isinstance(x, Tensor) for x in node.arguments[len(leading) :]):
        raise NotRepeatable
    arguments = ", ".join("None" if x is None else _as_given(x, tensors) for x in leading)
    applied = f"{writer.named(_write_node(node, len(leading), writer))}({arguments})"
    return writer.body(len(tensors), f"return {applied}")
