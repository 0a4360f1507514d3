"""Decides whether a target meets a `tw_requires` marker: by capability and vendor, never by wave size."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from functools import cache

import pytest

from ..backends import registry
from ..hardware import Placement


@cache
def _known() -> tuple[frozenset[str], frozenset[str]]:
    """The capabilities and the vendors of every installed back end."""
    targets = [registry.by_name(name)[1] for name in registry.target_names()]
    capabilities = frozenset(word for target in targets for word in target.capabilities)
    return capabilities, frozenset(target.vendor for target in targets)


def _check(kind: str, word: object, known: Collection[str]) -> None:
    if not isinstance(word, str) or word not in known:
        close = difflib.get_close_matches(str(word).lower(), known, n=1)
        advice = f"did you mean {close[0]!r}? " if close else ""
        raise ValueError(f"unknown {kind} {word!r}; {advice}choose from {', '.join(sorted(known))}")


def unmet(mark: pytest.Mark, placement: Placement | None) -> str | None:
    """Why the target is to be skipped, if it is. A faulty marker raises ValueError, lest a typo skip for ever."""
    known_capabilities, known_vendors = _known()
    if extra := sorted(mark.kwargs.keys() - {"vendor"}):
        raise ValueError(f"unknown keyword {extra[0]!r}; the marker takes capabilities and vendor=")
    vendor = mark.kwargs.get("vendor", ())
    vendors = list(vendor) if isinstance(vendor, tuple | list) else [vendor]
    if not mark.args and not vendors:
        raise ValueError('name a capability, such as "mma", or a vendor, such as vendor="amd"')
    for capability in mark.args:
        _check("capability", capability, known_capabilities)
    for vendor in vendors:
        _check("vendor", vendor, known_vendors)

    if placement is None:
        raise ValueError("the test must take the fixture tw_target")
    if vendors and placement.vendor not in vendors:
        return f"needs vendor {' or '.join(vendors)}, and {placement.name}'s is {placement.vendor}"
    if missing := [capability for capability in mark.args if capability not in placement.capabilities]:
        return f"needs {' and '.join(missing)}, which {placement.name} lacks"
    return None
