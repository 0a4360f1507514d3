"""Each load in a loop says whether the CPU prefetches it, and the generated code agrees."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def reading(x, out, n, FORM: tl.constexpr):
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for step in range(n):
        if FORM == "dot":
            total += tl.dot(total, tl.load(x + step * 32 + i * n + j))
        elif FORM == "short rows":
            total += tl.load(x + step * 32 + i * n + j)
        elif FORM == "scattered":
            total += tl.load(x + (step + i + j) * (i + j) % n)
        elif FORM == "one row":
            total += tl.load(x + step * 32 + j)
        else:
            total += tl.load(x + step)
    tl.atomic_add(out + i * 32 + j, total)


@pytest.mark.parametrize(
    "form, disable, words",
    [
        ("dot", None, "while the dot runs"),
        ("short rows", None, "each row of its next tile"),
        ("short rows", "prefetching", "not prefetched: prefetching is disabled"),
        ("scattered", None, "not prefetched: its elements are not known to be neighbours"),
        ("one row", None, "not prefetched: it reads consecutive addresses"),
        ("scalar", None, "not prefetched: the processor starts a scalar's load"),
    ],
)
def test_a_load_says_how_it_is_prefetched(form, disable, words):
    compiled = reading.compile(torch.float32, torch.float32, 64, form, target="cpu", disable=disable)
    (remark,) = (remark for remark in compiled.remarks if remark.topic == "pipeline")
    assert words in remark.text and remark.is_pipelined == ("call void @llvm.prefetch" in compiled.asm["llvm"])
