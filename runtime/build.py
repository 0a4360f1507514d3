"""From a kernel to its artifact, through the cache on disk."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..backends.interface import Artifact, Backend
from ..compiler.analysis.alias import UNKNOWN, AliasAnalysis
from ..compiler.ir import Function, Location, Options, Remark, Target
from . import cache
from .caching.fingerprints import digest
from .launch.overlap import AliasGroups

# Held while anything is traced, compiled or loaded: threads that need one kernel then build it once, and a process
# never forks with the compiler halfway through something.
COMPILING = threading.RLock()
if hasattr(os, "fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


class _Conditions(NamedTuple):
    """What a launch must know, to tell whether a binary suits it. It is kept with the artifact, which saves a trace."""

    written: frozenset[int]
    most_programs: int


def _encode(artifact: Artifact, conditions: _Conditions) -> bytes:
    remarks = [dataclasses.asdict(remark) for remark in artifact.remarks]
    head = [artifact.asm, artifact.metadata, remarks, sorted(conditions.written), conditions.most_programs]
    return json.dumps(head).encode() + b"\n" + artifact.binary


def _decode(content: bytes) -> tuple[Artifact, _Conditions]:
    head, _, binary = content.partition(b"\n")
    asm, metadata, remarks, written, most_programs = json.loads(head)
    remarks = [Remark(each["topic"], each["text"], Location.from_dict(each["location"])) for each in remarks]
    return Artifact(binary, asm, metadata, remarks), _Conditions(frozenset(written), most_programs)


@dataclasses.dataclass(eq=False)
class Build:
    """One compilation, which is done when its artifact is first asked for."""

    key: str
    trace: Callable[[], Function]
    backend: Backend
    target: Target
    options: Options
    _artifact: Artifact | None = None
    _conditions: _Conditions | None = None
    _function: Function | None = None

    @property
    def function(self) -> Function:
        # Not a cached_property: up to Python 3.11 that has a lock, which a fork would leave held in the child.
        if self._function is None:
            with COMPILING:
                if self._function is None:
                    self._function = self._with_grid_limit(self.trace())
        return self._function

    def _with_grid_limit(self, function: Function) -> Function:
        from ..compiler.analysis.index.grid import most_programs

        if self.options.large_grid or not function.allows("small-grids"):
            return function
        return dataclasses.replace(function, most_programs=most_programs(function))

    @property
    def conditions(self) -> _Conditions:
        if self._conditions is None:
            written = AliasAnalysis(self.function).written
            written = frozenset(range(len(self.function.parameters))) if UNKNOWN in written else written
            self._conditions = _Conditions(written, self.function.most_programs)
        return self._conditions

    @property
    def written(self) -> frozenset[int]:
        """The parameters that the kernel may write through."""
        return self.conditions.written

    @property
    def most_programs(self) -> int:
        """Along each axis of the grid."""
        return self.conditions.most_programs

    def with_aliases(self, groups: AliasGroups) -> Build:
        """The same kernel, for launches in which these parameters overlap."""
        numbers = {place: number for number, group in enumerate(groups) for place in group}

        def trace() -> Function:
            function = self.function.forked()
            function.parameters = [
                dataclasses.replace(parameter, alias_group=numbers.get(place))
                for place, parameter in enumerate(function.parameters)
            ]
            return function

        key = digest(self.key, groups)
        return Build(key, trace, self.backend, self.target, self.options, _conditions=self.conditions)

    def is_done(self) -> bool:
        """Whether this process or the disk has the artifact."""
        if self._artifact is None and (content := cache.read(self.key, cache.KERNEL)):
            self._artifact, self._conditions = _decode(content)
        return self._artifact is not None

    def compile(self) -> bytes:
        return _encode(self.backend.compile(self.function, self.target, self.options), self.conditions)

    def finish(self, content: bytes) -> None:
        """Take what `compile` returned, here or in another process."""
        cache.write(self.key, cache.KERNEL, content)
        self._artifact, self._conditions = _decode(content)

    def complete(self) -> Artifact:
        """Read the artifact from the disk, or else compile it now."""
        if self._artifact is None:
            with COMPILING:
                if not self.is_done():
                    self.finish(self.compile())
        assert self._artifact is not None
        return self._artifact

    @property
    def artifact(self) -> Artifact:
        return self.complete()
