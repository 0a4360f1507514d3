"""Finds the build for a kernel's described arguments, and says when it has gone stale.

Tracing a long kernel takes longer than loading its binary, so where a fingerprint of the source fixes all that the
trace reads, that fingerprint is the cache's key, and a warm launch traces nothing. Otherwise the key is the traced IR.
Neither has a path in it. Loaded bundles are asked first, in the same two ways, with keys of their own.
"""

from __future__ import annotations

import dataclasses
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...backends.interface import Backend
from ...compiler.frontend import Dependency, trace
from ...compiler.ir import Function, Options, Target
from ...language.semantics.source import SourceFunction
from ...language.semantics.values import constexpr
from ..build import Build
from ..bundles import loaded
from ..bundles.identity import identify
from ..bundles.recording import RECORDINGS
from .fingerprints import OWN_CODE, Place, digest, function_digest, without_paths
from .source_fingerprint import SourceFingerprint


def specialise(
    kernel: SourceFunction, described: Mapping[str, Any], backend: Backend, target: Target, options: Options
) -> tuple[Build, list[Dependency]]:
    setting = OWN_CODE, backend.toolchain(target), target.name, options
    function: Function | None = None
    identity = None

    def build_for(key: str, places: Sequence[Place]) -> Build:
        return Build(
            digest(setting, key, without_paths(places)),
            lambda: function or trace(kernel, described, target, options)[0],
            *(backend, target, options, tuple(places)),
            lambda: identity or identify(kernel, described, target, options)[0],
            described,
            tuple(backend.requirements(target)),
        )

    if loaded.BUNDLES or RECORDINGS:
        identity, portable = identify(kernel, described, target, options)
        build = build_for(digest(identity), portable.places)
        if portable.explains(()) and build.take_from_bundle():
            return build, _with_constexpr_values(portable.pinned.values())
        function, traced = trace(kernel, described, target, options)
        if not portable.explains(traced):
            key, places = function_digest(function)
            identity = dataclasses.replace(identity, traced=key)
            build = build_for(key, places)
            if build.take_from_bundle():
                return build, _with_constexpr_values(traced)
        bundle_places = build.places

    fingerprint = SourceFingerprint([kernel, *described.values()])
    build = build_for(
        digest(fingerprint.text, kernel.__name__, os.environ.get("TRITON_F32_DEFAULT")), fingerprint.places
    )
    if function is None:
        if build.is_done():
            return build, _with_constexpr_values(fingerprint.pinned.values())
        function, traced = trace(kernel, described, target, options)
    if not fingerprint.explains(traced):
        build = build_for(*function_digest(function))
    if identity:
        build.bundle_places = bundle_places
    return build, _with_constexpr_values(traced)


def specialise_by_key(
    kernel: SourceFunction, described: Mapping[str, Any], backend: Backend, target: Target, options: Options, key: str
) -> Build:
    """For generated code, whose `key` fixes all that a trace reads. Even tracing can then be left to a worker."""
    if loaded.BUNDLES or RECORDINGS:
        return specialise(kernel, described, backend, target, options)[0]
    return Build(
        digest(OWN_CODE, backend.toolchain(target), target.name, options, key),
        lambda: trace(kernel, described, target, options)[0],
        *(backend, target, options, ()),
        lambda: identify(kernel, described, target, options)[0],
        described,
        tuple(backend.requirements(target)),
    )


def _with_constexpr_values(dependencies: Iterable[Dependency]) -> list[Dependency]:
    """A global can also be changed by assigning to its `.value`."""
    found = list(dependencies)
    return found + [Dependency(vars(d.value), "value", d.value.value) for d in found if isinstance(d.value, constexpr)]


def is_current(dependency: Dependency) -> bool:
    namespace = dependency.namespace
    try:
        now = namespace.cell_contents if isinstance(namespace, types.CellType) else namespace[dependency.name]
    except (KeyError, ValueError):
        return False
    return now is dependency.value
