"""Where NVIDIA's lane IR differs from the common lowering: wgmma, cp.async and vector atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.layout.mma import TiledMma
from ....compiler.layout.shared import SharedLayout
from ....compiler.lowering import Lowering
from ....compiler.lowering.dots import chunks_of
from ..matrix.atoms import NvidiaHardware, uses_wgmma
from ..matrix.descriptors import ADDRESS_MASK, CHUNK, derive_descriptor
from ..targets import NARROWEST_ASYNC_COPY, WARPGROUP


class NvidiaLowering(Lowering):
    def __init__(self, function: Function, hardware: NvidiaHardware) -> None:
        super().__init__(function, hardware)
        self.target = hardware.target
        self.has_wgmma = any(map(uses_wgmma, function.body.walk()))
        self.being_read: tuple[Buffer, ...] = ()  # by dots that have not been waited for

    def atomic_width(self, op: Op) -> int:
        if self.target.architecture >= 90:
            return 1 if op.result.dtype.is_fp64() else 16 // op.result.dtype.itemsize
        return 2 if op.result.dtype.is_fp16() else 1

    def vote(self, flag: Value) -> Value:
        return self.op("nv.vote", flag)

    def lower_convert(self, op: Op, values: Value) -> Value:
        result = super().lower_convert(op, values)
        if self.has_wgmma and isinstance(op.result.layout, SharedLayout):
            self.emit("nv.proxy_fence")
        return result

    def copy_asynchronously(self, op: Op, pointers: Value, masks: Value, other: Value) -> bool:
        """Start a copy as cp.async, if it can be one."""
        if not self.function.allows("asynchronous-copies"):
            return False
        tile, layout, width = self.shared_tile(op.operands[3]), op.operands[0].layout, op.attrs["width"]
        vector, size = axis_bits(layout.shape, op.attrs["axis"])[: log2(width)], width * tile.dtype.itemsize
        fills_with_zero = masks.constant is True or other.is_all_zero_bits
        if size < NARROWEST_ASYNC_COPY or tile.layout.adjacent()[: len(vector)] != vector or not fills_with_zero:
            return False
        starts = self.vectors(op)[0]
        addresses, offsets = self.shared_addresses(tile, layout.threads, starts)
        heads = [self.take(registers, layout.find(starts)) for registers in (pointers, masks)]
        footprint = self.ownership.footprint(op)
        self.emit(
            "nv.cp_async", *heads, addresses, offsets=offsets, size=size, writes=(tile.buffer,), footprint=footprint
        )
        return True

    def lower_ring_async_copy(self, op: Op, pointers: Value, masks: Value, other: Value, address: Value) -> None:
        if not self.copy_asynchronously(op, pointers, masks, other):
            super().lower_ring_async_copy(op, pointers, masks, other, address)

    def lower_ring_commit(self, op: Op, base: Value) -> None:
        super().lower_ring_commit(op, base)
        self.emit("nv.cp_async_commit")

    def land(self, ring: Ring, pending: int) -> None:
        self.emit("nv.cp_async_wait", pending=pending)
        if self.has_wgmma:
            self.emit("nv.proxy_fence")

    def _wgmma_operand(self, op: Op, operand: str) -> tuple[Callable[[int], Value], int | None, bool]:
        """What an instruction that starts at an index takes; its descriptor's high word; whether it is transposed."""
        old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
        if not isinstance(old.layout, SharedLayout):
            self.emit("nv.computed", self[old])
            return lambda start: self.fragments(mma, operand, self[old], [start]), None, False
        descriptor = derive_descriptor(old.layout, mma.atom, operand)
        assert descriptor
        address = self.and_(self.op("nv.shared_address", self[old]), ADDRESS_MASK)
        word = self.add(self.shr(address, log2(CHUNK)), descriptor.bits & 0xFFFFFFFF)
        for position, bit in enumerate(mma.subgroup_bits(operand), log2(WARPGROUP)):
            # Going by the subgroup's number rather than the thread's lets ptxas keep descriptors in uniform registers.
            chosen = self.bit_of(self.op("subgroup_id"), position)
            word = self.add(word, self.mul(chosen, descriptor.start(bit)))
        return lambda start: self.add(word, descriptor.start(start)), descriptor.bits >> 32, descriptor.transposed

    def lower_dot(self, op: Op, a: Value, b: Value, c: Value) -> Value:
        if not uses_wgmma(op):
            return super().lower_dot(op, a, b, c)
        mma: TiledMma = op.attrs["mma"]
        (in_a, a_high, a_transposed), (in_b, b_high, b_transposed) = (self._wgmma_operand(op, name) for name in "ab")
        reads = tuple(self.buffers[old] for old in op.operands[:2] if old in self.buffers)
        attrs = {"atom": mma.atom, "a_high": a_high, "b_high": b_high, "transposed": (a_transposed, b_transposed)}

        def start(c: Value, depths: range) -> Value:
            totals = [self.fragments(mma, "c", c, [start]) for *_, start in mma.instructions(0)]
            kept = [] if c.constant == 0 else totals
            kept[:] = self.emit("nv.wgmma_fence", *kept, passes_through=len(kept), reads=reads).results
            for k in depths:
                accumulate = k > depths[0] or c.constant != 0
                for n, (a_start, b_start, _) in enumerate(mma.instructions(k)):
                    operands = in_a(a_start), in_b(b_start), totals[n]
                    totals[n] = self.op("nv.wgmma", *operands, accumulate=accumulate, reads=reads, **attrs)
            self.emit("nv.wgmma_commit")
            return self.from_fragments(mma, self.concatenate(totals))

        def run(c: Value, depths: range) -> Value:
            return self.op("nv.wgmma_wait", start(c, depths), passes_through=1, pending=0, reads=reads)

        if not op.attrs.get("asynchronous") or len(chunks_of(op)) > 1:
            return self.in_chunks(op, c, run)
        self.being_read += reads
        return start(c, *chunks_of(op))

    def lower_nv_dot_wait(self, op: Op, *operands: Value) -> Sequence[Value]:
        reads, self.being_read = self.being_read, self.being_read if op.attrs["pending"] else ()
        return self.emit("nv.wgmma_wait", *operands, reads=reads, **op.attrs).results
