"""Notes the builds and the tuning results that a workload needs, while `tilewright bundle` runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .file_format import Tuning
from .identity import Identity

if TYPE_CHECKING:
    from ..build import Build


@dataclasses.dataclass
class Recording:
    builds: dict[Identity, Build] = dataclasses.field(default_factory=dict)
    # Once a choice is here, launches keep to it: the binaries that were noted are those of its configuration.
    tunings: dict[Identity, Tuning] = dataclasses.field(default_factory=dict)
    # A `warmup` notes every configuration's binary, so a later search may still replace its choice.
    provisional: dict[Identity, Tuning] = dataclasses.field(default_factory=dict)


RECORDINGS: list[Recording] = []
DEFERRED: list[list[Build]] = []  # for each `compile_only` that is open, what it will compile


@contextmanager
def record() -> Iterator[Recording]:
    RECORDINGS.append(Recording())
    try:
        yield RECORDINGS[-1]
    finally:
        RECORDINGS.pop()


def note(build: Build) -> None:
    for recording in RECORDINGS:
        recording.builds.setdefault(build.identity, build)
        for earlier in build.prerequisites:
            note(earlier)
