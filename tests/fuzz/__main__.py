"""Holds targets against the interpreter on random kernels.

python -m tests.fuzz --seeds 0:5000 --targets cpu --rotate sm_90a,gfx942,bmg    # each on the CPU and one simulator
python -m tests.fuzz --seeds 0:1000 --targets cuda --jobs 16                    # on the GPU
python -m tests.fuzz --seeds 0:200 --targets cuda,triton --jobs 16              # and real Triton on the same kernels
python -m tests.fuzz --seeds 17 --targets sm_90a --shrink                       # reduce a failure
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock

from .generate import KINDS, generate
from .shrink import shrink
from .workers import Worker


def _seeds(text):
    spans = [[int(number) for number in part.split(":")] for part in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if len(span) > 1 else span)]


def _parser():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = partial(str.split, sep=",")
    parser.add_argument("--seeds", type=_seeds, default="0:100", help="such as 0:100 or 3,17")
    parser.add_argument("--targets", type=names, default=[], help="each runs every kernel; also `cuda` and `triton`")
    parser.add_argument("--rotate", type=names, default=[], help="one of these runs each kernel, in turn")
    parser.add_argument("--kind", choices=KINDS, help="only this kind of kernel")
    parser.add_argument("--portable", action="store_true", help="only what Triton accepts; `triton` implies it")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    parser.add_argument("--timeout", type=float, default=120, help="for one kernel on one target")
    parser.add_argument("--shrink", action="store_true", help="reduce each failing kernel before printing it")
    parser.add_argument("--brief", action="store_true", help="print one line for a failure, and not its kernel")
    parser.add_argument("--show", action="store_true", help="print the kernels and run nothing")
    return parser


def _symptom(verdict):
    return verdict.kind, verdict.kind == "error" and "".join(filter(str.isalpha, verdict.detail))[:30]


def _report(options, worker, make, target, verdict):
    case = make()[0]
    if options.shrink and verdict.failed:
        symptom = _symptom(verdict)
        case = shrink(make, lambda smaller: _symptom(worker.judge(smaller, target)) == symptom)
        verdict = worker.judge(case, target)
    heading = f"seed {case.seed} on {target}, {verdict.kind}: "
    if options.brief or not verdict.failed:
        return heading + " ".join(verdict.detail.split())[:200]
    return f"{heading}{verdict.detail}\n{case}\n"


def main(arguments=None):
    options = _parser().parse_args(arguments)
    portable = options.portable or "triton" in options.targets + options.rotate
    if options.show:
        print(*(generate(seed, portable, options.kind)[0] for seed in options.seeds), sep="\n\n")
        return 0
    if not options.targets + options.rotate:
        _parser().error("name some --targets")
    seeds, counts, failures, lock = iter(options.seeds), Counter(), [], Lock()
    deadline = time.monotonic() + options.seconds

    def work(worker):
        for seed in seeds:
            if time.monotonic() > deadline:
                break
            make = partial(generate, seed, portable, options.kind)
            # The kinds of kernel rotate with the seed too, so the targets move on at a different pace.
            turn = [options.rotate[(seed + seed // 7) % len(options.rotate)]] if options.rotate else []
            for target in options.targets + turn:
                verdict = worker.judge(make()[0], target)
                report = verdict.kind != "agrees" and _report(options, worker, make, target, verdict)
                with lock:
                    counts[target, verdict.kind] += 1
                    failures.extend([seed] * verdict.failed)
                    if report:
                        print(report, flush=True)
        worker.close()

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        os.environ.update(
            TILEWRIGHT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1"
        )
        list(pool.map(work, [Worker(options.timeout) for _ in range(options.jobs)]))
    for target in dict.fromkeys(options.targets + options.rotate):
        print(
            f"{target}:",
            ", ".join(f"{count} {kind}" for (name, kind), count in sorted(counts.items()) if name == target),
        )
    print("failing seeds:", ",".join(map(str, sorted(set(failures)))) or "none")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
