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
    OPENMP.value = None


# Kernels call parallel(work, job, threads, 0) through this pointer. Every OpenMP runtime offers GNU's entry point.
OPENMP = ctypes.c_void_p()
if not _was_forked() and (_parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)):
    OPENMP.value = ctypes.cast(_parallel, ctypes.c_void_p).value
os.register_at_fork(after_in_child=_leave_openmp)
