"""The Python side of `print` and `assert`, which a running kernel calls back into."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ...compiler.evaluate.interpreter import print_line
from ...compiler.ir import ExecutionError, Location, Op, Value
from ...compiler.ir.numbers import storage
from ...compiler.ir.types import DType, PointerType, int8
from ..interface import Launch

Site = dict[str, Any]


def describe(op: Op) -> Site:
    """What reporting needs to know of an operation, in a form that the cache can keep."""
    return {
        "name": op.name,
        "attrs": op.attrs,
        "rank": len(op.operands[0].shape) if op.operands else 0,
        "dtypes": [None if value.dtype.is_ptr() else value.dtype.name for value in op.operands],
        "location": op.location and asdict(op.location),
    }


def _location(fields: dict[str, Any] | None) -> Location | None:
    return Location(**{**fields, "caller": _location(fields["caller"])}) if fields else None


class Reporter:
    """Serves one kernel. `callback` is the C function that its code calls."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.errors: dict[int, BaseException] = {}  # by the thread that launched
        self.callback = ctypes.CFUNCTYPE(None, ctypes.c_ulong, ctypes.c_int64, ctypes.c_void_p)(self._receive)

    def _receive(self, launcher: int, site: int, words: int) -> None:
        try:
            if launcher not in self.errors:
                self._report(self.sites[site], words)
        except BaseException as error:  # it cannot pass through the kernel's frames
            self.errors.setdefault(launcher, error)

    def _report(self, site: Site, words: int) -> None:
        def read(word: int, dtype: Any) -> Any:
            return np.frombuffer(ctypes.string_at(words + 8 * word, 8), dtype)[0]

        x, y, z = (int(read(word, "i4")) for word in range(3))
        if site["name"] == "assert":
            message = f"assertion failed in program {(x, y, z)}: {site['attrs']['message']}"
            raise ExecutionError(message, _location(site["location"]))
        index = [int(read(3 + axis, "i8")) for axis in range(site["rank"])]
        operands = [Value(DType(name) if name else PointerType(int8)) for name in site["dtypes"]]
        elements = [read(3 + len(index) + n, storage(value.dtype)) for n, value in enumerate(operands)]
        print_line(Op("print", operands, site["attrs"]), (x, y, z), index, elements)

    def checked(self, launch: Launch) -> Callable[..., None]:
        def launch_and_check(*arguments: Any) -> None:
            launch(*arguments)
            if error := self.errors.pop(threading.get_ident(), None):
                raise error

        return launch_and_check
