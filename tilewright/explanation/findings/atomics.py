"""Atomics whose updates could be combined before they reach memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...compiler.ir import Effect, Op
from ...compiler.ir.effects import ACCESSES
from ..verdict import roughly
from . import cures, wording
from .evidence import Access, Evidence, Suspect

_COMBINERS = {"add": "tl.sum", "max": "tl.max", "min": "tl.min", "xor": "tl.xor_sum"}
_FEWEST_REPEATS = 4


def _only_accumulates(op: Op, evidence: Evidence) -> bool:
    """One whose result is used is a lock or a ticket. One that asks for release, or for the system, is a signal."""
    if op.name != "atomic" or op.attrs["kind"] not in _COMBINERS or evidence.users[op.result]:
        return False
    return op.attrs["order"] != "release" and op.attrs["scope"] != "system"


def _combinable(evidence: Evidence) -> Iterator[Access]:
    """Any other kind of access to its memory may see or undo each update, even one that the sampled programs skip."""
    in_source = [op for op in evidence.function.body.walk() if op.name in ACCESSES]
    for access in (each for each in evidence.accesses if _only_accumulates(each.op, evidence)):
        neighbours = (op for op in in_source if evidence.may_meet(op, access.op))
        if all(_only_accumulates(op, evidence) and op.attrs["kind"] == access.op.attrs["kind"] for op in neighbours):
            yield access


def _fewer_updates(access: Access, evidence: Evidence) -> str:
    op, pattern = access.op, access.pattern
    if pattern and pattern.distinct >= 0.5:
        advice = "Let each program combine more of the data in a variable, and update memory once, at its end. "
        return advice + "Or store each program's result apart, and combine them in a second kernel."
    if op.attrs["kind"] == "add" and op.operand("value").constant == 1 and evidence.is_gathered(access):
        return (
            f"Count each program's indices with `tl.histogram`, under the same mask, and add its result to "
            f"{access.tensor} in one atomic."
        )
    values, combiner = wording.argument(access.site, 1, "val", "the values"), _COMBINERS[op.attrs["kind"]]
    return (
        f"Combine the elements of {values} that share an address first, with `{combiner}`, so that a program updates "
        "each address once."
    )


def contended(evidence: Evidence) -> Iterator[Suspect]:
    for access in (each for each in _combinable(evidence) if each.transfers[0].contended):
        launch = evidence.model.launch
        updates = access.transfers[0].contended * launch.code.team.subgroups * launch.workgroups
        count = f"{'About' if access.pattern else 'At least'} {roughly(updates)}" if evidence.scenario.grid else "Many"
        problem = f"{count} updates go to one element of {access.tensor}, and the cache does them one after another."
        cure = cures.moving(access.became, lambda transfer: replace(transfer, contended=0))
        yield Suspect("contended atomic", access.site, problem, _fewer_updates(access, evidence), cure, access.tensor)


def _stays_in_place(atomic: Op, loop: Op, evidence: Evidence) -> bool:
    inside = {value for region in loop.regions for value in region.defined()}
    origins = inside.intersection(evidence.origins([atomic.pointer]))
    return all(value.op and not value.op.regions and value.op.effect is Effect.NONE for value in origins)


def _once_in(repeats: float, access: Access) -> cures.Cure:
    fewer = cures.moving(access.became, lambda t: replace(t, size=t.size / repeats, lines=t.lines / repeats))
    return cures.together(fewer, cures.cheaper(access.became, 1 / repeats))


def repeated(evidence: Evidence) -> Iterator[Suspect]:
    """Every iteration of a loop updates the same addresses."""
    for access in (each for each in _combinable(evidence) if not (each.pattern and each.transfers[0].contended)):
        ops, repeats = evidence.function.body.walk(), float(access.transfers[0].runs.mean())
        loops = [op for op in ops if op.is_loop and access.op in op.walk()]
        if loops and repeats >= _FEWEST_REPEATS and _stays_in_place(access.op, loops[-1], evidence):
            problem = f"Every iteration of its loop updates the same elements of {access.tensor}, in memory."
            advice = (
                f"Unless something else reads {access.tensor} meanwhile, keep the running result in a variable, and "
                "update memory once, after the loop. Leave out the values that are masked off or skipped, and mask off "
                "the elements that no iteration updates. A sum of floats then rounds differently."
            )
            yield Suspect("atomic in a loop", access.site, problem, advice, _once_in(repeats, access))
