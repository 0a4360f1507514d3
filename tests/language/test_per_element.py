"""`map_elementwise` and inline assembly."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def collatz(n, limit):
    steps = 0
    while n != 1:
        if steps == limit:
            return -1, n
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    for i in range(steps % 4):
        n += i + 2
    return steps, n


@tw.jit
def mapped(x, limit, function: tl.constexpr):
    return tl.map_elementwise(function, x, limit)


@pytest.mark.parametrize("shape", [(4, 16), (7,)], ids=str)
def test_each_element_takes_its_own_branches_and_iterations(check, shape):
    x = torch.randint(1, 40, shape, dtype=torch.int32)
    expected = torch.tensor([collatz(n, 15) for n in x.ravel().tolist()], dtype=torch.int32).T.reshape(2, *shape)
    check(mapped, [x, torch.tensor(15, dtype=torch.int32)], expected, tw.jit(collatz))


@tw.jit
def two_at_once(a0, a1, b0, b1):
    return a0 + b0, a1 + b1, a0 > b0, a1 > b1


@tw.jit
def packed(a, b):
    return tl.map_elementwise(two_at_once, a, b, pack=2)


def test_packed_elements(check):
    a, b = torch.randn(4, 8), torch.randn(8)
    check(packed, [a, b], [a + b, a > b])


@tw.jit
def with_ptx(x, y, byte):
    total = tl.inline_asm_elementwise("mad.lo.s32 $0, $1, $2, 5;", "=r,r,r", [x, y], tl.int32, is_pure=True, pack=1)
    text = "not.b32 $0, $2; and.b32 $1, $2, 0x0F0F0F0F;"
    return total, *tl.inline_asm_elementwise(text, "=r,=r,r", [byte], (tl.uint8, tl.uint8), is_pure=True, pack=4)


def test_inline_ptx_runs_on_a_card_and_is_refused_elsewhere(check, tw_target):
    x, y, byte = torch.arange(64).int(), torch.tensor(3).int(), torch.randint(256, (512,), dtype=torch.uint8)
    if tw_target.device.type == "cuda":
        return check(with_ptx, [x, y, byte], [x * y + 5, ~byte, byte & 15])
    with pytest.raises(tw.CompilationError, match="assembly"):
        check(with_ptx, [x, y, byte], [x * y + 5, ~byte, byte & 15])
