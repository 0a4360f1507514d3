"""A Hopper card runs the code of two chips that it is not: sm_75's PTX as it stands, and sm_120's under another header.

The driver compiles both. Hopper lacks sm_120's scaled products, so those are switched off.
"""

import re
from dataclasses import replace

import pytest
import torch

from tests.fuzz.compare import judge, run
from tests.fuzz.generate import generate
from tilewright.backends.nvidia import BACKEND, driver, targets
from tilewright.compiler import optimisations
from tilewright.hardware import native_targets, place
from tilewright.runtime import hooks
from tilewright.runtime.targets import VARIABLE
from tilewright.selftest.checks import CHECKS, Setting, mismatch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("sm_90a" not in native_targets().values(), reason="it needs a Hopper card"),
]
# What a product of 16-bit floats must be made of.
SCHEDULES = {"sm_75": ["mma.sync.aligned.m16n8k8"], "sm_120": ["mma.sync", "cp.async.bulk.tensor", "setmaxnreg"]}


def _widened_first(found):
    operation, narrow, (result, *factors, term) = found[1], found[2], found[3].split(", ")
    conversions = "".join(f"cvt.f32.{narrow} wide{n}, {factor}; " for n, factor in enumerate(factors))
    operands = ", ".join([result, *(f"wide{n}" for n in range(len(factors))), term])
    return f"{{ .reg .f32 wide<2>; {conversions}{operation}.f32 {operands}; }}"


def for_hopper(ptx):
    """LLVM uses two short forms that Hopper lacks: a maximum of three, and fp32 arithmetic on a 16-bit operand. PTX 8.6
    brought the form of TMA's loads that sm_120 uses."""
    of_three = r"\b((?:max|min)\S*\.f32)\s+(%\w+), ([^,;]+), ([^,;]+), ([^,;]+);"
    ptx = re.sub(of_three, r"{ .reg .f32 two; \1 two, \3, \4; \1 \2, two, \5; }", ptx)
    ptx = re.sub(r"\b((?:add|sub|fma)\S*)\.f32\.(b?f16)\s+([^;]+);", _widened_first, ptx)
    return re.sub(r"\.version 8\.8\s+\.target sm_120f", ".version 8.6\n.target sm_90a", ptx)


@pytest.fixture(params=SCHEDULES)
def guest(request, monkeypatch):
    """The target's name, and a list that gains the PTX of each launch."""
    launched = []

    def load(artifact, target, device):
        return driver.load(replace(artifact, asm={"ptx": for_hopper(artifact.asm["ptx"])}), device, native=False)

    def note(launch, proceed):
        if launch.device.type == "cuda":
            launched.append(launch.compiled.asm["ptx"])
        proceed()

    monkeypatch.setattr(BACKEND, "runs_on", lambda target, device: device.type == "cuda")
    monkeypatch.setattr(BACKEND, "load", load)
    monkeypatch.setenv(VARIABLE, request.param)
    monkeypatch.setenv(optimisations.VARIABLE, "scaled-instructions")
    with hooks.intercept(note):
        yield request.param, launched
    assert launched and all(f".target {targets.TARGETS[request.param].ptx_target}" in ptx for ptx in launched)


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_of_the_self_test_matches_pytorch(guest, check):
    name, launched = guest
    torch.manual_seed(0)
    problem = CHECKS[check](Setting(place(name)))
    assert mismatch(problem.ours(*problem.arguments), problem.expected(), problem.tolerance) is None
    if check in ("matmul", "matmul, gathered", "attention"):
        assert all(instruction in launched[0] for instruction in SCHEDULES[name])


@pytest.mark.parametrize("kind", ["general", "matmul", "attention", "tall"])
def test_random_kernels(guest, kind):
    """Some are too big for Turing's shared memory."""
    for seed in range(5):
        case, _ = generate(seed, kind=kind)
        verdict = judge(case, guest[0], run(case, "interpreter"), device="cuda")
        assert not verdict.failed, f"{verdict.detail}\n{case}"
    assert len(guest[1]) >= 3
