"""Judges cases in another process, so that a crash or a hang costs one case and not the sweep."""

import gc
import math
import multiprocessing
import os
import tempfile
import time
from dataclasses import replace

from .compare import Verdict, judge, run

_CASES_PER_PROCESS = 2000  # compiled kernels are never unloaded
_OBJECTS_PER_COLLECTION = 200_000  # with Python's 700, collecting takes a seventh of the time


class OutOfTime(Exception):
    """The sweep's deadline came before the verdict."""


def collect_rarely():
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _serve(connection, binary, prepare, cache):
    os.environ.update(TILEWRIGHT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    if prepare:
        prepare()
    collect_rarely()
    known = None, None
    while True:
        case, target = connection.recv()
        try:
            plain = replace(case, options={})
            known = known if known[0] == plain else (plain, run(plain, "interpreter", binary=False))
        except Exception as error:
            connection.send(Verdict("error", f"on the interpreter, {type(error).__name__}: {error}"))
        else:
            connection.send(judge(case, target, known[1], binary=binary))


class Worker:
    """Each of its processes first calls `prepare`, and has a cache of its own."""

    def __init__(self, timeout, binary=True, deadline=math.inf, prepare=None):
        self.timeout, self.binary, self.deadline, self.prepare = timeout, binary, deadline, prepare
        self.process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.cache, self.served = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), 0
        arguments = theirs, self.binary, self.prepare, self.cache.name
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def judge(self, case, target):
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        if self.process is None:
            self._start()
        try:
            self.connection.send((case, target))
            answered = self.connection.poll(min(self.timeout, left))
            if not answered and left < self.timeout:
                self.close()
                raise OutOfTime
            verdict = self.connection.recv() if answered else Verdict("crash", f"no answer in {self.timeout} s")
        except (EOFError, ConnectionError):
            self.process.join()
            verdict = Verdict("crash", f"the process ended with status {self.process.exitcode}")
        self.served += 1
        poisoned = "CUDA" in verdict.detail  # after a fault, a CUDA context fails every later call
        if verdict.kind == "crash" or poisoned or self.served == _CASES_PER_PROCESS:
            self.close()
        return verdict

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.cache.cleanup()
            self.process = None
