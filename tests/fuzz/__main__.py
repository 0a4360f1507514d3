"""Holds targets against the interpreter on random kernels.

python -m tests.fuzz --seeds 0:5000 --targets cpu --rotate sm_90a,gfx942,bmg    # each on the CPU and one simulator
python -m tests.fuzz --seeds 0:5000 --rotate cpu=1000,sm_90a=3000,bmg=1000      # each on one of them
python -m tests.fuzz --seeds 0:1000 --targets cuda --jobs 16                    # on the GPU
python -m tests.fuzz --seeds 0:200 --targets cuda,triton --jobs 16              # and real Triton on the same kernels
python -m tests.fuzz --seeds 0:200 --rotate ptx:sm_100,asm:gfx950               # their real code, in tests/executor
python -m tests.fuzz --seeds 17 --targets sm_90a --shrink                       # reduce a failure
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from .generate import KINDS, generate
from .sweep import Sweep, seeds_from, weights_from


def _parser():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = partial(str.split, sep=",")
    parser.add_argument("--seeds", type=seeds_from, default="0:100", help="such as 0:100 or 3,17")
    parser.add_argument("--targets", type=names, default=[], help="each runs every kernel; also `cuda` and `triton`")
    parser.add_argument(
        "--rotate",
        type=weights_from,
        default={},
        help="one of these runs each kernel; `sm_90a=3` gives a weight or a count",
    )
    parser.add_argument("--kind", choices=KINDS, help="only this kind of kernel")
    parser.add_argument("--portable", action="store_true", help="only what Triton accepts; `triton` implies it")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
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


def main(arguments=None):
    options = _parser().parse_args(arguments)
    options.portable |= "triton" in [*options.targets, *options.rotate]
    if options.show:
        print(*(generate(seed, options.portable, options.kind)[0] for seed in options.seeds), sep="\n\n")
        return 0
    if not options.targets and not options.rotate:
        _parser().error("name some --targets")
    sweep = Sweep(options)
    with patch.dict(os.environ, OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1"):
        sweep.run()
    print(sweep.summary())
    return 1 if sweep.failures else 0


if __name__ == "__main__":
    sys.exit(main())
