"""Chooses the way through the passes of pipeline.py: the deepest rings that fit in LDS, or none."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...compiler import gpu
from ...compiler.ir import Function, Options, OutOfResources
from ...compiler.lane_program import LaneProgram
from . import pipeline
from .copies.direct import has_wide_loads
from .matrix.atoms import AmdHardware
from .pipeline import DEFAULT_STAGES
from .targets import AmdTarget

_MOST_SLOTS = 32  # a wait can tell 63 loads apart, and a slot takes at least two
_SAVING_LDS = {"matrix-instructions", "register-operands"}  # without these, every operand of a dot lies in LDS


def lower(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    return gpu.within_shared_memory(function, lambda each: _fastest_that_fits(each, target, options))


def _ring_depths(function: Function, target: AmdTarget, options: Options) -> range:
    """Those to try, the deepest first."""
    asked = [options.num_stages or DEFAULT_STAGES, *(op.attrs.get("num_stages", 0) for op in function.body.walk())]
    most = 1 if target.is_rdna or not function.allows("asynchronous-copies") else min(max(asked), _MOST_SLOTS)
    if has_wide_loads(target):
        return range(most, 1, -1)
    return range(most, DEFAULT_STAGES, -1) if any(op.name == "dot" for op in function.body.walk()) else range(0)


def _suits_narrow_loads(scheduled: Function) -> bool:
    """Narrow direct loads take more instructions than loads into registers, so they must run further ahead than
    those. They cannot if one of those is among them, since loads return in order."""
    loops = [op for op in scheduled.body.walk() if op.is_loop]
    bodies = [loop.body for loop in loops if any(op.name == "ring.wait" for op in loop.body.ops)]
    depths = [op.attrs["ring"].stages for op in scheduled.body.walk() if op.name == "ring.new"]
    is_all_direct = not any(op.name == "load" for body in bodies for op in body.walk())
    return min(depths, default=0) > DEFAULT_STAGES and is_all_direct


def _fastest_that_fits(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    hardware = AmdHardware(target, options)
    for most_slots in _ring_depths(function, target, options):
        with suppress(OutOfResources):
            scheduled = pipeline.scheduled(function, hardware, options, most_slots)
            if not (has_wide_loads(target) or _suits_narrow_loads(scheduled)):
                break
            return pipeline.finished(scheduled, hardware, options)
    with suppress(OutOfResources):
        return _without_rings(function, target, options)
    # Every tile that was fetched ahead lies in LDS at once, so this gives up fetching ahead.
    frugal = replace(function.forked(), disabled=(function.disabled - _SAVING_LDS) | {"software-pipelining"})
    if needed := function.disabled & _SAVING_LDS:
        frugal.remark("dot", f"kept on though disabled, to fit in LDS: {', '.join(sorted(needed))}", function.location)
    return _without_rings(frugal, target, options)


def _without_rings(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    """A dot's operands wait in registers, which are their second stage."""
    hardware = AmdHardware(target, options, with_rings=False)
    return pipeline.finished(pipeline.scheduled(function, hardware, options, DEFAULT_STAGES), hardware, options)
