"""vLLM, SGLang, fla and torchao, from their own packages and through the alias. `make test-libraries` installs them.

The serving engines patch PyTorch as they are imported, so each of their tests has a process of its own.
"""

import importlib.util
import json
import textwrap
from pathlib import Path

import pytest
import torch

from tests.tilewright.conftest import python  # noqa: F401

pytestmark = pytest.mark.slow
PREAMBLE = """
import torch
import tilewright as tw
tw.alias_triton()
import triton
import triton.language as tl
device = triton.runtime.driver.active.get_active_torch_device()

@triton.jit
def fill(out, value, SIZE: tl.constexpr):
    tl.static_assert(SIZE <= 8)
    tl.store(out + tl.arange(0, SIZE), value)
"""
# Tuning these libraries in full compiles hundreds of kernels, which takes minutes on two cores.
FIRST_CONFIGURATION = """
all_configurations = triton.runtime.Autotuner.prune_configs
triton.runtime.Autotuner.prune_configs = lambda self, kwargs: all_configurations(self, kwargs)[:1]
"""
# These import `triton.language.extra.tlx`, which only a fork of Triton has.
FOR_A_FORK = ["gemm.tlx_mm", "layernorm.tlx_norm_residual_norm", "layernorm.tlx_rmsnorm", "moe.tlx_moe"]


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason="`make test-libraries` installs it")


@pytest.fixture
def run(python, tmp_path):  # noqa: F811
    def run(*parts, **variables):
        (tmp_path / "script.py").write_text(PREAMBLE + "".join(map(textwrap.dedent, parts)))
        done = python("script.py", cwd=tmp_path, **variables)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize(
    ("package", "modules", "expected_faults"),
    [
        pytest.param("sglang", 630, [f"sglang.kernels.ops.{name}" for name in FOR_A_FORK], marks=needs("sglang")),
        pytest.param("vllm", 427, [], marks=needs("vllm")),
    ],
    ids=["sglang", "vllm"],
)
def test_each_module_gets_past_its_triton_imports(python, tmp_path, package, modules, expected_faults):  # noqa: F811
    done = python(str(Path(__file__).with_name("survey.py")), package, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    print(report)
    assert list(report["faults"]) == expected_faults, report["faults"]
    assert report["imported"] + report["by statement"] == modules < report["kernels"]


@needs("vllm")
def test_vllm_keeps_its_kernels_on_and_its_tools_work(run):
    script = """
        import pytest
        from vllm.model_executor.warmup.jit_warmup_triton_helper import TritonWarmupTensor, _triton_key_deriver
        from vllm.triton_utils import HAS_TRITON, tl as vllms_tl
        from vllm.utils import jit_monitor
        from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

        assert HAS_TRITON and vllms_tl is tw.language

        (first, second), (first_lse, second_lse) = torch.randn(2, 5, 3, 32).to(device), torch.randn(2, 3, 5).to(device)
        merge_attn_states(merged := torch.empty_like(first), first, first_lse, second, second_lse)
        torch.testing.assert_close(merged, torch.lerp(second, first, (first_lse - second_lse).sigmoid().T[..., None]))

        # VLLM_TRITON_FORCE_FIRST_CONFIG replaces Autotuner.run.
        tuned = triton.autotune([triton.Config({"SIZE": size}) for size in (16, 2, 4)], key=[])(fill)
        tuned[(1,)](out := torch.zeros(8, device=device), 3)
        assert out.sum() == 6 and not tuned.cache

        stand_in, derive = TritonWarmupTensor(torch.float32), _triton_key_deriver(tuned)
        three, five, sixteen = (derive({"out": stand_in, "value": value}) for value in (3, 5, 16))
        assert len(three) == 3 and three == five != sixteen

        fill.warmup(stand_in, 3, SIZE=8, grid=(1,))
        jit_monitor.activate(mode="error", verbose=True)
        fill[(1,)](out, 5, SIZE=8)
        with pytest.raises(RuntimeError, match="JIT compilation"):
            fill[(1,)](out, 5.0, SIZE=8)
    """
    run(script, VLLM_TRITON_FORCE_FIRST_CONFIG="1")


@needs("sglang")
def test_sglang_replays_launches_and_watches_loads(run):
    script = """
        from unittest import mock
        from sglang.kernels.ops.diffusion.common.fast_launch import _Plan, _record
        from sglang.srt.utils import triton_load_watch

        def filled(like):
            fill[(1,)](out := torch.empty_like(like), 3, SIZE=8)
            return out

        with mock.patch.object(triton_load_watch, "_on_kernel_load") as on_load:
            triton_load_watch.install()
        with mock.patch("torch.accelerator.current_device_index", return_value=0):  # it raises where there is no GPU
            _, plan = _record(filled, (x := torch.zeros(8, device=device),), {}, [x])
        assert isinstance(plan, _Plan) and plan.replay([x]).tolist() == [3] * 8
        assert [call.args[2] for call in on_load.call_args_list] == ["fill"]
    """
    run(script)


@needs("fla")
def test_a_gated_delta_net_layer_trains(run):
    script = """
        from unittest import mock
        from fla.layers import gated_deltanet
        from torch.nn.functional import mse_loss, normalize, softplus

        def by_recurrence(q, k, v, g, beta, A_log, dt_bias, **_):
            q, k, state = normalize(q, dim=-1) * q.shape[-1] ** -0.5, normalize(k, dim=-1), 0
            decay, beta, rows = (-A_log.exp() * softplus(g + dt_bias)).exp(), beta.sigmoid(), []
            for t in range(q.shape[1]):
                key, state = k[:, t, :, :, None], state * decay[:, t, :, None, None]
                state = state + key * (beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2)))[:, :, None]
                rows.append((q[:, t, :, :, None] * state).sum(-2))
            return torch.stack(rows, 1), None

        def gradients():
            layer.zero_grad()
            (loss := mse_loss(layer(x)[0], wanted)).backward()
            return loss.item(), [parameter.grad.clone() for parameter in layer.parameters()]

        torch.manual_seed(0)
        layer = gated_deltanet.GatedDeltaNet(hidden_size=64, expand_v=1, head_dim=32, num_heads=2).to(device)
        x, wanted = torch.randn(2, 2, 100, 64, device=device)
        with mock.patch.object(gated_deltanet, "chunk_gated_delta_rule", by_recurrence):
            first, references = gradients()
        for found, reference in zip(gradients()[1], references):
            assert (found - reference).norm() < (1e-3 if device.type == "cpu" else 2e-2) * reference.norm()
        optimiser = torch.optim.Adam(layer.parameters(), 3e-3)
        for _ in range(20):
            last = gradients()[0]
            optimiser.step()
        assert last < 0.8 * first, (first, last)
    """
    run(FIRST_CONFIGURATION, script)


@needs("torchao")
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="it needs fp8")
def test_torchaos_fp8_kernels_run_through_wrap_triton(run):
    script = """
        from torchao.prototype.blockwise_fp8_training import kernels

        def product(x, w):
            x8, x_scale = kernels.triton_fp8_blockwise_act_quant_lhs(x)
            w8, w_scale = kernels.triton_fp8_blockwise_weight_quant_transposed_rhs(w)
            return kernels.triton_fp8_gemm_1x128_128x128(x8, w8, x_scale, w_scale)

        x, w = torch.randn(2, 128, 256, device=device).bfloat16()
        found, exact = product(x, w), x.float() @ w.float().T
        assert (found - exact).norm() < 0.05 * exact.norm()
        assert torch.equal(torch.compile(product, backend="aot_eager", fullgraph=True)(x, w), found)
    """
    run(FIRST_CONFIGURATION, script)
