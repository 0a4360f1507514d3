"""A call that recurs is replayed. These try to make a replay stand in for a call that it must not."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import tilewright.language as tl
from tilewright import ops
from tilewright.ops import norms, products, replay
from tilewright.runtime import hooks

OFFSET = tl.constexpr(1.0)


@pytest.fixture(autouse=True, params=["cpu", "sm_80"])
def on_real_hardware(request):
    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with tw.target(request.param):
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def rand(on_real_hardware):
    return lambda *shape: torch.randn(shape, device=on_real_hardware)


def often(ours, theirs, make):
    for _ in range(replay.CALLS_BEFORE_RECORDING + 3):
        arguments = make()
        torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=1e-4)


def test_a_replay_checks_nothing_again_and_returns_new_memory(rand, monkeypatch):
    often(ops.rms_norm, F.rms_norm, lambda: (rand(4, 16), [16], rand(16)))
    monkeypatch.setattr(norms, "_normalise", None)
    arguments = [(rand(4, 16), [16], rand(16)) for _ in range(2)]
    torch.testing.assert_close([ops.rms_norm(*x) for x in arguments], [F.rms_norm(*x) for x in arguments])


def test_another_layout_alignment_or_number_is_another_call(rand):
    often(ops.rms_norm, F.rms_norm, lambda: (rand(4, 16), (16,), rand(16), 0.5))
    often(ops.rms_norm, F.rms_norm, lambda: (rand(4, 16), (16,), rand(16), 2.0))
    often(ops.rms_norm, F.rms_norm, lambda: (rand(65)[1:].view(4, 16), (16,), rand(16), 0.5))
    often(ops.rms_norm, F.rms_norm, lambda: (rand(16, 4).T, (16,), rand(32)[::2], 0.5))  # PyTorch copies both


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_shortcut_turns_down_another_alignment(rand, monkeypatch, requires_grad):
    often(ops.rms_norm, F.rms_norm, lambda: (rand(5, 16).requires_grad_(requires_grad), (16,)))
    monkeypatch.setattr(norms, "_normalise", lambda *_: "not replayed")
    assert ops.rms_norm(rand(81)[1:].view(5, 16).requires_grad_(requires_grad), (16,)) == "not replayed"
    assert ops.rms_norm(rand(5, 16).requires_grad_(requires_grad), (16,)).requires_grad == requires_grad


def test_arguments_that_shared_memory_may_stop_doing_so(rand):
    def gated(gate, up):
        return F.silu(gate) * up

    often(ops.swiglu, gated, lambda: [rand(2, 16)] * 2)
    often(ops.swiglu, gated, lambda: (rand(2, 16), rand(2, 16)))
    often(ops.swiglu, gated, lambda: rand(3, 32).chunk(2, 1))
    often(ops.swiglu, gated, lambda: (rand(3, 32)[:, 16:], rand(3, 32)[:, :16]))
    often(ops.swiglu, lambda x: gated(*x.chunk(2, 1)), lambda: [rand(3, 32)])


def test_gradients_are_replayed_too(rand):
    def gradients(norm):
        return lambda upstream, x, weight: torch.autograd.grad(norm(x, (16,), weight), (x, weight), upstream)

    def make():
        return rand(4, 16), rand(4, 16).requires_grad_(), rand(16).requires_grad_()

    with torch.no_grad():
        often(ops.rms_norm, F.rms_norm, lambda: (make()[1], (16,), make()[2]))
    often(gradients(ops.rms_norm), gradients(F.rms_norm), make)


@tw.jit
def shifted(acc, x):
    return acc + x + OFFSET


def test_a_replay_sees_an_epilogues_globals_and_its_tensors_gradients(rand, monkeypatch):
    def ours(a, b, x):
        return ops.matmul(a, b, epilogue=shifted, epilogue_args=(x,))

    def make():
        return rand(16, 16), rand(16, 16), rand(16, 16)

    often(ours, lambda a, b, x: a @ b + x + 1, make)
    assert all(ours(*make()[:2], make()[2].requires_grad_()).requires_grad for _ in range(5))
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(5.0))
    often(ours, lambda a, b, x: a @ b + x + 5, make)


def test_hooks_and_another_target_still_get_the_launch(rand):
    often(ops.rms_norm, F.rms_norm, lambda: (rand(4, 16), (16,), rand(16)))
    targets = []
    with hooks.intercept(lambda launch, proceed: targets.append(launch.compiled.target.name)):
        ops.rms_norm(rand(4, 16), (16,), rand(16))
    assert len(targets) == 1
    with tw.target("gfx942" if rand(1).is_cuda else "interpreter"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(norms, "_normalise", lambda *_: "not replayed")
        assert ops.rms_norm(rand(4, 16), (16,), rand(16)) == "not replayed"


def test_targets_are_checked_in_every_call_on_the_cpu():
    with tw.target("cpu"):
        often(ops.cross_entropy, F.cross_entropy, lambda: (torch.randn(4, 16), torch.randint(16, (4,))))
        with pytest.raises(IndexError, match="target 16"):
            ops.cross_entropy(torch.randn(4, 16), torch.full((4,), 16))


def test_a_replayed_product_joins_autograds_graph(rand, monkeypatch):
    def gradients(linear):
        return lambda upstream, *leaves: torch.autograd.grad(linear(*leaves).mul_(2), leaves, upstream)

    def make():
        return rand(16, 16), *(x.requires_grad_() for x in (rand(16, 16), rand(16, 16), rand(16)))

    often(gradients(ops.linear), gradients(F.linear), make)
    monkeypatch.setattr(products, "_multiply", None)
    often(gradients(ops.linear), gradients(F.linear), make)


def test_autocast_makes_another_call(rand):
    often(ops.linear, F.linear, lambda: (rand(16, 16), rand(16, 16), rand(16)))
    x = rand(16, 16)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert ops.linear(x, rand(16, 16), rand(16)).dtype == torch.bfloat16


def test_a_shortcut_tells_apart_all_that_a_key_does(rand):
    """Each differs from the first in one thing, and they take turns. There are more than one shape has shortcuts."""
    x, weight = rand(16, 16), rand(16)
    calls = [
        ((x, (16,), weight), {}),
        ((x, (16,), weight), {"eps": 0.5}),
        ((x, (16,), weight), {"eps": 2}),
        ((x, (16,)), {"weight": weight}),
        ((x, (16,)), {"bias": weight}),
        ((x, (16,)), {"bias": weight, "weight": 2 * weight}),
        ((x, (16,)), {"weight": weight, "bias": 2 * weight}),
        ((x, (16,), weight, weight), {}),
        ((x, (16, 16)), {}),
        ((x.T, (16,), weight), {}),
        ((torch._neg_view(x), (16,), weight), {}),
        ((x.double(), (16,), weight.double()), {}),
        ((x, (16,), rand(17)[1:]), {}),
        ((x, (16,), torch.nn.Parameter(weight)), {}),
    ]
    for args, kwargs in [call for call in calls for _ in range(5)] + calls * 2:
        found, wanted = ops.layer_norm(*args, **kwargs), F.layer_norm(*args, **kwargs)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert found.requires_grad == wanted.requires_grad
    with torch.no_grad():
        assert not ops.layer_norm(*calls[-1][0]).requires_grad
    for args in (x, (16,), rand(15)), (x, (16,), 3), (x, (16,), weight.to_sparse()), ([], (16,)), ():
        with pytest.raises((TypeError, ValueError)):
            ops.layer_norm(*args)


def test_a_call_that_recurs_builds_no_key(rand, monkeypatch):
    often(ops.softmax, F.softmax, lambda: (rand(4, 16).requires_grad_(), 1))
    monkeypatch.setattr(replay, "_key", None)
    often(ops.softmax, F.softmax, lambda: (rand(4, 16).requires_grad_(), 1))


@pytest.mark.filterwarnings("ignore")
def test_modes_transforms_and_the_tracer_see_a_call_that_has_a_shortcut(rand):
    x, other = rand(4, 16), rand(4, 16)

    def ours(x):
        return ops.softmax(x, 1)

    def seen_by(base, hook):
        seen = []

        def note(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

        with type("Mode", (base,), {hook: note})():
            ours(x)
        return " ".join(seen)

    often(ours, lambda x: x.softmax(1), lambda: [x])
    assert "tilewright._softmax" in seen_by(TorchDispatchMode, "__torch_dispatch__")
    assert "tilewright._softmax" in seen_by(TorchFunctionMode, "__torch_function__")
    torch.testing.assert_close(torch.jit.trace(ours, x)(other), other.softmax(1))
    torch.testing.assert_close(torch.vmap(ours)(torch.stack([x, other]))[1], other.softmax(1))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ours(forward_ad.make_dual(x, other))


@pytest.mark.parametrize("calls_before", range(1, 4))
def test_a_checkpoint_may_replay_a_call_that_it_first_made_in_full(rand, calls_before):
    def block(module, x, weight, scale):
        return module.softmax(module.linear(module.rms_norm(x, (16,), scale), weight), 1)

    leaves = [x.requires_grad_() for x in (rand(20 + calls_before, 16), rand(16, 16), rand(16))]
    for _ in range(calls_before):
        block(ops, *leaves)
    outputs = checkpoint(block, ops, *leaves, use_reentrant=False), block(F, *leaves)
    found, wanted = (torch.autograd.grad(output.square().sum(), leaves) for output in outputs)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_a_replayed_product_has_a_second_derivative(rand):
    def second(linear):
        def gradients(*leaves):
            (first,) = torch.autograd.grad(linear(*leaves).square().mean(), leaves[0], create_graph=True)
            return torch.autograd.grad(first.square().sum(), leaves)

        return gradients

    often(second(ops.linear), second(F.linear), lambda: [rand(16, 16).requires_grad_() for _ in range(2)])
