"""Tells the cost model where AMD's own accesses go. No rate has been measured, so it only ranks faults."""

from __future__ import annotations

from ...compiler.cost.prediction import Model, Subject, plain_model
from ...compiler.cost.sampling import Sampler, Transfer
from ...compiler.ir import Op
from ...compiler.ir.numbers import Array
from ...compiler.lane_program import LaneProgram
from .chips import chip_of
from .targets import AmdTarget


def _in_buffer(base: Array, size: Array, offsets: Array) -> tuple[Array, Array]:
    """Pointers and masks."""
    offsets = offsets.astype("u4")
    return base + offsets.astype("u8"), offsets < size.astype("u4")


class _Sampler(Sampler):
    addressing = Sampler.addressing | {"amd.global_load_lds": ("pointer", "mask")}
    addressing |= dict.fromkeys(("amd.buffer_load", "amd.buffer_store"), ("base", "size", "offsets"))
    addressing |= {"amd.buffer_load_lds": ("base", "size", "sources")}

    def do_amd_opaque(self, op: Op, values: Array) -> Array:
        return values

    def touch_amd_buffer_load(self, op: Op, runs: Array, base: Array, size: Array, offsets: Array) -> Transfer:
        kind, data = ("load", op.result) if op.results else ("store", op.value)
        width = data.type.numel // len(offsets) * data.dtype.itemsize
        return self.transfer(op, kind, runs, *_in_buffer(base, size, offsets), width, op.operand("offsets"))

    touch_amd_buffer_store = touch_amd_buffer_load

    def touch_amd_buffer_load_lds(self, op: Op, runs: Array, *buffer: Array) -> Transfer:
        pointers, masks = _in_buffer(*buffer)
        return self.transfer(op, "copy", runs, pointers, masks, op.attrs["size"], op.operand("sources"))

    def touch_amd_global_load_lds(self, op: Op, runs: Array, pointers: Array, masks: Array) -> Transfer:
        return self.transfer(op, "copy", runs, pointers, masks, op.attrs["size"])


def model_of(code: LaneProgram, target: AmdTarget, subject: Subject) -> Model:
    return plain_model(code, chip_of(target), subject, _Sampler)
