"""Finds PyTorch's OpenMP runtime, on whose threads launches run.

Those threads spin for a while after each PyTorch operator, so a second pool would compete with them for the cores.
GNU OpenMP hangs in the child of a fork, so there, and where PyTorch has none, a launch starts threads of its own.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags that proc(5) gives as the ninth field of stat


def _was_forked() -> bool:
    """The fork may have come before this module was imported."""
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _leave_openmp() -> None:
    OPENMP[:] = [None] * len(OPENMP)


# Kernels call these through the pointers in OPENMP. Every OpenMP runtime offers GNU's entry point.
OPENMP_NAMES = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
OPENMP = (ctypes.c_void_p * len(OPENMP_NAMES))()
_functions = [getattr(ctypes.CDLL(torch._C.__file__), name, None) for name in OPENMP_NAMES]
if not _was_forked() and all(_functions):
    OPENMP[:] = [ctypes.cast(function, ctypes.c_void_p) for function in filter(None, _functions)]
os.register_at_fork(after_in_child=_leave_openmp)
