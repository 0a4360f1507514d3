"""What a user hands a GPU back end besides numbers: a limit on registers, and text to print."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def square(x, out):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.dot(tile, tile))


def test_too_few_registers_for_one_instruction_are_the_users_mistake():
    pytest.importorskip("cuda.bindings.nvrtc")
    with pytest.raises(tw.CompilationError, match=r"maxnreg=24 is too few.*at least \d+"):
        square.compile(torch.float16, torch.float32, target="sm_90a", maxnreg=24)


@tw.jit
def announce(x):
    tl.device_print("100%\0 of", tl.load(x))


@pytest.mark.parametrize("target", ["sm_80", "bmg"])
def test_a_prefix_cannot_end_or_extend_printfs_format(target):
    (line,) = [
        line
        for line in announce.compile(torch.float32, target=target).asm["llir"].splitlines()
        if "100" in line and "pid" in line
    ]
    assert line.endswith(r'100%%\5C0 of %f\0A\00"')


@tw.jit
def print_many(x):
    tl.device_print("all", *[tl.load(x + n + tl.arange(0, 4)) for n in range(29)])


def test_more_values_than_cuda_prints_are_refused():
    with pytest.raises(tw.CompilationError, match="at most 28"):
        print_many.compile(torch.float32, target="sm_80")
