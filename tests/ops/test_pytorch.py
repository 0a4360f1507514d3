"""The operators as PyTorch sees them: registration, tracing, autocast and errors."""

import inspect
import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import tilewright as tw
import tilewright.language as tl
from tilewright import ops
from tilewright.ops.configurations import Machine, for_attention, for_product


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def examples():
    return {
        "matmul": (leaf(2, 3, 8), leaf(2, 8, 5)),
        "linear": (leaf(2, 3, 8), leaf(5, 8), leaf(5)),
        "softmax": (leaf(3, 8), -1),
        "layer_norm": (leaf(3, 8), (8,), leaf(8), leaf(8)),
        "rms_norm": (leaf(3, 8), (8,), leaf(8)),
        "scaled_dot_product_attention": (leaf(2, 3, 5, 8), leaf(2, 3, 6, 8), leaf(2, 3, 6, 8)),
        "cross_entropy": (leaf(3, 8), torch.tensor([1, 7, 0])),
        "swiglu": (leaf(3, 8), leaf(3, 8)),
        "rope": (leaf(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)),
    }


NAMES = list(examples())


@pytest.fixture(autouse=True)
def interpreted():
    with tw.target("interpreter"):
        yield


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(torch.ops.tilewright, name), examples()[name]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_does_none_of_the_arithmetic(name):
    arguments = examples()[name]
    upstream = torch.ones_like(getattr(ops, name)(*arguments))
    with Recorder() as recorder:
        torch.autograd.grad(getattr(ops, name)(*arguments), arguments[0], upstream)
    assert [op for op, _ in recorder.calls if op.namespace != "tilewright" and not op.is_view] == []
    for op, args in recorder.calls:
        if op.namespace == "tilewright":
            plain = [x.detach() if torch.is_tensor(x) else x for x in args]
            torch.library.opcheck(op, plain, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm", "cross_entropy"])
def test_signatures_are_pytorchs(name):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(getattr(ops, name)) == described(getattr(F, name))


@tw.jit
def doubled(acc):
    return 2 * acc


@ops.epilogues.gradient_of(doubled)
@tw.jit
def _(upstream, acc):
    return (2 * upstream,)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.randn(16, 16) / 4), torch.nn.Parameter(torch.randn(16))

    def forward(self, x, angles, labels):
        h = ops.linear(ops.rms_norm(x, (16,), self.scale), self.weight, self.scale, epilogue=doubled)
        h = ops.rope(h.unflatten(-1, (2, 8)).transpose(1, 2), angles.cos(), angles.sin())
        h = ops.scaled_dot_product_attention(h, h[:, :1], h[:, 1:], is_causal=True, enable_gqa=True)
        h = ops.scaled_dot_product_attention(h, h, h, softcap=2.0)
        h = h.transpose(1, 2).flatten(2)
        h = ops.matmul(h, self.weight, epilogue=ops.epilogues.scale_and_add, epilogue_args=(0.5, 2.0, x))
        h = ops.softmax(ops.swiglu(ops.layer_norm(h, (16,))), -1)
        return ops.cross_entropy(h.flatten(0, 1), labels.flatten())


def block_inputs(length):
    return torch.randn(3, length, 16), torch.randn(length, 4), torch.randint(8, (3, length))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_length(backend):
    torch.compiler.reset()
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in [(5, "default"), (11, "fail_on_recompile")]:
        inputs = block_inputs(length)
        with torch.compiler.set_stance(stance):
            found, wanted = compiled(*inputs), block(*inputs)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(
            *[torch.autograd.grad(loss, [block.weight, block.scale]) for loss in (found, wanted)]
        )


def saved_and_loaded(model, inputs, **options):
    torch.export.save(torch.export.export(model, inputs, **options), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, inputs = Block(), block_inputs(5)
    torch.testing.assert_close(saved_and_loaded(block, inputs, strict=strict)(*inputs), block(*inputs))


@tw.jit
def blend(acc, weight, count, negate, floor, length):
    return tl.maximum(tl.where(negate, -acc, acc) * weight + count // 2 + length, floor)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_an_epilogues_numbers_of_every_type(strict):
    class Blend(torch.nn.Module):
        def forward(self, x):
            return ops.matmul(x, x.T, epilogue=blend, epilogue_args=(0.1, 7, True, -torch.inf, x.shape[0]))

    dynamic, x = [{0: torch.export.Dim.DYNAMIC}], torch.randn(6, 8)
    loaded = saved_and_loaded(Blend(), (torch.randn(4, 8),), strict=strict, dynamic_shapes=dynamic)
    torch.testing.assert_close(loaded(x), -(x @ x.T) * 0.1 + 3 + 6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_graph_replays_on_new_values():
    block, inputs = Block().cuda(), [x.cuda() for x in block_inputs(5)]
    with tw.target("sm_80"), torch.no_grad():
        block(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = block(*inputs)
        inputs[0].normal_()
        graph.replay()
        assert loss == block(*inputs)


@pytest.mark.parametrize("name", NAMES[:7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device, target", [("cpu", "interpreter"), ("cuda", "sm_80")])
def test_autocast_gives_pytorchs_dtype(name, dtype, device, target):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    first, *rest = [x.to(device) if torch.is_tensor(x) else x for x in examples()[name]]
    with tw.target(target), torch.autocast(device, torch.bfloat16):
        found = getattr(ops, name)(first.to(dtype), *rest)
        wanted = getattr(torch if name == "matmul" else F, name)(first.to(dtype), *rest)
        torch.testing.assert_close(found, wanted, rtol=0.03, atol=0.03)
        gradients = [torch.autograd.grad(y.square().sum(), first) for y in (found, wanted)]
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.3)


X, LABELS, HEADS = torch.ones(3, 8), torch.zeros(3, dtype=torch.int64), torch.ones(1, 4, 3, 8)
ATTEND = ops.scaled_dot_product_attention


def forward_mode():
    with torch.autograd.forward_ad.dual_level():
        ops.softmax(torch.autograd.forward_ad.make_dual(X, X), 0)


def second_derivative():
    x = leaf(3)
    torch.autograd.grad(ops.softmax(x, 0)[0], x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: ops.matmul(X, X), ValueError, r"\(3, 8\) and \(3, 8\)"),
        (lambda: ops.matmul(X, X.T.half()), TypeError, "other must be torch.float32, not torch.float16"),
        (lambda: ops.matmul(X, None), TypeError, "other must be a tensor"),
        (lambda: ops.matmul(X, X.T.to("meta")), ValueError, "meta"),
        (lambda: ops.matmul(X.to_sparse(), X.T), TypeError, "sparse"),
        (lambda: ops.matmul(HEADS, torch.ones(3, 8, 2)), ValueError, "other has shape"),
        (lambda: ops.matmul(X, X.T, epilogue=F.relu), TypeError, "@tw.jit"),
        (lambda: ops.matmul(X, X.T, epilogue_args=(1,)), ValueError, "without an epilogue"),
        (lambda: ops.matmul(X, X.T, epilogue=doubled, epilogue_args=(X,)), ValueError, r"epilogue_args\[0\]"),
        (lambda: ops.matmul(X, X.T, epilogue=doubled, epilogue_args=(1,)), TypeError, "doubled"),
        (lambda: ops.linear(X, X.T), ValueError, "weight"),
        (lambda: ops.linear(X, X, X[0]), ValueError, "bias"),
        (lambda: ops.softmax(X, 2), IndexError, "dim 2"),
        (lambda: ops.softmax(LABELS, 0), TypeError, "int64"),
        (lambda: ops.layer_norm(X, (3,)), ValueError, "normalized_shape"),
        (lambda: ops.rms_norm(X, (8,), X), ValueError, "weight has shape"),
        (lambda: ops.rms_norm(X, X[0]), TypeError, "the weight comes after it"),
        (lambda: ops.layer_norm(X, (8,), eps=X[0, 0]), TypeError, "eps must be a number, not Tensor"),
        (lambda: ops.cross_entropy(X, LABELS, ignore_index=LABELS[0]), TypeError, "ignore_index must be a number"),
        (lambda: ops.cross_entropy(X, None), TypeError, "target must be a tensor"),
        (lambda: ATTEND(X, X, X, scale=X[0, 0]), TypeError, "scale must be a number"),
        (lambda: ops.cross_entropy(X, X), NotImplementedError, "probabilities"),
        (lambda: ops.cross_entropy(X, LABELS[:2]), ValueError, "target"),
        (lambda: ops.cross_entropy(X, LABELS + 8), IndexError, "target 8"),
        (lambda: ops.cross_entropy(X, LABELS, reduction="max"), ValueError, "reduction"),
        (lambda: ops.cross_entropy(X, LABELS, size_average=False), NotImplementedError, "size_average"),
        (lambda: ATTEND(X, X, X, dropout_p=1.1), ValueError, "dropout_p"),
        (lambda: ATTEND(X, X, X, softcap=0), ValueError, "softcap"),
        (lambda: ATTEND(X, X.T, X), ValueError, "key"),
        (lambda: ATTEND(HEADS, HEADS[:, :2], HEADS[:, :2]), ValueError, "enable_gqa"),
        (lambda: ATTEND(HEADS, HEADS[:, :3], HEADS[:, :3], enable_gqa=True), ValueError, "divide"),
        (lambda: ATTEND(X, X, X, X), ValueError, "attn_mask"),
        (lambda: ATTEND(X, X, X, leaf(3, 3)).sum().backward(), NotImplementedError, "attn_mask"),
        (lambda: ops.swiglu(X.T), ValueError, "even"),
        (lambda: ops.rope(X, X[:, :3], X), ValueError, "cos"),
        (lambda: ops.rope(X, leaf(8), X).sum().backward(), NotImplementedError, "cos"),
        (forward_mode, NotImplementedError, "forward mode"),
        (second_derivative, NotImplementedError, "softmax has no second derivative"),
    ],
)
def test_errors_name_their_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_meta_tensors_and_lazy_negation_reach_the_dispatcher():
    assert ops.linear(X.to("meta"), X.to("meta")).shape == (3, 3)
    negated = torch.randn(3, 8, dtype=torch.complex64).conj().imag
    torch.testing.assert_close(ops.softmax(negated, 1), F.softmax(negated, 1))


def test_numpy_numbers_are_numbers():
    torch.testing.assert_close(ops.softmax(X, np.int64(-1)), F.softmax(X, -1))
    torch.testing.assert_close(ops.rms_norm(X, (8,), eps=np.float32(0.5)), F.rms_norm(X, (8,), eps=0.5))


def test_small_problems_get_small_tiles():
    facts = {"capabilities": frozenset({"wgmma"}), "shared_memory_limit": 227 * 1024}
    machine = Machine(tw.compiler.ir.Target("card", "any", 32, **facts), 132)
    large, small = (for_product(machine, 1, size, size, size, 2) for size in (8192, 256))
    assert (large.rows, large.columns, large.stages, small.rows, small.columns) == (128, 256, 4, 64, 32)
    assert for_attention(machine, 1, 4096, 128, 2, 1, False).rows == 16


def counted(operator, arguments):
    with FlopCounterMode(display=False) as counter:
        result = operator(*arguments)
        forward = counter.get_total_flops()
        result.sum().backward()
    return result.shape, forward, counter.get_total_flops()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_for_pytorchs_operator(name, device):
    arguments = [
        x.detach().to(device).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in examples()[name]
    ]
    found = counted(getattr(ops, name), arguments)
    assert arguments[0].grad.shape == arguments[0].shape
    if name == "scaled_dot_product_attention":
        shapes = [x.shape for x in arguments]
        forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count(shapes[0], *shapes)
        assert found == (shapes[0], forward, forward + backward)
    elif name in ("swiglu", "rope"):
        assert found == (arguments[0].shape, 0, 0)
    else:
        assert found == counted(getattr(torch if name == "matmul" else F, name), arguments)


def test_the_flop_counter_may_be_imported_after_the_operators():
    script = """
import sys, torch
from tilewright import ops
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import flop_registry
assert torch.ops.tilewright._fused_product in flop_registry
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def dropping(x):
    return ATTEND(x, x, x, dropout_p=0.5), ATTEND(x, x, x, dropout_p=0.5)


@pytest.mark.parametrize("way", ["checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_dropout_follows_the_seed_when_it_is_recomputed_or_compiled(way):
    def run(function, seed):
        torch.manual_seed(seed)
        first, second = function(x)
        return first, second, *torch.autograd.grad((first * second).sum(), x)

    x = leaf(1, 2, 9, 8)
    changed = partial(checkpoint, dropping, use_reentrant=False)
    if way != "checkpoint":
        changed = torch.compile(dropping, backend=way, fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):  # or Inductor draws other numbers than eager mode
        found = run(changed, 1)
    torch.testing.assert_close(found, run(dropping, 1))
    assert not torch.equal(found[0], found[1]) and not torch.equal(found[0], run(changed, 2)[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_graph_drops_other_weights_at_each_replay():
    x, results = torch.randn(1, 2, 64, 32, device="cuda"), []
    with tw.target("sm_80"):
        dropping(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, _ = dropping(x)
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])
