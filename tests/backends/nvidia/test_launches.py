"""Kernels that start before the one ahead of them has ended, and the blocks that a launch is given."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.cost.workload import bytes_loaded

on_hopper = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)


@tw.jit
def shift(source, out, n, skip, BLOCK: tl.constexpr):
    """Each program reads what another one of the last launch wrote, and overwrites what that launch read."""
    if skip:
        return
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(source + (i + BLOCK) % n) + 1)


@tw.jit
def square(a, c, K, M: tl.constexpr):
    """A's pitch follows from the grid's size, which a persistent kernel gets as an argument."""
    m, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, 64)
    total, pitch = tl.zeros((M, M), tl.float32), tl.num_programs(0) * M
    for start in range(0, K, 64):
        tile = tl.load(a + (start + k)[:, None] * pitch + m[None, :])
        total += tl.dot(tile.T, tile)
    tl.store(c + m[:, None] * M + tl.arange(0, M)[None, :], total)


@on_hopper
@pytest.mark.parametrize("block", [32, 2048])
def test_a_chain_keeps_its_order_even_through_kernels_that_return_at_once(tw_target, block):
    programs, steps = (3, 2) if tw_target.simulated else (3000, 200)
    start = torch.arange(programs * block, device=tw_target.device)
    x, y = start.clone(), torch.empty_like(start)

    def chain():
        for source, out in [(x, y), (y, x)] * (steps // 2):
            assert shift[(programs,)](source, out, len(x), False, block).metadata.dependent
            shift[(1,)](source, out, len(x), True, block)

    chain()
    if not tw_target.simulated:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chain()
        graph.replay()
        steps *= 2
    assert torch.equal(x, start.roll(-block * steps) + steps)


def test_the_wait_comes_before_every_access_and_the_release_after_the_last_loop():
    ptx = square.compile(torch.half, torch.float, 4096, 64, target="sm_90a").asm["ptx"]
    found = re.findall(r"mbarrier\.init|griddepcontrol\.\w+|cp\.async\.bulk\.tensor|(?:ld|st)\.global", ptx)
    assert found[0] == "mbarrier.init" and [word for word in found if "init" not in word][0] == "griddepcontrol.wait"
    assert found.count("griddepcontrol.launch_dependents") == 1 and ".nc" not in ptx


@tw.jit
def lone_product(x, out):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + tile, tl.dot(tl.load(x + tile), tl.load(x + 4096 + tile)))


def test_the_release_does_not_part_a_wgmma_from_its_commit():
    """ptxas would close the group with an empty wgmma."""
    ptx = lone_product.compile(torch.half, torch.float, target="sm_90a").asm["ptx"]
    found = re.findall(r"wgmma\.mma_async|wgmma\.commit_group|launch_dependents", ptx)
    assert found == [*["wgmma.mma_async"] * 4, "wgmma.commit_group", "launch_dependents"]


@pytest.mark.parametrize(
    "target, options",
    [("sm_89", {}), ("sm_90a", {"launch_pdl": False}), ("sm_90a", {"launch_cooperative_grid": True})],
    ids=str,
)
def test_other_kernels_start_in_the_usual_way(target, options):
    compiled = shift.compile(torch.int64, torch.int64, 64, False, 32, target=target, **options)
    assert not compiled.metadata.dependent and "griddepcontrol" not in compiled.asm["ptx"]


@tw.jit
def meet(counter):
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < tl.num_programs(0):
        pass


@on_hopper
def test_a_cooperative_grid_runs_at_once_or_is_refused(tw_target):
    counter = torch.zeros(1, dtype=torch.int32, device=tw_target.device)
    assert meet[(5,)](counter, launch_cooperative_grid=True).metadata.cooperative and counter.item() == 5
    if not tw_target.simulated:
        with pytest.raises(RuntimeError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
            meet[(100_000,)](counter, launch_cooperative_grid=True)


@on_hopper
def test_a_persistent_grid_of_any_number_of_waves(tw_target):
    programs, depth = (3, 128) if tw_target.simulated else (1024, 32768)  # 4 GiB are two waves
    a = torch.randint(-2, 3, (depth, programs * 64), device=tw_target.device, dtype=torch.int8).half()
    c = torch.empty(programs, 64, 64, device=a.device)
    metadata = square[(programs,)](a, c, len(a), 64).metadata
    assert metadata.persistent and metadata.tensor_maps
    assert bytes_loaded(metadata.workload, (0, 0, len(a))) == pytest.approx(len(a) * 64 * 2, abs=64 * 64 * 2)
    for n in (0, 1, programs // 2, programs - 1):
        columns = a[:, 64 * n : 64 * n + 64].double()
        assert torch.equal(c[n].double(), columns.T @ columns)


@tw.jit
def with_assembly(a, c, K, TEXT: tl.constexpr, PURE: tl.constexpr):
    tile, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.zeros((64, 64), tl.float32)
    for start in range(K):
        total += tl.dot(tl.load(a + start * 4096 + tile), tl.load(a + start * 4096 + tile))
    tl.store(c + tl.inline_asm_elementwise(TEXT, "=r,l", [a], tl.int32, PURE, 1) * 4096 + tile, total)


@pytest.mark.parametrize(
    "text, pure, persistent, dependent",
    [
        pytest.param("cvt.u32.u64 $0, $1;", True, True, True, marks=pytest.mark.slow),
        ("mov.u32 $0, %ctaid.x;", True, False, True),
        pytest.param("ld.global.b32 $0, [$1];", True, True, False, marks=pytest.mark.slow),
        pytest.param("ld.global.nc.b32 $0, [$1];", False, False, False, marks=pytest.mark.slow),
    ],
)
def test_assembly_that_could_tell_how_it_is_launched_is_launched_plainly(text, pure, persistent, dependent):
    metadata = with_assembly.compile(torch.half, torch.float, 64, text, pure, target="sm_90a").metadata
    assert (metadata.persistent, metadata.dependent) == (persistent, dependent)
