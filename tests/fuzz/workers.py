"""Judges cases in another process, so that a crash or a hang costs one case and not the sweep."""

import multiprocessing
from dataclasses import replace

from .compare import Verdict, judge, run

_CASES_PER_PROCESS = 500  # compiled kernels are never unloaded


def _serve(connection, binary):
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
    def __init__(self, timeout, binary=True):
        self.timeout, self.binary, self.process = timeout, binary, None

    def judge(self, case, target):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process, self.served = context.Process(target=_serve, args=(theirs, self.binary), daemon=True), 0
            self.process.start()
            theirs.close()
        try:
            self.connection.send((case, target))
            answered = self.connection.poll(self.timeout)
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
            self.process = None
