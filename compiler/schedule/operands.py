"""Which loads are a dot's operands, and the ring in shared memory that holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..analysis.index import AffineReader, IndexAnalysis
from ..analysis.index.views import untransposed
from ..ir import Builder, Op, Value
from ..ir.planned import SLOTS, Ring
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..layout.shared import SharedLayout
from ..passes.tile_dots import computed_from

_SMALLEST_TILE = 256  # elements; less is not worth a slot


def dots_fed_by(load: Op, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The dots that a load's tile reaches as A or B, if it is one that a ring should hold."""
    if load.name != "load" or load.attrs.get("volatile") or len(load.result.shape) < 2:
        return []
    if load.result.type.numel < _SMALLEST_TILE:
        return []
    return [
        user for value, user in computed_from(load.result, users) if user.name == "dot" and value in user.operands[:2]
    ]


def readers_of(tile: Value, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The operations that read a tile in shared memory, where a transposition is only another view."""
    return [op for user in users[tile] for op in (readers_of(user.result, users) if user.name == "permute" else [user])]


def slot_of(tile: Value) -> Op | None:
    """The `ring.wait` or `ring.held` that a dot's operand comes straight from."""
    return untransposed(tile)[0].made_by("ring.wait", "ring.held")


def place_in_ring(tile: Value) -> tuple[Ring, int] | None:
    """For a slot's tile, or a view of one: the ring, and which of its tiles this is."""
    while view := tile.made_by("ring.part", "permute"):
        tile = view.operands[0]
    slot = tile.made_by(*SLOTS)
    return (slot.attrs["ring"], slot.results.index(tile)) if slot else None


def fills_with_zeros(load: Op) -> bool:
    """Whether a load, or a copy into a ring, gives zeros for whatever it masks off."""
    _, mask, other = load.operands[:3]
    return mask.constant is True or other.is_all_zero_bits


def copies_asynchronously(load: Op, facts: IndexAnalysis, hardware: Hardware) -> bool:
    """Whether its tile can go to shared memory without passing through registers. Such copies fill only with zeros."""
    if hardware.narrowest_async_copy is None or load.name != "load":
        return False
    if not load.result.shape or load.result.dtype.is_ptr():
        return False
    access = describe_access(load, facts)
    is_wide = access.widest * access.itemsize >= hardware.narrowest_async_copy
    return fills_with_zeros(load) and is_wide and hardware.can_copy_asynchronously(load, facts)


def bytes_of(loads: Sequence[Op]) -> int:
    return sum(load.result.type.numel * load.result.dtype.itemsize for load in loads)


def may_ride_with(riders: Sequence[Op], operands: Sequence[Op]) -> bool:
    """Whether gates and scales are small enough to share the operands' shared memory, without costing them depth."""
    return 2 * bytes_of(riders) <= bytes_of(operands)


def ring_for(loads: Sequence[Op], stages: int, facts: IndexAnalysis, hardware: Hardware) -> Ring:
    def layout(load: Op) -> SharedLayout:
        access, form = describe_access(load, facts), AffineReader(Builder(), facts).form(load.operands[0])
        unit_axes = [axis for axis, stride in enumerate(form.strides if form else ()) if stride.constant == 1]
        axis = unit_axes[-1] if unit_axes and access.contiguity == 1 else access.axis
        return hardware.shared_layout(access.shape, access.itemsize, axis)

    return Ring(tuple(load.result.type for load in loads), tuple(map(layout, loads)), stages)
