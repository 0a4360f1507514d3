"""Training steps under `backend="tilewright"` and the default `torch.compile`: `python -m benchmarks.compiled_models`.

Each compiler gets a process of its own with empty caches, and Triton is hidden from Tilewright's. The cold compile is
the first step, forward and backward. Its results are checked against eager mode, and then the two take turns at steps.
Above 1, Tilewright is the faster. In brackets are the quartiles of the ratio over the turns.

On the CPU a turn is one step. With `OMP_NUM_THREADS=1` both processes take their steps on the same core and count CPU
time. A busy host slows a core by a third for seconds on end, and the two must meet that alike.

With `--jobs N`, N models compile at once, first all under one compiler and then all under the other. Steps are still
timed alone.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

COMPILERS = ("inductor", "tilewright")
NAMES = ("gpt2", "llama", "convolutional", "flex_attention_64", "flex_attention_128")
TURNS, STEPS_IN_A_TURN = 7, 5
TURNS_ON_THE_CPU = 50
PAUSE = 0.15  # seconds before a turn on a GPU, so that nobody inherits a card that its power limit has slowed


class Subject:
    """One model under one compiler. It lives in the child, which is the only one to import PyTorch."""

    def __init__(self, name: str, compiler: str, device: str, mode: str | None) -> None:
        if compiler == "tilewright":
            sys.modules["triton"] = None  # type: ignore[assignment]
        import torch

        from .cases.models import GPU_MODELS

        torch.manual_seed(0)
        self.torch, self.device, self.compiler, self.mode = torch, device, compiler, mode
        self.training = GPU_MODELS[name]("cpu" if device == "cpu" else "gpu", device)
        self.expected = self.training.step(self.training.reference or self.training.forward)
        if device != "cpu":
            torch.get_device_module(device).empty_cache()

    def _seconds(self, work: Callable[[], Any], count: int = 1) -> float:
        synchronise = self.torch.get_device_module(self.device).synchronize
        synchronise()
        start = time.perf_counter()
        for _ in range(count):
            work()
        synchronise()
        return (time.perf_counter() - start) / count

    def _step(self) -> list[Any]:
        return self.training.step(self.compiled)

    def compile(self) -> float:
        def first_step() -> None:
            if self.compiler == "tilewright":
                import tilewright.inductor  # noqa: F401
            self.compiled = self.torch.compile(self.training.forward, backend=self.compiler, mode=self.mode)
            self._step()

        return self._seconds(first_step)

    def error(self) -> float:
        """The largest relative error of the output or a gradient."""
        pairs = zip(self._step(), self.expected, strict=True)
        errors = [(found.float() - wanted.float()).norm() / wanted.float().norm() for found, wanted in pairs]
        return self.torch.stack(errors).max().item()

    def turn(self) -> float:
        if self.device == "cpu":
            return self._cpu_turn()
        time.sleep(PAUSE)
        self._step()
        return self._seconds(self._step, STEPS_IN_A_TURN)

    def _cpu_turn(self) -> float:
        if self.torch.get_num_threads() > 1:
            self._step()  # meanwhile the other process's threads stop spinning
            return self._seconds(self._step)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        start = time.process_time()
        self._step()
        return time.process_time() - start

    def kernels(self) -> dict[str, float]:
        """Microseconds of a step in each of the GPU's kernels."""
        profiler = self.torch.profiler
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            self._seconds(self._step, STEPS_IN_A_TURN)
        times: Counter[str] = Counter()
        for event in profile.events():
            times[event.name.removeprefix("tw_")] += event.device_time / STEPS_IN_A_TURN
        return times


def _serve(pipe: Connection, folder: str, subject_type: type[Subject], *arguments: Any) -> None:
    os.environ.update({f"{who}_CACHE_DIR": f"{folder}/{who}" for who in ("TORCHINDUCTOR", "TRITON", "TILEWRIGHT")})
    os.environ["TMPDIR"] = tempfile.tempdir = folder  # where Inductor keeps its precompiled C++ headers
    try:
        subject = subject_type(*arguments)
        pipe.send(None)
        while request := pipe.recv():
            pipe.send(getattr(subject, request)())
    except Exception:
        pipe.send(ChildProcessError(traceback.format_exc()))


class Remote:
    """A `Subject` in a process of its own."""

    def __init__(self, *arguments: Any, subject_type: type[Subject] = Subject) -> None:
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, self.folder.name, subject_type, *arguments)
        )
        self.process.start()
        theirs.close()

    def answer(self) -> Any:
        if isinstance(found := self.pipe.recv(), Exception):
            raise found
        return found

    def ask(self, request: str) -> Any:
        return ask_together([self], request)[0]

    def dismiss(self) -> None:
        if self.process.is_alive():
            self.pipe.send(None)

    def close(self) -> None:
        self.process.join()
        self.folder.cleanup()


def ask_together(remotes: Sequence[Remote], request: str) -> list[Any]:
    for remote in remotes:
        remote.pipe.send(request)
    return [remote.answer() for remote in remotes]


def report(name: str, pair: Sequence[Remote], compiles: Sequence[float], device: str, by_kernel: bool) -> None:
    errors = [remote.ask("error") for remote in pair]
    if not errors[1] <= max(2 * errors[0], 1e-4):
        raise ArithmeticError(f"{name}: the error is {errors[1]:.2g}, and {errors[0]:.2g} under the default compiler")
    turns = [[remote.ask("turn") for remote in pair] for _ in range(TURNS_ON_THE_CPU if device == "cpu" else TURNS)]
    low, _, high = statistics.quantiles(default / tilewright for default, tilewright in turns)
    theirs, ours = (1e3 * statistics.median(times) for times in zip(*turns))
    print(
        f"{name:20} step {theirs:8.2f} {ours:8.2f} ms  {theirs / ours:5.2f} ({low:.2f} to {high:.2f})    "
        f"cold compile {compiles[0]:6.1f} {compiles[1]:6.1f} s  {compiles[0] / compiles[1]:5.2f}    "
        f"error {errors[0]:.1e} {errors[1]:.1e}",
        flush=True,
    )
    if by_kernel:
        default, tilewright = (remote.ask("kernels") for remote in pair)
        for kernel in sorted({*default, *tilewright}, key=lambda kernel: -tilewright[kernel]):
            if kernel.startswith("triton_"):
                print(f"    {default[kernel]:8.1f} {tilewright[kernel]:8.1f} us  {kernel[:70]} {kernel.split('_')[-1]}")
        for label, is_generated in ("all that are generated", True), ("all of the libraries'", False):
            totals = [
                sum(time for kernel, time in times.items() if kernel.startswith("triton_") == is_generated)
                for times in (default, tilewright)
            ]
            print(f"    {totals[0]:8.1f} {totals[1]:8.1f} us  {label}", flush=True)


def compare(names: Sequence[str], device: str, mode: str | None, by_kernel: bool) -> None:
    pairs = [[Remote(name, compiler, device, mode) for compiler in COMPILERS] for name in names]
    remotes = [remote for pair in pairs for remote in pair]
    try:
        for remote in remotes:
            remote.answer()
        compiles = [ask_together(of_one_compiler, "compile") for of_one_compiler in zip(*pairs)]
        for name, pair, seconds in zip(names, pairs, zip(*compiles)):
            report(name, pair, seconds, device, by_kernel)
    finally:
        for remote in remotes:  # each takes seconds to end
            remote.dismiss()
        for remote in remotes:
            remote.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the models' names")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda", "xpu"))
    parser.add_argument("--mode", help="as for torch.compile")
    parser.add_argument("--kernels", action="store_true", help="on CUDA, also list each generated kernel's time")
    parser.add_argument("--jobs", type=int, default=1, help="how many models compile at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    print(f"{'':20} each pair is the default compiler, then Tilewright")
    names = [name for name in NAMES if re.search(options.only, name)]
    names = [name for name in names if options.device != "cpu" or not name.startswith("flex")]
    for first in range(0, len(names), options.jobs):
        compare(names[first : first + options.jobs], options.device, options.mode, options.kernels)


if __name__ == "__main__":
    main()
