"""Compiles several kernels at once. llvmlite holds a global lock, so that takes processes.

They are forked: a child then already has the traced kernels, imports nothing again, and never runs the user's script.
A child only compiles, and is only a speed-up: whatever it does not deliver is compiled here when it is needed.
On Windows, which cannot fork, that is everything.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from ..build import COMPILING, Build

MAX_WORKERS = 16
# A child that is silent for this long is taken to be stuck on a lock that another thread held at the fork.
PATIENCE_SECONDS = 60


def _worker_count() -> int:
    if limit := os.environ.get("TILEWRIGHT_COMPILE_WORKERS"):
        return int(limit)
    return min(MAX_WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _serve(builds: Sequence[Build], parent: Connection) -> NoReturn:
    try:
        gc.disable()  # a collection could free the parent's GPU tensors, and a child may not touch the driver
        for build in builds:
            try:
                content = build.compile()
            except Exception:
                content = b""  # the parent meets the same error, with a traceback
            parent.send_bytes(content)
    finally:
        os._exit(0)


def _start(builds: Sequence[Build]) -> tuple[Connection, int]:
    with COMPILING, warnings.catch_warnings():  # one fork at a time, or a child would inherit another's pipe
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads: see PATIENCE_SECONDS
        receiver, sender = Pipe(duplex=False)
        pid = os.fork()
        if pid == 0:
            receiver.close()
            _serve(builds, sender)
        sender.close()
    return receiver, pid


def compile_in_parallel(builds: Sequence[Build], on_progress: Callable[[int, int], None]) -> None:
    missing = list({build.key: build for build in builds if not build.is_done()}.values())
    count, done = min(_worker_count(), len(missing)), 0
    if count < 2 or not hasattr(os, "fork"):
        return
    owed: dict[Connection, list[Build]] = {}
    children: list[tuple[Connection, int]] = []
    try:
        with contextlib.suppress(OSError, RuntimeError):  # no memory, no more processes, or a library forbids it now
            for first in range(count):
                children.append(_start(missing[first::count]))
                owed[children[-1][0]] = missing[first::count]
        while owed and (ready := wait(list(owed), PATIENCE_SECONDS)):
            for pipe in [pipe for pipe in owed if pipe in ready]:
                try:
                    content = pipe.recv_bytes()
                except (EOFError, OSError):
                    del owed[pipe]
                    continue
                build, done = owed[pipe].pop(0), done + 1
                if content:
                    build.finish(content)
                if not owed[pipe]:
                    del owed[pipe]
                on_progress(done, len(missing))
    finally:
        for pipe, pid in children:
            with pipe, contextlib.suppress(ChildProcessError, ProcessLookupError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
