"""Tells the user, on stderr, how far a long search of an autotuner has come."""

from __future__ import annotations

import sys
import time

from ..config import Config

QUIET_SECONDS = 2.0  # a search that ends sooner shows no progress


class Progress:
    """Reports in one line on a terminal, and otherwise in a line now and then."""

    def __init__(self, name: str, verbose: bool) -> None:
        self.name, self.verbose, self.shown = name, verbose, False
        self.start = self.last = time.perf_counter()

    def step(self, doing: str, done: int, total: int) -> None:
        pause = 0.1 if self.shown and sys.stderr.isatty() else QUIET_SECONDS
        if self.verbose or time.perf_counter() - self.last > pause:
            self._show(f"{doing} {done}/{total}", "" if sys.stderr.isatty() else "\n")

    def finish(self, best: Config) -> None:
        if self.verbose or self.shown:
            self._show(f"chose {best} in {time.perf_counter() - self.start:.1f} s", "\n")

    def _show(self, text: str, end: str) -> None:
        self.shown, self.last = True, time.perf_counter()
        erase = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(f"{erase}tilewright: autotuning {self.name}: {text}", end=end, file=sys.stderr, flush=True)
