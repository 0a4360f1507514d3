"""Lane IR as LLVM for NVPTX: warp specialisation, mbarriers and TMA."""

from __future__ import annotations

from ....compiler.ir import Op
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..copies.tensor_maps import MAP_BYTES
from ..targets import WARP, WARPGROUP
from .matrix_writer import MatrixWriter

_PING_PONG_BARRIERS = 4  # the first of two named barriers; those before it are the program's and the partitions'


class HopperWriter(MatrixWriter):
    def add_tensor_maps(self, count: int) -> None:
        self.maps = [Typed("ptr", f"%map{n}") for n in range(count)]
        passing = f'byval([{MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
        self.extra_parameters += [f"ptr {passing} {tensor_map.name}" for tensor_map in self.maps]

    def write_nv_map_prefetch(self, op: Op, mask: Registers) -> None:
        for tensor_map in self.maps:
            self.ptx("@$0 prefetch.tensormap [$1];", mask[0], tensor_map)

    def write_partitions(self, op: Op) -> None:
        """ptxas honours setmaxnreg only where each partition is one arm of a single branch."""
        (consumers, producers), registers = op.attrs["subgroups"], op.attrs.get("registers")
        self.warp = warp = self.write_subgroup_id(op)[0]
        if op.attrs["cluster"] > 1:
            self.attributes["nvvm.cluster_dim"] = f"{op.attrs['cluster']},1,1"
        if registers:
            self.attributes["nvvm.maxnreg"] = registers.at_launch

        def partition(number: int) -> None:
            self.barrier = f"bar.sync {number + 1}, {op.attrs['subgroups'][number] * WARP};"
            self.write(op.regions[number])

        def consume() -> None:
            if registers:
                self.ptx(f"setmaxnreg.inc.sync.aligned.u32 {registers.consumer};")
            partition(0)

        def produce() -> None:
            if registers:
                self.ptx(f"setmaxnreg.dec.sync.aligned.u32 {registers.producer};")
            self.either(self.compare("icmp ult", warp, self.int32(consumers + producers)), lambda: partition(1))

        self.either(self.compare("icmp ult", warp, self.int32(consumers)), consume, produce)

    def _ping_pong(self, action: str, other: int) -> None:
        group = self.binary("lshr", self.warp, 2)
        barrier = self.binary("add", self.binary("xor", group, other), _PING_PONG_BARRIERS)
        self.ptx(f"bar.{action} $0, {2 * WARPGROUP * WARP};", barrier)

    def write_nv_ping_pong_begin(self, op: Op) -> None:
        second = self.compare("icmp uge", self.warp, self.int32(WARPGROUP))
        self.either(second, lambda: self.write_nv_ping_pong_pass(op))

    def write_nv_ping_pong_wait(self, op: Op) -> None:
        self._ping_pong("sync", 0)

    def write_nv_ping_pong_pass(self, op: Op) -> None:
        self._ping_pong("arrive", 1)

    def _at(self, op: Op, text: str, mask: Registers, address: Registers, *rest: Typed) -> None:
        self.ptx(f"@$0 {text};", mask[0], *self.write_nv_shared_address(op, address), *rest)

    def write_nv_mbarrier_init(self, op: Op, mask: Registers, address: Registers) -> None:
        self._at(op, f"mbarrier.init.shared::cta.b64 [$1], {op.attrs['count']}", mask, address)

    def write_nv_mbarrier_arrive(self, op: Op, mask: Registers, address: Registers) -> None:
        self._at(op, "mbarrier.arrive.shared::cta.b64 _, [$1]", mask, address)

    def write_nv_mbarrier_arrive_at(self, op: Op, mask: Registers, address: Registers, rank: Registers) -> None:
        own = self.write_nv_shared_address(op, address)
        remote = self.ptx("mapa.shared::cluster.u32 $0, $1, $2;", *own, *rank, outputs=["i32"], pure=True)
        self.ptx("@$0 mbarrier.arrive.shared::cluster.b64 _, [$1];", *mask, *remote)

    def write_nv_cluster_barrier(self, op: Op) -> None:
        self.ptx("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def write_nv_mbarrier_expect(self, op: Op, mask: Registers, address: Registers) -> None:
        self._at(op, f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$1], {op.attrs['size']}", mask, address)

    def write_nv_cp_async_arrive(self, op: Op, mask: Registers, address: Registers) -> None:
        self._at(op, "cp.async.mbarrier.arrive.shared::cta.b64 [$1]", mask, address)

    def write_nv_mbarrier_wait(self, op: Op, address: Registers, parity: Registers) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
        self.ptx(
            f"{{ .reg .pred done; again: {attempt} @!done bra.uni again; }}",
            *self.write_nv_shared_address(op, address),
            *parity,
        )

    def write_nv_map_base(self, op: Op) -> Registers:
        self.declarations["map_base"] = "@map_base = addrspace(1) global [256 x i8] zeroinitializer, align 256"
        return [self.convert("ptrtoint", Typed(self.global_pointer, "@map_base"), "i64")]

    def write_nv_bulk_load(self, op: Op, mask: Registers, address: Registers, full: Registers, box: Registers) -> None:
        name = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = "[$1], [$2, {$3, $4, $5, $6}], [$7]"
        text = f"{name}.multicast::cluster {operands}, $8" if op.attrs["multicast"] else f"{name} {operands}"
        tensor_map, both = self.maps[op.attrs["map"]], Typed("i16", "3")
        self._at(op, text, mask, address, tensor_map, *box, *self.write_nv_shared_address(op, full), both)

    def write_nv_bulk_store(self, op: Op, mask: Registers, address: Registers, box: Registers) -> None:
        text = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$2, {$3, $4, $5, $6}], [$1]"
        self._at(op, text, mask, address, self.maps[op.attrs["map"]], *box)
        self.ptx("cp.async.bulk.commit_group;")

    def write_nv_bulk_wait(self, op: Op) -> None:
        self.ptx(f"cp.async.bulk.wait_group{'' if op.attrs['complete'] else '.read'} {op.attrs['pending']};")
