"""What is legal in each stage of a function's way to a GPU. The CPU's passes all work in the first.

A back end enters its own operations with `legalise`. One that is in no stage's table is legal in every stage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from . import effects, elementwise, lanes, planned, tiles  # noqa: F401 (importing them defines their operations)
from .core import DEFINITIONS, Op, Stage, Value, definition_of
from .types import space_of

TILE_STAGES = (Stage.BLOCK, Stage.PREPARED, Stage.SCHEDULED, Stage.LAYOUTS)
FROM_PREPARED, FROM_SCHEDULED = TILE_STAGES[1:], TILE_STAGES[2:]

LEGAL_IN: dict[str, tuple[Stage, ...]] = {}


def legalise(names: str, *stages: Stage) -> None:
    """`names` has spaces between them."""
    for name in names.split():
        LEGAL_IN[definition_of(name).name] = stages


legalise(" ".join(name for name, definition in DEFINITIONS.items() if definition.elementwise), *Stage)
legalise("constant broadcast program_id num_programs clock for while if barrier assert inline_asm", *Stage)
legalise(
    "arange reshape permute join split butterfly gather histogram reduce scan dot hint bounded anywhere", *TILE_STAGES
)
legalise("load store atomic atomic_cas print", *TILE_STAGES)
legalise("dot_scaled callback", Stage.BLOCK)
legalise("row.load row.store row.indices", *FROM_PREPARED)
legalise("ring.new ring.acquire ring.async_copy ring.part ring.commit", *FROM_SCHEDULED)
legalise("ring.wait ring.release ring.drain ring.held ring.read ring.write ring.hand_over", *FROM_SCHEDULED)
legalise("prefetch dot.wait rendezvous", *FROM_SCHEDULED)
legalise("global.prefetch", Stage.LANES)
legalise("partitions thread_id subgroup_id pinned", *FROM_SCHEDULED, Stage.LANES)
legalise("convert", Stage.LAYOUTS)
legalise("literal take repack shuffle shuffle_xor subgroup_barrier print_lanes cell.new cell.get cell.set", Stage.LANES)
legalise("global.load global.store global.atomic shared.base shared.load shared.store shared.add", Stage.LANES)


def _has_no_layout(value: Value) -> str | None:
    return None if value.layout is None else "has a layout"


def _has_its_layout(value: Value) -> str | None:
    if getattr(value.layout, "shape", ()) != value.shape:
        return "needs a layout of its own shape on each tile, and none on a scalar"
    if (space := getattr(value.layout, "space", "registers")) != space_of(value.type):
        return f"has a layout for {space}, but a type in {space_of(value.type)}"
    return None


def _is_padded(value: Value) -> str | None:
    count = value.type.numel
    return "has a size that is not a power of two" if count & count - 1 else None


def _is_a_vector(value: Value) -> str | None:
    return "has more than one axis" if len(value.shape) > 1 else None


def _has_its_atom(op: Op) -> str | None:
    return "has not been given its `mma`" if op.name == "dot" and "mma" not in op.attrs else None


def _has_agreeing_layouts(op: Op) -> str | None:
    """Lowering pairs the registers of these values by their numbers, so other layouts would mix elements up."""
    groups = []
    if op.definition.elementwise or op.name in effects.ACCESSES:
        groups = [[*op.operands, *op.results]]
    elif op.name in effects.CONTROL_FLOW:
        groups = [[*incoming, *targets] for incoming, targets in effects.carried_groups(op)]
    agree = all(value.layout == group[0].layout for group in groups for value in group)
    return None if agree else "mixes layouts"


class Invariants(NamedTuple):
    """Each check says in words what is wrong, if anything is."""

    of_values: tuple[Callable[[Value], str | None], ...]
    of_operations: tuple[Callable[[Op], str | None], ...] = ()


INVARIANTS = {
    Stage.BLOCK: Invariants((_has_no_layout,)),
    Stage.PREPARED: Invariants((_has_no_layout, _is_padded)),
    Stage.SCHEDULED: Invariants((_has_no_layout, _is_padded), (_has_its_atom,)),
    Stage.LAYOUTS: Invariants((_has_its_layout, _is_padded), (_has_its_atom, _has_agreeing_layouts)),
    Stage.LANES: Invariants((_has_no_layout, _is_a_vector)),
}
