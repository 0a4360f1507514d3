"""Our own assembly gives right answers on every AMD target."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.amd import test_amd_kernels, test_rings
from tests.fuzz.compare import judge, run
from tests.fuzz.generate import generate
from tests.language.test_dot_scaled import run as multiply_scaled
from tests.tutorials.test_tutorials import SCRIPTS, load  # noqa: F401 (a fixture)
from tilewright.backends.amd.targets import TARGET_NAMES

from ..plugin import executing
from ..test_our_code import absent_target, attend, multiply  # noqa: F401 (a fixture)

slow = pytest.mark.slow


def names_in(launched):
    return " ".join({each.name for executable in launched for each in executable.kernel.instructions})


def products(**options):
    multiply(m=100, n=64, k=208, tile=(64, 64, 32), **options)


def attentions():
    attend(queries=64, keys=100, tile=(64, 32))


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[] if name == "gfx950" else slow) for name in TARGET_NAMES]
)
@pytest.mark.parametrize("check", [products, attentions])
def test_a_kernel_with_products(check, target):
    with tw.target(target), executing() as launched:
        check()
    assert [executable.kernel.chip for executable in launched] == [target.partition(":")[0]]


@slow
@pytest.mark.parametrize("tw_target", TARGET_NAMES, indirect=True)
def test_every_matrix_instruction(absent_target):  # noqa: F811 (the fixture)
    with executing() as launched:
        test_amd_kernels.test_each_atom_is_chosen_emitted_and_exact(absent_target)
    assert len(launched) >= 4


@slow
@pytest.mark.parametrize(
    "options, instruction",
    [
        ({"num_stages": 9, "k": 720}, "buffer_load_dwordx4"),
        ({"num_stages": 3, "k": 0}, "buffer_load_dwordx4"),
        ({"num_stages": 3, "num_warps": 8}, "s_setprio"),
        ({"num_stages": 3, "disable": "buffer-addressing"}, "global_load_lds"),
        ({"num_stages": 3, "other": 1.0, "order": "tn"}, "ds_write"),
    ],
    ids=str,
)
def test_a_ring_of_direct_loads(options, instruction):
    with tw.target("gfx950"), executing() as launched:
        test_rings.run(**options)
    assert instruction in names_in(launched)


@slow
@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("options", [{}, {"num_warps": 8, "disable": "buffer-addressing"}], ids=str)
def test_a_ring_of_narrow_direct_loads(target, options):
    with tw.target(target), executing():
        assert "lds" in test_rings.main_loop(test_rings.run("nt", num_stages=4, k=336, **options))


@slow
@pytest.mark.parametrize(
    "target, formats, size",
    [
        ("gfx950", ("e4m3", "e2m1"), 16),
        ("gfx950", ("e2m1", "e2m1"), 32),
        ("gfx950", ("e5m2", "e4m3"), 32),
        *((name, ("e4m3", "e2m1"), 16) for name in ("gfx90a", "gfx942", "gfx1100", "gfx1201")),
    ],
    ids=str,
)
def test_a_scaled_product(target, formats, size):
    shape = (64, 64, 256) if target == "gfx950" else (32, 32, 64)
    with tw.target(target), executing() as launched:
        multiply_scaled(*formats, *shape, matrix_instr_nonkdim=size)
    assert ("v_mfma_scale" in names_in(launched)) == (target == "gfx950")


@slow
@pytest.mark.parametrize(
    "tw_target, dtype, packed",
    [("gfx90a", torch.float16, True), ("gfx942", torch.bfloat16, True), ("gfx1100", torch.float16, False)],
    indirect=["tw_target"],
)
def test_packed_atomics(absent_target, dtype, packed):  # noqa: F811 (the fixture)
    with executing() as launched:
        test_amd_kernels.test_pairs_of_halves_are_added_by_one_atomic(absent_target, dtype, 496, packed)
    assert launched


@slow
@pytest.mark.parametrize("tw_target", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"], indirect=True)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_tutorial(name, absent_target, load, capsys):  # noqa: F811 (the fixtures)
    with executing() as launched:
        load(name).main()
    assert launched and "matches PyTorch" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("target", TARGET_NAMES)
@pytest.mark.parametrize("kind", ["general", "matmul", "attention", "stream"])
def test_a_random_kernel(kind, target):
    """Each target has its own kernels, and takes the first that fits its LDS."""
    for seed in range(first := sum(target.encode()), first + 4):
        case, _ = generate(seed, kind=kind)
        if (verdict := judge(case, f"asm:{target}", run(case, "interpreter"))).kind != "too big":
            break
    assert verdict.kind == "agrees", f"{verdict.detail}\n{case}"


@tw.jit
def negations(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    value, factor = tl.load(x + i), tl.load(x + N + i)
    tl.store(out + i, -value * factor)
    tl.store(out + N + i, 1 / -value)
    tl.store(out + 2 * N + i, tl.fma(value, -1.0, 0.0) * factor * factor)


@pytest.mark.parametrize(
    "target, dtype, n",
    [
        ("gfx942", torch.float32, 1),
        *(
            pytest.param(target, dtype, n, marks=slow)
            for target in ("gfx950", "gfx1201")
            for dtype, n in ((torch.float32, 1024), (torch.float16, 1), (torch.float16, 256), (torch.float64, 256))
        ),
    ],
    ids=str,
)
def test_zero_less_zero_has_no_sign_in_the_instruction_that_uses_it(target, dtype, n):
    x, out = torch.tensor([[0.0], [3.0]], dtype=dtype).repeat(1, n), torch.empty(3, n, dtype=dtype)
    with tw.target(target), executing():
        negations[(1,)](x, out, n)
    assert not out.signbit().any() and out[:, 0].tolist() == [0, torch.inf, 0]
