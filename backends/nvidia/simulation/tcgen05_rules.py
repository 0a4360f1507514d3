"""Lane IR's tensor memory and tcgen05, on the models of `tcgen05.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ....compiler.evaluate.simulator import as_bytes, as_registers
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir.numbers import Array
from ....compiler.ir.rules import Rules
from .. import ops  # noqa: F401 (importing ops defines them)

if TYPE_CHECKING:
    from .hopper_simulator import HopperSimulator

RULES = Rules()

_ELECTED = 3  # the hardware does not say which lane it picks


def _shape(op: Op) -> str:
    return "16x32bx2" if op.attrs["split"] else "32x32b"


def _is_issued(s: HopperSimulator, op: Op, mask: Array) -> bool:
    if s.full(mask).sum() > 1:
        raise ExecutionError(f"{op.name} must be issued by one lane", op.location)
    return bool(mask.any())


@RULES.on("nv.elect")
def do_nv_elect(s: HopperSimulator, op: Op) -> Array:
    return np.arange(s.lanes) == _ELECTED


@RULES.on("nv.tcgen05_alloc")
def do_nv_tcgen05_alloc(s: HopperSimulator, op: Op, mask: Array, mailbox: Array) -> None:
    if s.uniform(op, mask):
        s.core.alloc(op, s.uniform(op, mailbox), op.attrs["columns"], op.attrs["blocks"])
        s.core.relinquish(op, op.attrs["blocks"])


@RULES.on("nv.tcgen05_dealloc")
def do_nv_tcgen05_dealloc(s: HopperSimulator, op: Op, mask: Array, address: Array) -> None:
    if s.uniform(op, mask):
        s.core.dealloc(op, s.uniform(op, address), op.attrs["columns"], op.attrs["blocks"])


@RULES.on("nv.tcgen05_fence")
def do_nv_tcgen05_fence(s: HopperSimulator, op: Op) -> None:
    (s.core.fence_before if op.attrs["side"] == "before" else s.core.fence_after)()


@RULES.on("nv.tcgen05_wait")
def do_nv_tcgen05_wait(s: HopperSimulator, op: Op, *registers: Array) -> tuple[Array, ...]:
    (s.core.wait_for_loads if op.attrs["access"] == "ld" else s.core.wait_for_stores)()
    return registers


@RULES.on("nv.tcgen05_ld")
def do_nv_tcgen05_ld(s: HopperSimulator, op: Op, address: Array) -> Array:
    first = s.uniform(op, address) + op.attrs["column"]
    return s.core.load(op, first, _shape(op), op.result.type.numel, op.attrs["split"]).view("f4")


@RULES.on("nv.tcgen05_st")
def do_nv_tcgen05_st(s: HopperSimulator, op: Op, mask: Array, address: Array, values: Array) -> None:
    if s.uniform(op, mask):
        words = as_registers(as_bytes(s.full(values), 1), np.dtype("u4"))
        s.core.store(op, s.uniform(op, address) + op.attrs["column"], _shape(op), words, op.attrs["split"])


@RULES.on("nv.tcgen05_mma")
def do_nv_tcgen05_mma(s: HopperSimulator, op: Op, mask: Array, *operands: Array) -> None:
    if not _is_issued(s, op, mask):
        return
    a, b, d, accumulates, *scales = (s.uniform(op, operand) for operand in operands)
    a_high, atom = op.attrs["a_high"], op.attrs["atom"]
    a, b = (a_high or 0) << 32 | a % 2**32, op.attrs["b_high"] << 32 | b % 2**32
    options: dict[str, Any] = {"scales": tuple(scales), "scale_block": atom.block} if scales else {}
    options |= {"a_in_tensor_memory": not a_high, "cta_group": atom.detail.blocks}
    s.core.mma(op, atom.detail.kind, d, a, b, op.attrs["descriptor"], accumulates, **options)


@RULES.on("nv.tcgen05_cp")
def do_nv_tcgen05_cp(s: HopperSimulator, op: Op, mask: Array, address: Array, source: Array) -> None:
    if not _is_issued(s, op, mask):
        return
    s.core.copy(op, s.uniform(op, address), op.attrs["high"] << 32 | s.uniform(op, source) % 2**32, "32x128b.warpx4")


@RULES.on("nv.tcgen05_commit")
def do_nv_tcgen05_commit(s: HopperSimulator, op: Op, mask: Array, address: Array) -> None:
    if not _is_issued(s, op, mask):
        return
    blocks = [s.warp.block] if op.attrs["blocks"] == 1 else s.warp.block.cluster.values()
    s.core.commit(op, [block.mbarrier(op, s.uniform(op, address)) for block in blocks], op.attrs["blocks"])
