"""Each of AMD's own passes on a few lines of IR."""

from dataclasses import replace

import pytest

from tests.compiler.on_text import ATTENTION, PRODUCT, named, on_squares, outline, verified
from tilewright.backends.amd import ops  # noqa: F401 (importing ops defines them)
from tilewright.backends.amd.codegen.ping_pong import ping_pong
from tilewright.backends.amd.copies.direct import lds_order, pin_direct_loads
from tilewright.backends.amd.copies.staging import (
    keep_invariants_in_registers,
    lay_out_rings,
    plan_fetches,
    swizzle_operands,
)
from tilewright.backends.amd.matrix.arrangement import arrange_dots
from tilewright.backends.amd.matrix.atoms import AmdHardware
from tilewright.backends.amd.targets import by_name
from tilewright.compiler import gpu
from tilewright.compiler.ir import Options, Stage
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.passes.assign_layouts import assign_layouts
from tilewright.compiler.passes.simplify import simplify
from tilewright.compiler.schedule.pipelining import software_pipeline

CDNA3, CDNA4 = (AmdHardware(by_name(name), Options()) for name in ("gfx942", "gfx950"))


def tiled(body, hardware):
    return gpu.choose_atoms(replace(simplify(on_squares(body)), stage=Stage.PREPARED), hardware)


def test_a_lane_gets_neighbours_along_a_row_of_the_result():
    (before,), (after,) = (named(each, "dot") for each in (tiled(PRODUCT, CDNA3), arrange_dots(tiled(PRODUCT, CDNA3))))
    assert (before.attrs["mma"].layout("c").run(1), after.attrs["mma"].layout("c").run(1)) == (1, 4)


def test_a_lane_loads_neighbours_along_k_of_an_operand_whose_rows_run_across():
    left, right = named(plan_fetches(tiled(PRODUCT, CDNA3), CDNA3), "load")
    assert "layout" not in left.attrs and right.attrs["layout"].run(0) >= 2


def test_queries_are_read_from_lds_before_the_loop():
    function = assign_layouts(arrange_dots(tiled(ATTENTION, CDNA3)), CDNA3)
    assert str(named(function, "dot")[0].a.type) == "shared<fp16[64, 64]>"
    assert outline(keep_invariants_in_registers(function), "convert").startswith("convert convert for(")
    assert str(named(function, "dot")[0].a.type) == "fp16[64, 64]"


def test_b_is_laid_out_along_k_once_its_writers_and_readers_are_known():
    function = assign_layouts(arrange_dots(plan_fetches(tiled(PRODUCT, CDNA3), CDNA3)), CDNA3)
    (dot,) = named(function, "dot")
    before = dot.b.layout
    swizzle_operands(function, CDNA3)
    assert dot.b.layout != before and dot.b.layout.inner_axis % 2 == 0


def test_a_slot_is_laid_out_in_the_order_of_the_lanes_that_fill_it():
    function = arrange_dots(simplify(software_pipeline(tiled(PRODUCT, CDNA4), CDNA4, 2)))
    pin_direct_loads(function, CDNA4.team, CDNA4.target)
    assert all(copy.attrs["layout"].run(1) == 8 for copy in named(function, "ring.async_copy"))
    for copy in named(lay_out_rings(assign_layouts(function, CDNA4), CDNA4), "ring.async_copy"):
        # A swizzle changes only lower bits.
        assert [copy.tile.layout.offset(bit).bit_length() for bit in lds_order(copy)] == list(range(1, 13))


@pytest.mark.parametrize("waves, ends_with", [(8, "amd.set_priority barrier) if(barrier)"), (4, "barrier amd.mma)")])
def test_eight_waves_run_a_phase_apart(waves, ends_with):
    function = verified("""
        kernel k(%x: fp16[8], %zeros: fp32[4], %n: int32) {stage='lanes'}:
          %sum = for %n, %zeros
            region(%i: int32, %total: fp32[4]):
              amd.wait_loads count=2
              barrier
              %more = amd.mma %x, %x, %total, atom=#atom
              yield %more
        #f = compiler.layout.mma.Fragment(registers=(), lanes=())
        #atom = compiler.layout.mma.MmaAtom(name='', op='amd.mma', shape=(), dtypes=(), a=#f, b=#f, c=#f)
    """)
    ping_pong(function, Team(64, waves))
    assert outline(function, "amd.*|barrier").endswith(ends_with)
