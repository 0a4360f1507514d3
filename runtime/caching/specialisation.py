"""Finds the build for a kernel's described arguments, and says when it has gone stale.

Tracing a long kernel takes longer than loading its binary, so where a fingerprint of the source fixes all that the
trace reads, that fingerprint is the cache's key, and a warm launch traces nothing. Otherwise the key is the traced IR.
"""

from __future__ import annotations

import os
import types
from collections.abc import Iterable, Mapping
from typing import Any

from ...backends.interface import Backend
from ...compiler.frontend import Dependency, trace
from ...compiler.ir import Options, Target
from ...language.semantics.source import SourceFunction
from ...language.semantics.values import constexpr
from ..build import Build
from .fingerprints import OWN_CODE, digest, function_digest
from .source_fingerprint import SourceFingerprint


def specialise(
    kernel: SourceFunction, described: Mapping[str, Any], backend: Backend, target: Target, options: Options
) -> tuple[Build, list[Dependency]]:
    fingerprint = SourceFingerprint([kernel, *described.values()])
    setting = OWN_CODE, backend.toolchain(target), target.name, options
    key = digest(setting, fingerprint.text, fingerprint.places, kernel.__name__, os.environ.get("TRITON_F32_DEFAULT"))
    build = Build(key, lambda: trace(kernel, described, target, options)[0], backend, target, options)
    if build.is_done():
        return build, _with_constexpr_values(fingerprint.pinned.values())
    function, traced = trace(kernel, described, target, options)
    if not fingerprint.explains(traced):
        key = digest(setting, function_digest(function))
    return Build(key, lambda: function, backend, target, options), _with_constexpr_values(traced)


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
