"""Lets a kernel be run many times without changing its caller's data."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch

from ..compiler.analysis.roots import written_parameters
from .compiled import CompiledKernel
from .wrappers import map_tensors, tensors_in


def written_arguments(candidates: Iterable[CompiledKernel]) -> set[str] | None:
    """The parameters that any of these may write through, or None if one writes through a pointer of unknown origin."""
    names: set[str] = set()
    for candidate in candidates:
        written = written_parameters(candidate.function)
        if written is None:
            return None
        names.update(part.partition(".")[0] for part in written)
    return names


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Rehearsal:
    """Protects the whole storage of each argument in `names`, since a pointer may reach all of it.

    Trials get copies, so an interrupted trial or another thread's writes to the same storage can do no harm. Only a
    kernel that finds its addresses elsewhere, in a table, must be tried `in_place`, with the data put back afterwards.
    """

    def __init__(self, arguments: dict[str, Any], names: Collection[str], in_place: bool) -> None:
        self.in_place = in_place
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by address: what trials write, and its source
        for tensor in tensors_in(tuple(arguments[name] for name in names if name in arguments)):
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.data_ptr() not in self._pairs:
                original = _bytes_of(storage)
                copy = original.clone().pin_memory() if original.is_cpu and original.is_pinned() else original.clone()
                self._pairs[storage.data_ptr()] = (original, copy) if in_place else (copy, original)

    def stand_in(self, value: Any) -> Any:
        """What a trial gets for an argument. Arguments that overlap still do."""
        return value if self.in_place else map_tensors(self._on_copy, value)

    def _on_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        pair = self._pairs.get(tensor.untyped_storage().data_ptr())
        if pair is None:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(pair[0].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def reset(self) -> None:
        for written, source in self._pairs.values():
            written.copy_(source)

    def __enter__(self) -> Rehearsal:
        return self

    def __exit__(self, *_: object) -> None:
        if self.in_place:
            self.reset()
