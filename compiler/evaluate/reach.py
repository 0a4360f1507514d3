"""Which addresses the pointers that come from one argument may reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..ir.numbers import Array
from .memory import Buffer
from .views import View


@dataclass(frozen=True)
class Argument:
    """A tensor that a kernel was given, and the addresses that its pointer may reach."""

    name: str
    tensor: View
    storage: View
    own: tuple[View, ...]
    spare: View  # more of its storage, which it may reach as well,
    strangers: tuple[View, ...]  # except where these other arguments lie

    @staticmethod
    def of(name: str, buffer: Buffer, everyone: Sequence[Buffer], check_views: bool) -> Argument:
        tensor, start = buffer.tensor, buffer.tensor.address
        storage = View(buffer.address, (buffer.size,), (1,), 1)
        if not check_views:
            return Argument(name, tensor, storage, (storage,), storage, ())
        # The parts of a tuple that start at one address cannot be told apart.
        own = tuple(b.tensor for b in everyone if (b.name, b.tensor.address) == (buffer.name, start))
        # PyTorch has no negative strides, so a kernel that walks backwards is given a view that starts further on.
        spare = storage if tensor.span == tensor.itemsize else View(buffer.address, (start - buffer.address,), (1,), 1)
        others = (b.tensor for b in everyone)
        strangers = tuple(view for view in others if not 0 <= start - view.address < view.span)
        return Argument(name, tensor, storage, own, spare, strangers)

    def reaches(self, addresses: Array, size: int) -> Array:
        inside = reduce(np.logical_or, (view.holds(addresses, size) for view in self.own))
        if inside.all():
            return inside
        free = (~view.holds(addresses, 1) for view in self.strangers)
        return inside | reduce(np.logical_and, free, self.spare.holds(addresses, size))

    def element(self, address: int) -> str:
        index, rest = divmod((address - self.tensor.address + 2**63) % 2**64 - 2**63, self.tensor.itemsize)
        return f"element {index}{f' (plus {rest} bytes)' * bool(rest)} of `{self.name}`"
