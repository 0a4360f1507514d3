"""The command line. A subcommand is a function that adds its parser, listed in `_SUBCOMMANDS`.

Each imports what it needs when it runs, so that `--help` does not wait for PyTorch.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from . import __version__
from .tables import aligned

# For each vendor: the build of PyTorch that sees its cards, and the package through which we launch on them.
_DRIVERS = {"nvidia": ("CUDA", "cuda-bindings"), "amd": ("ROCm", "hip-python"), "intel": ("XPU", "dpctl")}
_READER_LEFT = 141  # the status that a shell gives a command which SIGPIPE has ended


def _complain(message: object) -> None:
    print(f"tilewright: {message}", file=sys.stderr)


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _targets(_: argparse.Namespace) -> int:
    import torch

    from .backends import registry
    from .hardware import place

    placements = [place(name) for name in registry.target_names()]
    rows = [("target", "vendor", "runs on", "warp size", "capabilities")]
    for target in placements:
        where = "simulated" if target.simulated else str(target.device)
        if target.device.type != "cpu":
            where += f" ({torch.get_device_module(target.device).get_device_name(target.device)})"
        capabilities = " ".join(sorted(target.capabilities))
        rows.append((target.name, target.vendor, where, str(target.subgroup_size), capabilities))
    print(aligned(rows))

    print('\nA simulated target runs on CPU tensors, inside `with tw.target("NAME")` or with TILEWRIGHT_TARGET=NAME.')
    for vendor, (build, package) in _DRIVERS.items():
        needs = [] if _is_installed(package) else [f"`pip install {package}`"]
        if all(target.simulated for target in placements if target.vendor == vendor):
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
            _complain(f"{len(left)} could not be removed, such as {left[0].path}")
        return 1 if left else 0
    try:
        usage = cache.usage()
    except ValueError as error:
        _complain(error)
        return 2
    rows = [
        ("folder", str(usage.directory), "(TILEWRIGHT_CACHE_DIR)"),
        ("kernels", str(usage.kernels), ""),
        ("tunings", str(usage.tunings), ""),
        ("size", f"{usage.size / 2**20:.2f} MB", ""),
        ("limit", f"{usage.limit / 2**20:g} MB", "(TILEWRIGHT_CACHE_MAX_MB)"),
    ]
    print(aligned(rows))
    return 0


def _add_cache(subcommands: Any) -> None:
    summary = "show or clear the cache of compiled kernels and tuning results"
    parser = subcommands.add_parser("cache", help=summary, description=summary)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.set_defaults(run=_cache)


def _page_path(html: str | None, script: Path) -> Path | None:
    """Checked before the script runs, which may take long, and may change directory."""
    if html is None:
        return None
    page = Path(html or f"{script.stem}.html").absolute()
    if page.suffix == ".py" or page.resolve() == script.resolve():
        raise ValueError(f"--html would overwrite {page}")
    if page.is_dir() or not page.parent.is_dir():
        raise ValueError(f"--html takes a file in a folder that exists, not {page}")
    return page


def _print_failure(error: BaseException, script: str) -> None:
    """As Python would have: from the script's own frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != script:
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _deliver(text: str, page: Path | None, html: Callable[[], str], output: TextIO) -> int:
    """The page is written first, since whoever reads the text may stop early, as `head` does."""
    try:
        if page:
            page.write_text(html(), "utf-8", "backslashreplace")
    except OSError as error:
        print(text, file=output)
        _complain(f"the page cannot be written: {error}")
        return 1
    print(f"{text}\n\nwrote {page}" if page else text, file=output)
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    from .explanation import Explanation

    try:
        if not arguments.script.is_file():
            raise ValueError(f"there is no script {arguments.script}")
        page = _page_path(arguments.html, arguments.script)
        explanation = Explanation(arguments.target)
    except ValueError as error:
        _complain(error)
        return 2
    status, script, output = 0, os.path.abspath(arguments.script), sys.stdout
    try:
        explanation.run_script(arguments.script, arguments.arguments)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        _print_failure(error, script)
        _complain("the script failed, so only what it launched until then is explained")
        status = 1
    return _deliver(explanation.text(arguments.decisions), page, explanation.html, output) or status


def _add_explain(subcommands: Any) -> None:
    summary = "run a script, and say what bounds each kernel that it launches, and what to change"
    parser = subcommands.add_parser("explain", help=summary, description=summary)
    parser.add_argument("script", type=Path)
    parser.add_argument("--target", help="by default, the one that the kernels run on; no device is needed")
    parser.add_argument("--decisions", action="store_true", help="list every decision of the compiler under its line")
    parser.add_argument("--html", nargs="?", const="", metavar="FILE", help="also write a page, by default SCRIPT.html")
    parser.add_argument("--args", dest="arguments", nargs=argparse.REMAINDER, default=[], help="the script's own")
    parser.set_defaults(run=_explain)


def _profile_words(arguments: argparse.Namespace) -> tuple[Path, str | None, list[str]]:
    """The script, the page and the script's own arguments. `--html` may stand on either side of the script."""
    html, words = arguments.html, [*filter(None, [arguments.script]), *arguments.arguments]
    if html and html.endswith(".py"):  # what argparse took for the page is the script
        html, words = "", [html, *words]
    if not words:
        raise ValueError("profile takes a script to run")
    script = Path(words.pop(0))
    if html is None and words and words[0].partition("=")[0] == "--html":
        html = words.pop(0).partition("=")[2]
        if not html and words and words[0].endswith((".html", ".htm")):
            html = words.pop(0)
    if words[:1] == ["--args"]:
        return script, html, words[1:]
    if html is None and "--html" in words:
        _complain("this --html goes to the script; for a page, put it right after the script's name")
    return script, html, words


def _profile(arguments: argparse.Namespace) -> int:
    try:
        script, html, words = _profile_words(arguments)
        if not script.is_file():
            raise ValueError(f"there is no script {script}")
        path = _page_path(html, script)
    except ValueError as error:
        _complain(error)
        return 2

    from .profiling import page, text
    from .profiling.recording import Recording
    from .profiling.report import report_on
    from .scripts import run_script

    status, absolute, recording, output = 0, os.path.abspath(script), Recording(), sys.stdout
    try:
        with recording.watching():
            run_script(script, words)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        _print_failure(error, absolute)
        _complain("the script failed, so only what it launched until then is profiled")
        status = 1
    try:
        report = report_on(recording)
    except KeyboardInterrupt:
        _complain("the profile was interrupted")
        return 1
    return _deliver(f"\n{text.render(report)}", path, lambda: page.document(report, script.name), output) or status


def _add_profile(subcommands: Any) -> None:
    summary = "run a script, and rank its kernels by time, each with its bandwidth and FLOP/s beside the device's"
    usage = "%(prog)s SCRIPT [--html [FILE]] [ARGS ...]"
    parser = subcommands.add_parser("profile", help=summary, description=summary, usage=usage)
    parser.add_argument("--html", nargs="?", const="", metavar="FILE", help="also write a page, by default SCRIPT.html")
    parser.add_argument("script", nargs="?", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own")
    parser.set_defaults(run=_profile)


def _bundle(arguments: argparse.Namespace) -> int:
    from . import bundling

    try:
        if not arguments.script.is_file():
            raise ValueError(f"there is no script {arguments.script}")
        job = bundling.Job.checked(arguments.script, arguments.arguments, arguments.output, not arguments.no_launch)
        targets = bundling.target_names(arguments.target)
    except ValueError as error:
        _complain(error)
        return 2
    try:
        bundle = job.write(targets)
    except bundling.NothingWritten as error:
        _complain(error)
        return 1
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        _print_failure(error, str(job.script))
        _complain(f"{job.output} was not written")
        return 1
    if not arguments.quiet:
        print(bundling.summary(bundle))
    return 0


def _add_bundle(subcommands: Any) -> None:
    summary = "run a script, and write one file with every binary and tuning result that it needed"
    parser = subcommands.add_parser("bundle", help=summary, description=summary)
    parser.add_argument("script", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--target", nargs="+", action="extend", default=[], metavar="NAME", help="by default, where the kernels run"
    )
    parser.add_argument("--no-launch", action="store_true", help="compile the script's kernels without running them")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no summary")
    parser.add_argument("--args", dest="arguments", nargs=argparse.REMAINDER, default=[], help="the script's own")
    parser.set_defaults(run=_bundle)


def _selftest(arguments: argparse.Namespace) -> int:
    from .selftest.child import CannotTest
    from .selftest.report import selftest

    try:
        if not 0 < arguments.time_limit < 1e6:
            raise ValueError(f"--time-limit takes a positive number of seconds, not {arguments.time_limit:g}")
        return 0 if selftest(arguments.target, arguments.time_limit) else 1
    except (CannotTest, ValueError) as error:
        _complain(error)
        return 2
    except KeyboardInterrupt:
        _complain("the self-test was interrupted")
        return 1


def _add_selftest(subcommands: Any) -> None:
    summary = "check the card that is present against PyTorch, and print a report"
    parser = subcommands.add_parser("selftest", help=summary, description=summary)
    parser.add_argument("--target", metavar="NAME", help="by default the first card's, or else cpu")
    parser.add_argument("--time-limit", type=float, default=60, metavar="SECONDS", help="for each check; by default 60")
    parser.set_defaults(run=_selftest)


_SUBCOMMANDS = (_add_targets, _add_selftest, _add_explain, _add_profile, _add_bundle, _add_cache)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewright", description="A compiler for Triton-style kernels.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in _SUBCOMMANDS:
        add(subcommands)
    arguments = parser.parse_args(argv)
    output = sys.stdout
    try:
        status = arguments.run(arguments)
        if output and not output.closed:
            output.flush()
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        return _READER_LEFT
    return status
