"""Before CDNA 4 a direct load moves 4 bytes a lane, so a ring is for short iterations that are asked to run deep."""

import re

import pytest
import torch

from tilewright.compiler.evaluate.banks import counting_bank_conflicts

from .counters import check_waits
from .test_rings import main_loop, run, slow

pytestmark = pytest.mark.parametrize(
    "tw_target", ["gfx942", pytest.param("gfx90a", marks=pytest.mark.slow)], indirect=True
)


@pytest.mark.parametrize(("stages", "k"), [(4, 208), slow(3, 0), slow(8, 720)])
def test_a_wait_leaves_the_later_slots_in_flight(tw_target, stages, k):
    """Each slot takes six loads a lane."""
    with counting_bank_conflicts() as conflicts:
        compiled = run("nt", (16, 32, 64), k, num_stages=stages)
    loop = main_loop(compiled)
    assert len(re.findall(r"buffer_load_dword .* lds", loop)) == 6 and "ds_write" not in loop
    assert re.findall(r"vmcnt\((\d+)\)", loop) == [str(6 * (stages - 2))] and loop.count("s_barrier") == 1
    assert compiled.metadata.shared == stages * 6144 and conflicts.total() == 0
    check_waits(compiled.asm["amdgcn"], direct_loads=6 * (stages - 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ({"disable": "buffer-addressing"}, r"global_load_(lds_dword |dword .* lds)"),
        ({"num_warps": 8}, "s_setprio"),
        ({"dtype": torch.float32, "tile": (32, 32, 16)}, " lds"),
        ({"tile": (128, 128, 32), "matrix_instr_nonkdim": 32}, " lds"),
    ],
    ids=str,
)
def test_other_rings_are_right(tw_target, options, instruction):
    assert re.search(instruction, main_loop(run(**{"order": "nt", "num_stages": 3} | options)))


@pytest.mark.parametrize(
    "options",
    [
        {"order": "nn"},  # B is transposed in registers, and waiting for it would drain A's ring
        *map(slow, [{"num_stages": 2}, {"tile": (128, 128, 64)}, {"other": 1.0}, {"disable": "asynchronous-copies"}]),
    ],
    ids=str,
)
def test_other_loops_load_into_registers(tw_target, options):
    compiled = run(**{"order": "nt", "tile": (32, 32, 64), "num_stages": 3} | options)
    assert " lds" not in main_loop(compiled)
    assert {"pipelined through 2 stages, in registers"} == {x.text for x in compiled.remarks if x.topic == "pipeline"}
