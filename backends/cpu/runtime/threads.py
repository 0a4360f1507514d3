"""Finds PyTorch's OpenMP runtime, on whose threads launches run.

Those threads spin for a while after each PyTorch operator, so a second pool would compete with them for the cores.
GNU OpenMP hangs in the child of a fork, so there, and where PyTorch has none, a launch starts threads of its own.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import torch

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags that proc(5) gives as the ninth field of stat

# Kernels call these through the pointers in OPENMP. Every runtime offers GNU's way to start a team, except on Windows,
# where the first pointer is to Intel's and LLVM's own.
OPENMP_NAMES = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
OPENMP = (ctypes.c_void_p * len(OPENMP_NAMES))()


def _was_forked() -> bool:
    """The fork may have come before this module was imported. LLVM's runtime, which macOS uses, survives one."""
    stat = Path("/proc/self/stat")
    return sys.platform == "linux" and stat.exists() and bool(_process_flags(stat) & _FORKED_WITHOUT_EXEC)


def _process_flags(stat: Path) -> int:
    return int(stat.read_bytes().rpartition(b")")[2].split()[6])


def _openmp_functions() -> list[Any]:
    """None for each that is missing."""
    if sys.platform != "win32":  # a search of a library goes on to those that it needs
        return [getattr(ctypes.CDLL(torch._C.__file__), name, None) for name in OPENMP_NAMES]
    loaded = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.windll.kernel32))
    handle = loaded("libiomp5md.dll")
    library = ctypes.CDLL("libiomp5md.dll", handle=handle) if handle else None
    return [library and library[name] for name in ("__kmpc_fork_call", *OPENMP_NAMES[1:])]


def _leave_openmp() -> None:
    OPENMP[:] = [None] * len(OPENMP)


_functions = _openmp_functions()
if not _was_forked() and all(_functions):
    OPENMP[:] = [ctypes.cast(function, ctypes.c_void_p) for function in _functions]
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_leave_openmp)
