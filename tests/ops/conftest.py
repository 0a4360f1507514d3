"""Compares an operator and its gradients with PyTorch's, computed in float64."""

import pytest
import torch

import tilewright as tw
from tilewright.hardware import place

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device(tw_target):
    return tw_target.device


@pytest.fixture(
    params=["interpreter", *[pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "sm_90a", "gfx942", "bmg")]]
)
def sweep_device(request):
    """For tests of many shapes. Each is a compilation, so only --slow takes them to the compiled targets."""
    with tw.target(request.param):
        yield place(request.param).device


def _assert_close(found, wanted, tolerance):
    finite = wanted[wanted.isfinite()]
    typical = float(finite.square().mean().sqrt()) if finite.numel() else 0
    torch.testing.assert_close(
        found.cpu().double(), wanted, rtol=tolerance, atol=tolerance * max(typical, 0.05), equal_nan=True
    )


def _moved(tensor, device):
    """With its strides and offset, which `Tensor.to` would not keep."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.fixture
def agree():
    def check(ours, theirs, device, *args, differentiate=None, **kwargs):
        """`differentiate` lists the positions that need gradients; by default, every floating tensor in `args`."""
        if differentiate is None:
            differentiate = [i for i, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point()]

        def call(function, convert):
            given = [convert(x) if torch.is_tensor(x) else x for x in args]
            leaves = [given[i].requires_grad_() for i in differentiate]
            return function(*given, **{k: convert(v) if torch.is_tensor(v) else v for k, v in kwargs.items()}), leaves

        found, our_leaves = call(ours, lambda x: _moved(x, device))
        wanted, their_leaves = call(theirs, lambda x: x.detach().double() if x.is_floating_point() else x)
        assert found.dtype == args[0].dtype
        _assert_close(found.detach(), wanted.detach(), TOLERANCES[found.dtype])
        if differentiate:
            upstream = torch.randn(found.shape).to(found.dtype)
            our_gradients = torch.autograd.grad(found, our_leaves, upstream.to(device))
            for mine, other in zip(our_gradients, torch.autograd.grad(wanted, their_leaves, upstream.double())):
                _assert_close(mine, other, 2 * TOLERANCES[found.dtype])

    return check
