"""A load in a loop has a true remark even if it leaves that loop, or is copied, before the loop is scheduled."""

import linecache

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.ir.remarks import Cause


def remarks_by_variable(kernel, target):
    """The pipeline remarks of each line, by the name that it assigns to."""
    found = {}
    for remark in kernel.compile(torch.float32, torch.float32, 64, target=target).remarks:
        if remark.topic == "pipeline":
            line = linecache.getline(remark.location.file, remark.location.line)
            found.setdefault(line.split()[0], []).append(remark)
    return found


@tw.jit
def leaving(x, out, n):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for step in range(n):
        row = x + step * 256
        even = tl.load(row + 2 * i)
        odd = tl.load(row + 2 * i + 1)
        again = tl.load(row + 2 * i)
        _unused = tl.load(row)
        if step == 0:
            first = tl.load(x + i)
            total += first
        total += even * odd + again
    for _ in range(1):
        once = tl.load(x + 128 + i)
        total += once
    for _ in range(0):
        never = tl.load(x + 256 + i)
        total += never
    for step in tl.range(2, loop_unroll_factor=2):
        unrolled = tl.load(x + 512 + step * 128 + i)
        total += unrolled
    tl.store(out + i, total)


@pytest.mark.parametrize("target", ["sm_80", "bmg", "cpu"])
def test_a_load_that_leaves_its_loop_says_how(target):
    expected = {"_unused": "left out", "never": "left out", "once": "outside any loop"}
    if target == "cpu":
        expected |= dict.fromkeys(("even", "odd", "again", "first", "unrolled"), "not prefetched")
    else:
        expected |= {"even": "pipelined", "odd": "merged", "again": "merged"}
        expected |= dict.fromkeys(("first", "unrolled"), "outside any loop")
    found = remarks_by_variable(leaving, target)
    assert {name: found[name][0].text[: len(words)] for name, words in expected.items()} == expected


@tw.jit
def copied(x, out, n):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for step in tl.range(n, loop_unroll_factor=2):
        with_a_remainder = tl.load(out + step * 128 + i)
        tl.store(out + step * 64 + i, with_a_remainder)
    for step in range(n):
        total /= tl.sum(tl.load(x + step * 128 + i))
        moved_up_when_peeled = tl.load(out + step * 128 + i)
        if step == 0:
            total += 1
        tl.store(out + step * 64 + i, total + moved_up_when_peeled)
    for outer in range(n):
        for step in range(n):
            hoisted_from_one_loop = tl.load(out + outer * 128 + i)
            total += hoisted_from_one_loop * step
        tl.store(out + outer * 64 + i, total)


def test_a_remark_on_another_copy_of_a_load_does_not_hide_why_it_waits():
    found = remarks_by_variable(copied, "sm_80")
    for name in "with_a_remainder", "moved_up_when_peeled", "hoisted_from_one_loop":
        assert [remark.cause for remark in found[name] if remark.cause] == [Cause.OVERWRITTEN], name
