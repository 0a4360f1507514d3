"""A launch that asks too much of a multiprocessor, or too little of the card."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...compiler.cost.chip import Pipe
from ...compiler.cost.prediction import Bound, Model
from ...compiler.gpu import MOST_THREADS
from ..machine_code import SPILLS
from ..verdict import has_estimated_registers
from . import wording
from .evidence import Evidence, Suspect

_ROOMY_TILE = 64  # elements for each thread, beside which there are registers for the rest of a kernel
_FEWEST_MULTIPROCESSORS = 32  # that a card is taken to have, where nothing says which card it is


def _with_spills_in_the_loop(evidence: Evidence, model: Model) -> Model:
    """The model has each spilled register written and read once. The machine code says how many the hot loop moves."""
    hot, count = evidence.hot, dict(evidence.hot.by_kind()).get(SPILLS, 0)
    if hot.loop is None or hot.is_whole_kernel or not count:
        return model
    op = hot.loop.body.ops[0]
    work = {**model.costs[op].work, Pipe.ACCESS: model.costs[op].work.get(Pipe.ACCESS, 0) + count}
    return replace(model, costs={**model.costs, op: replace(model.costs[op], work=work)})


def _more_room(elements: int, evidence: Evidence) -> str:
    options, chip = evidence.compiled.build.options, evidence.model.chip
    if options.maxnreg:
        return f"Leave `maxnreg={options.maxnreg}` out, or raise it."
    if options.waves_per_eu > 1 and evidence.compiled.target.vendor == "amd":
        return f"Leave `waves_per_eu={options.waves_per_eu}` out, or lower it."
    smaller = "a smaller tile, with a loop or more programs to cover the rest of the data."
    threads, launch = max(2 * evidence.threads, elements // _ROOMY_TILE), evidence.model.launch
    has_all_registers = launch.registers * launch.code.team.size > 0.9 * chip.register_file
    if threads > MOST_THREADS or has_all_registers or 2 * elements > chip.register_file:
        return f"More warps would have no more registers between them. Use {smaller}"
    warps = 1 << (threads // evidence.compiled.target.subgroup_size - 1).bit_length()
    return f"Launch with `num_warps={warps}`, which leaves each thread less to hold. Or use {smaller}"


def spills(evidence: Evidence) -> Iterator[Suspect]:
    """It is blamed on the largest tile that is loaded or summed; a dot's operands wait in shared memory."""
    launch = evidence.model.launch
    tiles = list(evidence.sites(lambda op: op.name in ("dot", "dot_scaled")))
    tiles = tiles or list(evidence.sites(lambda op: op.name == "load" and op.result.shape))
    tiles = tiles or list(evidence.sites(lambda op: len(op.results) == 1 and op.result.shape))
    if not launch.spills or not tiles:
        return
    op, site = max(tiles, key=lambda pair: pair[0].result.type.numel)
    elements = op.result.type.numel
    spilled = "an estimated " * has_estimated_registers(evidence.compiled) + f"{launch.spills:,}"
    problem = (
        f"Each thread runs out of registers, and keeps {spilled} values in memory. "
        f"{wording.variable(site, 'This tile')} has {wording.by(op.result.shape)} elements, which is "
        f"{-(-elements // evidence.threads):,} for each of the {evidence.threads} threads."
    )
    yield Suspect(
        "spill",
        site,
        problem,
        _more_room(elements, evidence),
        cure=lambda model: replace(model, launch=replace(launch, spills=0)),
        burden=lambda model: _with_spills_in_the_loop(evidence, model),
    )


def few_programs(evidence: Evidence) -> Iterator[Suspect]:
    grid, chip, prediction = evidence.scenario.grid, evidence.model.chip, evidence.prediction
    knows_the_card = evidence.is_timed or evidence.scenario.is_own_card
    multiprocessors = chip.multiprocessors if knows_the_card else _FEWEST_MULTIPROCESSORS
    spread = max(1, prediction.residency.programs) * multiprocessors // prediction.workgroups
    leaves_some_idle = 2 * prediction.workgroups <= multiprocessors
    busy = max(time for bound, time in prediction.bounds.items() if bound is not Bound.WAITING)
    mostly_waits = evidence.is_timed and prediction.bounds[Bound.WAITING] > 2 * busy
    if not grid or spread < 2 or not (leaves_some_idle or mostly_waits):
        return
    programs, location = math.prod(grid), evidence.function.location
    card = f"the card's {multiprocessors}" if knows_the_card else "a GPU's dozens of"
    card += f" {evidence.compiled.target.words.multiprocessor}s"
    problem = f"The grid has only {programs:,} program{'s' * (programs > 1)} for {card}"
    if leaves_some_idle:
        problem += ", so most of them are idle."
    else:
        problem += f". They could hold {spread} times as many, and would run the others whenever one waits."
    advice = "Divide the work among more programs: give each a smaller tile, and enlarge the grid to cover the data."
    if any(evidence.sites(lambda op: op.name == "num_programs")):
        advice += " Where a loop steps by `tl.num_programs`, only the grid has to grow, with any tensor that has a "
        advice += "place for each program."
    elif (loop := evidence.hot.loop) and loop.location:
        advice += (
            f" If the iterations of the loop on line {loop.location.user.line} are independent, share them among more "
            "programs; if they only accumulate, as for a sum or a maximum, let each program store its partial result, "
            "and combine those in a second kernel."
        )
    site = next((site.chain()[0] for _, site in evidence.sites(lambda op: op.name == "program_id")), location)
    assert site
    yield Suspect("few programs", site, problem, advice, lambda model: replace(model, spread=spread))
