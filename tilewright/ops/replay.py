"""Repeats a call's allocations and launches, without the Python that decided them.

Checking arguments and choosing tiles takes several times as long as launching. All of it follows from the tensors'
shapes, strides, dtypes, devices and alignments, and from the other arguments' values. So once calls that agree in these
have recurred, one is recorded, and later ones run a generated function that only allocates and launches.

That assumes that kernels do all of a call's work, into new tensors. A recording is refused if a kernel reads memory
that is neither an argument nor written by an earlier kernel, which is how a copy by PyTorch shows. Other work on the
host must call `refuse`.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..runtime.caching.specialisation import is_current
from ..runtime.hooks import HOOKS
from ..runtime.jit import JITFunction
from ..runtime.launch.arguments import PLAIN_TENSORS, passed, read
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.generated import TARGET_KEY, generate
from ..runtime.launch.options import checked_grid
from .configurations import dot_precision

CALLS_BEFORE_RECORDING = 2  # a recording costs about as much as ten calls
_MOST_KEYS = 4096  # for one function
_SCRATCH_ALIGNMENT = 256  # bytes
_VALUES = frozenset({int, bool, str, type(None), torch.dtype, JITFunction})
_PACKAGE = __name__.partition(".")[0]

_chosen_settings = generate("settings", [f"def $function(): return {TARGET_KEY}"], {})


class _NotRepeatable(Exception):
    pass


@dataclass(frozen=True)
class _Launch:
    compiled: CompiledKernel
    grid: tuple[int, ...]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class _Thread(threading.local):
    recording: list[_Launch | None] | None = None  # None in the list is a refusal


_THREAD = _Thread()


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, as the operators must spell it."""
    compiled = kernel[grid](*args, **kwargs)
    if _THREAD.recording is not None:
        _THREAD.recording.append(_Launch(compiled, grid, args, kwargs))


def refuse() -> None:
    """The call that is running does work that a replay would leave out."""
    if _THREAD.recording is not None:
        _THREAD.recording.append(None)


def _describe(arguments: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg()
            key.append(x.requires_grad and is_grad_enabled())
            tensors.append(x)
        elif kind in _VALUES:
            key += kind, x
        elif kind is float:
            key += kind, x or repr(x)  # -0.0 equals 0.0
        elif kind is tuple or kind is list or kind is torch.Size:
            key += kind, len(x)
            _describe(x, key, tensors)
        else:
            raise _NotRepeatable


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Writer:
    """Writes `replay(*tensors)` for one recording. It returns None, having done nothing, if that has gone stale."""

    def __init__(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.tensors, self.device = tensors, tensors[0].device
        self.names: dict[str, Any] = {"empty": torch.empty_strided, "device": self.device, "byte": torch.uint8}
        self.guards: list[str] = []
        self.allocations = [f"x{n}_at = x{n}.data_ptr()" for n in range(len(tensors))]
        self.launches: list[str] = []
        self.fresh: dict[int, str] = {}  # by the address of a new storage, the expression for it in a replay
        self.unwritten, self.scratch_bytes = set(map(_storage, results)), 0
        if any(x.dtype == torch.float32 for x in tensors):
            self.guards.append(f"{self._named(dot_precision)}({self._named(torch.float32)}) == ")
            self.guards[-1] += repr(dot_precision(torch.float32))
        for n, result in enumerate(results):
            self._allocate(f"result{n}", result)

    def _named(self, value: Any) -> str:
        self.names[name := f"value{len(self.names)}"] = value
        return f"${name}"

    def _allocate(self, name: str, result: Tensor) -> None:
        is_whole = result.storage_offset() == 0 and result.untyped_storage().nbytes() == result.nbytes
        if result.requires_grad or not is_whole or _storage(result) in {*self.fresh, *map(_storage, self.tensors)}:
            raise _NotRepeatable
        layout = f"{tuple(result.shape)}, {result.stride()}, dtype={self._named(result.dtype)}"
        self.allocations.append(f"{name} = $empty({layout}, device=$device); {name}_at = {name}.data_ptr()")
        if result.numel():
            self.fresh[_storage(result)] = f"{name}_at"

    def _address(self, tensor: Tensor, is_written: bool) -> str:
        storage, address = _storage(tensor), tensor.data_ptr()
        owners = [n for n, x in enumerate(self.tensors) if _storage(x) == storage]
        if len(owners) > 1:  # such as the slices of one projection, which no operator slices further
            owners = [n for n in owners if self.tensors[n].data_ptr() == address]
        if len(owners) == 1 and not is_written:
            return f"x{owners[0]}_at + {address - self.tensors[owners[0]].data_ptr()}"
        if owners or (storage not in self.fresh and not is_written):
            raise _NotRepeatable
        if storage not in self.fresh:
            self.fresh[storage] = f"scratch_at + {self.scratch_bytes}"
            self.scratch_bytes += -(-tensor.untyped_storage().nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if is_written:
            self.unwritten.discard(storage)
        return f"{self.fresh[storage]} + {address - storage}"

    def add(self, recorded: _Launch | None) -> None:
        if recorded is None or recorded.compiled.is_simulated_on(self.device) or not all(recorded.grid):
            raise _NotRepeatable
        compiled, numbers = recorded.compiled, list[str]()
        arguments, _ = compiled.kernel.bind(recorded.args, recorded.kwargs)
        for argument, param in zip(arguments.values(), compiled.kernel.params):
            value, kind = read(argument, param)
            for path, part in passed(kind):
                if part[0] == "pointer":
                    tensor = reduce(operator.getitem, path, argument)
                    numbers.append(self._address(tensor, len(numbers) in compiled.build.written))
                else:
                    numbers.append(self._named(reduce(operator.getitem, path, value)))
        for dependency in compiled.dependencies:  # only an epilogue's globals can change
            scope = dependency.namespace.get("__name__", "") if isinstance(dependency.namespace, dict) else ""
            if scope.partition(".")[0] != _PACKAGE:
                self.guards.append(f"{self._named(is_current)}({self._named(dependency)})")
        grid = checked_grid(recorded.grid, compiled.build.backend.grid_limits(compiled.target))
        loaded = self._named(compiled.loaded_on(self.device))
        self.launches.append(f"{loaded}({', '.join([*map(str, grid), *numbers])})")

    def function(self, returned: str) -> Callable[..., Any]:
        if self.unwritten - {0} or not self.launches:
            raise _NotRepeatable
        if self.scratch_bytes:
            scratch = f"$empty(({self.scratch_bytes},), (1,), dtype=$byte, device=$device)"
            self.allocations.append(f"scratch = {scratch}; scratch_at = scratch.data_ptr()")
        guards = [f"if not {guard}: return None" for guard in self.guards]
        body = [*guards, *self.allocations, *self.launches, f"return {returned}"]
        header = f"def $function({', '.join(f'x{n}' for n in range(len(self.tensors)))}):"
        return generate("replay", [header, *(f" {line}" for line in body)], self.names)


def _never(*tensors: Tensor) -> None:
    return None


def _replay_of(recording: Sequence[_Launch | None], tensors: Sequence[Tensor], result: Any) -> Callable[..., Any]:
    results = result if type(result) is tuple else (result,)
    try:
        writer = _Writer(tensors, results)
        for recorded in recording:
            writer.add(recorded)
        return writer.function("".join(f"result{n}, " for n in range(len(results))) if result is results else "result0")
    except _NotRepeatable:
        return _never


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `call(args, kwargs)`. Its caller sees to it that autograd and PyTorch's modes need not see the call."""
    replays: dict[tuple[Any, ...], Callable[..., Any]] = {}
    counts: dict[tuple[Any, ...], int] = {}

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if HOOKS or _THREAD.recording is not None:
            return function(*args, **kwargs)
        parts: list[Any] = [_chosen_settings(), *kwargs]
        tensors: list[Tensor] = []
        try:
            _describe((*args, *kwargs.values()) if kwargs else args, parts, tensors)
        except (_NotRepeatable, RuntimeError):  # the second from a sparse or nested tensor
            tensors.clear()
        if not tensors:
            return function(*args, **kwargs)
        if replay := replays.get(key := tuple(parts)):
            if (result := replay(*tensors)) is not None:
                return result
            if replay is not _never:
                replays.pop(key, None)
            return function(*args, **kwargs)
        if len(counts) >= _MOST_KEYS:
            counts.clear()
            replays.clear()
        counts[key] = count = counts.get(key, 0) + 1
        if count <= CALLS_BEFORE_RECORDING:
            return function(*args, **kwargs)
        _THREAD.recording = recording = list[_Launch | None]()
        try:
            result = function(*args, **kwargs)
        finally:
            _THREAD.recording = None
        replays[key], counts[key] = _replay_of(recording, tensors, result), 0
        return result

    return call
