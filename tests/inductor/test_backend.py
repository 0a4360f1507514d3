"""`torch.compile(backend="tilewright")` against eager mode. `make test-inductor` also runs those that are slow."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import tilewright as tw
import tilewright.language as tl
from tilewright.runtime.pytorch import internals

slow = pytest.mark.slow
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def compiled(function, **settings):
    return torch.compile(function, backend="tilewright", fullgraph=True, **settings)


def check(function, *args, tolerance=1e-4, **settings):
    made = compiled(function, **settings)
    for _ in range(2):  # the first launch of a kernel takes another path than the rest
        assert_close(made(*args), function(*args), atol=tolerance, rtol=tolerance)
    return made


def kernels_of(made, *args):
    """The generated kernels in the frames that launch them."""
    from tilewright.inductor.kernel import GeneratedKernel

    found = []

    def watch(frame, event, _):
        if event == "call" and isinstance(kernel := frame.f_locals.get("_tw_kernel"), GeneratedKernel):
            found.append(kernel)

    sys.setprofile(watch)
    try:
        made(*args)
    finally:
        sys.setprofile(None)
    return found


def kinds_of(made, *args):
    return [kernel.description.kind.value for kernel in kernels_of(made, *args)]


def test_a_training_step_runs_on_the_cpu_and_in_a_simulator(launches):
    def step(function, x):
        y = function(x)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    def function(x):
        return (x * x).sum(1).sqrt()

    x, made = torch.randn(5, 37, requires_grad=True), compiled(function)
    assert_close(step(made, x), step(function, x))
    assert [launch.compiled.target.name for launch in launches(step, made, x)] == ["cpu"] * 2
    with tw.target("sm_90a"):
        assert_close(step(made, x), step(function, x))
        assert [launch.compiled.target.name for launch in launches(step, made, x)] == ["sm_90a"] * 2


def test_a_kernel_that_cannot_be_compiled_shows_its_source(monkeypatch):
    monkeypatch.delattr(tl, "sigmoid")
    with pytest.raises(Exception, match=r"(?s)Tilewright cannot compile triton_poi.*def triton_poi.*tl\.store"):
        compiled(torch.sigmoid)(torch.randn(3))


def test_a_name_that_pytorch_has_moved_is_reported(monkeypatch):
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx_inner")
    with pytest.raises(internals.UnsupportedPyTorch, match=r"compile_fx\.compile_fx_inner.*2\.11"):
        internals.compile_fx_inner  # noqa: B018


@pytest.mark.parametrize("options", [{"cpp_wrapper": True}, {"no_such_option": True}])
def test_an_option_that_cannot_be_honoured_is_refused(options):
    with pytest.raises(Exception, match=next(iter(options))):
        compiled(torch.sin, options=options)(torch.randn(3))


@slow
@on_each_device
def test_dynamic_shapes_compile_once(device):
    def function(x):
        return (x + 1).softmax(1).t().contiguous(), x.amax(0)

    made = check(function, torch.randn(7, 33, device=device), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in (9, 48), (16, 64), (3, 50):
            x = torch.randn(shape, device=device)
            assert_close(made(x), function(x))


@slow
@on_each_device
def test_foreach_optimiser_updates_each_weight_once(device):
    def trained(wrap):
        torch.manual_seed(1)
        weights = [torch.randn(shape, device=device) for shape in [(1024, 600), (5,), (33, 7)]]
        optimiser = torch.optim.AdamW(weights, foreach=True)
        step = wrap(lambda: optimiser.step())
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        step(), step()
        return weights

    assert_close(trained(lambda step: torch.compile(step, backend="tilewright")), trained(lambda step: step))


@slow
@on_each_device
@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_tuning_leaves_no_trace_in_what_a_kernel_updates(device, mode):
    def function(x, y, counts, places):
        before = x.clone()
        x.copy_(y)
        y.add_(before)
        counts.index_add_(0, places, torch.ones_like(places))

    args = [*torch.randn(2, 1 << 20), torch.zeros(9, dtype=torch.long), torch.randint(9, (5000,))]
    ours, eager = ([arg.to(device, copy=True) for arg in args] for _ in range(2))
    compiled(function, mode=mode)(*ours)
    function(*eager)
    assert_close(ours, eager)


@slow
@on_each_device
def test_split_reductions_and_scans(device):
    x = torch.randn(600_000, device=device)
    made = check(lambda x: (x.sum(), x.view(-1, 6).amax(0)), x, tolerance=1e-2)
    assert len(kinds_of(made, x)) == 4
    counts = torch.randint(5, (600_000,), device=device)
    assert "split_scan" in kinds_of(check(lambda x: x.cumsum(0), counts), counts)


@slow
@on_each_device
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sort(dim=1, stable=True),
        lambda x: (x.argmax(1), x.min(0)),
        lambda x: (x.cumsum(1), x.cummax(1)),
        lambda x: (x.var(0), x.std(1), x.prod(1), (x > 2).any(1)),
        lambda x: torch.bucketize(x, torch.arange(-2, 3, device=x.device)),
        lambda x: (x.erfinv(), x.lgamma(), x.frexp(), x.abs() ** x, x // 0.3, x.long() % 3, x.double().tanh()),
        lambda x: (x.bfloat16() * 2, x.half().relu(), x.to(torch.float8_e5m2).float(), x.to(torch.int8) >> 1),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: torch.cat([x, x.flip(0).exp(), F.pad(x[:, 1:], (0, 1))]),
    ],
)
def test_operators(device, function):
    x = torch.randn(19, 40, device=device)
    assert_close(compiled(function)(x), function(x), atol=1e-4, rtol=1e-4, equal_nan=True)


@slow
@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_arithmetic_on_an_arange_has_64_bits(device, dynamic):
    def hashed(x):
        return x + torch.arange(len(x), device=device) * 1000003 % 1021

    def others(x):
        i = torch.arange(len(x), device=device)
        return (i * i // 7).sum(), (i + 2**33) // 3, x + (i[:, None] * -50021 + i[:3]).amin(1)

    for function in hashed, others:
        made = compiled(function, dynamic=dynamic)
        for length in 100, 70_000:
            x = torch.randint(9, (length,), device=device)
            assert_close(made(x), function(x))
    torch.compiler.reset()
    (kernel,) = kernels_of(compiled(hashed), x[:100].clone())
    assert kernel.description.arguments[-1].dtype == tl.int32


@slow
def test_a_quotient_of_sizes_is_a_python_float():
    x = torch.randn(9, dtype=torch.float64)
    check(lambda x: x * (len(x) / 7), x, dynamic=True, tolerance=1e-14)


@slow
@on_each_device
def test_zero_keeps_its_sign(device):
    x = torch.tensor([0.0, -0.0, -1, 2], dtype=torch.float64, device=device)
    check(lambda x: (x.signbit(), 1 / -x.float(), -x.long()), x, tolerance=0)


@slow
@on_each_device
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor cannot lower such a view, for any back end")
def test_bools_can_be_viewed_as_bytes(device):
    x = torch.randn(40, device=device)
    check(lambda x, flags: ((x > 0).view(torch.int8) + 2, ~flags.view(torch.bool)), x, (x < 1).byte(), tolerance=0)


@slow
@on_each_device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_narrow_integers_are_summed_by_index(device, dtype):
    def function(x, at, terms):
        return x.index_add(0, at, terms) + 1, x.scatter_add(0, at, terms), x.scatter_reduce(0, at, terms, "sum")

    x, at, terms = (torch.randint(6, (n,), device=device) for n in (6, 200, 200))
    check(function, x.to(dtype), at, terms.to(dtype), tolerance=0)


@slow
@on_each_device
def test_dropout_masks_the_gradient_as_it_does_the_input(device):
    x = torch.ones(100_000, device=device, requires_grad=True)
    y = compiled(lambda x: F.dropout(x, 0.25))(x)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90a", marks=slow)])
def test_the_online_softmax_with_infinities_and_nans(target):
    from tilewright.inductor.helpers import triton_helpers

    @tw.jit
    def logsumexp(x_ptr, out_ptr):
        largest, total = tl.full([1, 2], float("-inf"), tl.float32), tl.zeros([1, 2], tl.float32)
        for start in range(0, 4, 2):
            x = tl.load(x_ptr + 4 * tl.program_id(0) + start + tl.arange(0, 2)[None, :])
            largest, total = triton_helpers.online_softmax_combine(largest, total, x, False)
        largest, total = triton_helpers.online_softmax_reduce(largest, total, 1, False)
        tl.store(out_ptr + tl.program_id(0) + tl.arange(0, 1), largest + tl.log(total))

    values = torch.tensor([-torch.inf, -200, -1.5, 0, 2, 300, torch.inf, torch.nan])
    x = torch.cartesian_prod(values, values[:1], values, values[[0, 4]]).contiguous()
    out = torch.empty(len(x))
    with tw.target(target):
        logsumexp[(len(x),)](x, out)
    expected = x.logsumexp(1).where(x.amax(1) != torch.inf, torch.nan)  # the softmax of such a row is NaN
    assert triton_helpers.online_softmax_combine.fn.__module__.startswith("tilewright")
    assert_close(out, expected, equal_nan=True)


@slow
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("dtype", [tl.float32, tl.float64], ids=str)
def test_the_online_softmax_is_accurate_when_every_element_is_a_new_maximum(target, dtype):
    from tilewright.inductor.helpers import triton_helpers

    @tw.jit
    def sum_of_exponentials(x_ptr, out_ptr):
        largest, total = tl.full([1, 32], float("-inf"), dtype), tl.zeros([1, 32], dtype)
        for start in range(0, 512, 32):
            x = tl.load(x_ptr + 512 * tl.program_id(0) + start + tl.arange(0, 32)[None, :])
            largest, total = triton_helpers.online_softmax_combine(largest, total, x, False)
        _, total = triton_helpers.online_softmax_reduce(largest, total, 1, False)
        tl.store(out_ptr + tl.program_id(0) + tl.arange(0, 1), total)

    x = torch.randn(4, 512, dtype=getattr(torch, f"float{dtype.primitive_bitwidth}")).sort().values
    x = x * torch.tensor([[0.01], [1], [10], [1000]]) + 50
    out = x.new_empty(4)
    with tw.target(target):
        sum_of_exponentials[(4,)](x, out)
    expected = (x.double() - x.amax(1, True)).exp().sum(1)
    assert_close(out.double(), expected, atol=0, rtol=16 * torch.finfo(x.dtype).eps)


def _widened(function, dtype):
    """Whether a graph of fake CUDA tensors gets a wide product. Its results must keep their dtypes and strides."""
    from torch._inductor.fx_passes.group_batch_fusion import group_batch_fusion_passes

    from tilewright.inductor.wide_products import widen_products

    with FakeTensorMode():
        args = [torch.empty(shape, dtype=dtype, device="cuda") for shape in [(8, 16), (16, 24)]]
        module = make_fx(function)(*args)
        widen_products(module)
        group_batch_fusion_passes(module.graph, pre_grad=False)
        assert [(x.dtype, x.stride()) for x in module(*args)] == [(x.dtype, x.stride()) for x in function(*args)]
    return any(node.target is torch.ops.aten.mm.dtype for node in module.graph.nodes)


def test_a_product_is_widened_only_if_nothing_else_reads_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    aten, cast = torch.ops.aten, torch.ops.prims.convert_element_type

    def gradient(a, b):
        return [cast(aten.permute(aten.mm(a, b), [1, 0]), torch.float32)]

    assert _widened(gradient, torch.bfloat16)
    assert not _widened(gradient, torch.float64)
    assert not _widened(gradient, torch.float16)  # `allow_fp16_accumulation` may be turned on at any time
    assert not _widened(lambda a, b: [cast(aten.mm(a, b), torch.float64)], torch.bfloat16)
    assert not _widened(lambda a, b: [c := aten.mm(a, b), cast(c, torch.float32)], torch.bfloat16)
    assert not _widened(lambda a, b: [aten.neg(*gradient(a, b))], torch.bfloat16)
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert not _widened(gradient, torch.bfloat16)
    with torch._inductor.config.patch(post_grad_fusion_options={"batch_linear_post_grad": {}}):
        assert not _widened(gradient, torch.bfloat16)


@slow
@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a CUDA device")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_weights_gradient_needs_no_kernel_to_widen_it(dynamic):
    def function(x, weight):
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(x, weight)

    x, weight = torch.randn(5, 8, 64, device="cuda").bfloat16(), torch.randn(48, 64, device="cuda", requires_grad=True)
    made = compiled(function, dynamic=dynamic)
    upstream = torch.randn(5, 8, 48, device="cuda").bfloat16()
    (gradient,) = torch.autograd.grad(made(x, weight), weight, upstream)
    assert_close(gradient.double(), upstream.double().flatten(0, 1).T @ x.double().flatten(0, 1), atol=1e-4, rtol=1e-4)


@slow
@on_each_device
def test_a_sine_that_is_broadcast_widely_is_taken_once(device):
    def function(x, angles):
        return x * angles.sin()

    for rows, kernels in (2, 1), (4096, 2):
        args = torch.randn(rows, 2048, device=device), torch.randn(2048, device=device)
        assert len(kinds_of(check(function, *args, dynamic=False), *args)) == kernels


@slow
@on_each_device
def test_a_stored_sine_lies_as_its_reader_runs(device):
    args = torch.randn(256, 128, 256, device=device), torch.randn(256, 128, device=device)
    _, reader = kernels_of(check(lambda x, angles: x * angles.T.sin(), *args), *args)
    assert list(reader.description.sizes) == ["x"]


@slow
def test_an_index_out_of_range_is_an_error():
    made = check(lambda x, at: x[at] + 1, torch.randn(10), torch.tensor([1, -3]))
    with pytest.raises(Exception, match="index out of bounds"):
        made(torch.randn(10), torch.tensor([1, 10]))


@slow
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_launches_that_break_the_binarys_assumptions_are_right(target):
    """An address that is no longer aligned, and integers that are negative or large."""

    def function(x, n):
        return x + (torch.arange(64) + n) // 7 % 5

    x = torch.randn(65)
    with tw.target(target):
        made = check(function, x[:64], 5, dynamic=True)
        for n in 9, -40, 2**40:
            assert_close(made(x[1:], n), function(x[1:], n))


@slow
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_weights_at_odd_addresses_are_read_and_updated(target):
    def function(weight):
        return weight.add_(1) * 2

    weight = torch.frombuffer(bytearray(402), dtype=torch.float32, offset=2)
    with tw.target(target):
        assert compiled(function)(weight).tolist() == [2] * 100
    assert weight.tolist() == [1] * 100


@slow
@pytest.mark.parametrize("place", [*DEVICES, "sm_90a", "gfx942", "bmg"])
@pytest.mark.parametrize("queries", [160, 1])
def test_flex_attention(place, queries, monkeypatch):
    device = place if place in DEVICES else "cpu"
    if place not in DEVICES:
        monkeypatch.setenv("TILEWRIGHT_TARGET", place)
    q, k, v = (torch.randn(1, 2, length, 16, device=device) for length in (queries, 160, 160))
    mask = create_block_mask(lambda b, h, i, j: i + 30 >= j, None, None, queries, 160, device=device)
    made = compiled(lambda *qkv: flex_attention(*qkv, lambda score, b, h, i, j: score + (i - j) / 50, mask))
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(160, device=device)
    bias = (distance / 50).masked_fill(distance < -30, -torch.inf)
    assert_close(made(q, k, v), F.scaled_dot_product_attention(q, k, v, bias), atol=1e-4, rtol=1e-4)


@slow
@on_each_device
def test_flex_attention_with_more_grouped_queries_than_a_block_of_the_mask(device):
    q, k, v = (torch.randn(1, heads, 70, 16, device=device) for heads in (4, 2, 2))
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 70, 70, device=device)
    found = compiled(lambda *qkv: flex_attention(*qkv, block_mask=mask, enable_gqa=True))(q, k, v)
    assert_close(found, F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), atol=1e-4, rtol=1e-4)


@slow
@on_each_device
def test_max_autotune_fuses_into_a_template(device):
    def function(a, b, bias):
        return (a @ b + bias).relu()

    args = [torch.randn(shape, device=device) for shape in [(40, 24), (24, 32), (32,)]]
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 3}
    assert kinds_of(check(function, *args, options=options), *args)[0] == "template"


@slow
def test_max_autotune_keeps_a_convolutions_bias():
    args = [torch.randn(shape) for shape in [(2, 4, 8, 8), (8, 4, 3, 3), (8,)]]
    options = {"max_autotune": True, "max_autotune_conv_backends": "TRITON"}
    check(lambda *args: F.conv2d(*args), *args, options=options)


@slow
@on_each_device
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes(device, mode):
    def step(function, x):
        y = function(x)
        return y.clone(), torch.autograd.grad(y, x, y.detach())[0].clone()

    def function(x):
        return F.layer_norm(x.tanh(), x.shape[1:]) * x

    made = compiled(function, mode=mode)
    for _ in range(4):  # a CUDA graph is warmed up, then captured, then replayed
        x = torch.randn(300, 96, device=device, requires_grad=True)
        assert_close(step(made, x), step(function, x), atol=1e-3, rtol=1e-3)


@slow
@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"combo_kernels": True},
        {"triton.prefer_nd_tiling": True, "triton.use_block_ptr": True, "triton.tile_reductions": True},
        {"benchmark_fusion": True},
        {"triton.force_cooperative_reductions": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_inductors_options(device, options):
    x, y = torch.randn(40, 50, 60, device=device)[:, :33, :47], torch.randn(3000, device=device)
    check(lambda x, y: (x.exp(), y.sin(), x.cos().sum((1, 2)), y.sum()), x, y, options=options, tolerance=1e-3)


@slow
@on_each_device
def test_benchmark_kernel_gives_a_script_that_times_each_kernel(device, capfd, pytestconfig):
    x = torch.randn(40, 50, device=device)
    check(lambda x: (x.sin().sum(1), x.cos().sum(0)), x, options={"benchmark_kernel": True})
    (script,) = re.findall(r"Compiled module path: (\S+)", capfd.readouterr().err)
    for flags in "-k", "-kc":
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
        printed = subprocess.check_output([sys.executable, script, flags], text=True, env=environment)
        assert printed.count("GB/s") >= 2
        assert ("XBLOCK=" in printed) == (flags == "-kc")


@tw.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)


@slow
@on_each_device
def test_the_users_own_kernel_runs_between_generated_ones(device, launches):
    def function(x):
        out = torch.empty_like(x)
        double[(tw.cdiv(x.numel(), 64),)](x.sin(), out, x.numel(), BLOCK=64)
        return out.cos()

    x = torch.randn(200, device=device)
    made = compiled(function)
    assert_close(made(x), (2 * x.sin()).cos())
    assert [launch.kernel.__name__[:6] for launch in launches(made, x)] == ["triton", "double", "triton"]


@slow
@on_each_device
def test_the_users_own_kernel_runs_in_a_branch_and_in_a_loop(device):
    def doubled(x):
        out = torch.empty_like(x)
        double[(4,)](x, out, 200, BLOCK=64)
        return out

    def function(x, count):
        _, grown = torch.while_loop(lambda i, _: i > 0, lambda i, y: (i - 1, doubled(y)), (count, x))
        return torch.cond(count > 2, doubled, torch.sin, (x,)), grown + 0

    x, made = torch.randn(200, device=device), compiled(function)
    before = x.clone()
    assert_close(made(x, torch.tensor(3, device=device)), (2 * before, 8 * before))
    assert_close(made(x, torch.tensor(1, device=device)), (before.sin(), 2 * before))


@slow
def test_an_installed_package_is_found_by_name_alone(tmp_path, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["torch_dynamo_backends"]["tilewright"]
    folder = tmp_path / "tilewright-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: tilewright\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntilewright = {entry}\n")
    script = "import torch; assert torch.compile(lambda x: x + 1, backend='tilewright')(torch.ones(1)).item() == 2"
    path = os.pathsep.join(map(str, [tmp_path, pytestconfig.rootpath]))
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})


BOTH_COMPILERS = """
import sys, torch, tilewright.inductor
from tilewright.runtime import hooks
from torch._dynamo.utils import counters

for backend in sys.argv[1:]:
    torch.compiler.reset()
    counters.clear()
    x, seen = torch.randn(50, requires_grad=True), []
    with hooks.intercept(lambda launch, proceed: seen.append(launch) or proceed()):
        torch.compile(lambda x: x.sin() * 2, backend=backend)(x).backward(torch.ones(50))
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())
    print(backend, len(seen), counters["aot_autograd"]["autograd_cache_hit"])
"""


@slow
def test_other_compiles_are_untouched_and_the_caches_never_mix(pytestconfig):
    def run(*backends):
        command = [sys.executable, "-c", BOTH_COMPILERS, *backends]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=pytestconfig.rootpath).stdout

    assert run("tilewright", "inductor").splitlines() == ["tilewright 2 0", "inductor 0 0"]
    assert run("inductor", "tilewright").splitlines() == ["inductor 0 1", "tilewright 2 1"]
