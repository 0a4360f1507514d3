"""From a kernel to its artifact, through the cache on disk."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
from collections.abc import Callable

from ..backends.interface import Artifact, Backend
from ..compiler.analysis.roots import UNKNOWN, RootAnalysis
from ..compiler.ir import Function, Location, Options, Remark, Target
from . import cache
from .fingerprints import digest
from .overlap import AliasGroups

# Held while anything is traced, compiled or loaded: threads that need one kernel then build it once, and a process
# never forks with the compiler halfway through something.
COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


def _encode(artifact: Artifact, written: frozenset[int]) -> bytes:
    remarks = [dataclasses.asdict(remark) for remark in artifact.remarks]
    return json.dumps([artifact.asm, artifact.metadata, remarks, sorted(written)]).encode() + b"\n" + artifact.binary


def _decode(content: bytes) -> tuple[Artifact, frozenset[int]]:
    head, _, binary = content.partition(b"\n")
    asm, metadata, remarks, written = json.loads(head)
    remarks = [Remark(each["topic"], each["text"], Location.from_dict(each["location"])) for each in remarks]
    return Artifact(binary, asm, metadata, remarks), frozenset(written)


@dataclasses.dataclass(eq=False)
class Build:
    """One compilation, which is done when its artifact is first asked for."""

    key: str
    trace: Callable[[], Function]
    backend: Backend
    target: Target
    options: Options
    _artifact: Artifact | None = None
    _written: frozenset[int] | None = None
    _function: Function | None = None

    @property
    def function(self) -> Function:
        # Not a cached_property: up to Python 3.11 that has a lock, which a fork would leave held in the child.
        if self._function is None:
            with COMPILING:
                if self._function is None:
                    self._function = self.trace()
        return self._function

    @property
    def written(self) -> frozenset[int]:
        """The parameters that the kernel may write through. It is kept with the artifact, which saves a trace."""
        if self._written is None:
            written = RootAnalysis(self.function).written
            self._written = frozenset(range(len(self.function.parameters))) if UNKNOWN in written else written
        return self._written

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

        return Build(digest(self.key, groups), trace, self.backend, self.target, self.options, _written=self.written)

    def is_done(self) -> bool:
        """Whether this process or the disk has the artifact."""
        if self._artifact is None and (content := cache.read(self.key, cache.KERNEL)):
            self._artifact, self._written = _decode(content)
        return self._artifact is not None

    def compile(self) -> bytes:
        return _encode(self.backend.compile(self.function, self.target, self.options), self.written)

    def finish(self, content: bytes) -> None:
        """Take what `compile` returned, here or in another process."""
        cache.write(self.key, cache.KERNEL, content)
        self._artifact, self._written = _decode(content)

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
