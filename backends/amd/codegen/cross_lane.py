"""Shuffles and reductions by the instructions that move registers between lanes directly."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Block, Function, Value
from ....compiler.lowering.stepwise_dots import StepwiseDots
from ..matrix.atoms import AmdHardware
from ..targets import CDNA4

# Controls of DPP, from the ISA manuals' "Data Parallel Primitives". A row is 16 lanes.
_ROW_ROTATE, _ROW_MIRROR, _HALF_ROW_MIRROR, _BROADCAST_15, _BROADCAST_31 = 0x120, 0x140, 0x141, 0x142, 0x143
_ROW_XOR = 0x160  # RDNA only
_XOR_CONTROLS = {mask: sum((lane ^ mask) << 2 * lane for lane in range(4)) for mask in (1, 2, 3)}
_XOR_CONTROLS |= {7: _HALF_ROW_MIRROR, 8: _ROW_ROTATE + 8, 15: _ROW_MIRROR}
_ROW, _HALF = 16, 32  # lanes


class CrossLane(StepwiseDots):
    def __init__(self, function: Function, hardware: AmdHardware) -> None:
        super().__init__(function, hardware)
        self.target = hardware.target

    def shuffled(self, name: str, values: Value, *operands: Value, **attrs: int) -> Value:
        if name == "shuffle_xor":
            return self._from_xor(values, attrs["mask"])
        if name == "shuffle":
            return self._from_lane(values, *operands)
        return super().shuffled(name, values, *operands, **attrs)

    def _from_lane(self, values: Value, lane: Value) -> Value:
        if not self.target.is_rdna or self.team.subgroup_size == _HALF:
            return self.shuffled("amd.bpermute", values, self.shl(lane, 2))
        # RDNA's bpermute reaches only the lanes of its own half.
        crosses = self.and_(self.xor(lane, self.thread()), _HALF)
        near, halves = self.shl(self.xor(lane, crosses), 2), (self.shuffled("amd.permlane64", values), values)
        return self.select(self.ne(crosses, 0), *(self.shuffled("amd.bpermute", half, near) for half in halves))

    def _swapped(self, values: Value, distance: int) -> list[Value]:
        """What the first, and what the second, of each two lanes this far apart holds."""
        return [self.shuffled("amd.permlane_swap", values, distance=distance, result=n) for n in (0, 1)]

    def _from_xor(self, values: Value, mask: int) -> Value:
        if mask == 0:
            return values
        if mask < _ROW and (self.target.is_rdna or mask in _XOR_CONTROLS):
            return self.shuffled("amd.dpp", values, control=_XOR_CONTROLS.get(mask, _ROW_XOR + mask))
        if mask < _ROW:
            mirror = 15 if mask & 8 else 7
            return self._from_xor(self._from_xor(values, mirror), mask ^ mirror)
        distance = _HALF if mask & _HALF else _ROW
        if self.target.is_rdna:
            moved = self.shuffled("amd.permlane64" if distance == _HALF else "amd.permlanex16", values)
        elif self.target.family is CDNA4:
            moved = self.select(self.ne(self.and_(self.thread(), distance), 0), *self._swapped(values, distance))
        elif distance == _ROW:
            return self.shuffled("amd.swizzle", values, control=mask << 10 | _HALF - 1)
        else:
            return self._from_lane(values, self.and_(self.xor(self.thread(), mask), 2 * _HALF - 1))
        return self._from_xor(moved, mask ^ distance)

    def reduce_lanes(self, combiner: Block, values: list[Value], positions: Sequence[int]) -> list[Value]:
        def moved(name: str, **attrs: int) -> list[Value]:
            return [self.shuffled(name, value, **attrs) for value in values]

        if not self.target.is_rdna and len(positions) == 6:
            # Rows pass their totals on, until the last lane has the wave's.
            values = self.reduce_lanes(combiner, values, positions[:4])
            for control in (_BROADCAST_15, _BROADCAST_31):
                values = self.combined(combiner, moved("amd.dpp", control=control), values)
            return moved("amd.readlane", lane=2 * _HALF - 1)
        agreeing = 0  # the bits of a lane's number that no longer make a difference
        for position in positions:
            distance = 1 << position
            if distance >= _ROW and self.target.family is CDNA4:
                first, second = zip(*(self._swapped(value, distance) for value in values))
                values = self.combined(combiner, list(first), list(second))
            else:
                mask = distance | agreeing if distance | agreeing in _XOR_CONTROLS else distance
                values = self._with_partner(combiner, values, moved("shuffle_xor", mask=mask), self.has_bit(position))
            agreeing |= distance
        return values
