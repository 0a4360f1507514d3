"""Shares seeds out among targets and workers, reports each failure, and keeps the score."""

import argparse
import math
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from threading import Lock

from . import switches
from .compare import FAILURES
from .generate import generate, kind_of
from .script import script
from .shrink import shrink
from .workers import OutOfTime, Worker

_SOME_OFF = " with some off"


def seeds_from(text):
    spans = [[int(number) for number in part.split(":")] for part in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if len(span) > 1 else span)]


def weights_from(text):
    parts = [part.partition("=") for part in text.split(",")]
    if not all(weight.isdigit() and int(weight) for _, has_weight, weight in parts if has_weight):
        raise argparse.ArgumentTypeError("a weight is a positive whole number, as in cpu=2,sm_90a=3,bmg")
    weights = Counter()
    for target, _, weight in parts:
        weights[target] += int(weight or 1)
    return weights


def dealt(weights):
    """Targets without end, each round with every one in proportion to its weight. Rounds are shuffled, or a target
    could always meet the same kinds of kernel."""
    unit, generator = math.gcd(*weights.values()), random.Random(0)
    targets = [target for target, weight in weights.items() for _ in range(weight // unit)]
    while True:
        generator.shuffle(targets)
        yield from [[target] for target in targets] or [[]]


def _symptom(verdict):
    return verdict.kind, verdict.kind == "error" and "".join(filter(str.isalpha, verdict.detail))[:30]


def _listed(seeds):
    return ",".join(map(str, sorted(set(seeds))))


class Sweep:
    def __init__(self, options):
        self.options, self.lock, self.started = options, Lock(), time.monotonic()
        self.pending, self.begun = zip(options.seeds, dealt(options.rotate)), []
        self.scores = defaultdict(partial(defaultdict, list))  # seeds, by target and by verdict

    def run(self):
        with ThreadPoolExecutor(self.options.jobs) as pool:
            for job in [pool.submit(self._work) for _ in range(self.options.jobs)]:
                job.result()

    def _work(self):
        options = self.options
        with closing(Worker(options.timeout, not options.no_binary, self.started + options.seconds)) as worker:
            while time.monotonic() < worker.deadline:
                with self.lock:
                    seed, turn = next(self.pending, (None, None))
                if seed is None:
                    return
                self.begun.append(seed)
                self._try(worker, seed, options.targets + turn)

    def _try(self, worker, seed, targets):
        make = partial(generate, seed, self.options.portable, self.options.kind)
        try:
            case = make()[0]
        except Exception as error:
            return self._note(seed, "the generator", "error", f"seed {seed} makes no kernel: {error!r}")
        is_repeated = random.Random(f"off {seed}").randrange(100) < self.options.switch_off
        for target in targets:
            for off in [(), *[switches.some_of_them(seed)] * (is_repeated and target != "triton")]:
                row = target + _SOME_OFF * bool(off)
                try:
                    verdict = worker.judge(case.without(off) if off else case, target)
                except OutOfTime:
                    self._note(seed, row, "unfinished")
                    break
                report = verdict.kind != "agrees" and self._report(worker, make, target, verdict, off)
                self._note(seed, row, verdict.kind, report)
                if verdict.failed:
                    break

    def _note(self, seed, row, kind, report=None):
        with self.lock:
            self.scores[row][kind].append(seed)
            if report:
                print(report, flush=True)

    def _report(self, worker, make, target, verdict, off):
        def prepared(case):
            return case.without(off) if off else case

        def fails(case):
            return _symptom(worker.judge(case, target)) == symptom

        options, case, symptom, cause = self.options, prepared(make()[0]), _symptom(verdict), ""
        with suppress(OutOfTime):
            if verdict.failed and options.shrink:
                small = prepared(shrink(make, lambda smaller: fails(prepared(smaller))))
                case, verdict = small, worker.judge(small, target)
            if verdict.failed and verdict.kind != "crash" and not options.no_blame and target != "triton":
                cause = f" ({switches.blame(case, fails)})"
        kind = options.kind or kind_of(case.seed)
        heading = f"seed {case.seed} ({kind}) on {target}{_SOME_OFF * bool(off)}, {verdict.kind}{cause}: "
        if verdict.failed and options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            text = script(case, target, heading + verdict.detail)
            (options.save / f"{kind}_{case.seed}_{target}.py").write_text(text)
        if options.brief or not verdict.failed:
            return heading + " ".join(verdict.detail.split())[:200]
        return f"{heading}{verdict.detail}\n{case}\n"

    def _seeds(self, kinds):
        return [seed for verdicts in self.scores.values() for kind in kinds for seed in verdicts.get(kind, ())]

    @property
    def failures(self):
        return self._seeds(FAILURES)

    def summary(self):
        seconds, left = time.monotonic() - self.started, self.options.seeds[len(self.begun) :]
        lines = [f"{len(self.begun)} kernels in {seconds:.0f} s, up to seed {max(self.begun, default=None)}"]
        for row, verdicts in sorted(self.scores.items()):
            counts = [
                f"{len(seeds)} {kind}" + f" ({_listed(seeds)})" * (kind != "agrees")
                for kind, seeds in sorted(verdicts.items())
            ]
            lines.append(f"{row}: {', '.join(counts)}")
        if left:
            lines.append(f"not started in time: {len(left)} seeds, from {left[0]}")
        lines.append(f"skipped seeds: {_listed(self._seeds(('too big', 'refused', 'unfinished'))) or 'none'}")
        return "\n".join([*lines, f"failing seeds: {_listed(self.failures) or 'none'}"])
