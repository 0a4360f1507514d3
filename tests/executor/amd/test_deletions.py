"""Deleting a wait or a barrier from our assembly is caught, but for one barrier that is named here."""

import copy
import re
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.backends.amd import test_rings
from tests.backends.amd.test_barriers import rotates
from tilewright.compiler.ir import ExecutionError

from ..plugin import executing, launch_on_amd
from .test_our_code import attentions, products

pytestmark = pytest.mark.slow

_SYNCHRONISES = re.compile(r"s_barrier|s_wait(?!_alu|cnt_depctr)")
# As `before ; [deleted] ; after`: the barrier after a ring has drained, which is needed only if its LDS is used again.
_REDUNDANT = re.compile(r"vmcnt\(0\).* ; \[s_barrier\] ; buffer_store")


def _with_runs(executable, runs):
    """A copy in which the instructions at these indices do something else."""
    changed = copy.copy(executable)
    changed.steps = [replace(step, run=runs[n]) if n in runs else step for n, step in enumerate(executable.steps)]
    return changed


def _in_context(instructions, index):
    """The two beside it are the nearest to synchronise or to access memory."""
    landmark = re.compile(rf"{_SYNCHRONISES.pattern}|ds_|buffer_|global_|s_load|s_endpgm")
    before, after = (
        next((each.text for each in side if landmark.match(each.text)), "")
        for side in (reversed(instructions[:index]), instructions[index + 1 :])
    )
    return f"{before} ; [{instructions[index].text}] ; {after}"


def delete_each(check):
    """`check` launches one binary, any number of times. Returns how many of its barriers ran and how many of its waits
    found something to wait for, and by their lines those without which no rule is broken in any launch."""
    active, caught = set(), set()

    def noting(index, run, is_wait):
        def run_and_note(wave):
            before = sum(map(len, wave.counters.queues.values()))
            outcome = run(wave)
            if not is_wait or sum(map(len, wave.counters.queues.values())) < before:
                active.add(index)
            return outcome

        return run_and_note

    def with_each_deleted(executable, metadata, grid, numbers, memory):
        def attempt(runs):
            with memory.undone():
                launch_on_amd(_with_runs(executable, runs), metadata, grid, numbers, memory)

        names = {
            n: each.name for n, each in enumerate(executable.kernel.instructions) if _SYNCHRONISES.match(each.name)
        }
        attempt({n: noting(n, executable.steps[n].run, "barrier" not in name) for n, name in names.items()})
        for index in active - caught:
            try:
                attempt({index: lambda wave: None})
            except ExecutionError:
                caught.add(index)
        launch_on_amd(executable, metadata, grid, numbers, memory)

    with executing(launch_on_amd=with_each_deleted) as launched:
        check()
    (executable,) = set(launched)
    instructions = executable.kernel.instructions
    return len(active), {instructions[n].line: _in_context(instructions, n) for n in sorted(active - caught)}


def a_ring():
    test_rings.run("nt", num_stages=3, k=336)


def ping_pong():
    test_rings.run(num_stages=3, k=336, num_warps=8)


@pytest.mark.parametrize(
    "check, target",
    [
        *((check, name) for check in (products, attentions) for name in ("gfx942", "gfx950", "gfx1100", "gfx1201")),
        (a_ring, "gfx942"),
        (a_ring, "gfx950"),
        (ping_pong, "gfx950"),
    ],
)
def test_a_deletion_is_caught(check, target):
    with tw.target(target):
        count, unnoticed = delete_each(check)
    assert {line: text for line, text in unnoticed.items() if not _REDUNDANT.search(text)} == {}
    assert count >= 6 and len(unnoticed) <= (target == "gfx950" or check is a_ring)


@pytest.mark.parametrize("target, wait", [("gfx1100", "s_waitcnt_vscnt"), ("gfx1201", "s_wait_storecnt")])
def test_without_the_waits_for_stores_another_wave_loads_what_was_there_before(target, wait):
    def without_them(executable, *rest):
        chosen = [n for n, each in enumerate(executable.kernel.instructions) if each.name.startswith(wait)]
        launch_on_amd(_with_runs(executable, dict.fromkeys(chosen, lambda wave: None)), *rest)

    def is_right(launch):
        x = torch.zeros(4, 256)
        x[0] = torch.arange(256)
        with tw.target(target), executing(launch_on_amd=launch):
            rotates[(1,)](x, 3)
        return torch.equal(x[3], x[0].roll(-192))

    assert is_right(launch_on_amd) and not is_right(without_them)
