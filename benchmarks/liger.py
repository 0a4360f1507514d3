"""Times Liger-Kernel's operators, forward and backward, under Tilewright and under Triton, on a CUDA device.

    python -m benchmarks.liger [REGEX] [--rows 8192] [--width 4096]

A library is bound to one compiler when it is imported, so each compiler has a process. Both compile and check an
operator at once, and then take turns on the card.
"""

from __future__ import annotations

import argparse
import importlib
import re
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import torch

from .cases.liger import CASES, check, forward_and_backward, make_inputs
from .harness import ROUNDS, RUNS, timings
from .processes import describe

COMPILERS = ("Tilewright", "Triton")
HEAD_START = 10_000_000  # cycles that the card sleeps, so that Liger's own Python is not what gets timed


@cache
def _liger(compiler: str) -> Any:
    if compiler == "Tilewright":
        import tilewright as tw

        tw.alias_triton()
    return importlib.import_module("liger_kernel.transformers.functional")


def _check(compiler: str, name: str, rows: int, width: int, device: torch.device) -> str | None:
    """What went wrong, if anything."""
    try:
        check(CASES[name], _liger(compiler), make_inputs(CASES[name], rows, width, CASES[name].dtype, device))
    except Exception as error:
        return describe(error)
    return None


def _time(compiler: str, name: str, rows: int, width: int, device: torch.device) -> list[float]:
    inputs = make_inputs(CASES[name], rows, width, CASES[name].dtype, device)
    run = partial(forward_and_backward, partial(CASES[name].liger, _liger(compiler)), inputs, keep=False)
    run()
    if device.type == "cuda":
        torch.cuda._sleep(HEAD_START)
    return timings(run, device.type, RUNS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="run the operators whose names match")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--device", type=torch.device, default="cuda", help="on the CPU only Tilewright runs")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu times Tilewright alone")
    compilers = COMPILERS if options.device.type == "cuda" else COMPILERS[:1]
    workers = {compiler: ProcessPoolExecutor(1, get_context("spawn")) for compiler in compilers}

    print(f"{options.rows} x {options.width}, microseconds for forward and backward")
    print(f"{'':28}{''.join(f'{compiler:>12}' for compiler in COMPILERS)}   speed over Triton's")
    ratios, failed = [], False
    for name in filter(re.compile(options.pattern).search, CASES):
        job = name, options.rows, options.width, options.device
        checks = {compiler: worker.submit(_check, compiler, *job) for compiler, worker in workers.items()}
        errors = {compiler: error for compiler, future in checks.items() if (error := future.result())}
        samples = defaultdict(list)
        for compiler in [compiler for compiler in compilers if compiler not in errors] * ROUNDS:
            samples[compiler] += workers[compiler].submit(_time, compiler, *job).result()
        medians = {compiler: statistics.median(seconds) * 1e6 for compiler, seconds in samples.items()}
        line = f"{name:28}" + "".join(f"{medians[c]:12.0f}" if c in medians else f"{'-':>12}" for c in COMPILERS)
        if len(medians) == len(COMPILERS):
            ratios.append(medians["Triton"] / medians["Tilewright"])
            line += f"   {ratios[-1]:.2f}"
        print(line, *(f"\n    {compiler}: {error}" for compiler, error in errors.items()), flush=True)
        failed |= "Tilewright" in errors
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
