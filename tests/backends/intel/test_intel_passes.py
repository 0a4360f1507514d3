"""Each of Intel's own passes on a few lines of IR."""

from dataclasses import replace

from tests.compiler.on_text import ATTENTION, PRODUCT, named, on_squares, outline, verified
from tilewright.backends.intel import ops  # noqa: F401 (importing ops defines them)
from tilewright.backends.intel.atoms import XeHardware
from tilewright.backends.intel.copies.block_copies import use_block_copies
from tilewright.backends.intel.copies.block_plan import plan_block_copies
from tilewright.backends.intel.copies.late_loads import load_for_each_dot, sink_block_reads
from tilewright.compiler import gpu
from tilewright.compiler.ir import Op, Stage
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.passes.dead_code import remove_dead_code
from tilewright.compiler.passes.simplify import simplify
from tilewright.compiler.schedule.pipelining import software_pipeline

HARDWARE = XeHardware(Team(16, 4))


def tiled(body, *changes):
    return gpu.choose_atoms(replace(simplify(on_squares(body, *changes)), stage=Stage.PREPARED), HARDWARE)


def test_a_loop_runs_on_prefetched_block_copies_while_it_can():
    plan_block_copies(function := tiled(PRODUCT), HARDWARE)
    assert all("copy" in op.attrs for op in named(function, "load") + named(function, "store"))
    found = outline(use_block_copies(software_pipeline(function, HARDWARE, 2)), r"xe\..*|load|store")
    ahead = "if(xe.tile_prefetch) if(xe.tile_prefetch)"
    assert found == f"{ahead} while( | {ahead} xe.tile_load xe.tile_load) for(load load) if(xe.tile_store | store)"


def test_rows_with_an_odd_pitch_get_no_block_copy():
    plan_block_copies(
        function := tiled(PRODUCT, ("[64, 64] = constant value=64", "[64, 64] = constant value=65")), HARDWARE
    )
    assert use_block_copies(function) is function


def test_b_is_loaded_again_for_each_dot():
    function = tiled(ATTENTION, ("%rounded, %values", "%rounded, %keys"))
    assert outline(function, "load|dot") == "load for(load dot dot)"
    assert (
        outline(remove_dead_code(load_for_each_dot(function, HARDWARE.team)), "load|dot")
        == "load for(load dot load dot)"
    )


def test_a_block_is_read_just_before_its_use_and_not_after_a_write():
    plan_block_copies(planned := tiled(PRODUCT), HARDWARE)
    function = verified("""
        kernel k(%p: pointer<fp16>, %n: int32, %x: fp16[8], %live: int1) {stage='lanes'}:
          %unrelated = abs %x
          %used = add %x, %x
          barrier
    """)
    (p, n, *_), (_, use, _) = function.body.args, function.body.ops
    attrs = {"atom": named(planned, "load")[0].attrs["copy"].atom, "type": use.result.type}
    function.body.ops[:0] = reads = [Op("xe.block_read", [p, *[n] * 5], attrs) for _ in range(2)]
    use.operands[0] = reads[1].result
    assert outline(sink_block_reads(function), ".*") == "abs xe.block_read add xe.block_read barrier"
