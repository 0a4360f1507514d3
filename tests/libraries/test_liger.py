"""Liger-Kernel, unedited and through the alias, against PyTorch: forward and backward."""

import importlib.util
import runpy

import pytest
import torch

import tilewright as tw
from benchmarks.cases.liger import CASES, check, make_inputs


@pytest.fixture(scope="module")
def liger(alias):
    if not importlib.util.find_spec("liger_kernel"):
        pytest.skip("Liger-Kernel is not installed")
    from liger_kernel.ops.utils import element_mul_kernel
    from liger_kernel.transformers import functional

    assert isinstance(element_mul_kernel, tw.JITFunction)
    return functional


def test_the_manuals_example(liger, examples_of, monkeypatch):
    monkeypatch.setattr(tw, "alias_triton", lambda: None)  # the fixture's alias stands, and can be taken back
    norm = runpy.run_path(str(examples_of("docs/libraries.md")))["LigerRMSNorm"]
    assert norm.__module__.startswith("liger_kernel")


@pytest.mark.parametrize("name", CASES)
def test_on_hardware(liger, tw_target, name):
    if tw_target.simulated:
        pytest.skip("the simulators have a slow test of their own")
    case = CASES[name]
    check(case, liger, make_inputs(case, 6, 200, torch.float32, tw_target.device))
    check(case, liger, make_inputs(case, 70, 4096 + 64, case.dtype, tw_target.device))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_simulated(liger, tw_target, name, monkeypatch):
    if not tw_target.simulated:
        pytest.skip("runs on hardware")
    if tw_target.vendor == "amd":
        # Liger learns of AMD from PyTorch's build, and otherwise asks for 32 waves: too many when they are 64 wide.
        monkeypatch.setattr(torch.version, "hip", "7.0")
    check(CASES[name], liger, make_inputs(CASES[name], 6, 200, torch.float32, tw_target.device))
