"""Operands whose rows start anywhere, or whose base is read from a table. Small integers make each product exact."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["sm_80", "sm_90a"], indirect=True)


@tw.jit
def product(a, b, c, M, N, K, a_pitch, b_pitch):
    m, n = tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), c.dtype.element_ty)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + m[:, None] * a_pitch + k[None, :], (m < M)[:, None] & (k < K)[None, :], 0)
        right = tl.load(b + k[:, None] * b_pitch + n[None, :], (k < K)[:, None] & (n < N)[None, :], 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + m[:, None] * 64 + n[None, :], total)


def among_junk(rows, columns, first, dtype, device):
    """With an odd pitch, junk between its rows, and nothing after its last element."""
    pitch = columns + 1 + columns % 2
    size, junk = first + (rows - 1) * pitch + columns, torch.nan if dtype.is_floating_point else 99
    matrix = torch.full((size,), junk, dtype=dtype, device=device).as_strided((rows, columns), (pitch, 1), first)
    return matrix.copy_(torch.randint(-3, 4, matrix.shape, generator=torch.Generator().manual_seed(size)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_only_the_live_elements_of_a_shifted_vector_count(tw_target, dtype):
    for rows, columns, depth, first in [(63, 61, 131, 3), (17, 3, 65, 5), (33, 63, 7, 1)]:
        a, b = (among_junk(*shape, first, dtype, tw_target.device) for shape in [(rows, depth), (depth, columns)])
        c = torch.empty(64, 64, dtype=torch.float32 if dtype.is_floating_point else torch.int32, device=a.device)
        compiled = product[(1,)](a, b, c, rows, columns, depth, a.stride(0), b.stride(0))
        expected = torch.nn.functional.pad(a.cpu().float() @ b.cpu().float(), (0, 64 - columns, 0, 64 - rows))
        assert torch.equal(c.cpu().float(), expected) and "nv.load_misaligned" in compiled.asm["lanes"]


@tw.jit
def from_a_table(a, table, c, K):
    b, m, n = tl.load(table).to(tl.pointer_type(tl.float16)), tl.arange(0, 32), tl.arange(0, 16)
    total = tl.zeros((32, 16), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        total += tl.dot(tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + n[None, :] * K + k[:, None]))
    tl.store(c + m[:, None] * 16 + n[None, :], total)


@pytest.mark.parametrize("first", [0, 1, 4])
def test_a_base_from_a_table_is_copied_widely_only_if_it_is_aligned(tw_target, first):
    torch.manual_seed(0)
    a, storage = (torch.randint(-3, 4, shape).to(tw_target.device, torch.float16) for shape in [(32, 192), (3100,)])
    b, c = storage[first : first + 16 * 192].view(16, 192), torch.empty(32, 16, device=a.device)
    compiled = from_a_table[(1,)](a, torch.tensor([b.data_ptr()], device=a.device), c, 192)
    assert torch.equal(c, a.float() @ b.float().T)
    assert "nv.load_misaligned" not in compiled.asm["lanes"] and compiled.asm["ptx"].count("cp.async.cg") >= 4


@tw.jit
def with_wrapped_columns(a, b, c, N, K):
    m = tl.arange(0, 64)
    n = tl.max_contiguous(tl.multiple_of(m % N, 64), 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        total += tl.dot(tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + n[None, :]))
    tl.store(c + m[:, None] * 64 + m[None, :], total)


def test_columns_that_wrap_under_a_hint_are_not_read_as_one_run(tw_target):
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, shape).to(tw_target.device, torch.float16) for shape in [(64, 128), (128, 61)])
    c = torch.empty(64, 64, device=a.device)
    with_wrapped_columns[(1,)](a, b, c, 61, 128)
    assert torch.equal(c, a.float() @ b.float()[:, torch.arange(64) % 61])
