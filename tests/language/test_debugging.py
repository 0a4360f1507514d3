"""Printing and assertions."""

import ctypes
import sys

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def chatter(x, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.device_print("100% of %s", index - 1, tl.load(x + index))
    print("bits", tl.num_programs(0) + 254, hex=True)


@pytest.mark.parametrize("size", [4, 3])
def test_a_line_for_each_element(tw_target, capfd, size):
    x = torch.arange(size, device=tw_target.device).half() / 2
    chatter[(1,)](x, size)
    x.cpu()  # waits for the device
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
    expected = [f"pid (0, 0, 0) idx ({n}) 100% of %s {n - 1} {n / 2:f}" for n in range(size)]
    assert sorted(capfd.readouterr().out.splitlines()) == ["pid (0, 0, 0) idx () bits 0x000000ff", *expected]


@tw.jit
def insist(x, out):
    index = tl.arange(0, 6)
    value = tl.load(x + index)
    tl.device_assert(value > 0, "not positive", mask=index != 2)
    assert tl.sum(value) < 100, "too much"
    tl.store(out, 1)


def test_assertions_that_hold_or_are_off_change_nothing(tw_target):
    for values, debug in [([1, 1, -1, 1, 1, 1], True), ([-1, 999, 0, 0, 0, 0], False)]:
        out = torch.zeros(1, device=tw_target.device)
        insist[(1,)](torch.tensor(values, device=tw_target.device), out, debug=debug)
        assert out.item() == 1


def test_a_failed_assertion_stops_the_launch(tw_target):
    # On CPU tensors, and so in the simulator: on a card a failed assertion ends the context for every later test.
    for values, message in [([1, 1, 1, 1, 1, 0], "not positive"), ([1, 99, 1, 1, 1, 1], "too much")]:
        with pytest.raises(RuntimeError, match=message):
            insist[(1,)](torch.tensor(values), torch.zeros(1), debug=True)


@tw.jit
def describe(x, SIZE: tl.constexpr):
    tl.static_print("size", SIZE, tl.load(x + tl.arange(0, SIZE)), sep="|")


def test_static_print_speaks_while_compiling(capsys):
    describe.compile(torch.zeros(8), 8, target="interpreter")
    assert capsys.readouterr().out == "size|8|fp32[8]\n"
