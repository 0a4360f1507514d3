"""Finds two elements of one store that write different values to one address. A GPU keeps either of them."""

from __future__ import annotations

import numpy as np

from ..ir.numbers import Array, decode
from ..ir.types import DType, Type


def colliding_elements(pointer: Array, mask: Array, value: Array, dtype: Type) -> tuple[int, int] | None:
    """Their positions in the flattened tile: the first element that differs from an earlier one at its address, after
    that earlier one. Values are compared as numbers, so the two zeros are equal, and here so are any two NaNs."""
    live = np.flatnonzero(mask)
    addresses = np.ravel(pointer)[live]
    if (addresses[1:] > addresses[:-1]).all():
        return None
    order = np.argsort(addresses, kind="stable")
    repeats = np.flatnonzero(np.diff(addresses[order]) == 0)
    earlier, later = live[order[repeats]], live[order[repeats + 1]]
    numbers = decode(np.ravel(value), dtype) if isinstance(dtype, DType) else np.ravel(value)
    first, second = numbers[earlier], numbers[later]
    differ = np.flatnonzero((first != second) & ((first == first) | (second == second)))
    if not differ.size:
        return None
    pair = differ[np.argmin(later[differ])]
    return int(earlier[pair]), int(later[pair])
