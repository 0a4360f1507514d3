"""Arithmetic that has a much cheaper form."""

from __future__ import annotations

from collections.abc import Iterator

from ...compiler.analysis.sources import is_arithmetic
from ...compiler.ir import Op, Parameter
from ...compiler.ir.types import float64
from . import cures
from .evidence import Evidence, Suspect, named

# What is left of the instructions, once the advice has been followed.
_BY_A_CONSTANT, _IN_FP32 = 0.15, 0.2


def _fixed_divisors(op: Op, evidence: Evidence) -> list[Parameter]:
    """The arguments that a division's divisor follows from, if it follows from nothing else."""
    origins = evidence.origins(op.operands[1:])
    is_fixed = all(is_arithmetic(value.op) if value.op else evidence.parameters_among([value]) for value in origins)
    return evidence.parameters_among(origins) if is_fixed and not op.result.dtype.is_floating() else []


def divisions(evidence: Evidence) -> Iterator[Suspect]:
    """Of a tile, by what follows from the kernel's arguments alone. One change mends them all."""
    sites = evidence.sites(lambda op: op.name in ("quot", "rem") and op.result.shape)
    found = [(op, site, divisors) for op, site in sites if (divisors := _fixed_divisors(op, evidence))]
    parameters = dict.fromkeys(parameter for _, _, divisors in found for parameter in divisors)
    for op, site, _ in found:
        problem = (
            f"{site.quoted('This')} divides a tile of {op.result.dtype} by a number that is known only at run "
            "time. A GPU has no instruction for that, and takes dozens for each element."
        )
        advice = (
            f"Annotate {named(parameters)} with `tl.constexpr`, which turns the division into a multiplication. The "
            "kernel is then compiled once for each value."
        )
        yield Suspect("integer division", site, problem, advice, cures.cheaper(evidence.became(site), _BY_A_CONSTANT))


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
