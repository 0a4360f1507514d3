"""Lane IR as LLVM for NVPTX: warp specialisation, mbarriers and TMA."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir.rules import Rules
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import CONSUMERS, PRODUCERS, WARP, WARPGROUP
from .matrix_writer import write_nv_shared_address
from .thread_writer import write_subgroup_id

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()

_PING_PONG_BARRIERS = 5  # the first of two named barriers; those before it are the program's and the partitions'
_PARTITIONS_BARRIER = _PING_PONG_BARRIERS + 2
_PLAYERS = 2 * WARPGROUP * WARP  # the threads of a ping-pong


@RULES.on("nv.map_prefetch")
def write_nv_map_prefetch(w: NvidiaWriter, op: Op, mask: Registers) -> None:
    for tensor_map in w.maps:
        w.ptx("@$0 prefetch.tensormap [$1];", mask[0], tensor_map)


@RULES.on("partitions")
def write_partitions(w: NvidiaWriter, op: Op) -> None:
    """ptxas honours setmaxnreg only where each partition is one arm of a single branch."""
    ends, registers = list(accumulate(op.attrs["subgroups"])), op.attrs.get("registers")
    w.warp = warp = write_subgroup_id(w, op)[0]
    if op.attrs["cluster"] > 1:
        w.attributes["nvvm.cluster_dim"] = f"{op.attrs['cluster']},1,1"
    if registers:
        w.attributes["nvvm.maxnreg"] = registers.at_launch

    def partition(number: int) -> None:
        w.barrier = f"bar.sync {number + 1}, {op.attrs['subgroups'][number] * WARP};"
        w.write(op.regions[number])

    def from_partition(number: int) -> None:
        if number < len(ends):
            is_member = w.compare("icmp ult", warp, w.int32(ends[number]))
            w.either(is_member, lambda: partition(number), lambda: from_partition(number + 1))

    def consume() -> None:
        if registers:
            w.ptx(f"setmaxnreg.inc.sync.aligned.u32 {registers.consumer};")
        partition(CONSUMERS)

    def produce() -> None:
        if registers:
            w.ptx(f"setmaxnreg.dec.sync.aligned.u32 {registers.producer};")
        from_partition(PRODUCERS)

    w.either(w.compare("icmp ult", warp, w.int32(ends[CONSUMERS])), consume, produce)


@RULES.on("nv.partitions_barrier")
def write_nv_partitions_barrier(w: NvidiaWriter, op: Op) -> None:
    w.ptx(f"bar.sync {_PARTITIONS_BARRIER}, {op.attrs['subgroups'] * WARP};")


def _ping_pong_barrier(w: NvidiaWriter, other: int) -> Typed:
    return w.binary("add", w.binary("xor", w.binary("lshr", w.warp, 2), other), _PING_PONG_BARRIERS)


@RULES.on("nv.ping_pong_begin")
def write_nv_ping_pong_begin(w: NvidiaWriter, op: Op) -> None:
    second = w.compare("icmp uge", w.warp, w.int32(WARPGROUP))
    w.either(second, lambda: write_nv_ping_pong_pass(w, op))


@RULES.on("nv.ping_pong_wait")
def write_nv_ping_pong_wait(w: NvidiaWriter, op: Op) -> None:
    w.ptx(f"bar.sync $0, {_PLAYERS};", _ping_pong_barrier(w, 0))


@RULES.on("nv.ping_pong_pass")
def write_nv_ping_pong_pass(w: NvidiaWriter, op: Op) -> None:
    """ptxas sinks an arrival as far as its basic block lets it. A pinned one has a block to itself: a loop that never
    repeats, since a kernel with rings has more than a byte of shared memory."""
    text = f"bar.arrive $0, {_PLAYERS};"
    if op.attrs.get("pinned"):
        never = ".reg .pred never; .reg .b32 size; mov.u32 size, %dynamic_smem_size; setp.eq.u32 never, size, 1;"
        text = f"{{ {never} again: {text} @never bra.uni again; }}"
    w.ptx(text, _ping_pong_barrier(w, 1))


def _at(w: NvidiaWriter, op: Op, text: str, mask: Registers, address: Registers, *rest: Typed) -> None:
    w.ptx(f"@$0 {text};", mask[0], *write_nv_shared_address(w, op, address), *rest)


@RULES.on("nv.mbarrier_init")
def write_nv_mbarrier_init(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    _at(w, op, f"mbarrier.init.shared::cta.b64 [$1], {op.attrs['count']}", mask, address)


@RULES.on("nv.mbarrier_arrive")
def write_nv_mbarrier_arrive(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    _at(w, op, "mbarrier.arrive.shared::cta.b64 _, [$1]", mask, address)


@RULES.on("nv.mbarrier_arrive_at")
def write_nv_mbarrier_arrive_at(w: NvidiaWriter, op: Op, mask: Registers, address: Registers, rank: Registers) -> None:
    own = write_nv_shared_address(w, op, address)
    remote = w.ptx("mapa.shared::cluster.u32 $0, $1, $2;", *own, *rank, outputs=["i32"], pure=True)
    w.ptx("@$0 mbarrier.arrive.shared::cluster.b64 _, [$1];", *mask, *remote)


@RULES.on("nv.cluster_barrier")
def write_nv_cluster_barrier(w: NvidiaWriter, op: Op) -> None:
    w.ptx("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@RULES.on("nv.mbarrier_expect")
def write_nv_mbarrier_expect(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    _at(w, op, f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$1], {op.attrs['size']}", mask, address)


@RULES.on("nv.cp_async_arrive")
def write_nv_cp_async_arrive(w: NvidiaWriter, op: Op, mask: Registers, address: Registers) -> None:
    _at(w, op, "cp.async.mbarrier.arrive.shared::cta.b64 [$1]", mask, address)


@RULES.on("nv.mbarrier_wait")
def write_nv_mbarrier_wait(w: NvidiaWriter, op: Op, address: Registers, parity: Registers) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    w.ptx(
        f"{{ .reg .pred done; again: {attempt} @!done bra.uni again; }}",
        *write_nv_shared_address(w, op, address),
        *parity,
    )


@RULES.on("nv.map_base")
def write_nv_map_base(w: NvidiaWriter, op: Op) -> Registers:
    w.declarations["map_base"] = "@map_base = addrspace(1) global [256 x i8] zeroinitializer, align 256"
    return [w.convert("ptrtoint", Typed(w.global_pointer, "@map_base"), "i64")]


@RULES.on("nv.bulk_load")
def write_nv_bulk_load(
    w: NvidiaWriter, op: Op, mask: Registers, address: Registers, full: Registers, box: Registers
) -> None:
    # On sm_120 the cluster's form becomes a call, around which ptxas gives up `setmaxnreg`.
    space = "cluster" if w.target.has_multicast else "cta"
    name = f"cp.async.bulk.tensor.4d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands = "[$1], [$2, {$3, $4, $5, $6}], [$7]"
    text = f"{name}.multicast::cluster {operands}, $8" if op.attrs["multicast"] else f"{name} {operands}"
    tensor_map, both = w.maps[op.attrs["map"]], Typed("i16", "3")
    _at(w, op, text, mask, address, tensor_map, *box, *write_nv_shared_address(w, op, full), both)


@RULES.on("nv.bulk_store")
def write_nv_bulk_store(w: NvidiaWriter, op: Op, mask: Registers, address: Registers, box: Registers) -> None:
    text = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$2, {$3, $4, $5, $6}], [$1]"
    _at(w, op, text, mask, address, w.maps[op.attrs["map"]], *box)
    w.ptx("cp.async.bulk.commit_group;")


@RULES.on("nv.bulk_wait")
def write_nv_bulk_wait(w: NvidiaWriter, op: Op) -> None:
    w.ptx(f"cp.async.bulk.wait_group{'' if op.attrs['complete'] else '.read'} {op.attrs['pending']};")
