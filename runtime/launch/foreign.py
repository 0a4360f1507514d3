"""A launch on other libraries' arrays: it is the launch on tensors over their memory, in order with their streams."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..arrays import export_of, is_array, is_read_only
from ..wrappers import leaves, tensors_in, with_tensors
from .arguments import KernelParam, Kind, passed
from .overlap import tensor_at


def has_arrays(arguments: Mapping[str, Any], params: Sequence[KernelParam]) -> bool:
    return any(is_array(leaf) for p in params if not p.is_constexpr for leaf in leaves(arguments.get(p.name)))


def as_tensors(arguments: Mapping[str, Any], params: Sequence[KernelParam]) -> dict[str, Any]:
    converted = dict(arguments)
    for name in (p.name for p in params if not p.is_constexpr and p.name in arguments):
        try:
            converted[name] = with_tensors(arguments[name])
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"argument `{name}`: {error}") from None
    return converted


def refuse_writes_to_read_only(
    arguments: Mapping[str, Any], params: Sequence[KernelParam], kinds: Sequence[Kind], written: frozenset[int]
) -> None:
    places = [(param, path, part) for param, kind in zip(params, kinds) for path, part in passed(kind)]
    for param, path, part in (places[place] for place in sorted(written)):
        if part[0] != "pointer" or param.is_const:
            continue
        if any(map(is_read_only, tensors_in(tensor_at(arguments[param.name], path)))):
            raise ValueError(
                f"argument `{param.name}`: this array is read-only, but the kernel may write to it. Pass a writable "
                "array, or annotate the parameter with tl.const if it is only read"
            )


def _stream(number: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(number, device) if number > 1 else torch.cuda.default_stream(device)


@contextmanager
def in_stream_order(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Work that is queued inside comes after all that the arrays' libraries have queued, and before all that they will.

    It goes on the arrays' own stream if they all name one, and otherwise on PyTorch's, with events between that and the
    others. A library that names no stream cannot be made to wait, and might reuse the memory, so the host waits.
    """
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    exports = [export for export in map(export_of, on_gpu) if export]
    if not exports:
        yield
        return
    named = [_stream(export.stream, export.device) for export in exports if export.stream is not None]
    ours = named[0] if len(named) == len(on_gpu) else torch.cuda.current_stream(exports[0].device)
    others = {stream.cuda_stream: stream for stream in named if stream.cuda_stream != ours.cuda_stream}.values()
    for stream in others:
        ours.wait_stream(stream)
    with torch.cuda.stream(ours):
        try:
            yield
        finally:
            for stream in others:
                stream.wait_stream(ours)
            if len(named) < len(exports) and not torch.cuda.is_current_stream_capturing():
                ours.synchronize()
