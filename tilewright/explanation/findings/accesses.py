"""Faults in how a kernel reaches global memory."""

from __future__ import annotations

from collections.abc import Iterator

from ...compiler.analysis.sources import SHAPE_CHANGES
from ...compiler.ir import Op, Parameter
from ...compiler.ir.remarks import Cause
from ...compiler.layout.shared import WIDEST_ACCESS
from ...compiler.schedule.operands import dots_fed_by
from ..verdict import roughly
from . import cures, wording
from .evidence import Access, Evidence, Suspect, named

_MOST_USED = 0.55  # of the sectors of a scattered access
_MOST_USED_IN_RUNS = 0.3  # a subgroup's part of a row that is merely unaligned can straddle twice the sectors
_FEWEST_SECTORS = 4  # fewer are a scalar, or a few
_MOST_LIVE = 0.26  # of a tile that is too large; the next power of two leaves over half


def _is_linear(op: Op) -> bool:
    return op.name in ("offset", "add", "sub", "mul", "cast", *SHAPE_CHANGES)


def _strides(access: Access, evidence: Evidence) -> list[Parameter]:
    """The integer arguments that an index is multiplied by, on its way into the address."""
    products = [value.op for value in evidence.origins([access.op.pointer], _is_linear) if value.made_by("mul")]
    factors = [value for op in products if op for value in op.operands]
    return evidence.parameters_among(evidence.origins(factors, lambda op: op.name in ("cast", *SHAPE_CHANGES)))


def _is_scattered(access: Access) -> bool:
    if not (pattern := access.pattern) or pattern.sectors < _FEWEST_SECTORS:
        return False
    return pattern.used <= (_MOST_USED if pattern.spacing > pattern.width else _MOST_USED_IN_RUNS)


def _widened(access: Access, evidence: Evidence) -> cures.Cure:
    if access.op.name == "load" and dots_fed_by(access.op, evidence.users):
        return cures.copied_ahead(access.became)
    width = access.pattern.width if access.pattern else access.itemsize
    whole_lines = cures.coalesced(access.became, evidence.model.chip.cache_line)
    return cures.together(whole_lines, cures.cheaper(access.became, width / WIDEST_ACCESS))


def scattered(evidence: Evidence) -> Iterator[Suspect]:
    for access in filter(_is_scattered, evidence.accesses):
        pattern, op, tensor = access.pattern, access.op, access.tensor
        if not pattern or op.name == "load" and op.result in evidence.origins([op.pointer]):
            continue  # a chain goes where its links say
        index, sector = wording.argument(access.site, 0, "pointer", "its address"), evidence.model.chip.sector
        waste = f"Memory moves {sector} bytes at a time, of which this uses {pattern.used:.0%}."
        cure, apart = _widened(access, evidence), pattern.spacing // access.itemsize
        if evidence.is_gathered(access):
            problem = f"{index} {access.verb} {tensor} in small pieces, at places that come from memory. {waste}"
            advice = f"Lay {tensor} out so that each index selects at least {sector} adjacent bytes, or order the work "
            yield Suspect(
                "scattered access", access.site, problem, advice + "so that indices are sorted.", cure, tensor
            )
            continue
        strides = [each for each in _strides(access, evidence) if evidence.scenario.values.get(each.name) == apart]
        if pattern.spacing <= pattern.width or pattern.width > access.itemsize:
            problem = f"{index} {access.verb} only a few adjacent elements of each row of {tensor}."
        elif evidence.scenario.values:
            problem = f"{index} {access.verb} elements of {tensor} that are {apart:,} apart"
            problem += f", because of {named(strides[:1])}." if strides else "."
        else:
            problem = f"{index} {access.verb} elements of {tensor} that are not adjacent."
        advice = (
            f"Give the tile an axis along which {tensor} has a stride of 1, at least {4 * sector // access.itemsize} "
            f"elements long, so that one program takes neighbouring elements. Or keep {tensor} in a layout in which "
            "the tile's elements are adjacent, and index it so."
        )
        yield Suspect("strided access", access.site, f"{problem} {waste}", advice, cure, apart)


def _with_value(parameter: Parameter, evidence: Evidence) -> str:
    value = evidence.scenario.values.get(parameter.name)
    return f"`{parameter.name}`" if value is None else f"`{parameter.name}` ({value})"


def _misalignment(access: Access, evidence: Evidence) -> tuple[str, str]:
    """Its cause, and what to do."""
    tensor, vector = access.tensor, WIDEST_ACCESS // access.itemsize
    kernel, values = evidence.compiled.kernel, evidence.scenario.values
    strides = [each for each in _strides(access, evidence) if each.divisor < vector]
    bases = [each for each in evidence.tensors_of(access.op.pointer) if each.divisor < WIDEST_ACCESS]
    exempt = {each.name for each in kernel.params if each.do_not_specialize or each.do_not_specialize_on_alignment}
    hidden = [each for each in strides if each.name in exempt and values.get(each.name, 0) % vector == 0]
    hidden += [each for each in bases if each.name in exempt and values.get(each.name, 0) % WIDEST_ACCESS == 0]
    if hidden:
        cause = f"The kernel is not specialised on {named(hidden)}, so the rows of {tensor} might start anywhere"
        return cause, f"Take {named(hidden)} out of `do_not_specialize` or `do_not_specialize_on_alignment`."
    if bases:
        cause = f"{named(bases)} does not start at a multiple of {WIDEST_ACCESS} bytes, as happens to a slice"
        return cause, f"Allocate {named(bases)} by itself, or start the slice at a multiple of {vector} elements."
    advice = f"Allocate {tensor} with its rows padded to a multiple of {vector} elements"
    advice += ", and index it by that stride, which must not double as a size."
    if strides:
        names = " or ".join(_with_value(each, evidence) for each in strides)
        return f"The rows of {tensor} are not aligned, since {names} is not a multiple of {vector}", advice
    if any(value.made_by("load") for value in evidence.origins([access.op.pointer], _is_linear)):
        advice += " Keep the row's number in the table, and not its offset, and multiply by the stride in the kernel."
    return f"The rows of {tensor} are not known to start at multiples of {WIDEST_ACCESS} bytes", advice


def narrow(evidence: Evidence) -> Iterator[Suspect]:
    """Accesses whose elements are adjacent, but which cannot move whole vectors."""
    for access in evidence.accesses:
        pattern, site, tensor = access.pattern, access.site, access.tensor
        if _is_scattered(access) or access.op.name not in ("load", "store"):
            continue
        causes = evidence.causes(site, "access", "tma")
        width, cure = pattern.width if pattern else WIDEST_ACCESS, _widened(access, evidence)
        effect = f"each thread {access.verb} {width} byte{'s' * (width > 1)} at a time, and not {WIDEST_ACCESS}."
        if Cause.UNALIGNED_ROWS in causes:
            cause, advice = _misalignment(access, evidence)
            effect = effect if width < WIDEST_ACCESS else "the tile is shifted together in registers, and not copied."
            yield Suspect("unaligned rows", site, f"{cause}. So {effect}", advice, cure, cause.replace(tensor, ""))
        elif Cause.RAGGED_MASK in causes and width < WIDEST_ACCESS:
            mask = wording.argument(site, 1 + (access.op.name == "store"), "mask", "its mask")
            problem = f"The mask of this {access.op.name}, {mask}, may end inside a vector. So {effect}"
            advice = (
                f"Allocate {tensor} with its rows padded to a multiple of {WIDEST_ACCESS // access.itemsize} elements"
                f"{', filled with the value of `other`' * (access.op.name == 'load')}. Pass the padded size as a new "
                "argument, and use it in this mask alone."
            )
            yield Suspect("ragged mask", site, problem, advice, cure)
        elif Cause.NOT_ADJACENT in causes and pattern and pattern.spacing == width < WIDEST_ACCESS:
            if pattern.distinct == 1 and evidence.scenario.values and not evidence.is_gathered(access):
                index = wording.argument(site, 0, "pointer", "the address")
                problem = f"The elements of {tensor} are adjacent here, but {index} does not show it. So {effect}"
                advice = (
                    "Find the row with scalars, or on an axis of its own, and add a plain `tl.arange` for the column, "
                    "in place of `//` and `%` on the whole tile. Keep a mask for the row's end."
                )
                yield Suspect("hidden contiguity", site, problem, advice, cure)


def _skips_whole_programs(access: Access, evidence: Evidence) -> bool:
    """Whether the mask has a flag from memory in it, as for a batch's padding. No smaller tile would help that."""
    terms = evidence.origins([access.op.mask], lambda op: op.name in ("and", *SHAPE_CHANGES))
    return any(value.made_by("load") for value in evidence.origins(term for term in terms if not term.shape))


def masked_off(evidence: Evidence) -> Iterator[Suspect]:
    """A kernel whose largest tiles are mostly padding."""
    loads = [access for access in evidence.accesses if access.op.name == "load"]
    size = max((access.op.result.type.numel for access in loads), default=0)
    largest = [access for access in loads if access.op.result.type.numel == size]
    if not evidence.scenario.grid or size < 4 * evidence.threads or any(each.op.mask.constant for each in largest):
        return
    if any(_skips_whole_programs(access, evidence) for access in largest):
        return
    live = max(each.pattern.live if each.pattern else 1 for access in largest for each in access.transfers[:1])
    if live <= _MOST_LIVE:
        site, shape = largest[0].site, wording.by(largest[0].op.result.shape)
        mask = wording.argument(site, 1, "mask", "the mask")
        problem = f"Of the {shape} elements of {wording.variable(site, 'this tile')}, {mask} lets only "
        problem += f"{roughly(100 * live)}% through. The others cost no memory, but they are still computed."
        advice = "Use the smallest tile that still covers the data, as `tw.next_power_of_2` gives it. If sizes vary, "
        cure = cures.cheaper(evidence.model.costs, 2 * live)
        yield Suspect("masked tile", site, problem, advice + "loop over a smaller tile up to the real size.", cure)
