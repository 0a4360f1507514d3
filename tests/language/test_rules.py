"""Triton's rules for types and constants, which are settled before any back end runs."""

import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

# An expression, on scalars named for their dtypes, and the dtype that Triton 3.6 gives it.
DTYPES = """
fp16 + bf16: fp16; int32 + fp16: fp16; int32 + bf16: fp32; bf16 + bf16: bf16; fp32 + fp64: fp64; bf16 + fp8e5: fp32
fp8e5 + fp8e4nv: fp16; fp16 / fp16: fp32; bf16 % bf16: fp32; int64 / int64: fp32; int8 + uint8: uint8; int8 * int8: int8
int64 + uint32: int64; int1 + int1: int1; int1 + 1: int32; int8 + 1: int8; int8 + True: int8; int32 * 0.5: fp32
int32 * 1e-50: fp64; fp16 * 1e-50: fp16; bf16 + 1: bf16; bf16 / 2: fp32; uint8 & 15: uint8; int8 < 300: int1
tl.where(int1, fp16, 0.0): fp16; tl.where(int1, 1, 2.0): fp32; tl.maximum(fp16, 0.0): fp32; tl.maximum(int8, 0): int32
tl.maximum(bf16, bf16): fp32; tl.maximum(fp16, fp16): fp16; int32 >> uint32: uint32; 1 << int64: int64
tl.to_tensor(2**31): uint32; tl.to_tensor(2**32): int64; tl.to_tensor(2**63): uint64; fp16 * plain: fp32
fp16 * fixed: fp16; fp16 * returned(): fp32; fp16 * tw.next_power_of_2(3): fp16; min(int8, int64): int64
"""


def test_promotion(tmp_path):
    rules = [rule.rsplit(": ", 1) for line in DTYPES.strip().splitlines() for rule in line.split("; ")]
    lines = [
        f"{name} = n.to(tl.dtype({name!r}))" for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES
    ]
    lines += ["plain = 2.0", "fixed: tl.constexpr = 2.0"]
    lines += [f"tl.static_assert(({expression}).dtype.name == {name!r})" for expression, name in rules]
    source = "@tw.jit\ndef returned():\n    return 2.0\n@tw.jit\ndef kernel(n):\n    " + "\n    ".join(lines)
    (path := tmp_path / "rules.py").write_text(source)
    exec(compile(source, path, "exec"), namespace := {"tw": tw, "tl": tl})
    assert namespace["kernel"].compile(5, target="interpreter").asm


@tw.jit
def constants_and_signs(zero, minus_eight):
    seven = -7
    divisions = (-7 // 2, seven // 2, -7 % 2, seven % 2, tl.cdiv(seven, 2), (seven + zero) % 2.0)
    shifts = (minus_eight >> tl.full((), 1, tl.uint32), -8 >> tl.full((), 1, tl.int8), 255 >> tl.full((), 1, tl.uint8))
    zeros = (1 / -zero, 1 / tl.full((), -0.0, tl.float32))
    return [tl.cast(value, tl.float64) for value in divisions + shifts + zeros]


def test_constants_follow_python_and_run_time_values_follow_c(check):
    expected = torch.tensor([-4, -3, 1, -1, -3, -1, 2**32 - 4, -4, 127, torch.inf, torch.inf], dtype=torch.float64)
    check(constants_and_signs, [0.0, torch.tensor(-8, dtype=torch.int32)], expected)


@tw.jit
def store_to_bools(flags):
    tl.store(flags + tl.arange(0, 4), tl.arange(0, 4) * 128)


def test_a_store_to_bool_casts_to_a_byte(tw_target):
    store_to_bools[(1,)](flags := torch.zeros(4, dtype=torch.bool, device=tw_target.device))
    assert flags.view(torch.uint8).tolist() == [0, 128, 0, 128]


def test_what_a_dtype_knows():
    assert (tl.int8.get_int_min_value(), tl.uint16.get_int_max_value(), tl.bfloat16.primitive_bitwidth) == (
        -128,
        65535,
        16,
    )
    assert tl.float8e5.is_fp8() and tl.int1.is_bool() and tl.void.is_void() and not tl.pi32_t.is_int()
    assert all(type.scalar is type for type in (tl.void, tl.int8, tl.pi32_t))
    assert tl.uint8.int_signedness is tl.dtype.SIGNEDNESS.UNSIGNED and tl.block_type(tl.float16, [4, 8]).nbytes == 64
    assert [tl.str_to_ty(name) for name in ("*i32", "u8", "bf16", "i1")] == [tl.pi32_t, tl.uint8, tl.bfloat16, tl.int1]
    assert tl.core.get_int_dtype(16, signed=False) is tl.uint16 and tl.standard._log2(64) == 6
    assert [dtype.kind().name for dtype in (tl.int1, tl.uint8, tl.float8e5)] == ["BOOLEAN", "INTEGRAL", "FLOATING"]
    assert tl.bfloat16.codegen_name() == "bfloat16"


@tw.jit
def about_the_target():
    info = tl.target_info
    return [tl.to_tensor(x) for x in (info.is_cuda(), info.cuda_capability_geq(9), info.is_hip(), info.is_hip_cdna3())]


def test_target_info(check, tw_target):
    recent = tw_target.name in ("sm_90a", "sm_100", "sm_120")
    check(
        about_the_target,
        [],
        [tw_target.vendor == "nvidia", recent, tw_target.vendor == "amd", tw_target.name == "gfx942"],
    )


def test_the_language_outside_a_kernel_says_so():
    with pytest.raises(RuntimeError, match="only inside a @tw.jit function"):
        tl.arange(0, 4)


def test_the_manual_lists_every_name():
    manual = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    assert set(tl.__all__) - set(re.findall(r"`(?:tl\.)?(\w+)", manual)) == set()
