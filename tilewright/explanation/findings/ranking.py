"""Prices each suspect, and keeps the dearest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ...compiler.cost.prediction import predict
from ..excerpts import Line, line_of
from . import accesses, arithmetic, atomics, loops, products, resources
from .evidence import Evidence, Suspect

_DETECTORS = (
    accesses.scattered,
    accesses.narrow,
    atomics.contended,
    atomics.repeated,
    accesses.masked_off,
    products.dots_by_fma,
    products.small_dots,
    products.widened_operands,
    products.products_by_hand,
    arithmetic.divisions,
    arithmetic.double_precision,
    loops.late_loads,
    loops.small_steps,
    resources.spills,
    resources.few_programs,
)
_MOST_FINDINGS = 5
_LEAST_SHARE = 0.15  # of the time; the model cannot tell less from nothing
_LEAST_MICROSECONDS = 2


@dataclass(frozen=True)
class Finding:
    kind: str  # such as "strided access"
    line: Line
    problem: str
    advice: str
    share: float  # of the launch's time, that following the advice would save
    also: tuple[Line, ...] = ()  # the other lines with the same fault, which the share includes


def _priced(suspects: Sequence[Suspect], evidence: Evidence) -> Finding | None:
    first, mended, now = suspects[0], evidence.model, evidence.prediction.microseconds
    for suspect in suspects:
        mended = suspect.cure(mended)
    if first.burden:
        now = predict(first.burden(evidence.model)).microseconds
    saved = now - predict(mended).microseconds
    if saved < max(_LEAST_SHARE * now, _LEAST_MICROSECONDS):
        return None
    line, *also = dict.fromkeys(line_of(suspect.site) for suspect in suspects)
    return Finding(first.kind, line, first.problem, first.advice, float(saved / now), tuple(also))


def findings_in(evidence: Evidence) -> list[Finding]:
    """Suspects with one cause are priced together, since each may hide what the others cost."""
    groups = defaultdict[Hashable, list[Suspect]](list)
    for detector in _DETECTORS:
        for suspect in detector(evidence):
            groups[suspect.kind, suspect.cause].append(suspect)
    findings = [finding for group in groups.values() if (finding := _priced(group, evidence))]
    return sorted(findings, key=lambda finding: -finding.share)[:_MOST_FINDINGS]
