"""Threads, forks, programs that wait for one another, and what a running kernel reports."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.ir import ExecutionError


@tw.jit
def visit(counts, iterations):
    number = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    for _ in range(iterations):
        tl.atomic_add(counts + number, number)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_program_runs_once(threads):
    torch.set_num_threads(threads)
    for grid in ((1, 1, 1), (3, 1, 1), (1, 1, 7), (37, 11, 5)):
        counts = torch.zeros(grid[0] * grid[1] * grid[2], dtype=torch.int32)
        visit[grid](counts, 2)
        assert counts.tolist() == [2 * n for n in range(len(counts))]


def test_launches_from_several_python_threads():
    def launch(iterations):
        counts = torch.zeros(500, dtype=torch.int32)
        for _ in range(20):
            visit[(500,)](counts, iterations)
        return counts.tolist() == [20 * iterations * n for n in range(500)]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(launch, (2, 3, 5, 7)))


@tw.jit
def chain(values):
    me = tl.program_id(0)
    while tl.atomic_add(values + me, 0) == 0:
        pass
    tl.atomic_xchg(values + me + 1, tl.load(values + me) + me)


def test_programs_that_wait_for_earlier_ones():
    torch.set_num_threads(3)
    values = torch.tensor([1] + [0] * 200, dtype=torch.int32)
    chain[(200,)](values)
    assert values.tolist() == [1 + n * (n - 1) // 2 for n in range(201)]


@tw.jit
def meet(arrived, seen):
    tl.atomic_add(arrived, 1)
    while tl.load(arrived, volatile=True) < tl.num_programs(0):
        pass
    tl.store(seen + tl.program_id(0), tl.atomic_add(arrived, 0))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_barrier_over_more_programs_than_there_are_threads(threads):
    torch.set_num_threads(threads)
    arrived, seen = torch.zeros(1, dtype=torch.int32), torch.zeros(9, dtype=torch.int32)
    meet[(9,)](arrived, seen)
    assert seen.tolist() == [9] * 9


def test_python_runs_while_a_kernel_does():
    values = torch.zeros(2, dtype=torch.int32)
    chain[(1,)](torch.ones_like(values))
    threading.Timer(0.05, lambda: values[:1].fill_(4)).start()
    chain[(1,)](values)
    assert values.tolist() == [4, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_the_child_of_a_fork_can_launch(tmp_path):
    source = """
        import os, signal, numpy, torch, tilewright as tw, tilewright.language as tl

        @tw.jit
        def number(out):
            i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
            tl.store(out + i, i)

        def launch():
            out = numpy.zeros(1 << 20, "i4")
            number[(1024,)](torch.from_numpy(out))
            return (out == numpy.arange(1 << 20)).all()

        def in_a_child():
            if not os.fork():
                signal.alarm(100)
                os._exit(0 if launch() and launch() else 1)
            return os.wait()[1] == 0

        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # starts PyTorch's pool before the back end is first used
        print(in_a_child(), launch(), in_a_child())
    """
    (tmp_path / "forks.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(tmp_path / 'forks.py')!r})"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=300)
    assert result.stdout == "True True True\n", result.stderr


@tw.jit
def talk(x):
    at = tl.arange(0, 2)[:, None] * 3 + tl.arange(0, 3)[None, :]
    values = tl.load(x + at)
    tl.device_print('100% "plain" \\ é', values, values.to(tl.int8), values > 0, values.to(tl.float64))
    tl.device_print("bits", tl.load(x).to(tl.bfloat16), hex=True)
    tl.device_print("nothing")


def test_print_writes_what_the_interpreter_does(capsys):
    x = torch.tensor([1.5, -2.0, 0.0, 100.25, -7.0, 3.0])
    with tw.target("interpreter"):
        talk[(2, 2)](x)
    expected = capsys.readouterr().out
    talk[(2, 2)](x)
    assert capsys.readouterr().out == expected and len(expected.splitlines()) == 32


@tw.jit
def demand(x, done):
    values = tl.load(x + tl.program_id(0) * 1024 + tl.arange(0, 1024))
    tl.device_assert(values >= 0, "no negatives")
    tl.store(done + tl.program_id(0), 1)


def test_a_failed_assert_raises_once_and_names_its_line():
    x, done = torch.ones(600, 1024), torch.zeros(600)
    x[417, 1000] = -1
    with pytest.raises(ExecutionError, match=r"program \(417, 0, 0\): no negatives(.|\n)*values >= 0"):
        demand[(600,)](x, done, debug=True)
    assert done[417] == 0
    demand[(600,)](x.abs(), done, debug=True)
    assert done.all()
