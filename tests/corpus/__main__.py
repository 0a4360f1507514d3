"""The corpus's commands: `replay` compares machine code with another tree's, `time` compares the time to compile it,
and `pin` rewrites the decisions."""

import argparse
import os
import sys

from tilewright.backends.registry import target_names

from .cases import FAMILIES, Tensors, all_cases
from .compile_time import compare_times
from .replay import replay


def main():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--targets", default=",".join(FAMILIES), help="with commas between (default: %(default)s)")
    shared.add_argument("--only", default="", help="a regular expression to search the cases' names for")
    parallel, other = argparse.ArgumentParser(add_help=False), argparse.ArgumentParser(add_help=False)
    parallel.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    other.add_argument("--against", default="HEAD", help="a git revision, or a folder (default: %(default)s)")
    parser = argparse.ArgumentParser(prog="python -m tests.corpus", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pin", parents=[shared, parallel], help="rewrite the files in tests/corpus/pinned")
    commands.add_parser("time", parents=[shared, other], help="CPU time, of this tree over the other's")
    compare = commands.add_parser(
        "replay", parents=[shared, parallel, other], help="exits with 1 if any machine code changed"
    )
    compare.add_argument("--diff", action="store_true", help="also print how each listing changed")
    compare.add_argument("--every-config", action="store_true", help="of the benchmarks, and not only each row's first")
    args = parser.parse_args()

    targets, cases = args.targets.split(","), all_cases(args.only, getattr(args, "every_config", False))
    if not cases:
        parser.error(f"no case's name matches {args.only!r}")
    if unknown := set(targets) - set(FAMILIES if args.command == "pin" else target_names()):
        parser.error(f"cannot {args.command} for {', '.join(sorted(unknown))}")
    if args.command == "pin":
        from .decisions import pin  # here, so that a replay still works while the compiler's insides are being moved

        return pin(list(cases), targets, args.jobs)
    if args.command == "time":
        return compare_times(args.against, list(cases), targets)
    launches = ((name, case(Tensors())) for name, case in cases.items())
    return int(replay(args.against, launches, targets, args.jobs, args.diff) > 0)


if __name__ == "__main__":
    sys.exit(main())
