"""The host-side names that libraries written for Triton reach for."""

import json
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright import knobs
from tilewright.alias import compiler
from tilewright.language.target_info import GPUTarget
from tilewright.runtime import Autotuner
from tilewright.runtime.errors import CompileTimeAssertionFailure
from tilewright.runtime.jit import compute_cache_key
from tilewright.runtime.launch.signatures import ASTSource
from tilewright.tools import ragged_tma
from tilewright.tools.tensor_descriptor import TensorDescriptor


def squares(out, n, SIZE: tl.constexpr):
    tl.static_assert(SIZE <= 8)
    tl.store(out + tl.arange(0, SIZE), n * n)


@pytest.fixture
def kernel():
    return tw.jit(squares, launch_metadata=lambda grid, metadata, arguments: {"n": arguments["n"]})


def test_compile_keeps_the_signatures_types_at_every_launch(kernel):
    source = ASTSource(kernel, {"out": "*i64", "n": "i64", "SIZE": "constexpr"}, {"SIZE": 2})
    compiled, out = compiler.compile(source, "cpu", {"num_warps": 2}), torch.zeros(3, dtype=torch.float64)
    assert compiled[1, 1, 1](out, 2**20, 2) is compiled
    assert out.view(torch.int64).tolist() == [2**40, 2**40, 0]
    assert compiled.src.signature == source.signature and compiled.metadata.num_warps == 2


def test_compile_for_another_target_uses_the_attributes(kernel):
    def stores_only_vectors(attrs):
        source = ASTSource(tw.jit(fill), {"out": "*fp32"}, attrs=attrs)
        ptx = compiler.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
        return ptx.count("st.global") == ptx.count("st.global.v4") > 0

    def fill(out):
        tl.store(out + tl.arange(0, 512), 1)

    assert stores_only_vectors({(0,): [["tt.divisibility", 16]]}) and not stores_only_vectors({})
    with pytest.raises(ValueError, match="`n` needs a type"):
        compiler.compile(ASTSource(kernel, {"out": "*fp32"}, {"SIZE": 2}))


def test_compile_takes_tuples_with_a_type_or_a_value_for_each_item():
    @tw.jit
    def spread(out, rest):
        (n, size), scale = rest
        tl.store(out[0] + tl.arange(0, size), n * n * scale)

    signature = {"out": ("*i64",), "rest": (("i64", "constexpr"), "i8")}
    attrs = {(0, 0): [["tt.divisibility", 16]]}
    compiled = compiler.compile(ASTSource(spread, signature, {(1, 0, 1): 2}, attrs), "cpu")
    assert compiled.src.signature == signature and compiled.src.attrs == attrs
    for scale in 1, 3, -2:
        assert compiled[1, 1, 1]((out := torch.zeros(3, dtype=torch.float64),), ((2**20, 2), scale)) is compiled
        assert out.view(torch.int64).tolist() == [scale * 2**40] * 2 + [0]
    with pytest.raises(TypeError, match="`rest`: its signature has 2 items, not 1"):
        compiled[1, 1, 1]((out,), (5,))
    with pytest.raises(ValueError, match=r"`rest\[0\]\[1\]` needs a type"):
        compiler.compile(ASTSource(spread, signature), "cpu")


def test_compile_says_why_it_takes_no_file():
    with pytest.raises(NotImplementedError, match="kernel.ttir: Tilewright has its own IR"):
        compiler.compile("kernel.ttir")


def test_the_launcher_can_be_called_as_tritons_is(kernel):
    compiled = kernel[(1,)](out := torch.zeros(2), 3, SIZE=2)
    compiled.run(1, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None, out, 5, 2)
    assert out.tolist() == [25, 25]


def test_hooks_hear_of_each_event_and_then_leave_the_fast_path_alone(kernel):
    heard, out = [], torch.zeros(2)

    def entering(metadata):
        heard.append(("enter", metadata.get()["name"], metadata.get()["n"], out[0].item()))

    def compiled(fn, compile, **_):
        heard.append(("compiled", fn.jit_function, json.loads(compile["specialization_data"])["signature"]))

    with knobs.runtime.scope(), knobs.compilation.scope():
        knobs.runtime.launch_enter_hook = knobs.HookChain()
        knobs.runtime.launch_enter_hook.add(entering)
        knobs.runtime.launch_exit_hook = lambda metadata: heard.append(("exit", out[0].item()))
        knobs.runtime.kernel_load_start_hook = lambda module, function, name, group, hash: heard.append(("load", name))
        knobs.runtime.jit_post_compile_hook = compiled
        knobs.compilation.listener = lambda src, times, **_: heard.append(("listener", src.name, times.total >= 0))
        kernel[(1,)](out, 3, 2)
        kernel[(1,)](out, 5, 2)
    kernel[(1,)](out, 7, 2)
    assert heard == [
        ("enter", "squares", 3, 0),
        ("listener", "squares", True),
        ("compiled", kernel, {"out": "*fp32", "n": "i32", "SIZE": "constexpr"}),
        ("load", "squares"),
        ("exit", 9),
        ("enter", "squares", 5, 9),
        ("exit", 25),
    ]
    assert not tw.runtime.hooks.HOOKS


def test_cache_keys_agree_with_what_launches_compile(kernel):
    _, keys, _, _, binder = kernel.device_caches[0]
    out = torch.zeros(8)
    stand_in = SimpleNamespace(dtype=torch.float32, data_ptr=lambda: 0)
    launches = [(out, 3, 2), (out, 5, 2), (stand_in, 5, 2), (out, 32, 2), (out[1:], 3, 2), (out, 3, 4)]
    found = [compute_cache_key(keys, *binder(*arguments)[1:]) for arguments in launches]
    with tw.target("cpu"):  # a stand-in is on no device, so it would be compiled for the GPU
        compiled = [kernel.warmup(*arguments) for arguments in launches]
    assert [found.index(key) for key in found] == [compiled.index(each) for each in compiled] == [0, 0, 0, 3, 4, 5]


def test_a_replaced_run_sees_every_launch(kernel, monkeypatch):
    def first_that_compiles(self, *args, **kwargs):
        for config in self.configs:
            try:
                return self.fn.run(*args, **kwargs, **config.all_kwargs())
            except CompileTimeAssertionFailure:
                seen.append("refused")

    def recording(self, *args, grid, warmup, **kwargs):
        seen.append(kwargs["SIZE"])
        return own(self, *args, grid=grid, warmup=warmup, **kwargs)

    tuned = tw.autotune([tw.Config({"SIZE": size}) for size in (16, 2, 4)], key=[])(kernel)
    own, seen, out = tw.JITFunction.run, [], torch.zeros(4)
    kernel[(1,)](out, 3, SIZE=2)
    monkeypatch.setattr(Autotuner, "run", first_that_compiles)
    monkeypatch.setattr(tw.JITFunction, "run", recording)
    kernel.add_pre_run_hook(lambda out, n, **_: seen.append(f"n={n}"))
    tuned[(1,)](out, 5)
    assert seen == ["n=5", 16, "refused", "n=5", 2] and out.tolist() == [25, 25, 0, 0]


def test_pruning_lists_positional_arguments_and_drops_what_cannot_launch(kernel):
    def prune(configs, named, **kwargs):
        assert (list(named), named["n"], named.get("n"), kwargs) == (["out"], 3, 3, {"n": 3})
        return configs

    configs = [tw.Config({"SIZE": 4}, num_warps=128), tw.Config({"SIZE": 2})]
    tw.autotune(configs, key=[], prune_configs_by={"early_config_prune": prune})(kernel)[(1,)](
        out := torch.zeros(4), n=3
    )
    assert out.tolist() == [9, 9, 0, 0]


def test_warm_ups_may_ignore_errors(kernel):
    with compiler.AsyncCompileMode(None, ignore_errors=True):
        assert kernel.warmup(torch.float32, 3, 16) is None
    with compiler.AsyncCompileMode(None), pytest.raises(CompileTimeAssertionFailure):
        kernel.warmup(torch.float32, 3, 16)


def test_a_kernel_takes_new_source(kernel):
    kernel[(1,)](out := torch.zeros(2), 3, 2)
    kernel._unsafe_update_src(kernel.src.replace("n * n", "n * n * n"))
    kernel[(1,)](out, 3, 2)
    assert out.tolist() == [27, 27]


@pytest.mark.parametrize(
    "option",
    [{"ir_override": "other.ptx"}, {"instrumentation_mode": "fpsan"}, {"ptx_options": "-O1 --fmad=false"}]
    + [{"llvm_fn_attrs": "denormal-fp-math=preserve-sign"}],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_change_the_result_is_refused(kernel, option):
    with pytest.raises(ValueError, match="cannot be honoured"):
        kernel.compile(torch.float32, 3, 2, **option)
    kernel.compile(torch.float32, 3, 2, ptx_options="-O1", instrumentation_mode="", ir_override=None, sched4reg=True)


@tw.jit
def arithmetic(x):
    value = tl.load(x)
    tl.store(x, tl.extra.libdevice.exp2(value) + tl.extra.libdevice.rsqrt(value))


def test_options_about_rounding_are_honoured(kernel):
    assert "approx.ftz" in arithmetic.compile(torch.float32, target="sm_90a").asm["ptx"]
    assert "ftz" not in arithmetic.compile(torch.float32, target="sm_90a", enable_reflect_ftz=False).asm["ptx"]
    with knobs.language.scope():
        knobs.language.default_fp_fusion = False
        assert not kernel.compile(torch.float32, 3, 2).metadata.enable_fp_fusion
        assert kernel.compile(torch.float32, 3, 2, enable_fp_fusion=True).metadata.enable_fp_fusion
    assert kernel.compile(torch.float32, 3, 2).metadata.enable_fp_fusion


@tw.jit
def load_block(descriptor, out):
    tl.store(out + tl.arange(0, 4), descriptor.load([0]))


def test_a_descriptor_rounds_to_tf32():
    x, out = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-20, torch.inf]), torch.zeros(4)
    for rounds, wanted in (False, x.tolist()), (True, [1, 1 + 2**-9, -1 - 2**-10, torch.inf]):
        load_block[(1,)](TensorDescriptor.from_tensor(x, [4], round_f32_to_tf32=rounds), out)
        assert out.tolist() == wanted


@tw.jit
def per_slice(source, sink, starts, totals):
    start = tl.load(starts + tl.program_id(0))
    size = tl.load(starts + tl.program_id(0) + 1) - start
    block = ragged_tma.load_ragged(source, start, size, [0, 0])
    first, second, row = ragged_tma.to_ragged_indices(start, size, 1)
    tl.store(totals + tl.program_id(0), tl.sum(block) + 1000 * tl.sum(source.load([first, second, row, 0])))
    ragged_tma.store_ragged(sink, start, size, [0, 0], 2 * block)
    ragged_tma.atomic_add_ragged(sink, start, size, [2, 0], tl.full(block.shape, 1, block.dtype))


def test_ragged_descriptors_stay_inside_each_slice(tw_target):
    x, starts = torch.arange(40.0).view(10, 4), [0, 3, 3, 9]
    tensors = x, -torch.ones(10, 4), torch.tensor(starts), torch.zeros(3)
    source, sink, edges, totals = (tensor.to(tw_target.device) for tensor in tensors)
    per_slice[(3,)](*(ragged_tma.create_ragged_descriptor(each, [8, 4]) for each in (source, sink)), edges, totals)
    assert totals.tolist() == [x[a:b].sum() + 1000 * x[a:b][1:].sum() for a, b in zip(starts, starts[1:])]
    added = torch.tensor([0, 0, 1, 0, 0, 1, 1, 1, 1])[:, None]
    assert sink.tolist() == [*(2 * x[:9] + added).tolist(), [-1] * 4]
