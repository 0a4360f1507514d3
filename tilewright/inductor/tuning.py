"""Times a generated kernel's configurations on the arguments of its first launch, and remembers the fastest."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..compiler.ir import Target
from ..runtime import cache, hooks
from ..runtime.autotuning.scratch_copies import ScratchCopies, is_out_of_memory
from ..runtime.autotuning.timing import Stopwatch
from ..runtime.caching.fingerprints import digest
from ..runtime.errors import warn
from .configurations import Configuration, neighbours
from .description import Description

TRIALS = 7
MOST_STEPS = 4  # of the descent under `max-autotune`
WORTH_A_STEP = 0.99  # a neighbour must take at most this share of the time

Launchers = Mapping[Configuration, Callable[..., None]]


def record_key(kernel: str, device: torch.device) -> str:
    if device.type == "cpu":
        return digest(kernel, torch.get_num_threads())
    return digest(kernel, torch.get_device_module(device).get_device_name(device))


def remembered(key: str) -> Configuration | None:
    content = cache.read(key, cache.TUNING)
    return Configuration.of(json.loads(content)) if content else None


def remember(key: str, best: Configuration) -> None:
    cache.write(key, cache.TUNING, json.dumps(dict(best.settings)).encode())


def _scratch_copies(description: Description, arguments: Sequence[Any]) -> ScratchCopies:
    """Only what the kernel updates is copied. Its other outputs are overwritten by the launch that follows."""
    named = {argument.name: value for argument, value in zip(description.arguments, arguments)}
    return ScratchCopies(named, description.updated, in_place=False)


def with_scratch_copies(description: Description, arguments: Sequence[Any]) -> list[Any]:
    return list(map(_scratch_copies(description, arguments).stand_in, arguments))


def time_each(description: Description, launchers: Launchers, arguments: Sequence[Any]) -> dict[Configuration, float]:
    """In milliseconds."""
    scratch_copies, device = _scratch_copies(description, arguments), description.device
    stand_ins = list(map(scratch_copies.stand_in, arguments))
    summary: Callable[[list[float]], float] = min if device.type == "cpu" else statistics.median
    with hooks.hidden():
        return {
            configuration: summary(Stopwatch(partial(launch, *stand_ins), device, scratch_copies.reset).times(TRIALS))
            for configuration, launch in launchers.items()
        }


def search(
    description: Description,
    target: Target,
    configurations: Sequence[Configuration],
    launchers_for: Callable[[Sequence[Configuration]], Launchers],
    arguments: Sequence[Any],
) -> Configuration:
    """Under `max-autotune` a coordinate descent goes on from the fastest, with each step's kernels compiled at once."""
    best, tried = configurations[0], set(configurations)
    try:
        times = time_each(description, launchers_for(configurations), arguments)
        best = min(times, key=times.__getitem__)
        for _ in range(MOST_STEPS if description.searches_widely else 0):
            untried = [found for found in neighbours(description, target, best) if found not in tried]
            tried.update(untried)
            times = time_each(description, launchers_for([best, *untried]), arguments)
            fastest = min(times, key=times.__getitem__)
            if times[fastest] > WORTH_A_STEP * times[best]:
                break
            best = fastest
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        warn(f"{description.facts['kernel_name']} is not tuned: there is no memory to time it")
    return best
