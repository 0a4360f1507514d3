"""Runs checks in a child process, which is replaced when it crashes, hangs, or may have left its device unusable."""

from __future__ import annotations

import itertools
import json
import queue
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MARK = "tilewright reply: "  # before each line of JSON, since drivers and libraries print too
_LEAST_SECONDS_TO_START = 120  # importing PyTorch from a network's disk is slow
_SECONDS_TO_END = 10  # a process that is stuck in a driver may outlive being killed


class CannotTest(Exception):
    """No check can run. The message says why."""


class _NoReply(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    target: str
    device: str
    is_simulated: bool
    software: str
    checks: list[str]


@dataclass
class Outcome:
    problem: str = ""  # its sizes and type
    failure: str | None = None
    milliseconds: float | None = None
    pytorch_milliseconds: float | None = None


def _forward(lines: Iterable[str], replies: queue.Queue[dict[str, Any] | str]) -> None:
    """Each reply, and at the end the last other line, which may say why the process ended."""
    last_words = ""
    for line in lines:
        if line.startswith(MARK):
            replies.put(json.loads(line.removeprefix(MARK)))
            last_words = ""
        elif line.strip():
            last_words = line.strip()
    replies.put(last_words)


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], time_limit: float) -> None:
        self._command, self._environment, self._time_limit = command, environment, time_limit
        self._seeds = itertools.count()  # or memory that a kernel fails to write might hold an earlier, right answer
        self.machine = self._start()

    def _start(self) -> Machine:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(self._command, env=self._environment, text=True, errors="replace", **pipes)
        self._replies: queue.Queue[dict[str, Any] | str] = queue.Queue()
        self._is_running = True
        threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
        try:
            return Machine(**self._reply(max(self._time_limit, _LEAST_SECONDS_TO_START)))
        except _NoReply as error:
            raise CannotTest(f"the child process did not start: {error}") from None

    def _reply(self, seconds: float) -> dict[str, Any]:
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            self.stop()
            raise _NoReply(f"it did not finish in {seconds:g} s") from None
        if isinstance(reply, str):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
            self.stop()
            raise _NoReply(f"the process ended with status {self._process.returncode}" + f": {reply}" * bool(reply))
        if "refusal" in reply:
            self.stop()
            raise CannotTest(reply["refusal"])
        return reply

    def run(self, check: str, disabled: Sequence[str]) -> Outcome:
        if not self._is_running:
            self._start()
        assert self._process.stdin
        with suppress(OSError):  # it has ended, which `_reply` reports
            request = {"check": check, "disabled": disabled, "seed": next(self._seeds)}
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            outcome = Outcome(**self._reply(self._time_limit))
        except _NoReply as error:
            return Outcome(failure=str(error))
        if outcome.failure and not self.machine.is_simulated:  # the kernel may have written anywhere
            self.stop()
        return outcome

    def stop(self) -> None:
        self._is_running = False
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
