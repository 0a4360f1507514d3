"""A launch's bytes and FLOPs, against counts that are worked out here from its sizes."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.profiling import work as works
from tilewright.runtime import hooks
from tilewright.runtime.launch.arguments import received
from tilewright.runtime.launch.overlap import pointer_extents


@pytest.fixture(params=["cpu", pytest.param("sm_90a", marks=pytest.mark.slow)])
def device(request):
    from tilewright.hardware import place

    with tw.target(request.param):
        yield place(request.param).device


def work_of(kernel, grid, *args, **kwargs):
    """Counts a launch in place of making it."""
    found = []

    def count(launch, proceed):
        values, kinds = launch.kernel._read(launch.arguments)
        numbers = received(values, kinds)
        extents = pointer_extents(list(launch.arguments.values()), values, kinds)
        found.append(works.WorkCounter(launch.compiled).count(launch.device, launch.grid, numbers, extents))

    with hooks.intercept(count):
        kernel[grid](*args, **kwargs)
    return found[0]


@tw.jit
def copy(x, out, n, stride):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at * stride, mask=at < n), mask=at < n)


def test_a_copy_moves_its_unmasked_elements_and_counting_writes_nothing(device):
    x, out = torch.ones(3000, device=device), torch.zeros(1000, dtype=torch.float16, device=device)
    assert work_of(copy, (16,), x, out, 1000, 3) == works.Work(6000, 6000)
    assert work_of(copy, (16,), x, out, 1000, 0) == works.Work(4 + 2000, 6000)
    assert not out.any()


def test_large_tensors_and_accesses_outside_a_view_give_estimates(device, monkeypatch):
    x, out = torch.ones(3000, device=device), torch.zeros(1000, dtype=torch.float16, device=device)
    assert work_of(copy, (16,), x[:8], out, 1000, 3) == works.Work(6000, 6000).doubted(works.UNKNOWN_POINTERS)
    monkeypatch.setattr(works, "MOST_MARKS", 100)
    assert work_of(copy, (16,), x, out, 1000, 3) == works.Work(6000, 6000).doubted(works.COARSE_MARKS)


@tw.jit
def matmul(a, b, c, M, N, K, PRECISION: tl.constexpr = "ieee"):
    m, n, k = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 16 + tl.arange(0, 16), tl.arange(0, 16)
    a += m[:, None] * K + k[None, :]
    b += k[:, None] * N + n[None, :]
    total = tl.zeros((32, 16), tl.float32)
    for start in range(0, K, 16):
        left = tl.load(a, mask=(m[:, None] < M) & (k[None, :] < K - start), other=0.0)
        right = tl.load(b, mask=(k[:, None] < K - start) & (n[None, :] < N), other=0.0)
        total += tl.dot(left, right, input_precision=PRECISION)
        a += 16
        b += 16 * N
    tl.store(c + m[:, None] * N + n[None, :], tl.maximum(total, 0.0), mask=(m[:, None] < M) & (n[None, :] < N))


def test_a_masked_matmul_has_the_flops_of_its_matrices_and_not_of_its_tiles(device):
    M, N, K = 70, 37, 45
    a, b, c = (torch.ones(shape, dtype=torch.float16, device=device) for shape in [(M, K), (K, N), (M, N)])
    work = work_of(matmul, (3, 3), a, b, c, M, N, K)
    assert work.flops == {"fp16 dots": 2 * M * N * K, "fp32": M * N} and not work.doubts
    assert (work.bytes, work.requested) == (2 * (M * K + K * N + M * N), 2 * (3 * M * K + 3 * K * N + M * N))


@pytest.mark.slow
def test_a_dot_in_pieces_counts_once_and_one_tensor_as_both_operands_is_read_once():
    a, c = torch.ones(20, 20), torch.ones(20, 20)
    with tw.target("sm_80"):
        work = work_of(matmul, (1, 2), a, a, c, 20, 20, 20, "tf32x3")
    assert (work.bytes, work.flops) == (2 * 4 * 400, {"tf32 dots": 2 * 20**3, "fp32": 400})


@tw.jit
def causal_attention(q, k, v, out, length):
    rows, d = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 16)
    queries = tl.load(q + rows[:, None] * 16 + d, mask=rows[:, None] < length, other=0.0)
    peak, weight = tl.full((32,), -float("inf"), tl.float32), tl.zeros((32,), tl.float32)
    total = tl.zeros((32, 16), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 32, 16):
        columns = start + tl.arange(0, 16)
        tile, exists = columns[:, None] * 16 + d, columns[:, None] < length
        scores = tl.dot(queries, tl.load(k + tile, mask=exists, other=0.0).T)
        scores = tl.where(rows[:, None] >= columns, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, weight = higher, weight * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), tl.load(v + tile, mask=exists, other=0.0), total * decay[:, None])
    tl.store(out + rows[:, None] * 16 + d, total / weight[:, None], mask=rows[:, None] < length)


def test_causal_attention_counts_the_blocks_that_it_visits(device):
    q, k, v, out = torch.ones(4, 90, 16, dtype=torch.float16, device=device)
    work = work_of(causal_attention, (3,), q, k, v, out, 90)
    scores, steps = 32 * 32 + 32 * 64 + 26 * 90, 32 * 2 + 32 * 4 + 26 * 6  # a step is one row in one iteration
    assert work.flops["fp16 dots"] == 2 * 2 * scores * 16
    # A score is compared, shifted, exponentiated and summed. A step has five operations, and scales its sixteen sums.
    assert work.flops["fp32"] == 4 * scores + (5 + 16) * steps + 90 * 16
    assert (work.bytes, work.requested) == (4 * q.nbytes, 2 * q.nbytes + 2 * (32 + 64 + 90) * 16 * 2)
    assert not work.doubts


@tw.jit
def paged_sums(cache, pages, lengths, out):
    row, at, total, done = tl.program_id(0), tl.arange(0, 8), 0.0, 0
    length = tl.load(lengths + row)
    if length == 0:
        return
    while done < length:
        page = tl.load(pages + row * 4 + done // 8)
        total += tl.sum(tl.load(cache + page * 8 + at, mask=done + at < length, other=0.0))
        done += 8
    tl.store(out + row, total)
    tl.store(lengths + row, length + 1)


def test_trip_counts_and_addresses_are_read_from_the_tensors(device):
    pages = torch.tensor([[5, 6, 7, 0], [0, 0, 0, 0], [5, 9, 0, 0]], dtype=torch.int32, device=device)
    lengths = torch.tensor([19, 0, 12], dtype=torch.int32, device=device)
    work = work_of(paged_sums, (3,), torch.ones(800, device=device), pages, lengths, torch.ones(3, device=device))
    others = 5 + 3 + 2 + 2  # page numbers and lengths that are read, and sums and lengths that are written
    assert work == works.Work(4 * (19 + 12 - 8 + others), 4 * (19 + 12 + others), {"fp32": 19 + 12 + 5})
    assert lengths.tolist() == [19, 0, 12]


@tw.jit
def add_after_a_signal(flag, x, total):
    while tl.atomic_add(flag, 0) == 0:
        pass
    place = tl.atomic_add(flag + 1, 1)
    tl.atomic_add(total + tl.arange(0, 16), tl.load(x + tl.load(flag + place) + tl.arange(0, 16)))


def test_a_kernel_that_waits_or_steers_itself_is_an_estimate_and_neither_hangs_nor_faults(device):
    flag, x = torch.tensor([0, 2**30], dtype=torch.int32, device=device), torch.ones(16, device=device)
    work = work_of(add_after_a_signal, (5,), flag, x, torch.ones(16, device=device))
    assert works.STEERS_ITSELF in work.doubts and work.flops == {"fp32": 5 * 16}
    assert flag.tolist() == [0, 2**30]


@tw.jit
def scale_through_a_table(table, n):
    x, at = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float64)), tl.arange(0, 16)
    values = tl.load(x + at, mask=at < n)
    tl.store(x + at, tl.fma(values, values, tl.sin(values)), mask=at < n)


def test_a_library_function_is_one_operation_and_pointers_from_a_table_give_an_estimate(device):
    rows = torch.ones(2, 10, dtype=torch.float64, device=device)
    work = work_of(scale_through_a_table, (2,), torch.tensor([row.data_ptr() for row in rows], device=device), 10)
    assert work == works.Work(16 + 320, 16 + 320, {"fp64": 3 * 20}).doubted(works.UNKNOWN_POINTERS)


@tw.jit
def packed_product(a, b, scales, out, rows):
    i, k = tl.arange(0, 16), tl.arange(0, 32)
    left = tl.load(a + i[:, None] * 16 + i, mask=i[:, None] < rows, other=0)
    right, scale = tl.load(b + k[:, None] * 16 + i), tl.load(scales + i[:, None])
    tl.store(out + i[:, None] * 16 + i, tl.dot_scaled(left, scale, "e2m1", right, None, "bf16"))


@pytest.mark.slow
def test_packed_operands_count_by_their_numbers(device):
    a, b = torch.ones(16, 16, dtype=torch.uint8, device=device), torch.ones(32, 16, device=device).bfloat16()
    work = work_of(packed_product, (1,), a, b, a[0].clone(), torch.ones(16, 16, device=device), 11)
    assert work.flops == {"bf16 dots": 2 * 11 * 16 * 32}
