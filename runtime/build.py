"""From a kernel to its artifact, through the loaded bundles and the cache on disk."""

from __future__ import annotations

import dataclasses
import gc
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..backends.interface import Artifact, Backend, Stages
from ..compiler.analysis.alias import UNKNOWN, AliasAnalysis
from ..compiler.ir import Function, Options, Parameter, Remark, Target
from ..language.semantics.values import Composite
from . import cache
from .bundles import loaded
from .bundles.identity import Identity
from .caching.fingerprints import Place, digest
from .launch.overlap import AliasGroups

# Held while anything is traced, compiled or loaded: threads that need one kernel then build it once, and a process
# never forks with the compiler halfway through something.
COMPILING = threading.RLock()
if hasattr(os, "fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)
_BETWEEN_COLLECTIONS = 200_000  # new objects, which take some tens of megabytes


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Each pass builds a function that the next one drops. At Python's usual pace those look long-lived, and set off
    full collections, each of which visits all of PyTorch's objects and takes as long as compiling a small kernel."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _BETWEEN_COLLECTIONS), *usual[1:])  # 0 means never
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class _Conditions(NamedTuple):
    """What a launch must know, to tell whether a binary suits it. It is kept with the artifact, which saves a trace."""

    written: frozenset[int]
    most_programs: int


def _encode(artifact: Artifact, conditions: _Conditions, places: Sequence[Place]) -> bytes:
    remarks = [dataclasses.asdict(remark) for remark in artifact.remarks]
    head = [artifact.asm, artifact.metadata, remarks, sorted(conditions.written), conditions.most_programs, places]
    return json.dumps(head).encode() + b"\n" + artifact.binary


def _decode(content: bytes) -> tuple[Artifact, _Conditions, tuple[Place, ...]]:
    head, _, binary = content.partition(b"\n")
    asm, metadata, remarks, written, most_programs, places = json.loads(head)
    remarks = [Remark.from_dict(each) for each in remarks]
    conditions = _Conditions(frozenset(written), most_programs)
    return Artifact(binary, asm, metadata, remarks), conditions, tuple(Place(*place) for place in places)


def _relocated(artifact: Artifact, before: Sequence[Place], now: Sequence[Place]) -> Artifact:
    if before == now:
        return artifact
    from .caching.relocation import relocated

    return relocated(artifact, before, now)


def _parameters(described: Any) -> Iterator[Parameter]:
    if isinstance(described, Parameter):
        yield described
    elif isinstance(described, tuple | list | Composite):
        for part in described.__parts__() if isinstance(described, Composite) else described:
            yield from _parameters(part)


@dataclasses.dataclass(eq=False)
class Build:
    """One compilation, which is done when its artifact is first asked for."""

    key: str
    trace: Callable[[], Function]
    backend: Backend
    target: Target
    options: Options
    places: tuple[Place, ...]  # where the source is, in the order that goes with `key`
    identify: Callable[[], Identity]
    described: Mapping[str, Any]  # the arguments, as the front end is told of them
    requirements: tuple[str, ...] = ()  # see `Backend.requirements`
    bundle_places: tuple[Place, ...] = ()  # in the order that goes with the identity, if that is another
    alias_groups: AliasGroups = ()
    # The builds whose conditions a launch reads on its way to this one. A bundle needs them too.
    prerequisites: tuple[Build, ...] = ()
    is_bundled: bool = False
    _artifact: Artifact | None = None
    _conditions: _Conditions | None = None
    _function: Function | None = None
    _listings: tuple[Artifact, dict[str, str]] | None = None

    @property
    def parameters(self) -> list[Parameter]:
        """The function's, without tracing it."""
        return list(_parameters(list(self.described.values())))

    @property
    def identity(self) -> Identity:
        """What a bundle knows it by."""
        overlaps = tuple(tuple(self.parameters[place].name for place in group) for group in self.alias_groups)
        return dataclasses.replace(self.identify(), overlaps=overlaps)

    @property
    def function(self) -> Function:
        # Not a cached_property: up to Python 3.11 that has a lock, which a fork would leave held in the child.
        if self._function is None:
            with COMPILING:
                if self._function is None:
                    self._function = self.trace()
        return self._function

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

        return self._variant(key=digest(self.key, groups), trace=trace, alias_groups=groups)

    def with_split_sums(self) -> Build:
        """The same kernel, for launches in which a few programs each take a long sum."""

        def identify() -> Identity:
            identity = self.identify()
            return dataclasses.replace(identity, options=tuple(sorted([*identity.options, ("split_sums", "True")])))

        key, options = digest(self.key, "split_sums"), dataclasses.replace(self.options, split_sums=True)
        return self._variant(key=key, trace=lambda: self.function.forked(), options=options, identify=identify)

    def _variant(self, **changes: Any) -> Build:
        variant = dataclasses.replace(self, **changes)
        variant.prerequisites, variant.is_bundled, variant._artifact, variant._function = (self,), False, None, None
        # A bundle's conditions are those of the release that built it, and say nothing of a binary compiled now.
        variant._conditions = None if self.is_bundled else self.conditions
        variant.requirements = tuple(self.backend.requirements(self.target))
        variant.take_from_bundle()
        return variant

    def take_from_bundle(self) -> bool:
        """Before anything reads the conditions, since a bundle's binary comes with its own."""
        if loaded.BUNDLES and (binary := loaded.binary_for(self.identity, self.backend)):
            self._conditions, self.is_bundled = _Conditions(binary.written, binary.most_programs), True
            self.requirements = binary.requires
            self._artifact = _relocated(binary.artifact, binary.places, self.bundle_places or self.places)
        return self.is_bundled

    @property
    def is_in_memory(self) -> bool:
        return self._artifact is not None

    def is_done(self) -> bool:
        """Whether this process or the disk has the artifact."""
        if self._artifact is None and (content := cache.read(self.key, cache.KERNEL)):
            artifact, conditions, places = _decode(content)
            # Assertions that the host does not report have their file's name among the binary's data.
            if places == self.places or not self.options.debug or "sites" in artifact.metadata:
                self._conditions, self._artifact = conditions, _relocated(artifact, places, self.places)
        return self._artifact is not None

    def compile(self) -> bytes:
        if loaded.is_compiling_forbidden():
            raise loaded.missing_binary(self.identity, self.backend)
        with _collecting_seldom():
            artifact = self.backend.compile(self.function, self.target, self.options)
            return _encode(artifact, self.conditions, self.places)

    def finish(self, content: bytes) -> None:
        """Take what `compile` returned, here or in another process."""
        cache.write(self.key, cache.KERNEL, content)
        self._artifact, self._conditions, _ = _decode(content)

    def complete(self) -> Artifact:
        """Read the artifact from the disk, or else compile it now."""
        if self._artifact is None:
            with COMPILING:
                if not self.is_done():
                    self.finish(self.compile())
        assert self._artifact is not None
        return self._artifact

    @property
    def listings(self) -> dict[str, str]:
        if self._listings is None or self._listings[0] is not self.artifact:  # a variant starts as a copy
            with COMPILING:
                self._listings = self.artifact, self.backend.listings(self.artifact, self.target)
        return self._listings[1]

    def stages(self) -> Stages:
        """The IR that the artifact was made from, and the cost model's view of it. This lowers the kernel again."""
        with COMPILING, _collecting_seldom():
            return self.backend.stages_behind(self.artifact, self.function, self.target, self.options)

    @property
    def artifact(self) -> Artifact:
        return self.complete()
