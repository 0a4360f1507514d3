"""Measures how often the random kernels reach each optimisation, which they do if switching it off changes their code.

python -m tests.fuzz.reach --seeds 0:1000
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partialmethod
from unittest.mock import patch

from tilewright import OutOfResources
from tilewright.backends.cpu.codegen.writer import VectorWriter
from tilewright.compiler.llvm.lanes import LaneWriter
from tilewright.compiler.optimisations import OPTIMISATIONS

from .compare import run
from .generate import KINDS, generate, kind_of
from .sweep import dealt, seeds_from, weights_from
from .workers import collect_rarely

_ENOUGH = 3  # kernels, after which an optimisation is no longer tried
_TARGETS = "sm_90a=3,cpu=2,sm_100,sm_80,gfx942,gfx950,bmg"
_AFTER_LLVM = ("register-capping",)  # ptxas's report decides it


class _Written(Exception):
    """Carries a kernel's text for LLVM, and so saves the rest of the compilation."""


def _stop(writer, text):
    raise _Written(text(writer))


def _code(case, target):
    with (
        patch.object(LaneWriter, "text", partialmethod(_stop, LaneWriter.text)),
        patch.object(VectorWriter, "text", partialmethod(_stop, VectorWriter.text)),
        suppress(OutOfResources),
    ):
        try:
            run(case, target)
        except _Written as written:
            return str(written)
    return None


def reached(case, target, names):
    """Those of the optimisations that change a kernel. Most change nothing, so they are tried in groups."""
    plain = _code(case, target)

    def among(group):
        if not group or _code(case.without(group), target) == plain:
            return []
        return group if len(group) == 1 else among(group[: len(group) // 2]) + among(group[len(group) // 2 :])

    return among(list(names)) if plain else []


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.reach", description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=seeds_from, default="0:1000")
    parser.add_argument("--rotate", type=weights_from, default=_TARGETS, help="as for a sweep")
    parser.add_argument("--kind", choices=KINDS)
    parser.add_argument("--only", type=lambda text: text.split(","), help="these optimisations")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    options, found, tried = parser.parse_args(), defaultdict(list), Counter()
    names = options.only or [name for name in OPTIMISATIONS if name not in _AFTER_LLVM]
    deadline = time.monotonic() + options.seconds
    collect_rarely()
    for seed, (target,) in zip(options.seeds, dealt(options.rotate)):
        wanted = [name for name in names if len(found[name]) < _ENOUGH]
        if not wanted or tried and time.monotonic() > deadline:
            break
        tried.update(wanted)
        for name in reached(generate(seed, kind=options.kind)[0], target, wanted):
            found[name].append(f"{seed} ({options.kind or kind_of(seed)}, {target})")
    for name in sorted(names, key=lambda name: len(found[name]) / tried[name]):
        print(f"{name:24}{len(found[name])} in {tried[name]:<6}{', '.join(found[name])}")
    return 0 if all(found[name] for name in names) else 1


if __name__ == "__main__":
    sys.exit(main())
