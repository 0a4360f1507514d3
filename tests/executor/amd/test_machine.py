"""Single instructions give what the manuals say, and planted faults are errors."""

import struct

import numpy as np
import pytest

from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.ir import ExecutionError

from ..parser import Unsupported
from .machine import Executable

# Each thread has its number in v0 and four times that in v1, and at the end stores v2 to its own word of s[2:3].
_KERNEL = """
    .amdgcn_target "amdgcn-amd-amdhsa--gfx950"
    s_load_dwordx2 s[2:3], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    s_waitcnt lgkmcnt(0)
    {body}
    global_store_dword v1, v2, s[2:3]
    s_endpgm
    .amdhsa_kernel planted
    .amdhsa_group_segment_fixed_size 0
    .amdhsa_kernarg_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_system_sgpr_workgroup_id_x 0
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    .offset: 0
    .size: 8
    .value_kind: global_buffer
"""
LANE = np.arange(128)


def run(body):
    """Two waves run these instructions, which `|` parts, on words that start as 1000 and up."""
    words = np.arange(1000, 1128, dtype="u4")
    executable = Executable(_KERNEL.format(body=body.replace(" | ", "\n")))
    memory = Memory([Buffer("words", words.ctypes.data, words.nbytes)])
    executable.launch((1, 1, 1), 128, 512, [struct.pack("Q", words.ctypes.data)], memory)
    return words


@pytest.mark.parametrize(
    "body, expected",
    [
        ("v_mov_b32 v3, 0x80332211 | v_perm_b32 v2, 0, v3, 0x0d0c0901", 0xFF00FF22),
        ("v_bfe_i32 v2, 0xf00, 8, 4", 0xFFFFFFFF),
        ("v_bfrev_b32 v2, 6", 0x60000000),
        ("v_cvt_i32_f32 v2, 0x4f800000", 0x7FFFFFFF),
        ("v_cvt_u32_f32 v2, -1.0", 0),
        ("v_max_f32 v2, 0x7fc00000, -2.0", 0xC0000000),
        ("v_min_f32 v2, 0, 0x80000000", 0x80000000),
        ("v_exp_f32 v2, 0xc3020000", 0),  # 2 to the -130 is subnormal
        ("v_bitop3_b32 v2, 0xf0, 0xcc, 0xaa bitop3:0x6c", 0x6C),
        ("v_mov_b32 v2, -1 | v_add_u16_sdwa v2, 1, 2 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE", 0xFFFF03FF),
        ("v_mov_b32 v2, -1 | v_add_u16 v2, 1, 2", 3),
        ("v_add_co_u32 v2, vcc, -64, v0 | v_addc_co_u32 v2, vcc, 0, 0, vcc", LANE >= 64),
        ("s_sub_u32 s4, 1, 2 | s_subb_u32 s4, 5, 1 | v_mov_b32 v2, s4", 3),
        ("v_mov_b32 v2, 7 | s_mov_b64 exec, 1 | v_mov_b32 v2, 9 | s_mov_b64 exec, -1", np.where(LANE % 64, 7, 9)),
        (
            "v_mov_b32 v2, 7 | v_mov_b32_dpp v2, v0 row_shr:1 row_mask:0x1 bank_mask:0xf",
            np.where((LANE % 64 < 16) & (LANE % 16 > 0), LANE - 1, 7),
        ),
        ("ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16) | s_waitcnt lgkmcnt(0)", LANE ^ 16),
        (
            "s_mov_b64 s[4:5], s[2:3] | s_mov_b32 s6, 40 | s_mov_b32 s7, 0x27000 | "
            "buffer_load_dword v2, v1, s[4:7], 0 offen | s_waitcnt vmcnt(0)",
            np.where(LANE < 10, 1000 + LANE, 0),
        ),
    ],
)
def test_an_instruction(body, expected):
    assert (run(body) == expected).all()


_EXCHANGE = "ds_write_b32 v1, v0 | s_waitcnt lgkmcnt(0) | s_barrier | v_xor_b32 v3, 0x100, v1 | ds_read_b32 v2, v3"
_DIRECT = "v_readfirstlane_b32 s4, v1 | s_mov_b32 m0, s4 | global_load_lds_dword v1, s[2:3]"


def test_waves_exchange_through_lds():
    assert (run(f"{_EXCHANGE} | s_waitcnt lgkmcnt(0)") == LANE ^ 64).all()


@pytest.mark.parametrize(
    "body, message",
    [
        (_EXCHANGE, "vector register is used before `ds_read_b32"),
        (_EXCHANGE.replace("s_barrier", "s_nop 0") + " | s_waitcnt lgkmcnt(0)", "race"),
        (_EXCHANGE.replace("lgkmcnt(0)", "vmcnt(0)"), "race"),  # the barrier does not wait for the write
        (f"{_EXCHANGE} | s_barrier | ds_write_b32 v1, v0 | s_waitcnt lgkmcnt(0)", "race"),  # nor for the read
        ("global_load_dword v3, v1, s[2:3] | global_load_dword v2, v1, s[2:3] | s_waitcnt vmcnt(1)", "is used before"),
        ("s_load_dword s4, s[2:3], 0 | s_load_dword s5, s[2:3], 4 | s_waitcnt lgkmcnt(1) | v_mov_b32 v2, s4", "scalar"),
        (f"{_DIRECT} | ds_read_b32 v2, v1", "has not been waited for"),
        (_DIRECT, "a wave ends while a direct load"),
        ("v_cmp_gt_u32 vcc, 64, v0 | s_cbranch_vccz .Lpast | s_barrier | .Lpast:", "deadlock"),
        ("ds_write_b32 v1, v0 offset:4", "out of bounds"),
        ("global_store_dword v1, v0, s[2:3] offset:4", "outside every tensor"),
        ("s_mov_b64 exec, 1 | v_mfma_f32_16x16x4_f32 v[4:7], v0, v1, 0", "only some lanes"),
    ],
)
def test_a_fault_is_an_error(body, message):
    with pytest.raises(ExecutionError, match=message):
        run(body)


@pytest.mark.parametrize("text", ["v_sin_f32 v2, v0", "v_add_f32_e64 v2, v0, v0 mul:2", "s_sethalt 1"])
def test_what_has_no_model_is_refused_even_if_it_is_never_reached(text):
    with pytest.raises(Unsupported, match="no model"):
        run(f"s_endpgm | {text}")
