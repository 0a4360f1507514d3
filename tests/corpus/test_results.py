"""The corpus's kernels compute what PyTorch does, at small sizes. The benchmarks check their own."""

import pytest
import torch

from .cases import Tensors, library_cases

QUICK = ("pointwise.rope_in_place", "reductions.cross_entropy_in_place")


@pytest.mark.parametrize("disable", [None, pytest.param("all", marks=pytest.mark.slow)], ids=["optimised", "plain"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in library_cases()]
)
def test_a_kernel_agrees_with_pytorch(name, disable, tw_target):
    launch = library_cases()[name](Tensors(small=True, device=tw_target.device))
    expected = [tensor.double() for tensor in launch.expected()]
    launch.kernel[launch.grid](*launch.args, **launch.meta, disable=disable)
    for output, right in zip(launch.outputs, expected, strict=True):
        # Two roundings to bfloat16, or one step of fp8, on top of an error that grows with the typical element.
        share = 0 if not output.is_floating_point() else 0.13 if output.itemsize == 1 else 0.02
        torch.testing.assert_close(output.double(), right, rtol=share, atol=share * right.abs().mean().item() * 2)
