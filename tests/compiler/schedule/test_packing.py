"""Tiny programs that share a workgroup still each see their own number, grid and shared memory."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.executor.plugin import executing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tw.jit
def flipped_and_numbered(x, out, skipped):
    number = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if number == skipped:
        return
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + number * 256 + square)
    tl.store(out + number * 256 + square, tl.gather(tile, (15 - square) & 15, 1) + (tl.sum(tile) + number).to(tl.int16))


@pytest.mark.parametrize("grid", [(1, 3), (11, 2), *[(4099, 3)] * (DEVICE == "cuda")])
def test_each_packed_program_does_its_own_work(grid):
    count = grid[0] * grid[1]
    x = torch.randint(9, (count, 16, 16), dtype=torch.int16, device=DEVICE)
    out = torch.zeros_like(x)
    with tw.target("sm_80"):
        compiled = flipped_and_numbered[grid](x, out, 2)
    expected = x.flip(2) + (x.sum((1, 2)) + torch.arange(count, device=DEVICE))[:, None, None]
    expected[2] = 0
    assert compiled.metadata.packed and compiled.metadata.shared and torch.equal(out, expected.short())


@tw.jit
def going_their_own_ways(x, lengths, out, visits, N: tl.constexpr):
    """Neighbours in a warp take different arms, and each arm reduces, exchanges, loads or writes."""
    number, i = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, N)
    length = tl.load(lengths + number)
    if length == 0:
        return
    row = tl.load(x + number * N + i)
    if length % 2 == 0:
        row = tl.cumsum(row, 0) + tl.atomic_add(visits + number, 5)
    elif length > 3:
        row = tl.gather(row, N - 1 - i, 0) - tl.max(row)
    else:
        row = tl.flip(row, 0) * tl.load(lengths + length)
    tl.store(out + number * N + i, row)


@pytest.mark.parametrize(("columns", "together"), [(4, 32), (16, 8), (64, 2)])
@pytest.mark.parametrize("grid", [(7, 2), (267, 1), *[(40001, 3)] * (DEVICE == "cuda")])
def test_programs_that_share_a_warp_go_their_own_ways(grid, columns, together):
    count, generator = grid[0] * grid[1], torch.Generator().manual_seed(columns)
    x, lengths = (torch.randint(7, shape, generator=generator).int() for shape in [(count, columns), (count,)])
    out, visits = torch.full((count + 1, columns), -1).int().to(DEVICE), torch.arange(count).int().to(DEVICE)
    with tw.target("sm_80"):
        compiled = going_their_own_ways[grid](x.to(DEVICE), lengths.to(DEVICE), out, visits, columns)
    is_even, numbers = (lengths % 2 == 0) & (lengths > 0), torch.arange(count)
    odd = torch.where(lengths[:, None] > 3, x.flip(1) - x.amax(1, True), x.flip(1) * lengths[lengths][:, None])
    rows = torch.where(is_even[:, None], x.cumsum(1) + numbers[:, None], odd).where(lengths[:, None] > 0, -1)
    assert compiled.metadata.packed == together and torch.equal(visits.cpu(), numbers + 5 * is_even)
    assert torch.equal(out[:-1].cpu(), rows) and (out[-1] == -1).all()


@tw.jit
def reversed_rows(x, rows, out):
    number, i = tl.program_id(0), tl.arange(0, 16)
    row = tl.load(rows + number)
    if row < 0:
        return
    tl.store(out + number * 16 + i, tl.gather(tl.load(x + row * 16 + i), 15 - i, 0))


def test_a_program_that_has_returned_copies_nothing_to_shared_memory():
    x, rows = torch.arange(64, device=DEVICE).int().view(4, 16), torch.tensor([1, -(2**26), 3, 0], device=DEVICE).int()
    out = torch.zeros_like(x)
    with tw.target("sm_80"):
        compiled = reversed_rows[(4,)](x, rows, out)
    assert compiled.metadata.packed > 1 and "nv.cp_async" in compiled.asm["lanes"]
    assert torch.equal(out, x[rows.clamp(0)].flip(1) * (rows >= 0)[:, None])


@tw.jit
def permuted_either_way(x, flags, out):
    number, i = tl.program_id(0), tl.arange(0, 128)
    row = tl.load(x + number * 128 + i).to(tl.float64)
    if tl.load(flags + number) > 0:
        row = tl.gather(row + 1, 127 - i, 0)
    else:
        row = tl.gather(row * 2, i * 3 % 128, 0)
    tl.store(out + number * 128 + i, row)


def test_the_second_arm_waits_before_it_reuses_the_first_arm_s_shared_memory():
    """Only the executor sees a race between the lanes of a warp."""
    x, flags, i = torch.randint(9, (9, 128)).half(), torch.arange(9) % 2, torch.arange(128)
    out = torch.empty_like(x)
    with tw.target("sm_80"), executing():
        assert permuted_either_way[(9,)](x, flags, out).metadata.packed > 1
    assert torch.equal(out, torch.where(flags[:, None] > 0, x.flip(1) + 1, x[:, i * 3 % 128] * 2))


@tw.jit
def one_number_each(x, out):
    tl.store(out + tl.program_id(0), tl.sin(tl.load(x + tl.program_id(0))))


def test_programs_without_tiles_get_a_lane_each():
    x = torch.tensor([0.5, 1e30, -3.0, 7e8] * 20, device=DEVICE)[:-1]
    out = torch.empty_like(x)
    with tw.target("sm_80"):
        assert one_number_each[(len(x),)](x, out).metadata.packed == 32
    torch.testing.assert_close(out, x.double().sin().float())


@tw.jit
def asks_where_it_runs(out):
    warp = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    tl.store(out, warp)


def test_assembly_keeps_the_threads_that_it_was_given():
    metadata = asks_where_it_runs.compile(torch.int32, num_warps=2, target="sm_80").metadata
    assert not metadata.packed and metadata.threads == 64


@tw.jit
def scaled_and_maybe_hashed(x, out, ROUNDS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i)
    for _ in tl.static_range(ROUNDS):
        value = value * 31 ^ value >> 3
    tl.store(out + i, value)


@pytest.mark.parametrize(("rounds", "block", "threads"), [(1, 1024, 256), (40, 1024, 256), (40, 512, 128)])
def test_threads_without_a_whole_vector_go_but_a_long_kernel_keeps_four_warps(rounds, block, threads):
    x = expected = torch.arange(2048, dtype=torch.int32, device=DEVICE)
    out = torch.empty_like(x)
    with tw.target("sm_80"):
        assert (
            scaled_and_maybe_hashed[(2048 // block,)](x, out, rounds, block, num_warps=16).metadata.threads == threads
        )
    for _ in range(rounds):
        expected = expected * 31 ^ expected >> 3
    assert torch.equal(out, expected)


@tw.jit
def running_sums(x, out, start, count, MOST: tl.constexpr, BLOCK: tl.constexpr):
    i, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int16)
    for row in range(min(count, MOST)):
        total += tl.load(x + start + row * BLOCK + i)
        tl.store(out + start + row * BLOCK + i, total)


@pytest.mark.parametrize(
    ("most", "block", "start", "threads"),
    [(8, 256, 16, 64), (64, 256, 16, 128), (64, 1024, 16, 128), (64, 1024, 3, 512)],
)
def test_a_loop_loses_warps_unless_its_rows_are_ragged(most, block, start, threads):
    x = torch.randint(99, (start + 5 * block,), dtype=torch.int16, device=DEVICE)
    out = torch.zeros_like(x)
    with tw.target("sm_80"):
        assert running_sums[(1,)](x, out, start, 5, most, block, num_warps=16).metadata.threads == threads
    assert torch.equal(out[start:], x[start:].view(5, block).cumsum(0).flatten().short())
