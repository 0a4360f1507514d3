"""A dot's operand goes straight to shared memory. The copy reads late, so it must land before its source changes."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

TARGETS = ["sm_80", "sm_90a"]


@tw.jit
def product_then_clear(a_ptr, b_ptr, cleared_ptr, out_ptr, rows, OTHER: tl.constexpr, N: tl.constexpr):
    row = tl.arange(0, N)[:, None]
    at = row * N + tl.arange(0, N)[None, :]
    a = tl.load(a_ptr + at, mask=row < rows, other=OTHER)
    b = tl.load(b_ptr + at)
    tl.store(cleared_ptr + at, 0.0)
    tl.store(out_ptr + at, tl.dot(a, b))


@pytest.mark.parametrize("cleared", ["a", "b", "neither"])
@pytest.mark.parametrize("other", [0.0, 1.0, -0.0])
@pytest.mark.parametrize("tw_target", TARGETS, indirect=True)
def test_an_operand_is_what_memory_held_at_its_load(tw_target, cleared, other):
    torch.manual_seed(0)
    a, b, spare = torch.randint(-3, 4, (3, 64, 64)).half().to(tw_target.device).unbind()
    out = torch.empty(64, 64, device=tw_target.device)
    expected = torch.where(torch.arange(64, device=tw_target.device)[:, None] < 40, a, other).float() @ b.float()
    product_then_clear[(1,)](a, b, {"a": a, "b": b, "neither": spare}[cleared], out, 40, OTHER=other, N=64)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_operands_outside_loops_pass_through_no_registers(target):
    a, b, spare = (torch.zeros(64, 64, dtype=torch.half) for _ in range(3))
    ptx = product_then_clear.compile(a, b, spare, spare.float(), 40, OTHER=0.0, N=64, target=target).asm["ptx"]
    assert "cp.async" in ptx and "ld.global" not in ptx
