"""Operands of dots are kept between programs, and nobody can tell."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.cpu.memory import operand_cache


def small_integers(*shape):
    return torch.randint(-2, 3, shape).float()


@tw.jit
def product(a, b, c, sizes, BN: tl.constexpr):
    """Batched, with B in fp16 and transposed, and A scaled by a number that differs between columns of programs."""
    M, N, K = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
    m, n = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * BN + tl.arange(0, BN)
    z, scale = tl.program_id(2), (tl.program_id(1) // 2 + 1).to(tl.float32)
    acc = tl.zeros((16, BN), tl.float32)
    for start in range(0, K, 16):
        k = start + tl.arange(0, 16)
        x = tl.load(a + (z * M + m[:, None]) * K + k[None, :], (m[:, None] < M) & (k[None, :] < K), 0.0)
        y = tl.load(b + (z * N + n[None, :]) * K + k[:, None], (k[:, None] < K) & (n[None, :] < N), 0.0)
        acc = tl.dot(x * scale, y.to(tl.float32), acc)
    tl.store(c + (z * M + m[:, None]) * N + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))


def check_product(kernel, batch, M, N, K, width=128):
    a, b, c = torch.empty(batch, M, K + 1), torch.empty(batch, N, K + 1).half(), torch.empty(batch, M, N)
    a, b = a.view(-1)[: batch * M * K], b.view(-1)[: batch * N * K]
    for _ in range(3):  # the same addresses, with other data
        a.copy_(small_integers(len(a)))
        b.copy_(small_integers(len(b)))
        kernel[(tw.cdiv(M, 16), tw.cdiv(N, width), batch)](a, b, c, torch.tensor([M, N, K], dtype=torch.int32), width)
        expected = a.view(batch, M, K) @ b.view(batch, N, K).float().mT * (torch.arange(N) // (2 * width) + 1)
        assert torch.equal(c, expected), (batch, M, N, K)


SHAPES = [(1, 150, 530, 70), (3, 33, 129, 17), (1, 40, 300, 0), (9, 16, 128, 64), (1, 1, 700, 200), (2, 290, 260, 450)]


@pytest.mark.parametrize("threads", [1, 3])
def test_products_of_many_shapes(threads):
    torch.set_num_threads(threads)
    for shape in SHAPES:
        check_product(product, *shape)


def test_operands_that_outgrow_their_operand_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(operand_cache, "ARENA_BYTES", 160 << 10)  # a ring of 5 slots for B
    kernel = tw.jit(product.fn)
    for shape in SHAPES:
        check_product(kernel, *shape)


def test_launches_at_once_have_their_own_operand_caches():
    check_product(product, *SHAPES[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_product(product, *SHAPES[0]), range(8)))


@tw.jit
def powers(source, factor, target, order, iterations, HOW: tl.constexpr):
    i = tl.arange(0, 16)
    columns = (i + iterations) % 16 if HOW == "wrapped" else i
    for _ in range(iterations):
        rows = tl.load(order + i) if HOW == "gathered" else i
        result = tl.zeros((16, 16), tl.float32)
        for _ in range(3):
            x = tl.load(source + rows[:, None] * 16 + columns[None, :])
            result = tl.dot(x, tl.load(factor + i[:, None] * 16 + i[None, :]), result)
        if HOW == "atomic":
            tl.atomic_add(target + i[:, None] * 16 + i[None, :], result)
        elif HOW == "scalar":
            tl.store(target + 255, tl.max(result))
        else:
            tl.store(target + i[:, None] * 16 + columns[None, :], result)


@pytest.mark.parametrize("how", ["plain", "wrapped", "gathered", "atomic", "scalar"])
def test_a_program_sees_what_it_wrote_through_another_argument(how):
    memory, order = torch.randint(-1, 2, (3 * 256,)).float(), torch.randperm(16).int()
    for offset in (0, 256, 132, 512):
        ours, expected = memory.clone(), memory.clone()
        for data, target in ((ours, "cpu"), (expected, "interpreter")):
            with tw.target(target):
                powers[(1,)](data, data[256:], data[offset:], order, 3, how)
        assert torch.equal(ours, expected), offset


@tw.jit
def relay(source, target, turn):
    me, i = tl.program_id(0), tl.arange(0, 16)
    at = i[:, None] * 16 + i[None, :]
    while tl.atomic_add(turn, 0) < me:
        pass
    ones = tl.full((16, 16), 1 / 8, tl.float32)
    tl.store(target + at, tl.dot(tl.load(source + at), ones))
    tl.atomic_add(turn, 1)


def test_programs_that_take_turns_see_what_earlier_ones_wrote():
    x = torch.ones(16, 16)
    relay[(6,)](x, x, torch.zeros(1, dtype=torch.int32))
    assert (x == 64).all()
