"""Our own PTX gives right answers on every NVIDIA target."""

import pytest
import torch

import tilewright as tw
from tests.backends.nvidia import test_misaligned, test_quantised, test_split_sums
from tests.backends.nvidia.kernels import attention, matmul
from tests.fuzz.compare import judge, run
from tests.fuzz.generate import generate
from tests.language.test_dot_scaled import run as multiply_scaled
from tests.tutorials.test_tutorials import SCRIPTS, load  # noqa: F401 (a fixture)
from tilewright.backends.nvidia.targets import TARGETS

from .plugin import executing

EVERY_TARGET = [pytest.param(name, marks=[] if name == "sm_90a" else pytest.mark.slow) for name in TARGETS]


@pytest.fixture
def absent_target(tw_target):
    if not tw_target.simulated:
        pytest.skip("the card would run it, and not the executor")
    return tw_target


def multiply(m=200, n=128, k=336, tile=(128, 64, 64), **options):
    torch.manual_seed(0)
    a, b, c = torch.randint(-3, 4, (m, k)).half(), torch.randint(-3, 4, (n, k)).half(), torch.zeros(m, n).half()
    matmul[tw.cdiv(m, tile[0]), tw.cdiv(n, tile[1])](a, b, c, m, n, k, *tile, **options)
    torch.testing.assert_close(c, (a.float() @ b.float().T).half(), atol=0, rtol=0)


def attend(queries=100, keys=300, tile=(128, 64), **options):
    torch.manual_seed(0)
    q, k, v = (torch.randn(length, 64).half() for length in (queries, keys, keys))
    out, scale = torch.zeros_like(q), 64**-0.5 * 1.4426950408889634
    attention[tw.cdiv(queries, tile[0]),](q, k, v, out, scale, queries, keys, *tile, 64, False, **options)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(out.float(), wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("target", EVERY_TARGET)
@pytest.mark.parametrize("check", [multiply, attend])
def test_a_kernel_with_products(check, target):
    with tw.target(target), executing() as launched:
        check()
    assert [executable.kernel.target.rstrip("af") for executable in launched] == [target.rstrip("af")]


@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.int8, marks=pytest.mark.slow)], ids=str)
def test_vectors_that_are_shifted_together(absent_target, dtype):
    """The simulator reads them an element at a time, so only this sees the shifts."""
    with executing() as launched:
        test_misaligned.test_only_the_live_elements_of_a_shifted_vector_count(absent_target, dtype)
    assert launched


@pytest.mark.slow
def test_programs_in_pairs():
    """Rows that start inside a sector have Hopper share tiles by multicast."""
    with tw.target("sm_90a"), executing() as launched:
        multiply(m=328, n=200, k=200, tile=(128, 256, 64), num_warps=8)
    assert launched[0].kernel.directives["reqnctapercluster"][0] == 2


def split_a_sum():
    """Each block's share goes round its ring."""
    assert test_split_sums.multiply(64, 1040, "cpu", (1, 1), split_sums=True, num_stages=2).metadata.split


@pytest.mark.slow
def test_a_sum_that_a_cluster_splits():
    with tw.target("sm_90a"), executing() as launched:
        split_a_sum()
    assert any(each.name.startswith("ld.shared::cluster") for each in launched[0].kernel.instructions)


@pytest.mark.slow
@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_that_are_unpacked_by_bit_tricks(dtype, absent_target, tmp_path):
    with executing() as launched:
        test_quantised.test_bit_tricks_change_no_bit(absent_target, dtype, tmp_path)
    assert any(each.name.startswith("lop3") for each in launched[0].kernel.instructions)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("formats", [("e4m3", "e2m1"), ("e2m1", "e2m1")], ids="-".join)
def test_a_scaled_product(formats, target):
    with tw.target(target), executing() as launched:
        multiply_scaled(*formats, *((128, 128, 128) if TARGETS[target].architecture >= 100 else (32, 32, 64)))
    assert launched


@pytest.mark.slow
@pytest.mark.parametrize("tw_target", TARGETS, indirect=True)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_tutorial(name, absent_target, load, capsys):  # noqa: F811 (the fixture)
    with executing() as launched:
        load(name).main()
    assert launched and "matches PyTorch" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["general", "matmul", "attention", "stream"])
def test_a_random_kernel(kind, target):
    first = sum(target.encode())  # each target has its own kernels
    for seed in range(first, first + 3):  # of which some need more shared memory than Turing has
        case, _ = generate(seed, kind=kind)
        if (verdict := judge(case, f"ptx:{target}", run(case, "interpreter"))).kind != "too big":
            break
    assert verdict.kind == "agrees", f"{verdict.detail}\n{case}"
