"""The common passes whose results are too long to quote, on a few lines of IR: the outline of what each leaves."""

from dataclasses import replace

import pytest

from tests.compiler.on_text import PRODUCT, edited, named, on_squares, outline, verified
from tilewright.compiler import gpu
from tilewright.compiler.ir import InvalidIR, Stage, verify
from tilewright.compiler.ir.types import placed
from tilewright.compiler.lane_program import LaneProgram
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.lowering import Lowering
from tilewright.compiler.passes.assign_layouts import assign_layouts
from tilewright.compiler.passes.barriers import place_barriers
from tilewright.compiler.passes.contraction import mark_unfusable, round_addressing
from tilewright.compiler.passes.dot_operands import decompose_scaled_dots
from tilewright.compiler.passes.loads.early_loads import start_loads_early
from tilewright.compiler.passes.loads.repeated_elements import load_repeated_elements_once
from tilewright.compiler.passes.loads.uniform_loads import version_uniform_loads
from tilewright.compiler.passes.loads.unit_axes import drop_unit_axes
from tilewright.compiler.passes.mask_elision import elide_masks
from tilewright.compiler.passes.peeling import peel_and_unroll
from tilewright.compiler.passes.simplify import simplify
from tilewright.compiler.passes.wrapped_indices import version_wrapped_indices
from tilewright.compiler.schedule.packing import pack_programs

TEAM = Team(32, 4)
HARDWARE = Hardware(TEAM)
FIRST_IS_SPECIAL = """
    kernel k(%x: pointer<int32>, %n: int32):
      %zero: int32 = constant value=0
      for %n
        region(%i: int32):
          %is_first = eq %i, %zero
          store %x, %is_first, %i
"""


def test_a_first_iteration_is_peeled():
    function = peel_and_unroll(verified(FIRST_IS_SPECIAL))
    assert outline(function, "store") == "if(store for(store))"
    assert [store.mask.constant for store in named(function, "store")] == [True, False]


def test_a_loop_is_unrolled_as_it_asks():
    function = peel_and_unroll(verified(edited(FIRST_IS_SPECIAL, ("for %n", "for %n, unroll=3"))))
    assert outline(function, "store") == "for(store store store) for(store)"


def test_simplifying_hoists_merges_and_accumulates():
    body = edited(PRODUCT, ("%total, precision='ieee'", "%zeros, precision='ieee'\n        %more = add %total, %more"))
    function = simplify(on_squares(body))
    (loop,), (dot,) = named(function, "for"), named(function, "dot")
    assert dot.c is loop.body.args[1] and [op.name for op in loop.body.ops].count("mul") == 1


def test_a_mask_is_skipped_in_the_iterations_that_it_covers():
    masked = "%limit = broadcast %i, shape=(64, 64)\n        %seen = lt %columns, %limit\n"
    masked += "        %kept = select %seen, %more, %zeros\n        yield %kept"
    function = elide_masks(simplify(on_squares(edited(PRODUCT, ("yield %more", masked)))))
    (branch,) = named(function, "if")
    assert branch.then.yields[0].made_by("dot") and branch.otherwise.yields[0].made_by("select")


def test_a_loop_with_a_wrapped_index_is_built_twice():
    wrapped = "%first = mul %n, %size\n  %shift = broadcast %first, shape=(64, 64)\n  %moved = add %shift, %columns\n"
    wrapped += "  %wrapped = rem %moved, %pitch\n  %offsets = add %starts, %wrapped"
    function = version_wrapped_indices(on_squares(PRODUCT, ("%offsets = add %starts, %columns", wrapped)))
    assert outline(function, "hint|dot") == "if(hint for(dot) | for(dot))"


def test_an_element_that_a_tile_repeats_is_loaded_once():
    halved = "%two: int32[64, 64] = constant value=2\n  %pairs = quot %rows, %two\n  %starts = mul %pairs, %pitch"
    function = simplify(on_squares(PRODUCT, ("%starts = mul %rows, %pitch", halved)))
    assert [load.result.shape for load in named(simplify(load_repeated_elements_once(function)), "load")] == [
        (32, 64)
    ] * 2


def test_a_scale_that_may_be_uniform_gets_a_test():
    before = """
    %group = broadcast %n, shape=(64,)
    %blocks = quot %line, %group
    %live: int1[64] = constant value=True
    %ones: fp32[64] = constant value=1.0"""
    scaled = """%row = offset %c, %i
        %spread = broadcast %row, shape=(64,)
        %at = offset %spread, %blocks
        %scales = load %at, %live, %ones
        %flat = reshape %scales, shape=(1, 64)
        %wide = broadcast %flat, shape=(64, 64)
        %scaled = mul %more, %wide
        yield %scaled"""
    function = version_uniform_loads(simplify(on_squares(before + edited(PRODUCT, ("yield %more", scaled)))))
    assert outline(function, "reduce|load") == "reduce for(load load load if( | load))"
    assert [load.result.shape for load in named(function, "load")[2:]] == [(), (64,)]


@pytest.mark.parametrize("target, expected", [("%y", "load load store store"), ("%z", "load store load store")])
def test_a_load_joins_an_earlier_one_past_a_store_to_other_memory(target, expected):
    function = verified(f"""
        kernel k(%x: pointer<int32>, %y: pointer<int32>, %z: pointer<int32>, %live: int1, %other: int32):
          %first = load %x, %live, %other
          store {target}, %live, %first
          %second = load %z, %live, %other
          store %y, %live, %second
    """)
    assert outline(start_loads_early(function, TEAM), "load|store") == expected


def test_a_kernel_of_rows_loses_its_axes_of_size_one():
    function = verified("""
        kernel k(%x: pointer<int32>):
          %line = arange size=256
          %row = reshape %line, shape=(1, 256)
          %base = broadcast %x, shape=(1, 256)
          %at = offset %base, %row
          %all: int1[1, 256] = constant value=True
          store %at, %all, %row
    """)
    assert named(drop_unit_axes(function), "store")[0].value.made_by("arange")


def test_a_product_that_decides_an_address_is_not_fused():
    function = verified("""
        kernel k(%x: pointer<fp32>, %live: int1, %scale: fp32, %n: int32):
          for %n
            region(%i: int32):
              %place = mul %scale, %scale
              %index = cast %place, to=int32
              %at = offset %x, %index
              %value = load %at, %live, %scale
              %data = mul %value, %scale
              store %x, %live, %data
    """)
    round_addressing(function)
    assert [op.attrs for op in named(function, "mul")] == [{"exact": True}, {}]


def test_a_product_that_stands_for_a_masked_index_is_not_fused():
    function = verified("""
        kernel k(%x: pointer<fp32>, %live: int1, %scale: fp32, %n: int32):
          %fill = mul %scale, %scale
          for %n
            region(%i: int32):
              %place = load %x, %live, %fill
              %index = cast %place, to=int32
              %at = offset %x, %index
              %value = load %at, %live, %scale
              store %x, %live, %value
    """)
    round_addressing(function)
    assert named(function, "mul")[0].attrs == {"exact": True}


def test_a_product_that_is_also_stored_is_marked_unfusable():
    function = verified("""
        kernel k(%x: pointer<fp32>, %live: int1, %a: fp32, %b: fp32):
          %stored = mul %a, %a
          %fused = mul %a, %b
          %first = add %stored, %b
          %second = add %fused, %first
          store %x, %live, %stored
          store %x, %live, %second
    """)
    mark_unfusable(function)
    assert [op.attrs for op in named(function, "mul")] == [{"exact": True}, {}]


def test_a_scaled_dot_is_decoded_for_a_plain_one():
    function = verified("""
        kernel k(%a: uint8[16, 32], %b: uint8[16, 16], %c: fp32[16, 16], %s: uint8[16, 1]):
          %d = dot_scaled %a, %b, %c, %s, %s, formats=('e4m3', 'e2m1'), packed_axes=(-1, -2), fast_math=True
    """)
    (dot,) = named(decompose_scaled_dots(function), "dot")
    assert [str(value.type) for value in dot.operands] == ["bf16[16, 32]", "bf16[32, 16]", "fp32[16, 16]"]


def with_layouts():
    return assign_layouts(gpu.choose_atoms(simplify(on_squares(PRODUCT)), HARDWARE), HARDWARE)


def test_a_dots_operands_are_converted_to_shared_memory():
    function = with_layouts()
    assert outline(function, "load|convert|dot").startswith("for(load convert load convert dot)")
    (dot,) = named(function, "dot")
    assert [str(value.type) for value in dot.operands] == ["shared<fp16[64, 64]>"] * 2 + ["fp32[64, 64]"]


def test_a_layout_and_a_type_must_name_one_memory():
    conversion = named(function := with_layouts(), "convert")[0]
    conversion.result.type = placed(conversion.result.type)
    del conversion.attrs["space"]
    with pytest.raises(InvalidIR, match="a layout for shared, but a type in registers"):
        verify(function)


def test_a_tile_is_lowered_to_each_threads_registers():
    copy = "%x = tile %a, %zero\n%to = pointers %b, %zero\nstore %to, %all, %x"
    lanes = Lowering(
        assign_layouts(replace(simplify(on_squares(copy)), stage=Stage.SCHEDULED), HARDWARE), HARDWARE
    ).run()
    (load,) = named(lanes, "global.load")
    assert (str(load.result.type), load.pointer.shape) == ("fp16[32]", (4,))


SHARED = """
    kernel k(%at: int32[1], %value: fp32[1], %live: int1[1], %n: int32) {stage='lanes'}:
      for %n
        region(%i: int32):
          shared.store %at, %value, %live, offsets=(0,), writes=(#buffer,)
          %read: fp32[1] = shared.load %at, offsets=(0,), reads=(#buffer,)
    #buffer = compiler.ir.lanes.Buffer(size=1024, offset=0, sharing='program')
"""


@pytest.mark.parametrize("sharing, barrier", [("program", "barrier "), ("subgroup", "subgroup_barrier "), ("none", "")])
def test_a_barrier_goes_after_a_write_and_before_the_next(sharing, barrier):
    function = place_barriers(verified(edited(SHARED, ("program", sharing))))
    assert outline(function, ".*") == f"for({barrier}shared.store {barrier}shared.load)"


def test_a_packed_program_runs_only_if_the_grid_has_it():
    code = LaneProgram(place_barriers(verified(SHARED)), Team(32, 1), 1024)
    packed = pack_programs(code, 32, 128)
    assert outline(packed.function, ".*barrier") == "if(for(subgroup_barrier subgroup_barrier))"
    assert packed.shared_bytes == 1024 * packed.team.subgroups
