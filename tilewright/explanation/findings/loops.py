"""Loops that wait for memory in every iteration."""

from __future__ import annotations

from collections.abc import Iterator

from ...compiler.ir.remarks import Cause
from ...compiler.schedule.operands import dots_fed_by
from . import cures, wording
from .evidence import Access, Evidence, Suspect


def _follows_a_chain(access: Access, evidence: Evidence) -> bool:
    return access.op.result in evidence.origins([access.op.pointer])


def _asks_for_one_stage(evidence: Evidence) -> bool:
    in_loops = (op.attrs.get("num_stages") for op in evidence.function.body.walk())
    return 1 in (evidence.compiled.build.options.num_stages, *in_loops)


def _way_ahead(obstacle: Cause, access: Access, evidence: Evidence) -> tuple[str, str] | None:
    """From the scheduler's remark: the cause in the user's terms, and what to do, if there is anything."""
    if obstacle is Cause.ONE_STAGE and _asks_for_one_stage(evidence):
        return "`num_stages` is 1", "Leave `num_stages` out, or make it 3. The compiler uses fewer if they do not fit."
    if obstacle is Cause.ONE_STAGE and dots_fed_by(access.op, evidence.users):
        advice = "Take fewer elements in each iteration, along the axis that the dot sums over, and more iterations."
        return "shared memory has no room for a second set of tiles", advice
    if obstacle is Cause.OVERWRITTEN and evidence.tensors_of(access.op.pointer):
        advice = (
            "Where an iteration reads what an earlier one stored, carry that value in a variable. Then store the "
            f"results in a tensor that does not overlap {access.tensor}."
        )
        return f"a store in the loop may change {access.tensor}", advice
    if obstacle is Cause.NO_REGISTERS and access.op.result.type.numel > evidence.threads:
        advice = "Raise `num_warps`, or take fewer elements in each iteration, and more iterations."
        return "its threads have no registers to hold the next tile in", advice
    return None


def late_loads(evidence: Evidence) -> Iterator[Suspect]:
    for access in (each for each in evidence.accesses if each.op.name == "load"):
        site, count = access.site, access.op.result.type.numel
        obstacles = evidence.causes(site, "pipeline")
        if _follows_a_chain(access, evidence):
            if count < evidence.threads:
                yield _chain(access, evidence)
        elif obstacles and not any(each.is_pipelined for each in evidence.remarks(site, "pipeline")):
            if found := _way_ahead(obstacles[-1], access, evidence):
                cause, advice = found
                problem = f"Each iteration waits for {wording.variable(site, 'this load')}, which is not fetched ahead "
                cure = cures.copied_ahead if dots_fed_by(access.op, evidence.users) else cures.fetched_ahead
                problem += f"because {cause}."
                yield Suspect("load not pipelined", site, problem, advice, cure(access.became), cause)


def _chain(access: Access, evidence: Evidence) -> Suspect:
    count, address = access.op.result.type.numel, wording.argument(access.site, 0, "pointer", "Its address")
    problem = (
        f"{address} depends on what this load gave in the iteration before, so each waits for memory. A program of "
        f"{evidence.threads} threads follows only {'one such chain' if count == 1 else f'{count} such chains'}."
    )
    advice = (
        f"Follow many independent chains at once: make {wording.variable(access.site, 'the index')} a tile with "
        f"{evidence.threads} of them or more, mask those that have ended, and launch fewer programs to match."
    )
    cure = cures.together(
        cures.fetched_ahead(access.became), cures.cheaper(evidence.model.costs, count / evidence.threads)
    )
    return Suspect("dependent load", access.site, problem, advice, cure)


def small_steps(evidence: Evidence) -> Iterator[Suspect]:
    """A hot loop whose tiles are too small to give most threads an element."""
    loop = evidence.hot.loop
    if loop is None or loop.location is None:
        return
    written = next((op for op, site in evidence.sites(lambda op: op.regions) if site == loop.location.user), None)
    inside = set(written.walk()) if written else set()
    loads = [each for each in evidence.accesses if each.op in inside and each.op.name == "load"]
    size = max((value.type.numel for op in inside for value in op.results), default=1)
    if not loads or 4 * size > evidence.threads or any(_follows_a_chain(each, evidence) for each in loads):
        return
    widest = max(loads, key=lambda access: access.op.result.type.numel)
    count = widest.op.result.type.numel
    problem = (
        f"Each iteration takes only {count} element{'s' * (count > 1)} of {widest.tensor}, though the program has "
        f"{evidence.threads} threads. Most of them repeat the others' work."
    )
    advice = (
        f"Work on a masked tile of at least {evidence.threads} elements: those of several iterations, if they are "
        "independent or only add up, or else those of several programs."
    )
    whole_lines = cures.coalesced({op for each in loads for op in each.became}, evidence.model.chip.cache_line)
    cure = cures.together(cures.shorter(loop, size / evidence.threads), whole_lines)
    yield Suspect("small tile", widest.site, problem, advice, cure)
