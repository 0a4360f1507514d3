"""The command line. A subcommand is a function that adds its parser, listed in `_SUBCOMMANDS`.

Each imports what it needs when it runs, so that `--help` does not wait for PyTorch.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__

# For each vendor: the build of PyTorch that sees its cards, and the package through which we launch on them.
_DRIVERS = {"nvidia": ("CUDA", "cuda-bindings"), "amd": ("ROCm", "hip-python"), "intel": ("XPU", "dpctl")}


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _targets(_: argparse.Namespace) -> int:
    import torch

    from .backends import registry
    from .hardware import place

    placements = [place(name) for name in registry.target_names()]
    rows = [("target", "vendor", "runs on", "subgroup", "capabilities")]
    for p in placements:
        where = "simulated" if p.simulated else str(p.device)
        if p.device.type != "cpu":
            where += f" ({torch.get_device_module(p.device).get_device_name(p.device)})"
        rows.append((p.name, p.vendor, where, str(p.subgroup_size), " ".join(sorted(p.capabilities))))
    _print_table(rows)

    print('\nA simulated target runs on CPU tensors, inside `with tw.target("NAME")` or with TILEWRIGHT_TARGET=NAME.')
    for vendor, (build, package) in _DRIVERS.items():
        needs = [] if _is_installed(package) else [f"`pip install {package}`"]
        if all(p.simulated for p in placements if p.vendor == vendor):
            needs.insert(0, f"a card that PyTorch's {build} build sees")
        if needs:
            print(f"To run on {vendor} hardware: {', and '.join(needs)}.")
    return 0


def _add_targets(subcommands: Any) -> None:
    summary = "list the targets: which are present, which are simulated, and what to install"
    subcommands.add_parser("targets", help=summary, description=summary).set_defaults(run=_targets)


def _cache(arguments: argparse.Namespace) -> int:
    from .runtime import cache

    if arguments.action == "clear":
        print(f"removed {cache.clear()} entries from {cache.directory()}")
        if left := cache.entries():
            print(f"tilewright: {len(left)} could not be removed, such as {left[0].path}", file=sys.stderr)
        return int(bool(left))
    try:
        usage = cache.usage()
    except ValueError as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return 2
    _print_table(
        [
            ("folder", str(usage.directory), "(TILEWRIGHT_CACHE_DIR)"),
            ("kernels", str(usage.kernels), ""),
            ("tunings", str(usage.tunings), ""),
            ("size", f"{usage.size / 2**20:.2f} MB", ""),
            ("limit", f"{usage.limit / 2**20:g} MB", "(TILEWRIGHT_CACHE_MAX_MB)"),
        ]
    )
    return 0


def _add_cache(subcommands: Any) -> None:
    summary = "show or clear the cache of compiled kernels and tuning results"
    parser = subcommands.add_parser("cache", help=summary, description=summary)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.set_defaults(run=_cache)


def _explain(arguments: argparse.Namespace) -> int:
    from .explanation import Explanation

    try:
        if not arguments.script.is_file():
            raise ValueError(f"there is no script {arguments.script}")
        page = None if arguments.html is None else Path(arguments.html or f"{arguments.script.stem}.html").absolute()
        if page and (page.suffix == ".py" or page.resolve() == arguments.script.resolve()):
            raise ValueError(f"--html would overwrite {page}")
        if page and (page.is_dir() or not page.parent.is_dir()):
            raise ValueError(f"--html takes a file in a folder that exists, not {page}")
        explanation = Explanation(arguments.target)
    except ValueError as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return 2
    status = 0
    try:
        explanation.run_script(arguments.script, arguments.arguments)
    except (Exception, SystemExit) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != str(arguments.script):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        print("tilewright: the script failed, so only what it launched until then is explained", file=sys.stderr)
        status = 1
    print(explanation)
    if page:
        explanation.html(page)
        print(f"\nwrote {page}")
    return status


def _add_explain(subcommands: Any) -> None:
    summary = "run a script, and show what the compiler made of each kernel that it launches"
    parser = subcommands.add_parser("explain", help=summary, description=summary)
    parser.add_argument("script", type=Path)
    parser.add_argument("--target", help="by default, the one that the kernels run on; no device is needed")
    parser.add_argument("--html", nargs="?", const="", metavar="FILE", help="also write a page, by default SCRIPT.html")
    parser.add_argument("--args", dest="arguments", nargs=argparse.REMAINDER, default=[], help="the script's own")
    parser.set_defaults(run=_explain)


_SUBCOMMANDS = (_add_targets, _add_explain, _add_cache)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewright", description="A compiler for Triton-style kernels.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in _SUBCOMMANDS:
        add(subcommands)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
