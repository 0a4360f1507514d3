"""Arithmetic that has a much cheaper form."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...compiler.analysis.sources import is_arithmetic
from ...compiler.cost.chip import Pipe
from ...compiler.ir import Op
from ...compiler.ir.remarks import Cause
from ...compiler.ir.types import float32, float64
from ...compiler.schedule.operands import dots_fed_by
from ..verdict import roughly
from . import cures, wording
from .evidence import Access, Evidence, Suspect, named

_SHORTEST_K = 32  # bytes, that every GPU's matrix instructions take
_GOOD_SIDE = 128  # of a dot's result
_SMALL = 1 / 4  # of such a result; a tile between the two is often the best that the registers allow
_FEWEST_READS = 8  # of an operand, for a larger tile to have something to share
# What is left of the instructions, once the advice has been followed.
_ON_MATRIX_UNITS, _BY_A_CONSTANT, _IN_FP32 = 0.3, 0.15, 0.2


def _without_fma(dot: Op, evidence: Evidence) -> tuple[str, str]:
    """Why a dot has no matrix instruction, and what to do."""
    dtype, depth, target = dot.a.dtype, dot.a.shape[-1], evidence.compiled.target
    if depth * dtype.itemsize < _SHORTEST_K:
        least = _SHORTEST_K // dtype.itemsize
        advice = f"Take at least {least} elements along that axis at a time, with zeros where the data ends."
        return f"it sums over only {depth} elements", advice
    if dtype is float32 and target.default_dot_precision == "tf32":
        advice = (
            'Pass `input_precision="tf32x3"`. That rounds differently: it keeps about 22 of each operand\'s 24 bits.'
        )
        return 'its precision is "ieee"', advice
    advice = "The matrix units take `tl.float16`. That has 11 bits and ends at 65504, so convert only data that fits."
    return f"{target.name} has no matrix instruction for {dtype}", advice


def dots_by_fma(evidence: Evidence) -> Iterator[Suspect]:
    for dot, site in evidence.sites(lambda op: op.name == "dot"):
        if Cause.NO_MATRIX_INSTRUCTION in evidence.causes(site, "dot"):
            cause, advice = _without_fma(dot, evidence)
            a, b = wording.argument(site, 0, "input", "one tile"), wording.argument(site, 1, "other", "the other")
            problem = f"The product of {a} and {b} runs on scalar FMA, and not on the matrix units, since {cause}."
            cure = cures.cheaper(evidence.became(site), _ON_MATRIX_UNITS)
            yield Suspect("dot on FMA", site, problem, advice, cure, cause)


def _reads(access: Access) -> float:
    """How often the launch reads each byte."""
    allocation = access.transfers[0].allocation
    return access.bytes_moved / allocation.size if allocation else 0


def small_dots(evidence: Evidence) -> Iterator[Suspect]:
    """With twice the rows in its result, a product reads B half as often. Likewise for the columns and A."""
    programs, costs = math.prod(evidence.scenario.grid or (0,)), evidence.model.costs
    for dot, site in evidence.sites(lambda op: op.name == "dot"):
        shared, factors, (rows, columns) = list[Access](), list[float](), dot.result.shape[-2:]
        for operand, side in ((dot.a, columns), (dot.b, rows)):
            tiles = evidence.origins([operand], is_arithmetic)
            loads = [each for each in evidence.accesses if each.op.name == "load" and each.op.result in tiles]
            loads = [each for each in loads if dots_fed_by(each.op, evidence.users) and _reads(each) >= _FEWEST_READS]
            if loads and side < _GOOD_SIDE:
                shared.append(max(loads, key=lambda access: access.bytes_moved))
                factors.append(side / _GOOD_SIDE)
        if math.prod(factors) > _SMALL or not any(Pipe.MATRIX in costs[op].work for op in evidence.became(site)):
            continue
        if programs * math.prod(factors) < evidence.model.chip.multiprocessors:
            continue
        changes = [cures.cheaper(evidence.became(site), max(factors), but=Pipe.MATRIX)]
        for access, factor in zip(shared, factors):
            changes += [cures.cheaper(access.became, factor), _less_traffic(access, factor)]
        reads = " and ".join(f"{each.tensor} about {roughly(_reads(each))} times" for each in shared)
        problem = f"Each program computes only {rows} x {columns} of this product, so the grid reads {reads}."
        advice = f"Use larger tiles, up to {_GOOD_SIDE} x {_GOOD_SIDE} for the result, and fewer programs to match. "
        advice += "Mask the edges, unless the sizes are multiples of the new tile."
        yield Suspect("small dot", site, problem, advice, cures.together(*changes))


def _less_traffic(access: Access, factor: float) -> cures.Cure:
    return cures.moving(access.became, lambda each: replace(each, size=each.size * factor, lines=each.lines * factor))


def divisions(evidence: Evidence) -> Iterator[Suspect]:
    """Of a tile, by what follows from the kernel's arguments alone."""
    for op, site in evidence.sites(lambda op: op.name in ("quot", "rem") and op.result.shape):
        origins = evidence.origins(op.operands[1:])
        parameters = evidence.parameters_among(origins)
        is_fixed = all(is_arithmetic(value.op) if value.op else evidence.parameters_among([value]) for value in origins)
        if parameters and is_fixed and not op.result.dtype.is_floating():
            names = named(parameters)
            problem = (
                f"{site.quoted('This')} divides a tile of {op.result.dtype} by a number that is known only at run "
                "time. A GPU has no instruction for that, and takes dozens for each element."
            )
            advice = (
                f"Annotate {names} with `tl.constexpr`, which turns the division into a multiplication. The kernel is "
                "then compiled once for each value."
            )
            cure = cures.cheaper(evidence.became(site), _BY_A_CONSTANT)
            yield Suspect("integer division", site, problem, advice, cure, names)


def double_precision(evidence: Evidence) -> Iterator[Suspect]:
    """A kernel with an fp64 tensor means it."""
    types = [parameter.type.scalar for parameter in evidence.function.parameters]
    if any(each.is_ptr() and each.element_ty is float64 for each in types):
        return
    wide = list(evidence.sites(lambda op: any(value.shape and value.dtype is float64 for value in op.results)))
    if wide:
        site = wide[0][1]
        ops = [op for _, each in wide for op in evidence.became(each) if op.definition.elementwise]
        problem = (
            f"From {site.quoted('here')} on, tiles are fp64, though no tensor is. That runs at half the rate of fp32 "
            "or far less, and `exp`, `log` and division take dozens of instructions each."
        )
        advice = (
            "Compute in `tl.float32`, if its 24 bits and its range are enough. That rounds differently, so compare."
        )
        yield Suspect("fp64 arithmetic", site, problem, advice, cures.cheaper(ops, _IN_FP32))
