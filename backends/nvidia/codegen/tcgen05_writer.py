"""Lane IR as LLVM for NVPTX: tensor memory and tcgen05."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from .matrix_writer import descriptor, passing, write_nv_shared_address
from .ptx import operand_list

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()


def _group(op: Op) -> str:
    return f"cta_group::{op.attrs['blocks']}"


@RULES.on("nv.elect")
def write_nv_elect(w: NvidiaWriter, op: Op) -> Registers:
    return w.ptx("elect.sync _|$0, -1;", outputs=["i1"])


@RULES.on("nv.tcgen05_alloc")
def write_nv_tcgen05_alloc(w: NvidiaWriter, op: Op, mask: Registers, mailbox: Registers) -> None:
    text = f"@$0 tcgen05.alloc.{_group(op)}.sync.aligned.shared::cta.b32 [$1], {op.attrs['columns']};"
    w.ptx(text, *mask, *write_nv_shared_address(w, op, mailbox))
    w.ptx(f"@$0 tcgen05.relinquish_alloc_permit.{_group(op)}.sync.aligned;", *mask)


@RULES.on("nv.tcgen05_dealloc")
def write_nv_tcgen05_dealloc(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    w.ptx(f"@$0 tcgen05.dealloc.{_group(op)}.sync.aligned.b32 $1, {op.attrs['columns']};", *mask, *address)


@RULES.on("nv.tcgen05_fence")
def write_nv_tcgen05_fence(w: NvidiaWriter, op: Op) -> None:
    w.ptx(f"tcgen05.fence::{op.attrs['side']}_thread_sync;")


@RULES.on("nv.tcgen05_wait")
def write_nv_tcgen05_wait(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers | list[Registers]:
    return passing(w, op, f"tcgen05.wait::{op.attrs['access']}.sync.aligned;", operands)


def _shape_and_place(op: Op, count: int, address: int) -> tuple[str, str]:
    split, place = op.attrs["split"], f"[${address}+{op.attrs['column']}]"
    return f"sync.aligned.{'16x32bx2' if split else '32x32b'}.x{count}.b32", f"{place}, {split}" if split else place


@RULES.on("nv.tcgen05_ld")
def write_nv_tcgen05_ld(w: NvidiaWriter, op: Op, address: Registers) -> Registers:
    count = op.result.type.numel
    shape, place = _shape_and_place(op, count, count)
    return w.ptx(f"tcgen05.ld.{shape} {operand_list(0, count)}, {place};", *address, outputs=["float"] * count)


@RULES.on("nv.tcgen05_st")
def write_nv_tcgen05_st(w: NvidiaWriter, op: Op, mask: Registers, address: Registers, values: Registers) -> None:
    words = w.repacked(values, op.value.dtype, t.int32)
    shape, place = _shape_and_place(op, len(words), 1)
    w.ptx(f"@$0 tcgen05.st.{shape} {place}, {operand_list(2, len(words))};", *mask, *address, *words)


@RULES.on("nv.tcgen05_mma")
def write_nv_tcgen05_mma(w: NvidiaWriter, op: Op, mask: Registers, *operands: Registers) -> None:
    a, b, c, accumulates, *scales = (register for (register,) in operands)
    in_tensor_memory = op.attrs["a_high"] is None
    left = a if in_tensor_memory else descriptor(w, a, op.attrs["a_high"])
    factors = f"{'[$2]' if in_tensor_memory else '$2'}, $3, $4{', [$6], [$7]' * bool(scales)}"
    right, instruction = descriptor(w, b, op.attrs["b_high"]), w.int32(op.attrs["descriptor"])
    w.ptx(f"@$0 {op.attrs['atom'].name} [$1], {factors}, $5;", *mask, c, left, right, instruction, accumulates, *scales)


@RULES.on("nv.tcgen05_cp")
def write_nv_tcgen05_cp(w: NvidiaWriter, op: Op, mask: Registers, address: Registers, source: Registers) -> None:
    text = "@$0 tcgen05.cp.cta_group::1.32x128b.warpx4 [$1], $2;"
    w.ptx(text, *mask, *address, descriptor(w, source[0], op.attrs["high"]))


@RULES.on("nv.tcgen05_commit")
def write_nv_tcgen05_commit(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    name, own = (
        f"tcgen05.commit.{_group(op)}.mbarrier::arrive::one.shared::cluster",
        write_nv_shared_address(w, op, address),
    )
    if op.attrs["blocks"] == 1:
        w.ptx(f"@$0 {name}.b64 [$1];", *mask, *own)
    else:
        w.ptx(f"@$0 {name}.multicast::cluster.b64 [$1], $2;", *mask, *own, Typed("i16", "3"))
