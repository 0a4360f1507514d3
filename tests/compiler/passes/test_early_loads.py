"""A load starts above what would hold it up, and never above what could change it."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def in_turn(x, y, out, flag, BETWEEN: tl.constexpr):
    i = tl.arange(0, 512)
    first, at = tl.load(x + i), i
    total = tl.sum(first)
    if BETWEEN == "a store elsewhere":
        tl.store(out + 512 + i, first)
    if BETWEEN == "a store to it":
        tl.store(y + 511 - i, first)
    if BETWEEN == "a store under a branch" and total > 0:
        tl.store(y + 511 - i, first)
    if BETWEEN == "a lock":
        total += tl.atomic_xchg(flag, 1)
    if BETWEEN == "its own address":
        at = first & 511
    tl.store(out + i, tl.load(y + at) * total)


MAY_PASS = ["a reduction", "a store elsewhere"]
MAY_NOT = ["a store to it", "a store under a branch", "a lock", "its own address"]


@pytest.mark.parametrize("between", MAY_PASS + MAY_NOT)
def test_the_second_load_reads_what_it_would_have(tw_target, between):
    x, y = torch.randint(99, (2, 512), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    out, flag = (torch.zeros(size, dtype=torch.int32, device=tw_target.device) for size in (1024, 1))
    in_turn[(1,)](x.to(out.device), y.to(out.device, copy=True), out, flag, between)
    read = x.flip(0) if between in MAY_NOT[:2] else y[x.long()] if between == "its own address" else y
    assert torch.equal(out[:512].cpu(), read * x.sum().int())


@pytest.mark.parametrize("between", MAY_PASS + MAY_NOT)
def test_only_a_load_that_nothing_can_change_goes_first(between):
    planned = in_turn.compile(*[torch.int32] * 4, between, target="gfx942").asm["layouts"]
    assert (re.findall(r"= (load|reduce) ", planned) == ["load", "load", "reduce"]) == (between in MAY_PASS)


def test_one_tensor_as_two_arguments_keeps_its_order(tw_target):
    x, both = torch.arange(512, dtype=torch.int32, device=tw_target.device), torch.ones(1024, dtype=torch.int32)
    both = both.to(x.device)
    in_turn[(1,)](x, both[512:], both, both.new_zeros(1), "a store elsewhere")
    assert torch.equal(both[:512], x * x.sum().int())
