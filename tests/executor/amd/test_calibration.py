"""The executor gives right answers for Triton's assembly, which is known to work on chips that we do not have."""

import re
import struct

import pytest
import torch

from tilewright.compiler.evaluate.memory import Buffer, Memory

from ..test_calibration import scaled_matrix, type_of, whole_numbers
from .machine import Executable

pytestmark = pytest.mark.slow

F16, BF16, F32, F64, I8 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8


@pytest.fixture
def run(compile_by_triton):
    """Compiles a kernel of triton_kernels.py, executes it, and checks that its assembly has the `expected` patterns."""

    def run(kernel, chip, programs, arguments, constants, expected, small_tensors=True, **options):
        types, options = list(map(type_of, arguments)), {"num_warps": 4, "num_stages": 2, **options}
        compiled = compile_by_triton(kernel, chip, types, constants, options, small_tensors)
        numbers = [each if isinstance(each, int) else each.data_ptr() for each in arguments]
        memory = Memory(Buffer("tensor", x.data_ptr(), x.nbytes) for x in arguments if not isinstance(x, int))
        packed = [struct.pack("q", number) for number in (*numbers, 0, 0)]  # it needs no scratch memory
        Executable(compiled["code"]).launch((programs, 1, 1), compiled["threads"], compiled["shared"], packed, memory)
        assert [pattern for pattern in expected.split() if not re.search(pattern, compiled["code"])] == []

    return run


@pytest.mark.parametrize(
    "chip, dtype, tile, major, options, expected",
    [
        ("gfx90a", BF16, (64, 32, 32), "kn", {}, "32x32x8bf16_1k"),
        ("gfx942", F16, (64, 64, 32), "kn", {"matrix_instr_nonkdim": 16}, "16x16x16_f16 buffer_load"),
        ("gfx942", BF16, (64, 64, 32), "mk", {"small_tensors": False}, "32x32x8_bf16 global_load"),
        ("gfx942", torch.float8_e4m3fnuz, (64, 32, 64), "kk", {}, "32x32x16_fp8_fp8"),
        ("gfx942", F16, (32, 32, 64), "kk", {"direct_loads": True, "num_stages": 3}, r"dword\s.*offen\slds"),
        ("gfx942", I8, (32, 32, 64), "kk", {"matrix_instr_nonkdim": 16}, "16x16x32_i8"),
        ("gfx942", F32, (32, 32, 16), "kn", {"matrix_instr_nonkdim": 16}, "16x16x8_xf32"),
        ("gfx950", F32, (32, 32, 16), "kn", {"matrix_instr_nonkdim": 16}, "16x16x4_f32"),
        ("gfx942", F64, (32, 32, 16), "kk", {}, "16x16x4_f64"),
        ("gfx950", F16, (128, 64, 64), "kn", {"matrix_instr_nonkdim": 16}, r"16x16x32_f16 offen\slds tr_b16"),
        ("gfx950", BF16, (64, 64, 64), "kk", {"num_stages": 4}, r"32x32x16_bf16 offen\slds vmcnt\([1-9]"),
        ("gfx950", F16, (64, 64, 64), "mn", {"small_tensors": False}, "global_load_lds tr_b16"),
        ("gfx950", F16, (128, 128, 64), "kk", {"num_warps": 8, "num_stages": 3}, r"offen\slds"),
        ("gfx950", torch.float8_e5m2, (64, 64, 128), "kk", {}, "f8f6f4"),
        ("gfx1100", F16, (64, 32, 32), "kn", {}, "wmma_f32_16x16x16_f16"),
        ("gfx1100", I8, (32, 32, 32), "kk", {}, "iu8"),
        ("gfx1201", BF16, (64, 32, 32), "kn", {}, "wmma_f32_16x16x16_bf16 s_barrier_signal"),
        ("gfx1201", torch.float8_e4m3fn, (32, 32, 32), "kk", {}, "fp8_fp8"),
    ],
    ids=lambda value: str(value).replace(" ", "")[-24:],
)
def test_a_product(run, chip, dtype, tile, major, options, expected):
    m, n, k = tile[0] + 16, tile[1], 4 * tile[2] + 16
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    c = torch.zeros(m, n, dtype={I8: torch.int32, F64: F64}.get(dtype, F32))
    stored = (a.T if major[0] == "m" else a).contiguous(), (b if major[1] == "n" else b.T).contiguous()
    constants = dict(zip(("BM", "BN", "BK", "MAJOR"), (*tile, major)))
    run("by_pointers", chip, 2, [*stored, c, m, n, k], constants, expected, **options)
    assert torch.equal(c.double(), a.double() @ b.double())


@pytest.mark.parametrize(
    "chip, size, expected",
    [
        ("gfx942", 16, "ds_bpermute"),
        ("gfx950", 16, "permlane16_swap permlane32_swap tr_b16"),
        ("gfx1100", 16, "permlanex16"),
        ("gfx1201", 16, "permlanex16 v_dual"),
    ],
)
def test_attention(run, chip, size, expected):
    torch.manual_seed(0)
    q, k, v = (torch.randn(length, 64, dtype=F16) for length in (64, 128, 128))
    out = torch.zeros(64, 64)
    run("attention", chip, 1, [q, k, v, out, 128], {"BM": 64, "BN": 32, "D": 64}, expected, matrix_instr_nonkdim=size)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(out, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "chip, dtype, expected",
    [
        ("gfx942", F16, "row_bcast:31 pk_add_f16"),
        ("gfx950", BF16, "row_shr pk_add_bf16"),
        ("gfx1100", F16, "permlanex16 cmpswap"),
        ("gfx1201", F32, "row_shr atomic_add_f32"),
    ],
    ids=str,
)
def test_reductions_and_atomics(run, chip, dtype, expected):
    x = whole_numbers(3, 1008, dtype=dtype)
    out, sums = torch.zeros(3, 1008), torch.zeros(1008, dtype=dtype)
    run("softmax", chip, 3, [x, out, sums, 1008], {"BLOCK": 1024}, expected)
    torch.testing.assert_close(out, x.float().softmax(1))
    assert torch.equal(sums, x.sum(0))


@pytest.mark.parametrize(
    "formats, size", [(("e4m3", "e5m2"), 32), (("e4m3", "e2m1"), 16), (("e2m1", "e2m1"), 16), (("e2m1", "e2m1"), 32)]
)
def test_a_scaled_product(run, formats, size):
    (*a, left), (*b, right) = (scaled_matrix(format, 32, False, seed) for seed, format in enumerate(formats))
    c, constants = torch.zeros(128, 128), {"K": 512, "A": formats[0], "B": formats[1], "BLOCK": 32, "PACKED": False}
    run("scaled", "gfx950", 1, [*a, *b, c], constants, f"v_mfma_scale_f32_{size}x", matrix_instr_nonkdim=size)
    assert torch.equal(c.double(), left @ right.T)
