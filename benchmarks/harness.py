"""Checks and times the contenders of one row."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from .cases import Case, Config, Launch, Row
from .compilers import Compiler, specialisation
from .processes import describe

ROUNDS, RUNS = 3, 7  # each finalist is timed in three turns of seven runs
TRIAL_RUNS = 5  # enough to choose among configurations
PAUSE = 0.03  # seconds before each turn, so that nobody inherits a hot card
HANG = 2.0  # seconds after which a kernel is taken never to end


class DeviceLost(Exception):
    """A kernel hung or faulted. Only a new process can use the device again."""


@dataclass(frozen=True)
class Trial:
    contender: str
    config: str
    seconds: float | None = None
    note: str = ""  # why it failed, or its registers


@dataclass(frozen=True)
class Result:
    work: float = 0
    best: Mapping[str, Trial] = field(default_factory=dict)
    trials: Sequence[Trial] = ()

    def ratios(self) -> dict[str, float]:
        """Tilewright's speed over each peer's."""
        seconds = {name: trial.seconds for name, trial in self.best.items() if trial.seconds}
        ours = seconds.pop("Tilewright", None)
        return {name: theirs / ours for name, theirs in seconds.items()} if ours else {}


def _settle(device: str) -> None:
    if device != "cuda":
        return
    try:
        done, deadline = torch.cuda.Event(), time.monotonic() + HANG
        done.record()
        while not done.query():
            if time.monotonic() > deadline:
                raise DeviceLost(f"the kernel did not end in {HANG:g} s")
    except RuntimeError as error:
        raise DeviceLost(describe(error).splitlines()[0]) from None


@cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(2**26, dtype=torch.int32, device="cuda")  # five times Hopper's L2


def timings(run: Callable[[], Any], device: str, runs: int) -> list[float]:
    """Seconds for each run: on a GPU by device events, with L2 flushed first."""
    if device != "cuda":
        began = time.perf_counter()
        run()
        return [time.perf_counter() - began]
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    torch.cuda._sleep(400_000 * runs)  # in cycles: the host gets ahead, so its time is not counted
    for start, end in events:
        _cache_filler().zero_()
        start.record()
        run()
        end.record()
    _settle(device)
    return [start.elapsed_time(end) / 1e3 for start, end in events]


def _checker(case: Case) -> Callable[[], None]:
    """An element may be off by the tolerance times its own size plus the typical size in its row and its tensor."""
    expected = [tensor.float() for tensor in case.expected()]
    allowed = []
    for tensor in expected:
        squares = tensor.square().mean(-1, keepdim=True)
        allowed.append((tensor.abs() + (squares + squares.mean()).sqrt()) * case.tolerance)

    def check() -> None:
        for output, wanted, bound in zip(case.outputs, expected, allowed, strict=True):
            wrong = ~((output - wanted).abs_() <= bound)
            if wrong.any():
                first = tuple(map(int, np.unravel_index(int(wrong.byte().argmax()), wrong.shape)))
                found = f"{float(output[first]):.4g} for {float(wanted[first]):.4g}"
                raise ValueError(f"WRONG in {int(wrong.sum())} of {wrong.numel()}, first at {first}: {found}")

    return check


def _label(config: Config) -> str:
    tile = "x".join(str(size) for name, size in config.items() if name.isupper())
    return tile + "".join(f" {name[4]}{value}" for name, value in config.items() if name.startswith("num_"))


def _sequence(compiler: Compiler, launches: Sequence[Launch]) -> Callable[[], list[Any]]:
    calls = [compiler.bind(launch) for launch in launches]
    return lambda: [call() for call in calls]


def _registers(kernels: Sequence[Any]) -> str:
    counts = [(getattr(kernel, "n_regs", 0), getattr(kernel, "n_spills", 0)) for kernel in kernels]
    return ", ".join(f"{used} registers" + f" and {spilt} spills" * bool(spilt) for used, spilt in counts if used)


def measure(
    row: Row,
    case: Case,
    compilers: Sequence[Compiler],
    failures: Mapping[Hashable, str],
    announce: Callable[[Hashable], None],
) -> Result:
    """`failures` are not tried. `announce` is told what is about to run, so that a crash can be added to them."""
    device, check = case.outputs[0].device.type, _checker(case)
    trials: list[Trial] = []
    finalists: dict[str, tuple[Trial, Hashable, Callable[[], Any]]] = {}

    def attempt(name: str, label: str, keys: Sequence[Hashable], bind: Callable[[], Any], checked: bool) -> None:
        if reasons := [failures[key] for key in keys if key in failures]:
            trials.append(Trial(name, label, note=reasons[-1]))
            return
        announce(keys[-1])
        try:
            for output in case.outputs:
                output.fill_(float("nan"))
            run = bind()
            returned = run()
            _settle(device)
            if checked:
                check()
            seconds = statistics.median(timings(run, device, TRIAL_RUNS))
        except DeviceLost:
            raise
        except Exception as error:
            _settle(device)
            trials.append(Trial(name, label, note=describe(error)))
            return
        trials.append(Trial(name, label, seconds, _registers(returned) if checked and device == "cuda" else ""))
        if name not in finalists or seconds < (finalists[name][0].seconds or 0):
            finalists[name] = trials[-1], keys[-1], run

    for compiler in compilers:
        for config in row.configs:
            launches = case.launches(config)
            keys = [specialisation(compiler, launch) for launch in launches]
            keys.insert(0, keys[-1][:2])  # the kernel, in any configuration
            attempt(compiler.name, _label(config), keys, partial(_sequence, compiler, launches), checked=True)
    for name, ways in case.peers.items():
        for index, way in enumerate(ways):
            attempt(name, "", [(row.name, name, index)], lambda way=way: way, checked=False)

    samples: dict[str, list[float]] = {name: [] for name in finalists}
    for _ in range(ROUNDS if device == "cuda" else 0):
        for name, (_, key, run) in finalists.items():
            announce(key)
            time.sleep(PAUSE)
            samples[name] += timings(run, device, RUNS)
    best = {
        name: Trial(name, trial.config, statistics.median(samples[name] or [trial.seconds]), trial.note)
        for name, (trial, _, _) in finalists.items()
    }
    return Result(case.work, best, trials)
