"""The bundles that this process has loaded: what they hold for a launch, or why they hold nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...backends.interface import Backend
from ..errors import NotCompiled
from .file_format import Binary, Bundle, Tuning
from .identity import Identity, Words

NO_COMPILE = "TILEWRIGHT_NO_COMPILE"
_MOST_DIFFERENCES = 8  # in one message

BUNDLES: list[Bundle] = []
_BINARIES: dict[Identity, list[Binary]] = {}  # several, where they are for different processors; the latest first
_TUNINGS: dict[Identity, Tuning] = {}


def add(bundle: Bundle) -> None:
    for binary in bundle.binaries:
        _BINARIES.setdefault(binary.identity, []).insert(0, binary)
    _TUNINGS.update({tuning.identity: tuning for tuning in bundle.tunings})
    BUNDLES.append(bundle)


def clear() -> None:
    for table in BUNDLES, _BINARIES, _TUNINGS:
        table.clear()


def binary_for(identity: Identity, backend: Backend) -> Binary | None:
    return next((binary for binary in _BINARIES.get(identity, ()) if not backend.unmet(binary.requires)), None)


def tuning_for(identity: Identity) -> Tuning | None:
    return _TUNINGS.get(identity)


def is_compiling_forbidden() -> bool:
    value = os.environ.get(NO_COMPILE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{NO_COMPILE} must be 0 or 1, not {value!r}")
    return value == "1"


def _different_words(what: str, wanted: Words, held: Words, absent: str) -> list[str]:
    here, there = dict(wanted), dict(held)
    return [
        f"{what} `{name}` is {here.get(name, absent)}; it was built for {there.get(name, absent)}"
        for name in here | there
        if here.get(name) != there.get(name)
    ]


def _differences(wanted: Identity, held: Identity) -> list[str]:
    found = _different_words("argument", wanted.arguments, held.arguments, "nothing")
    found += _different_words("option", wanted.options, held.options, "the default")
    if wanted.overlaps != held.overlaps:
        here, there = (
            " and ".join(f"`{'`, `'.join(group)}`" for group in each.overlaps) or "none" for each in (wanted, held)
        )
        found.append(f"the arguments that overlap are {here}; it was built for {there}")
    if not found and wanted.traced != held.traced:
        found.append(
            "it traces to other code: a class or a Python function that it uses at compile time has changed, "
            "or this release of Tilewright traces it differently"
        )
    return found


def _reason(wanted: Identity, held: Sequence[Identity], what: str) -> str:
    if not BUNDLES:
        return "No bundle is loaded (`tw.load_bundle`), and the cache does not have it."
    where = ", ".join(f"{bundle.path} (built by Tilewright {bundle.release})" for bundle in BUNDLES)
    targets = sorted({target for bundle in BUNDLES for target in bundle.targets})
    if targets and wanted.target not in targets:
        return f"The targets in {where} are {', '.join(targets)}: build it with `--target {wanted.target}`."
    held = [each for each in held if (each.kernel, each.target) == (wanted.kernel, wanted.target)]
    if not held:
        return f"There is no {what} for this kernel in {where}: launch it in the script that makes the bundle."
    held = [each for each in held if each.source == wanted.source]
    if not held:
        return (
            f"The kernel's source, or a function or a global that it uses, has changed since {where} was made: "
            "build the bundle again."
        )
    nearest = min((_differences(wanted, each) for each in held), key=len)
    lines = nearest[:_MOST_DIFFERENCES] or ["its configuration is not among those that this launch may take"]
    return "\n  ".join([f"Against the nearest {what} in {where}:", *lines])


def missing_binary(wanted: Identity, backend: Backend) -> NotCompiled:
    if unsuitable := _BINARIES.get(wanted):
        needs = min((backend.unmet(binary.requires) for binary in unsuitable), key=len)
        reason = f"The bundle's binary needs what this machine or this release lacks: {', '.join(needs)}."
    else:
        reason = _reason(wanted, list(_BINARIES), "binary")
    if not BUNDLES:
        reason += "".join(f"\n  `{name}` is {words}" for name, words in wanted.arguments + wanted.options)
    return NotCompiled(f"{wanted.kernel} would have to be compiled for {wanted.target}, and {NO_COMPILE}=1. {reason}")


def missing_tuning(wanted: Identity) -> NotCompiled:
    reason = _reason(wanted, list(_TUNINGS), "tuning result")
    if not BUNDLES:
        reason += "".join(f"\n  `{name}` is {words}" for name, words in wanted.arguments)
    return NotCompiled(f"{wanted.kernel} would have to be tuned for {wanted.target}, and {NO_COMPILE}=1. {reason}")
