"""CDNA's rings of direct loads, and ping-pong on them, in the simulator and in the text of the assembly."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.amd.codegen import direct_loads, ping_pong
from tilewright.backends.amd.codegen.lowering import AmdLowering
from tilewright.compiler.evaluate.banks import counting_bank_conflicts
from tilewright.compiler.ir import ExecutionError

from .counters import check_waits

pytestmark = pytest.mark.parametrize("tw_target", ["gfx950"], indirect=True)


@tw.jit
def product(
    a, b, c, rows, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    OTHER: tl.constexpr,
):  # fmt: skip
    """A's rows are gathered, and both masks end inside a tile."""
    i, n = tl.arange(0, BM), tl.arange(0, BN)
    m, total = tl.load(rows + i, mask=i < M, other=0), tl.zeros((BM, BN), tl.float32)
    if a_m == 1:
        m = i
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m[:, None] * a_m + k * a_k, mask=(i[:, None] < M) & (k < K), other=OTHER)
        total += tl.dot(x, tl.load(b + k[:, None] * b_k + n * b_n, mask=(k[:, None] < K) & (n < N), other=0.0))
    tl.store(c + i[:, None] * N + n, total, mask=(i[:, None] < M) & (n < N))


def run(order="nn", tile=(64, 64, 64), k=208, dtype=torch.float16, other=0.0, **options):
    torch.manual_seed(0)
    m, n = max(16, tile[0] - 16), max(16, tile[1] - 16)
    a, b = (torch.randint(-3, 4, shape).to(dtype) for shape in ((m, max(k, 16)), (max(k, 16), n)))
    a, b = (x.T.contiguous().T if letter == "t" else x for x, letter in zip((a, b), order))
    rows, c = (torch.arange(m) if order[0] == "t" else torch.randperm(m)).int(), torch.empty(m, n)
    compiled = product[(1,)](a, b, c, rows, m, n, k, *a.stride(), *b.stride(), *tile, other, **options)
    assert torch.equal(c, a.float()[rows, :k] @ b.float()[:k])
    check_waits(compiled.asm["amdgcn"])
    return compiled


def main_loop(compiled):
    loops = re.findall(r"^(\.LBB\w+):(.*?)s_cbranch\w+ \1\b", compiled.asm["amdgcn"], re.MULTILINE | re.DOTALL)
    return next(body for _, body in loops if "v_mfma" in body)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("stages", "k"), [(4, 208), slow(3, 0), slow(2, 208), slow(5, 64), slow(9, 720)])
def test_a_wait_leaves_the_later_slots_in_flight(tw_target, stages, k):
    """Each slot takes four loads a lane, and nothing else in the loop waits for global memory."""
    compiled = run(k=k, num_stages=stages)
    loop = main_loop(compiled)
    assert len(re.findall(r"buffer_load_dwordx4 .* lds", loop)) == 4 and "ds_write" not in loop
    assert re.findall(r"vmcnt\((\d+)\)", loop) == [str(4 * (stages - 2))] and loop.count("s_barrier") == 1
    assert compiled.metadata.shared == stages * 16384
    check_waits(compiled.asm["amdgcn"], direct_loads=4 * (stages - 2))


@pytest.mark.parametrize(("warps", "per_slot"), [slow(4, 4), (8, 2)])
def test_no_wait_for_direct_loads_can_be_deleted_from_the_assembly(tw_target, warps, per_slot):
    assembly = run(num_warps=warps, num_stages=3).asm["amdgcn"]
    check_waits(assembly, per_slot)
    waits = list(re.finditer(r"\ts_waitcnt vmcnt.*\n(?=(\s*[.;].*\n)*\ts_barrier)", assembly))
    assert len(waits) >= 2  # the loop's, and the one that drains the ring
    for wait in waits:
        with pytest.raises(AssertionError, match=r"at a barrier|at the end"):
            check_waits(assembly[: wait.start()] + assembly[wait.end() :], per_slot)


@pytest.mark.parametrize(
    ("order", "tile", "dtype", "size"),
    [
        ("tt", (64, 32, 32), torch.bfloat16, 16),
        slow("nt", (128, 128, 128), torch.float8_e4m3fn, 16),
        slow("nt", (32, 64, 32), torch.float32, 32),
        slow("nn", (16, 256, 32), torch.float16, 16),
        slow("tn", (128, 128, 64), torch.float16, 32),
        slow("nt", (32, 32, 256), torch.float16, 16),
    ],
)
def test_the_swizzle_of_the_sources_frees_the_readers_from_conflicts(tw_target, order, tile, dtype, size):
    with counting_bank_conflicts() as conflicts:
        compiled = run(order, tile, dtype=dtype, num_stages=3, matrix_instr_nonkdim=size)
    assert conflicts.total() == 0 and "ds_write" not in main_loop(compiled)


def test_a_large_tensor_is_loaded_through_pointers(tw_target):
    assert "global_load_lds_dwordx4" in main_loop(run(num_stages=3, disable="buffer-addressing"))


@pytest.mark.parametrize(
    ("options", "direct"),
    [
        ({"other": 1.0}, 2),  # only B is filled with zeros
        slow({"disable": "asynchronous-copies"}, 0),
        slow({"k": 201}, 2),  # nothing says that A's mask holds over a vector
        slow({"dtype": torch.float32}, 4),  # B is transposed in registers
        slow({"num_stages": 1}, 0),
    ],
)
def test_what_cannot_be_direct_goes_through_registers(tw_target, options, direct):
    loop = main_loop(run(**options))
    assert loop.count(" lds") == direct and "ds_write" in loop


@pytest.mark.slow
def test_a_ring_that_would_not_fit_gets_fewer_slots(tw_target):
    assert run(tile=(128, 128, 128), num_stages=4).metadata.shared == 2 * 65536


def test_the_simulator_notices_a_wait_that_is_one_slot_short(tw_target, monkeypatch):
    monkeypatch.setattr(AmdLowering, "land", lambda ctx, ring, pending: direct_loads.land(ctx, ring, pending + 1))
    with pytest.raises(ExecutionError, match="has not been waited for"):
        run(tile=(32, 64, 64), num_stages=3)


@pytest.mark.parametrize("k", [208, slow(0), slow(64)])
def test_ping_pong_raises_the_priority_of_nothing_but_the_products(tw_target, k):
    loop = main_loop(run(k=k, num_warps=8, num_stages=3))
    before, during, after = re.split(r"s_setprio \d", loop)
    assert "v_mfma" not in before + after and not re.search("ds_read|buffer_load", during + after)
    assert before.count("s_barrier") == after.count("s_barrier") == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_stages": 2}, {"num_warps": 4}, {"other": 1.0}, {"disable": "ping-pong"}])
def test_other_loops_do_not_ping_pong(tw_target, options):
    assert "s_setprio" not in run(**{"num_warps": 8, "num_stages": 3} | options).asm["amdgcn"]


def test_the_simulator_notices_staggered_waves_that_wait_where_they_used_to(tw_target, monkeypatch):
    staggered = ping_pong._staggered

    def with_the_wait_last(loop, wait, *phases):
        ops = staggered(loop, wait, *phases)
        loop.body.ops.remove(wait)
        loop.body.ops.insert(-1, wait)
        return ops

    monkeypatch.setattr(ping_pong, "_staggered", with_the_wait_last)
    with pytest.raises(ExecutionError, match=r"has not been waited for|race"):
        run(tile=(64, 128, 64), num_warps=8, num_stages=3)


@tw.jit
def products_then_reads(a, b, c, counts, seen, rounds, K):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for _ in range(rounds):
        tl.atomic_add(counts + i, 1, sem="relaxed")
        for k in range(0, K, 64):
            total += tl.dot(tl.load(a + i[:, None] * K + k + i), tl.load(b + (k + i[:, None]) * 64 + i))
    tl.store(seen + i, tl.load(counts + 63 - i))
    tl.store(c + i[:, None] * 64 + i, total)


def test_only_a_ring_s_own_loop_leaves_global_memory_unordered(tw_target):
    """The barrier that drains the inner ring is the last between the additions and the load of their sums."""
    a, b = torch.randint(-3, 4, (2, 64 * 128)).half()
    c, (counts, seen) = torch.empty(64, 64), torch.zeros(2, 64, dtype=torch.int32)
    llvm = products_then_reads[(1,)](a, b, c, counts.clone(), seen, 2, 128).asm["llir"]
    assert torch.equal(c, 2 * a.view(64, 128).float() @ b.view(128, 64).float()) and (seen == 2).all()
    fences = re.findall(r'fence syncscope\("(\w+)"\) release', llvm[llvm.index("atomicrmw") :])
    assert fences[:2] == ["wavefront", "workgroup"]
