"""Bare launches inside autograd, torch.compile, torch.export, CUDA graphs, streams and DistributedDataParallel."""

import dataclasses
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tilewright as tw
import tilewright.language as tl
from tilewright.tools.tensor_descriptor import TensorDescriptor

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@tw.jit
def multiply(x_ptr, y_ptr, out_ptr, n, factor, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * tl.load(y_ptr + at, at < n) * factor, at < n)


def autotuned():
    return tw.autotune([tw.Config({"BLOCK": 64}), tw.Config({"BLOCK": 8}, num_warps=1)], key=["n"])(multiply)


KERNELS = {"plain": multiply, "autotuned": autotuned()}
either_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def product(kernel, x, y, factor=1.0, out=None):
    out = torch.empty_like(x) if out is None else out
    kernel[lambda meta: (tw.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), factor)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.save_for_backward(x)
        ctx.name = name
        return product(KERNELS[name], x, x)

    @staticmethod
    def backward(ctx, grad):
        return product(KERNELS[ctx.name], grad.contiguous(), *ctx.saved_tensors, 2.0), None


def numbers(*shape):
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(sum(shape))).float().to(DEVICE)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_with_dynamic_shapes_and_one_graph(name, backend):
    counter = CompileCounterWithBackend(backend)

    def loss(x):
        return Square.apply(x + 1, name).sum()

    run = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter) if backend else loss
    for size in (20, 33, 100):
        x = numbers(size).requires_grad_()
        result = run(x)
        result.backward()
        assert result == ((x + 1) ** 2).sum() and torch.equal(x.grad, 2 * (x + 1))
    assert counter.frame_count == bool(backend)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_views_aliases_and_inputs_written_in_place(backend):
    def step(x, y):
        before = x + y
        product(KERNELS["autotuned"], x[1], y[0], 2.0, out=x[1])
        product(multiply, before[0], before[1], out=before[2])
        return before + x

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for size in (20, 37):
        x, y = numbers(3, size), numbers(3, size).flip(1)
        expected_x, before = x.clone(), x + y
        expected_x[1] *= 2 * y[0]
        before[2] = before[0] * before[1]
        assert torch.equal(compiled(x, y), before + expected_x) and torch.equal(x, expected_x)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_tensor_passed_twice_is_one_memory_in_a_graph(backend):
    @tw.jit
    def increment_and_read_back(source, target, seen):
        at = tl.arange(0, 8)
        tl.store(target + at, tl.load(source + at) + 1)
        tl.store(seen + at, tl.load(source + at))

    @torch.compile(fullgraph=True, backend=backend)
    def step(x, y):
        seen = torch.empty_like(x)
        increment_and_read_back[(1,)](x, y, seen)
        return seen

    x, y = torch.zeros(8, device=DEVICE), torch.zeros(8, device=DEVICE)
    assert step(x, x).eq(1).all() and x.eq(1).all()
    assert step(x, y).eq(1).all() and x.eq(1).all() and y.eq(2).all()
    assert step(y, y).eq(3).all()


def test_constants_heuristics_and_structured_arguments():
    @tw.jit
    def negate(x):
        return -x

    @tw.heuristics(
        {"BLOCK": lambda args: tw.next_power_of_2(args["sizes"][1]), "EVEN": lambda args: args["sizes"][1] % 2 == 0}
    )
    @tw.jit
    def row_sums(
        rows, out_ptr, sizes, unused, finish: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr
    ):
        total = tl.sum(rows.load([tl.program_id(0), 0]).to(DTYPE)) + BLOCK + EVEN
        tl.store(out_ptr + tl.program_id(0), finish(total))

    def run(x):
        out = x.new_empty(x.shape[0])
        rows = TensorDescriptor.from_tensor(x, [1, 64])
        row_sums[(x.shape[0],)](rows, tw.reinterpret(out, tl.float32), x.shape, None, negate, tl.int32, num_warps=2)
        return out

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=counter)
    for shape, extra in [((3, 20), 33), ((5, 28), 33), ((3, 41), 64)]:
        assert torch.equal(compiled(numbers(*shape)), -(numbers(*shape).sum(1) + extra))
    assert counter.frame_count == 2


def test_a_float_may_change_at_every_call():
    compiled = torch.compile(lambda x, factor: product(multiply, x, x, factor), fullgraph=True, backend="aot_eager")
    x = numbers(20)
    for factor in range(12):
        assert torch.equal(compiled(x, factor / 4), x * x * factor / 4)


@pytest.mark.parametrize("where", ["between launches", "in the grid"])
def test_graph_breaks(where):
    def grid(meta):
        if where == "in the grid":
            torch._dynamo.graph_break()
        return (tw.cdiv(meta["n"], meta["BLOCK"]),)

    def run(x):
        for _ in range(2):
            KERNELS["autotuned"][grid](x, x, x, x.numel(), 1.0)
            if where == "between launches":
                torch._dynamo.graph_break()
        return x + 1

    assert torch.equal(torch.compile(run, backend="aot_eager")(numbers(20)), numbers(20) ** 4 + 1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot hand an object to a constant function")
def test_any_object_may_be_a_constant():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        amount: int

    @tw.jit
    def add(x_ptr, SETTINGS: tl.constexpr, FINISH: tl.constexpr):
        tl.store(x_ptr, FINISH(tl.load(x_ptr) + SETTINGS.amount))

    run = torch.compile(lambda x, settings: add[(1,)](x, settings, tl.abs), fullgraph=True, backend="aot_eager")
    x = torch.zeros(1, device=DEVICE)
    for settings in (Settings(-3), Settings(-10)):
        run(x, settings)
    assert x.item() == 7


def test_a_parameter_may_be_written_as_an_optimiser_does():
    weight = torch.nn.Parameter(numbers(20))
    torch.compile(lambda w: product(multiply, w, w, out=w) is None, fullgraph=True, backend="aot_eager")(weight)
    assert torch.equal(weight, numbers(20) ** 2)


def test_kernels_with_the_same_text_stay_apart():
    def adding(box):
        @tw.jit
        def add(x_ptr):
            tl.store(x_ptr, tl.load(x_ptr) + box.AMOUNT)

        return add

    first, second = (adding(type("Box", (), {"AMOUNT": amount})) for amount in (1, 10))
    run = torch.compile(lambda x, kernel: kernel[(1,)](x), fullgraph=True, backend="aot_eager")
    x = torch.zeros(1, device=DEVICE)
    for kernel in (first, second, first):
        run(x, kernel)
    assert x.item() == 12


class Model(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        return product(self.kernel, x + 1, x, 0.5) - 1


@either_kernel
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(kernel, strict):
    product(kernel, numbers(20), numbers(20))
    dynamic = [{0: torch.export.Dim("n")}]
    exported, file = (
        torch.export.export(Model(kernel), (numbers(20),), dynamic_shapes=dynamic, strict=strict),
        io.BytesIO(),
    )
    torch.export.save(exported, file)
    x = numbers(77)
    for program in (exported, exported.run_decompositions(), torch.export.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(program.module()(x), (x + 1) * x / 2 - 1)


LAYERS = """
import torch, tilewright as tw, tilewright.language as tl

@tw.autotune([tw.Config({"BLOCK": 8}), tw.Config({"BLOCK": 32})], key=["n"])
@tw.jit
def multiply(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * tl.load(y_ptr + at, at < n), at < n)

def product(x, y):
    out = torch.empty_like(x)
    multiply[lambda meta: (tw.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())
    return out

class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return product(x, x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * product(grad.contiguous(), *ctx.saved_tensors)

class Square(torch.nn.Module):
    def forward(self, x):
        return Function.apply(x)
"""


def test_another_process_loads_an_export(python, tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    save = "torch.export.save(torch.export.export(layers.Square(), (torch.ones(3),)), 'square.pt2')"
    load = "print(torch.export.load('square.pt2').module()(torch.arange(3.0)).tolist())"
    python("-c", f"import torch, layers; {save}")
    assert python("-c", f"import torch, tilewright; {load}")[0][0] == "[0.0, 1.0, 4.0]\n"


TRAINING = """
import copy, torch, torch.distributed as dist, layers

dist.init_process_group("gloo")
torch.manual_seed(0)
model, batch = torch.nn.Sequential(torch.nn.Linear(5, 9), layers.Square()), torch.randn(8, 5)
alone = copy.deepcopy(model[0])
(alone(batch) ** 2).mean().backward()
shared = torch.nn.parallel.DistributedDataParallel(model)
shared(batch.chunk(2)[dist.get_rank()]).mean().backward()
torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
print("equal")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_share_a_cold_cache_under_torchrun(python, tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "train.py").write_text(TRAINING)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "train.py"]
    assert python(*command, GLOO_SOCKET_IFNAME="lo")[0][0].count("equal") == 2


@needs_cuda
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("make", [lambda: tw.jit(multiply.fn), autotuned], ids=KERNELS)
def test_cuda_graph_capture(make, warm, cache_dir):
    kernel, x, graph = make(), numbers(1000), torch.cuda.CUDAGraph()
    if warm:
        product(kernel, x, x)
    with torch.cuda.graph(graph):
        out = product(kernel, x, x)
    for _ in range(2):
        x += 1
        graph.replay()
        assert torch.equal(out, x * x)


@needs_cuda
@either_kernel
def test_inductors_cuda_graphs(kernel):
    compiled = torch.compile(lambda x: product(kernel, x + 1, x) - 1, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        x = numbers(1000) + step
        assert torch.equal(compiled(x), (x + 1) * x - 1)


@needs_cuda
@either_kernel
def test_a_launch_waits_its_turn_on_the_current_stream(kernel):
    x, stream = numbers(1000), torch.cuda.Stream()
    expected = product(kernel, x + 1, x + 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x += 1
        out = product(kernel, x, x)
    stream.synchronize()
    assert torch.equal(out, expected) and torch.equal(out, x * x)
