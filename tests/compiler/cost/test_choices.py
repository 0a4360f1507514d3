"""The choices of threads, of rings and of what to rebuild follow the chip that they are made for."""

from dataclasses import replace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler import gpu
from tilewright.compiler.cost.chip import Chip, Pipe
from tilewright.compiler.cost.registers import RegisterPressure
from tilewright.compiler.cost.rings import depths_to_try, repays_producers
from tilewright.compiler.cost.subgroups import fewest_subgroups
from tilewright.compiler.layout.choice import LayoutChoice
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team

CHIP, TEAM = Chip(shared_bytes=228 << 10), Team(32, 8)


def prepared(kernel, *args):
    return gpu.prepare(kernel._prepare(args, {}, "sm_80").build.function, TEAM)


@tw.jit
def powers(x, N: tl.constexpr, STEPS: tl.constexpr):
    value = tl.load(x + tl.arange(0, N))
    for _ in tl.static_range(STEPS):
        value = value * value + value
    tl.store(x + tl.arange(0, N), value)


@pytest.mark.parametrize(
    ("size", "steps", "figures", "subgroups"),
    [
        (1024, 1, {}, 4),
        (256, 1, {}, 2),
        (256, 1, {"most_programs": 16}, 4),
        (1024, 20, {}, 8),
        (1024, 20, {"memory_latency": 1.2}, 4),
    ],
    ids=["a vector each", "two fill a multiprocessor", "unless it takes few programs", "long work", "slow memory"],
)
def test_a_program_gets_the_subgroups_that_it_can_use(size, steps, figures, subgroups):
    function = prepared(powers, torch.float16, size, steps)
    assert fewest_subgroups(function, TEAM, replace(CHIP, **figures)) == subgroups


@tw.jit
def product(a, b, c):
    m, k = tl.arange(0, 128), tl.arange(0, 64)
    total = tl.dot(tl.load(a + m[:, None] * 64 + k[None, :]), tl.load(b + k[:, None] * 128 + m[None, :]))
    tl.store(c + m[:, None] * 128 + m[None, :], total)


@pytest.mark.parametrize(
    ("subgroups", "optional", "registers", "spills"),
    [(4, 0, 255, False), (2, 0, 255, True), (4, 0, 128, True), (4, 128, 255, True), (8, 200, 255, False)],
)
def test_tiles_spill_from_the_registers_that_the_chip_gives_a_thread(subgroups, optional, registers, spills):
    """The result alone takes 128 registers in each thread of 4 subgroups."""
    pressure = RegisterPressure(prepared(product, *[torch.float16] * 2, torch.float32), 32 * subgroups)
    assert pressure.is_crowded(registers, optional) == spills


@pytest.mark.parametrize(
    ("asked", "fitting", "programs", "leaves_gaps", "depths"),
    [
        (3, 9, 1, False, [6, 5, 4, 3, 2]),
        (3, 4, 2, False, [4, 3]),
        (3, 2, 2, False, []),
        (3, 9, 2, True, [3, 2]),
        (2, 9, 2, False, [2]),
        (8, 9, 2, False, [8, 7]),
    ],
)
def test_a_producers_ring_is_as_deep_as_is_worth_its_room(asked, fitting, programs, leaves_gaps, depths):
    assert list(depths_to_try(asked, fitting, programs, leaves_gaps, CHIP)) == depths


def test_less_shared_memory_lets_smaller_slots_repay_producers():
    assert repays_producers(32 << 10, CHIP) and not repays_producers(16 << 10, CHIP)
    assert repays_producers(16 << 10, replace(CHIP, shared_bytes=100 << 10))


@tw.jit
def from_indices(out, n, STEP: tl.constexpr, STEPS: tl.constexpr):
    i = tl.arange(0, 1024)
    value = i
    for _ in tl.static_range(STEPS):
        value = STEP(value, i, n)
    tl.store(out + i, value)


@tw.jit
def summed(value, i, n):
    return value + i


@tw.jit
def divided(value, i, n):
    return value // n + i


@tw.jit
def mixed(value, i, n):
    return (value >> 3) ^ i


@pytest.mark.parametrize(
    ("step", "steps", "barrier", "is_rebuilt"),
    [(summed, 40, 8, True), (divided, 3, 8, True), (mixed, 4, 8, True), (mixed, 10, 8, False), (mixed, 10, 40, True)],
)
def test_a_tile_is_rebuilt_while_that_is_cheaper_than_a_conversion(step, steps, barrier, is_rebuilt):
    function, hardware = prepared(from_indices, torch.int32, 7, step, steps), Hardware(TEAM)
    hardware.chip = replace(CHIP, cycles={**CHIP.cycles, Pipe.BARRIER: barrier})
    assert (function.body.ops[-1].value in LayoutChoice(function, hardware).free) == is_rebuilt
