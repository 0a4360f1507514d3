"""Asks ptxas for fewer registers when that lets another program onto a multiprocessor.

A kernel that loads, reduces and stores in turn leaves memory idle unless other programs are in other phases, and ptxas
does not weigh that.
"""

from __future__ import annotations

from ....compiler.evaluate.simulator import LaneProgram
from ..targets import REGISTER_FILE, NvidiaTarget
from .assembler import Assembled, Rejected, assemble

_ENOUGH_RESIDENT, _ENOUGH_THREADS = 3, 768
_NEAR_MISS = 12  # registers that ptxas can usually save without spilling
_FEWEST_REGISTERS = 32  # with which a multiprocessor holds all the threads that it can
_HARMLESS_SPILLS = 8  # registers; so few stay in L1, and usually belong to a rare path


def with_one_more_resident(
    ptx: str, assembled: Assembled, symbol: str, code: LaneProgram, target: NvidiaTarget, has_dots: bool
) -> tuple[str, Assembled]:
    registers, threads = assembled.figures(symbol).get("n_regs"), code.team.size
    if registers is None:
        return ptx, assembled
    wanted = REGISTER_FILE // (threads * -(-registers // 8) * 8) + 1
    cap = REGISTER_FILE // (threads * wanted) // 8 * 8
    is_near = registers - cap <= _NEAR_MISS and wanted * threads <= _ENOUGH_THREADS
    is_worth_a_try = is_near or wanted <= _ENOUGH_RESIDENT and not has_dots
    if not is_worth_a_try or cap < _FEWEST_REGISTERS or wanted * code.shared_bytes > target.shared_memory_limit:
        return ptx, assembled
    capped = ptx.replace("\n.reqntid", f"\n.maxnreg {cap}\n.reqntid", 1)
    try:
        leaner = assemble(capped, target)
    except Rejected:  # a wgmma cannot spill its own operands
        return ptx, assembled
    is_harmless = leaner.figures(symbol)["n_spills"] <= _HARMLESS_SPILLS and leaner.warnings() == assembled.warnings()
    return (capped, leaner) if is_harmless else (ptx, assembled)
