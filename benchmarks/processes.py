"""Forked processes, so that a crash, a hang or a poisoned CUDA context costs one result and not the run."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from typing import Any


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


class Child:
    """Runs `function(send, *args)`. The parent must not have used CUDA, which does not survive a fork."""

    def __init__(self, function: Callable[..., None], *args: Any, patience: float) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=function, args=(theirs.send, *args))
        self.process.start()
        theirs.close()
        self.patience, self.heard = patience, time.monotonic()

    def has_news(self) -> bool:
        return self.pipe.poll() or time.monotonic() > self.heard + self.patience

    def receive(self) -> Any:
        if not self.pipe.poll(max(0, self.heard + self.patience - time.monotonic())):
            raise ChildProcessError(f"no answer in {self.patience:g} s")
        self.heard = time.monotonic()
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join(5)
            raise ChildProcessError(f"the process ended with status {self.process.exitcode}") from None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
