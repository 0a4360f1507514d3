"""Holds targets against the interpreter on random kernels.

python -m tests.fuzz --seeds 0:5000 --targets cpu --rotate sm_90a,gfx942,bmg    # each on the CPU and one simulator
python -m tests.fuzz --seeds 0:1000 --targets cuda --jobs 16                    # on the GPU
python -m tests.fuzz --seeds 0:200 --targets cuda,triton --jobs 16              # and real Triton on the same kernels
python -m tests.fuzz --seeds 0:200 --rotate ptx:sm_75,ptx:sm_100                # their PTX, in tests/executor
python -m tests.fuzz --seeds 17 --targets sm_90a --shrink                       # reduce a failure
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock

from . import switches
from .generate import KINDS, generate, kind_of
from .script import script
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
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each failure there, as a script")
    parser.add_argument("--no-binary", action="store_true", help="simulate without building the real binary too")
    parser.add_argument("--no-blame", action="store_true", help="do not look for the optimisation behind a failure")
    parser.add_argument(
        "--switch-off", type=int, default=20, metavar="PERCENT", help="of kernels to repeat with some optimisations off"
    )
    parser.add_argument("--brief", action="store_true", help="print one line for a failure, and not its kernel")
    parser.add_argument("--show", action="store_true", help="print the kernels and run nothing")
    return parser


def _symptom(verdict):
    return verdict.kind, verdict.kind == "error" and "".join(filter(str.isalpha, verdict.detail))[:30]


def _report(options, worker, make, target, verdict, off):
    def prepared(case):
        return case.without(off) if off else case

    def fails(case):
        return _symptom(worker.judge(case, target)) == symptom

    case, symptom, cause = prepared(make()[0]), _symptom(verdict), ""
    if verdict.failed and options.shrink:
        case = prepared(shrink(make, lambda smaller: fails(prepared(smaller))))
        verdict = worker.judge(case, target)
    if verdict.failed and verdict.kind != "crash" and not options.no_blame and target != "triton":
        cause = f" ({switches.blame(case, fails)})"
    kind = options.kind or kind_of(case.seed)
    heading = f"seed {case.seed} ({kind}) on {target}{' with some off' * bool(off)}, {verdict.kind}{cause}: "
    if verdict.failed and options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        text = script(case, target, heading + verdict.detail)
        (options.save / f"{kind}_{case.seed}_{target}.py").write_text(text)
    if options.brief or not verdict.failed:
        return heading + " ".join(verdict.detail.split())[:200]
    return f"{heading}{verdict.detail}\n{case}\n"


def _runs(options, seed):
    """The targets for a seed, each with the optimisations to switch off."""
    turn = [options.rotate[seed % len(options.rotate)]] if options.rotate else []
    is_repeated = random.Random(f"off {seed}").randrange(100) < options.switch_off
    for target in options.targets + turn:
        yield target, ()
        if is_repeated and target != "triton":
            yield target, switches.some_of_them(seed)


def main(arguments=None):
    options = _parser().parse_args(arguments)
    portable = options.portable or "triton" in options.targets + options.rotate
    if options.show:
        print(*(generate(seed, portable, options.kind)[0] for seed in options.seeds), sep="\n\n")
        return 0
    if not options.targets + options.rotate:
        _parser().error("name some --targets")
    seeds, begun, counts, failures, lock = iter(options.seeds), [], defaultdict(Counter), [], Lock()
    started = time.monotonic()

    def work(worker):
        while time.monotonic() < started + options.seconds and (seed := next(seeds, None)) is not None:
            begun.append(seed)
            make = partial(generate, seed, portable, options.kind)
            case, wrong = make()[0], set()
            for target, off in _runs(options, seed):
                if target in wrong:
                    continue
                verdict = worker.judge(case.without(off) if off else case, target)
                report = verdict.kind != "agrees" and _report(options, worker, make, target, verdict, off)
                with lock:
                    counts[target + " with some off" * bool(off)][verdict.kind] += 1
                    if verdict.failed:
                        failures.append(seed)
                        wrong.add(target)
                    if report:
                        print(report, flush=True)
        worker.close()

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        os.environ.update(
            TILEWRIGHT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1"
        )
        list(pool.map(work, [Worker(options.timeout, not options.no_binary) for _ in range(options.jobs)]))
    print(f"{len(begun)} kernels in {time.monotonic() - started:.0f} s, up to seed {max(begun, default=None)}")
    for target, verdicts in sorted(counts.items()):
        print(f"{target}:", ", ".join(f"{count} {kind}" for kind, count in sorted(verdicts.items())))
    print("failing seeds:", ",".join(map(str, sorted(set(failures)))) or "none")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
