"""Liger-Kernel, unedited and through the alias, against PyTorch: forward and backward."""

import pytest
import torch

import tilewright as tw
from benchmarks.liger_cases import CASES, check, make_inputs


@pytest.fixture(scope="module")
def liger(alias):
    functional = pytest.importorskip("liger_kernel.transformers.functional", exc_type=ModuleNotFoundError)
    from liger_kernel.ops.utils import element_mul_kernel

    assert isinstance(element_mul_kernel, tw.JITFunction)
    return functional


@pytest.mark.parametrize("name", CASES)
def test_fp32(liger, tw_target, name):
    check(CASES[name], liger, make_inputs(CASES[name], 6, 200, torch.float32, tw_target.device))


@pytest.mark.parametrize("name", CASES)
def test_wide_rows_in_a_models_dtype(liger, tw_target, name):
    if tw_target.simulated:
        pytest.skip("wide rows are for real hardware")
    check(CASES[name], liger, make_inputs(CASES[name], 70, 4096 + 64, CASES[name].dtype, tw_target.device))
