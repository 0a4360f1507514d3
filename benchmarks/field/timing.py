"""Times kernels on a card that several processes share. They compile side by side, and take turns to time."""

from __future__ import annotations

import fcntl
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

REPEATS, TRIAL_REPEATS = 7, 5
HEAD_START = 4_000_000  # cycles that the card sleeps, so that the host has queued a whole trial before it starts


def cpu_seconds() -> float:
    """With the children's, since Triton starts ptxas."""
    return sum(os.times()[:4])


@contextmanager
def turn() -> Iterator[None]:
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


def _cache_filler() -> torch.Tensor:
    return torch.empty(128 << 20, dtype=torch.int8, device="cuda")


def quick_bench(call: Callable[[], Any], quantiles: Any = None, **_: Any) -> list[float]:
    """An autotuner's `do_bench`, the same for both compilers."""
    call()
    filler = _cache_filler()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(TRIAL_REPEATS)]
    with turn():
        for start, end in pairs:
            torch.cuda._sleep(HEAD_START)
            filler.zero_()
            start.record()
            call()
            end.record()
    return [min(start.elapsed_time(end) for start, end in pairs)] * 3


def spans(calls: Sequence[Callable[[], Any]], names: Collection[str]) -> dict[str, list[float]]:
    """Microseconds of each launch of the kernels named, in order, over `REPEATS` rounds of the calls from a cold L2."""
    filler = _cache_filler()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, turn():
        for call in [*calls] * REPEATS:
            filler.zero_()
            call()
    found, busy_until = defaultdict(list), 0.0
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    for event in sorted(kernels, key=lambda event: event.time_range.start):
        # A kernel that starts early waits for the one before it, and that time is the earlier kernel's.
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        busy_until = max(busy_until, end)
        if (name := event.name.removeprefix("tw_")) in names:
            found[name].append(end - start)
    return found


def kernel_micros(call: Callable[[], Any], names: Collection[str]) -> dict[str, float]:
    """The time that one call spends in each kernel."""
    medians = {}
    for name, times in spans([call], names).items():
        per_call = max(1, len(times) // REPEATS)
        totals = [sum(times[first : first + per_call]) for first in range(0, len(times), per_call)]
        medians[name] = round(statistics.median(totals), 2)
    return medians
