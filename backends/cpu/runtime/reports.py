"""The Python side of `print` and `assert`, which a running kernel calls back into."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...interface import Launch
from ...reports import Site, report


class Reporter:
    """Serves one kernel. `callback` is the C function that its code calls."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.errors: dict[int, BaseException] = {}  # by the thread that launched
        self.callback = ctypes.CFUNCTYPE(None, ctypes.c_ulong, ctypes.c_int64, ctypes.c_void_p)(self._receive)

    def _receive(self, launcher: int, site: int, words: int) -> None:
        try:
            if launcher not in self.errors:
                report(self.sites[site], words)
        except BaseException as error:  # it cannot pass through the kernel's frames
            self.errors.setdefault(launcher, error)

    def checked(self, launch: Launch) -> Callable[..., None]:
        def launch_and_check(*arguments: Any) -> None:
            launch(*arguments)
            if error := self.errors.pop(threading.get_ident(), None):
                raise error

        return launch_and_check
