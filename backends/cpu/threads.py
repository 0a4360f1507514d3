"""Runs a launch's work on several threads.

They are PyTorch's own OpenMP threads where possible: these spin for a while after each PyTorch operator, so a second
pool would compete with them for the cores. GNU OpenMP hangs in the child of a fork, so there we use Python's threads.
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Spread = ctypes.CFUNCTYPE(None, _Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags that proc(5) gives as the ninth field of stat


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "tilewright")


@_Spread
def _on_python_threads(work: ctypes._FuncPointer, job: int, threads: int, flags: int) -> None:
    others = [_pool(threads - 1).submit(work, job) for _ in range(threads - 1)]
    try:
        work(job)
    finally:
        # The job is on the caller's stack, so nothing may be left using it.
        for other in others:
            if not other.cancel():
                other.result()


def _was_forked() -> bool:
    """The fork may have come before this module was imported."""
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _leave_openmp() -> None:
    _pool.cache_clear()
    SPREAD.value = ctypes.cast(_on_python_threads, ctypes.c_void_p).value


# Kernels call spread(work, job, threads, 0) through this pointer. Every OpenMP runtime offers GNU's entry point.
SPREAD = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None), ctypes.c_void_p)
if not SPREAD or _was_forked():
    _leave_openmp()
os.register_at_fork(after_in_child=_leave_openmp)
