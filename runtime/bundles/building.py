"""Compiles a workload's kernels ahead of time: `tw.compile_only`, and making a bundle of what was recorded."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...compiler.ir import CompilationError, OutOfResources
from .. import hooks, targets
from ..autotuning.workers import compile_in_parallel
from ..build import Build
from ..launch.splitting import may_be_split
from . import recording
from .file_format import Binary, Bundle
from .recording import DEFERRED, RECORDINGS, Recording

_SECONDS_BETWEEN_LINES = 2.0  # of progress, where stderr is not a terminal


def _compile_all(builds: Sequence[Build], shows_progress: bool) -> None:
    missing, shown, last = list({build.key: build for build in builds if not build.is_done()}.values()), 0, 0.0

    def progress(done: int, total: int) -> None:
        nonlocal shown, last
        is_due = sys.stderr.isatty() or done == total or time.perf_counter() - last > _SECONDS_BETWEEN_LINES
        if shows_progress and done > shown and is_due:
            shown, last = done, time.perf_counter()
            end = "\r" if sys.stderr.isatty() and done < total else "\n"
            print(f"tilewright: compiled {done}/{total}", end=end, file=sys.stderr, flush=True)

    compile_in_parallel(missing, progress)
    for done, build in enumerate(missing, 1):
        try:
            build.complete()
        except OutOfResources as error:  # the launch that asked for it is no longer on the stack
            error.add_note(f"The kernel is {build.identity.kernel}, and the target {build.target.name}.")
            raise
        progress(done, len(missing))


def _compile_with_splits(builds: list[Build], shows_progress: bool) -> list[Build]:
    """Whether a sum is split turns on sizes that a kind of argument does not fix, so any later launch may want it."""
    _compile_all(builds, shows_progress)
    splits = [build.with_split_sums() for build in dict.fromkeys(builds) if may_be_split(build)]
    _compile_all(splits, shows_progress)
    return builds + splits


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, no launch in the process runs, and no autotuner times anything. On leaving, the kernels that would have
    run, and those of `warmup`, are compiled in parallel, for the cache and for the bundle that is being made."""
    builds: list[Build] = []
    DEFERRED.append(builds)
    try:
        with hooks.intercept(lambda launch, _: builds.append(launch.compiled.build)):
            yield
    finally:
        DEFERRED.pop()
    if not RECORDINGS:  # which compiles everything at its own end
        _compile_with_splits(builds, shows_progress=False)


def _note_and_run(launch: hooks.PendingLaunch, proceed: Callable[[], None]) -> None:
    build = launch.compiled.build
    if not DEFERRED and not launch.compiled.is_simulated_on(launch.device):
        build.complete()  # first, because the script may catch a failure and go on
        recording.note(build)
        return proceed()
    recording.note(build)
    if DEFERRED:
        return proceed()
    try:
        with targets.target("cpu"):  # the same results as the simulator's, thousands of times sooner
            launch.kernel[launch.grid](**launch.arguments, **launch.options)
    except (CompilationError, OutOfResources):
        proceed()


@contextmanager
def record_launches() -> Iterator[Recording]:
    with recording.record() as recorded, hooks.intercept(_note_and_run):
        yield recorded


def bundle_of(recorded: Recording, path: Path, release: str) -> Bundle:
    builds = _compile_with_splits(list(recorded.builds.values()), shows_progress=True)
    binaries = []
    for identity, build in {build.identity: build for build in builds}.items():
        conditions, places = (build.written, build.most_programs), build.bundle_places or build.places
        binaries.append(Binary(identity, build.requirements, *conditions, places, build.artifact))
    return Bundle(path, release, binaries, list((recorded.provisional | recorded.tunings).values()))
