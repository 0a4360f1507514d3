"""Which path a tile takes at run time, and what the simulator does about a block copy that breaks the rules."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.intel.copies import block_copies
from tilewright.backends.intel.simulator import XeSimulator
from tilewright.compiler.ir.types import int1

pytestmark = pytest.mark.parametrize("tw_target", ["bmg"], indirect=True)


def product(a, b, out, rows, pitch, K):
    m, n, k = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, 32)
    total = tl.zeros((8, 16), tl.float32)
    for start in range(0, K, 32):
        x = tl.load(a + m % rows * pitch + start + k[None, :], start + k[None, :] < K, 0)
        total += tl.dot(x, tl.load(b + (start + k[:, None]) * 64 + n, start + k[:, None] < K, 0))
    tl.store(out + m * 16 + n, total)


def multiply(kernel, rows, K, skip=0):
    a, b = torch.randint(-2, 3, (rows, 128)).half()[:, skip : skip + K], torch.randint(-2, 3, (K, 64)).half()
    out = torch.empty(8, 16)
    compiled = kernel[(1,)](a, b, out, rows, 128, K, num_warps=1)
    assert torch.equal(out, (a.float() @ b.float())[torch.arange(8) % rows, :16])
    return compiled


@pytest.fixture
def executed(monkeypatch):
    counts, step = Counter(), XeSimulator._block

    def counting(self, op, name, operands):
        counts[name.partition("_")[0]] += 1
        return step(self, op, name, operands)

    monkeypatch.setattr(XeSimulator, "_block", counting)
    return counts


def test_a_loop_runs_on_block_copies_for_as_long_as_its_tiles_are_legal(tw_target, executed):
    kernel = tw.jit(product, do_not_specialize=["a", "rows", "K"])
    # Whole tiles; a tail of 8 bytes; a tail of an odd length; rows that wrap; rows that start inside a word.
    for rows, K, skip, iterations in [(8, 96, 0, 3), (8, 100, 2, 4), (8, 99, 0, 3), (5, 96, 0, 0), (8, 96, 1, 0)]:
        executed.clear()
        multiply(kernel, rows, K, skip)
        assert (executed["read"], executed["write"]) == (2 * iterations, 1)
        assert executed["prefetch"] >= 2 * iterations


def test_the_simulator_refuses_what_the_hardware_leaves_undefined(tw_target, monkeypatch, tmp_path):
    read = block_copies.read_surface
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        block_copies,
        "read_surface",
        lambda reader, *rest: replace(read(reader, *rest), legal=reader.b.constant(True, int1)),
    )
    with pytest.raises(RuntimeError, match="undefined: its width is not a multiple of 4"):
        multiply(tw.jit(product), 8, 99)


@tw.jit
def gathered(a, b, out, chosen):
    m, n = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    x = tl.load(a + tl.load(chosen + m) * 32 + n)
    tl.store(out + m * 16 + n, tl.dot(x, tl.load(b + m * 20 + n)))


def test_remarks_say_why_an_access_is_no_block_copy(tw_target):
    a, b = torch.randint(-2, 3, (9, 32)).half(), torch.randint(-2, 3, (16, 20)).half()
    chosen, out = torch.randint(9, (16,)), torch.empty(16, 16)
    remarks = [remark.text for remark in gathered[(1,)](a, b, out, chosen).remarks if remark.topic == "block copy"]
    assert torch.equal(out, a[chosen, :16].float() @ b[:, :16].float())
    assert ["gathered rows" in remarks[0], "multiple of 16 bytes" in remarks[1], "write_32b" in remarks[2]] == [
        True
    ] * 3
