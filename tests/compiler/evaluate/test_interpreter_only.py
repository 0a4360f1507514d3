"""What only the interpreter does, and the error that says so elsewhere: checks, `breakpoint` and Python's `print`."""

import io
import pdb
import sys

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def fill(out, BLOCK: tl.constexpr = 4):
    tl.store(out + tl.arange(0, BLOCK), 1)


def test_asking_for_a_check_on_machine_code_is_an_error_and_switching_one_off_is_not(monkeypatch):
    out, tuned = torch.zeros(4), tw.autotune([tw.Config({"BLOCK": 2}), tw.Config({"BLOCK": 4})], key=[])(fill)
    for _ in range(3):  # so that there is a fast path
        fill[(1,)](out)
    out.zero_()
    for kernel, switches in (fill, {}), (fill, {"races": True}), (tuned, {"hints": True, "views": False}):
        with tw.checking(**switches), pytest.raises(tw.CompilationError, match=r"fill would run on cpu.*interpreter"):
            kernel[(1,)](out)
    assert not out.any()
    with tw.checking(views=False):
        fill[(1,)](out)
    assert out.all()
    monkeypatch.setenv("TILEWRIGHT_CHECK", "races,no-hints")
    fresh = tw.jit(fill.fn)
    with tw.checking(races=False):
        fresh[(1,)](out)
    with pytest.raises(tw.CompilationError, match="TILEWRIGHT_CHECK asks to check races, but"):
        fresh[(1,)](out)


@tw.jit
def running_sums(x, n, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(n):
        values = tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
        pair = (values, step)
        if tl.program_id(0) == 1:
            breakpoint()
        total += pair[0]
    tl.store(x + tl.arange(0, BLOCK), total, mask=tl.program_id(0) == 1)


def test_a_breakpoint_stops_in_each_iteration_with_the_variables_as_arrays(monkeypatch):
    stops, x = [], torch.arange(6, dtype=torch.bfloat16)

    def hook():
        stops.append(dict(sys._getframe(1).f_locals))
        stops[-1]["values"] += 100  # which the kernel must not see

    monkeypatch.setattr(sys, "breakpointhook", hook)
    with tw.target("interpreter"):
        running_sums[(2,)](x, 2, 3)
    assert [(stop["program_id"], stop["step"], stop["BLOCK"]) for stop in stops] == [((1, 0, 0), n, 3) for n in (0, 1)]
    assert stops[1]["total"].tolist() == [0, 1, 2] and stops[1]["pair"][0].tolist() == [3, 4, 5]
    assert stops[1]["values"].dtype == np.float32 and stops[1]["x"] == x.data_ptr()
    assert x[:3].tolist() == [3, 5, 7]


def test_the_debugger_shows_the_kernels_own_line(monkeypatch):
    commands, screen = io.StringIO("p values.sum() + np.float32(1)\nll\nc\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", debugger.set_trace)
    with tw.target("interpreter"):
        running_sums[(2,)](torch.arange(3.0), 1, 3)
    assert f"{__file__}({running_sums.tree.lineno + 6})running_sums()\n-> breakpoint()" in screen.getvalue()
    assert "np.float32(4.0)" in screen.getvalue() and "total += pair[0]" in screen.getvalue()


@tw.jit
def show(x):
    i = tl.arange(0, 2)
    tile = tl.load(x + 2 * i[:, None] + i)
    print("row", i, "of", tile.shape, tile.dtype, sep="|")
    print(f"sum {tl.sum(tile):.2f}, halves {i / 2:.1f} {i!r}")
    print("tile", tile)


def test_print_shows_whole_tiles_in_the_interpreter(capsys):
    with tw.target("interpreter"):
        show[(1,)](torch.arange(4, dtype=torch.bfloat16))
    assert capsys.readouterr().out.splitlines() == [
        "pid (0, 0, 0) row|[0 1]|of|(2, 2)|bf16",
        "pid (0, 0, 0) sum 6.00, halves [0.0 0.5] array([0, 1], dtype=int32)",
        *("pid (0, 0, 0) tile ", "[[0. 1.]", " [2. 3.]]"),
    ]


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_elsewhere_they_are_errors_on_the_users_line(target):
    with pytest.raises(tw.CompilationError, match=rf"(?s)only in the interpreter.* for {target}:.*  breakpoint\(\)"):
        running_sums.compile(torch.float32, 2, 4, target=target)
    with pytest.raises(tw.CompilationError, match=r'(?s)takes a prefix.*interpreter.*print\("row"'):
        show.compile(torch.float32, target=target)
