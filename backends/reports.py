"""The host's side of `print` and `assert`, for kernels that hand it their values in 64-bit words."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..compiler.evaluate.interpreter import print_line
from ..compiler.ir import ExecutionError, Location, Op, Value
from ..compiler.ir.numbers import storage
from ..compiler.ir.types import DType, PointerType, int8

Site = dict[str, Any]


def describe(op: Op, rank: int, values: Sequence[Value]) -> Site:
    """What reporting needs to know of an operation, in a form that the cache can keep."""
    return {
        "name": op.name,
        "attrs": op.attrs,
        "rank": rank,
        "dtypes": [None if value.dtype.is_ptr() else value.dtype.name for value in values],
        "location": op.location and asdict(op.location),
    }


def report(site: Site, words: int) -> None:
    """Print a line, or raise a failed assertion. At the address `words` are the program, the index and the values."""

    def read(word: int, dtype: Any) -> Any:
        return np.frombuffer(ctypes.string_at(words + 8 * word, 8), dtype)[0]

    x, y, z = (int(read(word, "i4")) for word in range(3))
    if site["name"] == "assert":
        message = f"assertion failed in program {(x, y, z)}: {site['attrs']['message']}"
        raise ExecutionError(message, Location.from_dict(site["location"]))
    index = [int(read(3 + axis, "i8")) for axis in range(site["rank"])]
    operands = [Value(DType(name) if name else PointerType(int8)) for name in site["dtypes"]]
    elements = [read(3 + len(index) + n, storage(value.dtype)) for n, value in enumerate(operands)]
    print_line(Op("print", operands, site["attrs"]), (x, y, z), index, elements)
