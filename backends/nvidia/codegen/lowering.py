"""Where NVIDIA's lane IR differs from the common lowering: its rules, their state, and its hooks."""

from __future__ import annotations

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ....compiler.layout.mma import MmaAtom
from ....compiler.lowering import Lowering
from ..copies.gathers import Gather
from ..copies.tensor_maps import TensorMap
from ..grid.instructions import LOWERING_RULES
from ..matrix.atoms import NvidiaHardware, uses_wgmma
from ..matrix.block_scaling import scaled_mma
from ..matrix.tcgen05 import blocks_per_dot
from ..schedule.hand_overs import scale_columns
from ..targets import MMA_WARP
from . import cp_async_lowering, partition_lowering, tcgen05_lowering, tma_lowering, wgmma_lowering


class NvidiaLowering(Lowering):
    rules = {
        **Lowering.rules,
        **LOWERING_RULES,
        **wgmma_lowering.RULES,
        **cp_async_lowering.RULES,
        **partition_lowering.RULES,
        **tma_lowering.RULES,
        **tcgen05_lowering.RULES,
    }

    staging: tma_lowering.Staging  # from `nv.staging_begin` on

    def __init__(self, function: Function, hardware: NvidiaHardware) -> None:
        super().__init__(function, hardware)
        self.target = hardware.target
        self.has_wgmma = any(map(uses_wgmma, function.body.walk()))
        rotated = (op for op in function.body.walk() if "rotated" in op.attrs)
        self.in_rotated_loops = {op for loop in rotated for op in loop.body.ops}
        self.being_read: tuple[Buffer, ...] = ()  # by dots that have not been waited for
        self.partitions = next((op for op in function.body.ops if op.name == "partitions"), None)
        self.blocks_per_dot = blocks_per_dot(function)
        # The programs that share their copies, by multicast.
        self.cluster = self.partitions.attrs["cluster"] // self.blocks_per_dot if self.partitions else 1
        self.guards = partition_lowering.RingGuards(function)
        self.gathers: dict[Op, Gather] = {}  # by the copy that each does
        self.maps: list[TensorMap] = []
        self.tensor_memory = tcgen05_lowering.Allocation(scale_columns(function))

    @property
    def _is_past_the_producers(self) -> bool:
        subgroups = self.partitions.attrs["subgroups"] if self.partitions else ()
        return len(subgroups) > MMA_WARP and self.first_subgroup >= sum(subgroups[:MMA_WARP])

    @property
    def in_mma_warp(self) -> bool:
        return self._is_past_the_producers and bool(self.tensor_memory.rings)

    @property
    def in_auxiliary_warps(self) -> bool:
        return self._is_past_the_producers and not self.tensor_memory.rings

    def atomic_width(self, op: Op) -> int:
        if self.target.architecture >= 90:
            return 1 if op.result.dtype.is_fp64() else 16 // op.result.dtype.itemsize
        return 2 if op.result.dtype.is_fp16() else 1

    def multiply(self, atom: MmaAtom, a: Value, b: Value, c: Value, *scales: Value) -> Value:
        return scaled_mma(self, atom, a, b, c, *scales) if scales else super().multiply(atom, a, b, c)

    def chains_for(self, reduction: Op) -> int:
        """A softmax between wgmmas has few warps to hide its waits. ptxas follows a tree's order, and then adds much of
        a sum after the last exponential; a chain takes each as it comes. A maximum has all its terms at once."""
        if reduction not in self.in_rotated_loops or not reduction.source.dtype.is_floating():
            return 0
        return 1 if [op.name for op in reduction.combiner.ops] == ["add"] else 2

    def vote(self, flag: Value) -> Value:
        return self.op("nv.vote", flag)

    def land(self, ring: Ring, pending: int) -> None:
        self.emit("nv.cp_async_wait", pending=pending)
        if self.has_wgmma:
            self.emit("nv.proxy_fence")
