"""Times other people's kernels, unedited, under Triton and under Tilewright, in one run on one GPU.

    make bench-field ARGS='[REGEX] [options]'

Each case runs in a process for each compiler, and results are compared before times count. Both compilers tune over the
same few configurations. With no GPU, the libraries' launches are only recorded. `python -m benchmarks.field.study`
shows the code of a recorded launch.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ..processes import Child
from . import inductor, measuring, report, results
from .inductor_models import MODELS
from .libraries import CASES
from .libraries.common import HAS_GPU
from .results import Measurement, Row
from .session import TILEWRIGHT, TRITON

Job = tuple[str, str]  # a case and a compiler


def _work(send: Callable[[Any], None], job: Job, options: argparse.Namespace, scratch: Path) -> None:
    """In a child: sends a `Measurement`, or for a model each kernel's name and row, and then None."""
    name, compiler = job
    warnings.simplefilter("ignore")
    tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    for owner in "TRITON", "TILEWRIGHT", "TORCHINDUCTOR":  # cold, so that no case compiles for another
        os.environ[f"{owner}_CACHE_DIR"] = f"{tempfile.tempdir}/{owner}"
    os.environ.update(TILEWRIGHT_COMPILE_WORKERS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    try:
        if name in MODELS:
            for named_row in inductor.measure(name):
                send(named_row)
            send(None)
        else:
            earlier = getattr(options.choices_from.get(name), compiler, None)
            send(measuring.measure(name, compiler, options.configs, earlier and earlier.choices))
    except Exception:
        send(Measurement(error=traceback.format_exc()[-1500:]))


def _messages(jobs: list[Job], options: argparse.Namespace, scratch: Path) -> Iterator[tuple[Job, Any]]:
    deadline, running = time.monotonic() + options.limit, {}
    try:
        while (jobs or running) and time.monotonic() < deadline:
            while jobs and len(running) < options.processes:
                job = jobs.pop(0)
                running[job] = Child(_work, job, options, scratch, patience=options.limit)
            ready = wait([child.pipe for child in running.values()], timeout=1)
            for job in [job for job, child in running.items() if child.pipe in ready]:
                try:
                    message = running[job].receive()
                except ChildProcessError as error:
                    message = Measurement(error=str(error))
                if not isinstance(message, tuple):
                    running.pop(job).__exit__()
                yield job, message
        yield from ((job, Measurement(error="out of time")) for job in [*running, *jobs])
    finally:
        for child in running.values():
            child.__exit__()


def _rows(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Row]]:
    earlier = {name: row.triton for name, row in options.triton_from.items() if row.triton and row.triton.samples}
    chosen = re.compile(options.pattern).search
    jobs = [(name, TRITON) for name in filter(chosen, MODELS) if HAS_GPU and not options.triton_from]
    for name in filter(chosen, CASES):
        jobs += [(name, TILEWRIGHT), (name, TRITON)] if HAS_GPU and name not in earlier else [(name, TILEWRIGHT)]
    done: dict[Job, Measurement] = {}
    for (name, compiler), message in _messages(list(jobs), options, scratch):
        if name in MODELS:
            if message:
                yield message if isinstance(message, tuple) else (name, Row(message))
            continue
        done[name, compiler] = message
        if all(job in done for job in jobs if job[0] == name):
            yield name, results.compared(done[name, TILEWRIGHT], done.get((name, TRITON), earlier.get(name)))


def _earlier(folder: str) -> Mapping[str, Row]:
    try:
        return results.read(Path(folder))
    except FileNotFoundError as error:
        raise argparse.ArgumentTypeError(error) from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="run the cases whose names match")
    add("--results", type=Path, default=Path("build/field/results"), help="the folder to write to")
    add("--configs", type=int, default=6, help="how many configurations an autotuner tries")
    add("--choices-from", type=_earlier, default={}, metavar="FOLDER", help="fix the autotuners as in earlier results")
    add("--triton-from", type=_earlier, default={}, metavar="FOLDER", help="reuse Triton's times; leaves out Inductor")
    add("--slowest", type=int, default=20, help="how many slow kernels to list")
    add("--limit", type=float, default=900, help="seconds after which to stop")
    add("--processes", type=int, default=max(1, len(os.sched_getaffinity(0)) - 1))
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = {}
    print(report.HEADING, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, row in _rows(options, Path(scratch)):
            rows[name] = row
            print(report.line(name, row), flush=True)
    results.write(options.results, rows)
    print(*report.summary(rows, options.slowest), sep="\n")
    return int(any(row.tilewright.error or (row.is_timed and not row.ratio) for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
