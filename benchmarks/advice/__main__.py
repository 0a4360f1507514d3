"""Times each slow kernel against its mended version on the GPU, after checking both against PyTorch.

    python -m benchmarks.advice [REGEX]

A time is the median of seven launches from a cold L2, by the profiler's clock. The command fails unless every mended
kernel is the faster.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import sys

import torch

from ..field import timing
from .cases import FAULTS, Launch, Tensors


def _compile(fault: str) -> None:
    """It leaves the binaries in the cache on disk."""
    pair = FAULTS[fault](Tensors(blank=True))
    for launch in (pair.slow, pair.mended):
        launch.kernel.compile(*launch.args, **launch.settings, target="sm_90a")


def _microseconds(launch: Launch) -> float:
    name = launch.kernel.__name__
    return statistics.median(timing.spans([launch], [name])[name])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="", help="a regular expression to search the faults' names for")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if re.search(options.only, fault)]
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:  # nor does CUDA, so this comes first
        pool.map(_compile, faults, chunksize=1)
    print(f"{torch.cuda.get_device_name()}\n{'microseconds':20} {'slow':>9} {'mended':>9} {'speed-up':>9}")
    faster = 0
    for fault in faults:
        pair = FAULTS[fault](Tensors("cuda"))
        try:
            pair.check(pair.slow)
            pair.check(pair.mended)
        except AssertionError as error:
            print(f"{fault:20} WRONG: {error}")
            continue
        slow, mended = _microseconds(pair.slow), _microseconds(pair.mended)
        faster += mended < slow
        print(f"{fault:20} {slow:9.1f} {mended:9.1f} {slow / mended:9.2f}")
    print(f"{faster} of {len(faults)} are faster when mended")
    return int(faster < len(faults))


if __name__ == "__main__":
    sys.exit(main())
