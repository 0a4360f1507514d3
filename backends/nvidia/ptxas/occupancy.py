"""Asks ptxas for fewer registers when that lets another program onto a multiprocessor.

A kernel that loads, reduces and stores in turn leaves memory idle unless other programs are in other phases, and ptxas
does not weigh that.
"""

from __future__ import annotations

from ....compiler.cost.residency import ENOUGH_PROGRAMS, registers_for, residency
from ....compiler.lane_program import LaneProgram
from ..chips import chip_of
from ..targets import NvidiaTarget
from .assembler import Assembled, Rejected, assemble

_ENOUGH_THREADS = 768
_NEAR_MISS = 12  # registers that ptxas can usually save without spilling
_HARMLESS_SPILLS = 8  # registers; so few stay in L1, and usually belong to a rare path


def with_one_more_resident(
    ptx: str, assembled: Assembled, symbol: str, code: LaneProgram, target: NvidiaTarget, has_dots: bool
) -> tuple[str, Assembled]:
    registers, chip = assembled.figures(symbol).get("n_regs"), chip_of(target)
    if registers is None:
        return ptx, assembled
    resident = residency(chip, code.team, registers, code.shared_bytes)
    wanted = resident.programs + 1
    cap = registers_for(chip, code.team, wanted)
    is_near = registers - cap <= _NEAR_MISS and wanted * code.team.size <= _ENOUGH_THREADS
    is_worth_a_try = is_near or wanted <= ENOUGH_PROGRAMS and not has_dots
    if not is_worth_a_try or resident.limit != "registers":
        return ptx, assembled
    capped = ptx.replace("\n.reqntid", f"\n.maxnreg {cap}\n.reqntid", 1)
    try:
        leaner = assemble(capped, target)
    except Rejected:  # a wgmma cannot spill its own operands
        return ptx, assembled
    is_harmless = leaner.figures(symbol)["n_spills"] <= _HARMLESS_SPILLS and leaner.warnings() == assembled.warnings()
    return (capped, leaner) if is_harmless else (ptx, assembled)
