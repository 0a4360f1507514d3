"""Runs the corpus at its real sizes on the GPU, and prints each launch's predicted time beside the measured one.

    python -m benchmarks.prediction [REGEX] [--save times.json]
    python -m benchmarks.prediction [REGEX] --load times.json      # with no card, against times that were saved

A time is the median of seven launches from a cold L2, by the profiler's clock.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tests.corpus.cases import Launch, Tensors, all_cases
from tilewright.backends.nvidia import BACKEND
from tilewright.runtime.launch.prediction import predict
from tilewright.tools.tensor_descriptor import TensorDescriptor

from .cases import Inputs
from .field import timing

TARGET = "sm_90a"
_COLUMNS = ("measured", "predicted", "ratio", "memory", "matrix", "other", "waiting")
_MOST_INDICES = 1 << 20  # a larger tensor of integers is data, on which no time depends


def _holds_indices(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.numel() <= _MOST_INDICES


class _Inputs(Inputs):
    def computed(self, make: Callable[[], torch.Tensor], *shape: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.empty(*shape, dtype=dtype)
        return tensor.copy_(make()) if _holds_indices(tensor) else tensor


class _Tensors(Tensors):
    """Blank, except for lengths, labels and tables, which are the same on every machine."""

    def for_benchmarks(self) -> Inputs:
        return _Inputs("cpu", multiprocessors=132, blank=True)

    def _made(self, shape: tuple[int, ...], dtype: torch.dtype, values: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self.for_benchmarks().computed(values, *shape, dtype=dtype)


def _on_host(name: str) -> Launch:
    torch.manual_seed(0)
    return all_cases()[name](_Tensors())


def _on_card(value: Any) -> Any:
    if isinstance(value, TensorDescriptor):
        return replace(value, base=_on_card(value.base))
    if not isinstance(value, torch.Tensor):
        return value
    if _holds_indices(value):
        return value.cuda()
    tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
    return tensor.copy_(torch.randn(value.shape, device="cuda") * (0.5 if value.is_floating_point() else 30))


def _predicted(figures: Mapping[str, Any], name: str) -> tuple[float, str]:
    """It leaves the binary in the cache on disk."""
    launch = _on_host(name)
    prediction = predict(launch.kernel, launch.grid, launch.args, launch.meta, TARGET, figures)
    assert prediction
    times = " ".join(f"{time:9.1f}" for time in prediction.bounds.values())
    return prediction.microseconds, f"{times}  {prediction.bound.value}"


def _figures() -> dict[str, Any]:
    return BACKEND.figures_of(torch.device("cuda"))


def measure(name: str) -> list[float]:
    """In microseconds."""
    launch = _on_host(name)
    call = partial(launch.kernel[launch.grid], *map(_on_card, launch.args), **launch.meta)
    kernel = call().name
    return [round(time, 2) for time in timing.spans([call], [kernel])[kernel]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="", help="a regular expression to search the cases' names for")
    parser.add_argument("--save", type=Path, help="a file for the measured times")
    parser.add_argument("--load", type=Path, help="take the times from a file, and use no card")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    names = list(all_cases(options.only))
    with multiprocessing.get_context("fork").Pool(1) as pool:  # nor does CUDA, so this process keeps off it for now
        run = json.loads(options.load.read_text()) if options.load else {"card": pool.apply(_figures), "times": {}}
    names = [name for name in names if name in run["times"] or not options.load]
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        predictions = pool.map(partial(_predicted, run["card"]), names, chunksize=1)
    print(f"{'microseconds':56}", *(f"{title:>9}" for title in _COLUMNS), " bound by")
    ratios = []
    for name, (predicted, bounds) in zip(names, predictions):
        if not options.load:
            run["times"][name] = measure(name)
        if options.save:
            options.save.write_text(json.dumps(run))
        measured = statistics.median(run["times"][name])
        ratios.append(predicted / measured)
        print(f"{name:56} {measured:9.1f} {predicted:9.1f} {ratios[-1]:9.2f} {bounds}")
    for factor in (1.2, 1.5, 2):
        print(
            f"{sum(1 / factor <= ratio <= factor for ratio in ratios)} of {len(ratios)} are within a factor of {factor}"
        )


if __name__ == "__main__":
    main()
