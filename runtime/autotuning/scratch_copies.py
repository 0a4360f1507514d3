"""Scratch copies for tuning, on which a kernel can run many times without changing its caller's data."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...compiler.analysis.alias import UNKNOWN, AliasAnalysis, written_parameters
from ...compiler.ir import Function, Value
from ...compiler.ir.effects import ACCESSES, CONTROL_FLOW, carried_groups
from ..arrays import is_read_only
from ..launch.compiled import CompiledKernel
from ..launch.overlap import Extent
from ..wrappers import map_tensors, tensors_in


def written_arguments(candidates: Iterable[CompiledKernel]) -> set[str] | None:
    """The parameters that any of these may write through, or None if one writes through a pointer of unknown origin."""
    names: set[str] = set()
    for candidate in candidates:
        written = written_parameters(candidate.function)
        if written is None:
            return None
        names.update(part.partition(".")[0] for part in written)
    return names


def steering_arguments(function: Function) -> set[str] | None:
    """The parameters whose data decides an address, a mask, a branch or an assertion, as a counter or a lock does.
    None if data of unknown origin does. A backward slice from those uses finds them."""
    sources: dict[Value, list[Value]] = {}
    loaded_from: dict[Value, Value] = {}
    pending: list[Value] = []
    for op in function.body.walk():
        if op.name in CONTROL_FLOW:
            pending += op.regions[0].yields if op.name == "while" else op.operands[:1]
            sources |= {target: inflow for inflow, targets in carried_groups(op) for target in targets}
            continue
        yielded = [value for region in op.regions for value in region.yields]
        sources |= dict.fromkeys(op.results, [*op.operands, *yielded])
        if op.name in ACCESSES:
            pending += op.operands[:2]
            loaded_from |= dict.fromkeys(op.results, op.operands[0])
        elif op.name in ("assert", "inline_asm"):
            pending += op.operands
    steering: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in steering:
            steering.add(value)
            pending += sources.get(value, ())
    analysis = AliasAnalysis(function)
    roots = {root for value, pointer in loaded_from.items() if value in steering for root in analysis[pointer]}
    return None if UNKNOWN in roots else {function.parameters[root].name.partition(".")[0] for root in roots}


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class for it only on GPUs. The CPU's allocator and that of pinned memory say it in words."""
    said = isinstance(error, RuntimeError) and re.search("allocate memory|not enough memory|out of memory", str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _figure(path: str, pattern: str) -> int:
    found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    if found is None:
        raise LookupError(pattern)
    return int(found[1])


def free_host_bytes() -> float:
    """Linux grants more memory than it has, and kills the process that then uses it, so we have to ask first."""
    free = float("inf")
    with suppress(OSError, LookupError):
        free = 1024 * _figure("/proc/meminfo", r"^MemAvailable: *(\d+)")
    with suppress(OSError, LookupError):  # a container's own limit
        limit = _figure("/sys/fs/cgroup/memory.max", r"^(\d+)")
        free = min(free, limit - _figure("/sys/fs/cgroup/memory.stat", r"^anon (\d+)"))
    return free


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_extent(tensor: torch.Tensor) -> Extent:
    """Two arrays that start at one address may have storages of different sizes."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _is_pinned(tensor: Any) -> bool:
    """Asking would use the GPU's driver, which fails in a forked child. There no GPU counts as initialised."""
    has_gpu = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    return tensor.is_cpu and has_gpu and tensor.is_pinned()


class ScratchCopies:
    """Protects the whole storage of each argument in `names`, since a pointer may reach all of it.

    Trials get copies, so an interrupted trial or another thread's writes to the same storage can do no harm. Only a
    kernel that finds its addresses elsewhere, in a table, must be tried `in_place`, with the data put back afterwards.
    """

    def __init__(self, arguments: dict[str, Any], names: Collection[str], in_place: bool) -> None:
        self.in_place = in_place
        self._pairs: dict[Extent, tuple[torch.Tensor, torch.Tensor]] = {}  # what trials write, and its source
        for tensor in tensors_in(tuple(arguments[name] for name in names if name in arguments)):
            storage = tensor.untyped_storage()
            if storage.nbytes() and _storage_extent(tensor) not in self._pairs and not is_read_only(tensor):
                original = _bytes_of(storage)
                if original.is_cpu and storage.nbytes() > free_host_bytes():
                    raise MemoryError
                copy = original.clone().pin_memory() if _is_pinned(original) else original.clone()
                self._pairs[_storage_extent(tensor)] = (original, copy) if in_place else (copy, original)

    def stand_in(self, value: Any) -> Any:
        """What a trial gets for an argument. Arguments that overlap still do."""
        return value if self.in_place else map_tensors(self._on_copy, value)

    def protects(self, value: Any) -> bool:
        return any(_storage_extent(tensor) in self._pairs for tensor in tensors_in(value))

    def _on_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        pair = self._pairs.get(_storage_extent(tensor))
        if pair is None:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(pair[0].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def reset(self) -> None:
        for written, source in self._pairs.values():
            written.copy_(source)

    def __enter__(self) -> ScratchCopies:
        return self

    def __exit__(self, *_: object) -> None:
        if self.in_place:
            self.reset()
