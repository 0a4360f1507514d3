"""Matrix products that make poor use of the matrix units, or none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...compiler.analysis.sources import SHAPE_CHANGES, is_arithmetic
from ...compiler.cost.chip import Pipe
from ...compiler.ir import Op, Value
from ...compiler.ir.remarks import Cause
from ...compiler.ir.types import DType, bfloat16, float16, float32
from ...compiler.schedule.operands import dots_fed_by
from ..excerpts import line_of
from ..verdict import roughly
from . import cures, wording
from .evidence import Access, Evidence, Suspect

_SHORTEST_K = 32  # bytes, that every GPU's matrix instructions take
_TF32X3 = '`input_precision="tf32x3"`. That rounds differently: it keeps about 22 of each operand\'s 24 bits.'
_SHORTEST_SIDE = 16  # of a product that is worth a matrix instruction
_GOOD_SIDE = 128  # of a dot's result
_SMALL = 1 / 4  # of such a result; a tile between the two is often the best that the registers allow
_FEWEST_READS = 8  # of an operand, for a larger tile to have something to share
# What is left of the instructions, once the advice has been followed.
_ON_MATRIX_UNITS, _IN_16_BITS = 0.3, 0.5


def _without_fma(dot: Op, evidence: Evidence) -> tuple[str, str]:
    """Why a dot has no matrix instruction, and what to do."""
    dtype, depth, target = dot.a.dtype, dot.a.shape[-1], evidence.compiled.target
    if depth * dtype.itemsize < _SHORTEST_K:
        least = _SHORTEST_K // dtype.itemsize
        advice = f"Take at least {least} elements along that axis at a time, with zeros where the data ends."
        return f"it sums over only {depth} elements", advice
    if dtype is float32 and target.default_dot_precision == "tf32":
        return 'its precision is "ieee"', f"Pass {_TF32X3}"
    advice = "The matrix units take `tl.float16`. That has 11 bits and ends at 65504, so convert only data that fits."
    return f"{target.name} has no matrix instruction for {dtype}", advice


def dots_by_fma(evidence: Evidence) -> Iterator[Suspect]:
    for dot, site in evidence.sites(lambda op: op.name == "dot" and not _is_widened(op, evidence)):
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


def _steps_back(value: Value, *names: str) -> list[Value]:
    """It, and what it was made from by operations of these names. The original comes last."""
    steps = [value]
    while op := steps[-1].made_by(*names):
        steps.append(op.operands[0])
    return steps


def _in_16_bits(operands: Iterable[Value]) -> DType | None:
    """The one type that they were all widened from, with nothing computed since."""
    types = set[DType]()
    for operand in operands:
        history = (step.dtype for step in _steps_back(operand, "cast", *SHAPE_CHANGES))
        types.add(next((dtype for dtype in history if dtype is not float32), float32))
    return types.pop() if types in ({float16}, {bfloat16}) else None


def _is_widened(dot: Op, evidence: Evidence) -> bool:
    """From a type in which it would have had a matrix instruction."""
    dtype, target = _in_16_bits((dot.a, dot.b)), evidence.compiled.target
    if dot.a.dtype is not float32 or dtype is None or dot.a.shape[-1] * dtype.itemsize < _SHORTEST_K:
        return False
    return dtype is float16 or target.vendor != "nvidia" or "tf32" in target.capabilities  # bf16 came with tf32


def _lowered_from(values: Iterable[Value], evidence: Evidence) -> set[Op]:
    sites = {value.op.location.user for value in values if value.op and value.op.location}
    return {op for site in sites for op in evidence.became(site)}


def widened_operands(evidence: Evidence) -> Iterator[Suspect]:
    for dot, site in evidence.sites(lambda op: op.name == "dot" and _is_widened(op, evidence)):
        dtype, is_by_fma = _in_16_bits((dot.a, dot.b)), Cause.NO_MATRIX_INSTRUCTION in evidence.causes(site, "dot")
        a, b = wording.argument(site, 0, "input", "One tile"), wording.argument(site, 1, "other", "the other")
        problem = f"{a} and {b} hold {dtype} values, but are converted to fp32 before their product. So it runs "
        problem += "on scalar FMA." if is_by_fma else "at half the rate of the matrix units, or less."
        advice = f"Pass them to `tl.dot` as {dtype}. Its products are still exact, and it still adds them in fp32, "
        steps = [step for operand in (dot.a, dot.b) for step in _steps_back(operand, "cast", *SHAPE_CHANGES)]
        casts = _lowered_from((step for step in steps if step.made_by("cast") and step.dtype is float32), evidence)
        # A converted operand goes back to shared memory, where the one that was loaded could have stayed.
        on_its_line = (op for op in evidence.model.costs if op.location and line_of(op.location) == line_of(site))
        staging = {op for op in on_its_line if op.name in ("shared.store", "barrier")}
        factor = _ON_MATRIX_UNITS if is_by_fma else _IN_16_BITS
        cure = cures.together(cures.cheaper(evidence.became(site), factor), cures.without(casts | staging))
        yield Suspect("widened operands", site, problem, advice + "though the last bits may differ.", cure)


def _sum_of_products(op: Op) -> Op | None:
    """The multiplication in `sum(a[:, :, None] * b[None, :, :], 1)`, with the axes in any order."""
    if op.name != "reduce" or len(op.operands) != 1 or len(op.source.shape) != 3:
        return None
    (combiner,), (*converted, original) = op.regions, _steps_back(op.source, "cast")
    if any(step.dtype is not float32 for step in converted):  # a dot neither rounds its terms nor adds them in fp64
        return None
    product = original.made_by("mul")
    addition = combiner.yields[0].made_by("add")
    if not (product and addition and set(addition.operands) == set(combiner.args)):
        return None
    shape = product.result.shape
    if not product.result.dtype.is_floating() or product.result.dtype.itemsize > 4 or min(shape) < _SHORTEST_SIDE:
        return None
    wanted = {(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(3) if axis != op.attrs["axis"] % 3}
    factors = {_steps_back(operand, "cast", "broadcast")[-1].shape for operand in product.operands}
    return product if factors == wanted else None


def products_by_hand(evidence: Evidence) -> Iterator[Suspect]:
    for reduction, site in evidence.sites(_sum_of_products):
        product = _sum_of_products(reduction)
        assert product
        problem = (
            f"The sum of {wording.argument(site, 0, 'input', 'these products')} is a matrix product, but it is "
            "computed an element at a time, and not on the matrix units."
        )
        advice = "Write it as `tl.dot` of the two tiles, without their `None` axes, and transposed if need be. "
        if dtype := _in_16_bits(product.operands):
            advice += f"Pass them as {dtype}. It adds in fp32, in another order, so the last bits may differ."
        elif evidence.compiled.target.default_dot_precision == "tf32":
            advice += f"For fp32 tiles, pass {_TF32X3}"
        else:
            advice += "It adds in another order, so the last bits may differ."
        steps = [step for operand in product.operands for step in _steps_back(operand, "cast", "broadcast")[:-1]]
        totals = [user.result for user in evidence.users[reduction.result] if user.name == "add"]  # FMAs may be theirs
        ops = _lowered_from([reduction.result, product.result, *totals, *steps], evidence)
        # Many threads each read their own copy of an operand, and a pipelined loop does that on its own line.
        if (loop := evidence.hot.loop) and loop.location and not ops.isdisjoint(loop.walk()):
            ops |= {op for op in evidence.became(loop.location.user) if op.name == "shared.load"}
        yield Suspect("product by hand", site, problem, advice, cures.cheaper(ops, _ON_MATRIX_UNITS))
