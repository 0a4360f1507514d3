"""The static benchmark finds the right loops, in listings that are short enough to count by hand."""

from benchmarks import static

AMD = """
	s_mov_b32 s0, 0
.LBB0_1:
	v_add_u32 v0, v0, v1
	s_cbranch_scc1 .LBB0_1
.LBB0_2:
	v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[0:3]
	s_cbranch_scc0 .LBB0_4
.LBB0_3:
	s_cbranch_scc1 .LBB0_2
	s_endpgm
.LBB0_4:
	s_nop 0
	s_branch .LBB0_3
.Lfunc_end0:
"""


def test_an_amd_loop_includes_its_blocks_that_lie_out_of_line():
    names = [line.split()[0] for line in static.amd_main_loop(AMD)]
    assert names == ["v_mfma_f32_16x16x16_f16", "s_cbranch_scc0", "s_cbranch_scc1", "s_nop", "s_branch"]


def loop(label, *parts):
    """A part is an opcode, or the lines of an inner loop. The branch back is one more instruction."""
    lines = [line for part in parts for line in (part if isinstance(part, list) else [f" /*0*/ {part} R0 ;"])]
    return [f".L_x_{label}:", *lines, f" /*0*/ @P0 BRA `(.L_x_{label}) ;"]


def test_each_role_s_loop_counts_by_its_share_of_the_warps():
    consumer = loop(0, "IADD", loop(1, *["HMMA.16816.F32", "NOP"] * 19), *["STG.E"] * 8)
    producer = loop(2, "IADD", loop(3, "IADD", loop(4, *["LDG.E.U16"] * 9), *["UTMALDG.2D"] * 10))
    assert static.nvidia_iteration("\n".join(consumer + producer), warps=4) == 20 + 12 // 4
    with_cp_async = loop(2, *["LDGSTS.E.128"] * 11)
    assert static.nvidia_iteration("\n".join(consumer + with_cp_async), warps=4) == 20 + 12
