"""`torch.library.triton_op` and `wrap_triton` with our kernels, and AOTInductor's packages."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import triton_op, wrap_triton
from torch.testing import assert_close

import tilewright as tw
import tilewright.language as tl


@tw.autotune([tw.Config({"BLOCK": 32}), tw.Config({"BLOCK": 128})], key=[])
@tw.jit
def multiply(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * tl.load(y_ptr + at, at < n), at < n)


def launch_multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    wrap_triton(multiply)[lambda meta: (tw.cdiv(n, meta["BLOCK"]),)](x.contiguous(), y.contiguous(), out, n)
    return out


product = triton_op("tilewright_tests::product", launch_multiply, mutates_args=())
product.register_autograd(
    lambda ctx, grad: tuple(product(grad.contiguous(), saved) for saved in reversed(ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Model(torch.nn.Module):
    def forward(self, x):
        return product(x + 1, x) * 2


def assert_right(function, length=300):
    x = torch.randn(length)
    assert_close(function(x), (x + 1) * x * 2)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("tilewright", marks=pytest.mark.slow)])
def test_an_operator_trains(backend):
    model = torch.compile(Model(), backend=backend, fullgraph=True, dynamic=True) if backend else Model()
    for length in 300, 77:
        x = torch.randn(length, requires_grad=True)
        model(x).sum().backward()
        assert_close(x.grad, 4 * x.detach() + 2)


def test_a_wrapped_kernel_outside_an_operator():
    def function(x):
        return launch_multiply(x + 1, x) * 2

    assert_right(function)
    assert_right(make_fx(function)(torch.randn(300)))
    assert_right(torch.compile(function, backend="eager", fullgraph=True))


def test_anything_else_is_still_pytorchs_to_refuse():
    with pytest.raises((RuntimeError, ImportError), match="triton"):
        wrap_triton(len)


def exported():
    return torch.export.export(Model(), (torch.randn(300),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


@pytest.mark.slow
def test_an_export_keeps_the_operator_or_its_launch(tmp_path):
    torch.export.save(exported(), tmp_path / "model.pt2")
    assert_right(torch.export.load(tmp_path / "model.pt2").module(), 77)
    assert_right(exported().run_decompositions(decompose_custom_triton_ops=True).module(), 77)


@pytest.mark.slow
def test_an_aot_inductor_package_runs_from_python(tmp_path):
    with torch._inductor.config.patch({"cpp.cxx": (None, "g++")}):
        path = torch._inductor.aoti_compile_and_package(exported(), package_path=str(tmp_path / "model.pt2"))
        assert_right(torch._inductor.aoti_load_package(path), 77)


# Only the backward pass has a kernel, which PyTorch meets after it has made its cache key.
EDITED = """
import torch, tilewright as tw, tilewright.inductor, tilewright.language as tl

@tw.jit
def scale(x_ptr, out_ptr):
    tl.store(out_ptr + tl.arange(0, 4), tl.load(x_ptr + tl.arange(0, 4)) * {factor})

@torch.library.triton_op("mine::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scale)[(1,)](x, out)
    return out

@torch.library.custom_op("mine::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

copy.register_fake(torch.empty_like)
copy.register_autograd(lambda ctx, grad: scaled(grad))

x = torch.ones(4, requires_grad=True)
torch.compile(lambda x: copy(x), backend="tilewright")(x).backward(torch.ones(4))
print(torch.compile(lambda x: scaled(x), backend="tilewright")(x.detach())[0].item(), x.grad[0].item())
"""


@pytest.mark.slow
def test_an_edited_kernel_is_never_served_stale(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    for factor in 2.0, 3.0:
        (tmp_path / "script.py").write_text(EDITED.format(factor=factor))
        done = subprocess.run([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True, check=True)
        assert done.stdout.split() == [str(factor)] * 2
