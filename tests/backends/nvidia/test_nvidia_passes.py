"""Each of NVIDIA's own passes on a few lines of IR."""

from dataclasses import replace

import pytest

from tests.compiler.on_text import ATTENTION, PRODUCT, edited, named, on_squares, outline, verified
from tilewright.backends.nvidia import ops  # noqa: F401 (importing ops defines them)
from tilewright.backends.nvidia.codegen.fences import merge_copy_arrivals, merge_proxy_fences
from tilewright.backends.nvidia.copies.clusters import paired_producer
from tilewright.backends.nvidia.copies.direct import copy_directly
from tilewright.backends.nvidia.copies.misaligned import widen_misaligned_copies
from tilewright.backends.nvidia.copies.tma import use_tma_for_loads, use_tma_for_stores
from tilewright.backends.nvidia.grid.dependent_launch import overlap_launches
from tilewright.backends.nvidia.grid.halves import halve_programs
from tilewright.backends.nvidia.grid.split_sums import find_long_sum, split_sums
from tilewright.backends.nvidia.matrix import half_sums
from tilewright.backends.nvidia.matrix.atoms import NvidiaHardware
from tilewright.backends.nvidia.matrix.dequantisation import unpack_by_bit_tricks
from tilewright.backends.nvidia.matrix.operand_swap import swap_operands
from tilewright.backends.nvidia.matrix.register_pairs import pair_as_used
from tilewright.backends.nvidia.schedule.accumulators import SHARES, free_tensor_memory, place_accumulators
from tilewright.backends.nvidia.schedule.hand_overs import hand_over_operands, hand_over_stages
from tilewright.backends.nvidia.schedule.held_operands import hold_in_registers, renew_held_operands
from tilewright.backends.nvidia.schedule.ping_pong import drop_ping_pong_around_barriers, play_ping_pong
from tilewright.backends.nvidia.targets import TARGETS
from tilewright.compiler import gpu
from tilewright.compiler.ir import InvalidIR, Stage, verify
from tilewright.compiler.ir.planned import has_room
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.passes.assign_layouts import assign_layouts
from tilewright.compiler.passes.dead_code import remove_dead_code
from tilewright.compiler.passes.program_order import ProgramOrder
from tilewright.compiler.passes.simplify import simplify
from tilewright.compiler.schedule.fetches import find_fetches
from tilewright.compiler.schedule.overlap import overlap_dots
from tilewright.compiler.schedule.partition import Partitioning, specialise_warps

TEAM = Team(32, 4)
AMPERE, HOPPER, BLACKWELL = (NvidiaHardware(TEAM, TARGETS[name]) for name in ("sm_80", "sm_90a", "sm_100"))
ODD_PITCH = "%pitch: int32[64, 64] = constant value=64", "%pitch: int32[64, 64] = constant value=65"


def prepared(body, *changes):
    return replace(simplify(on_squares(body, *changes)), stage=Stage.PREPARED)


def specialised(body, *changes, hardware=HOPPER, in_step=1):
    function = gpu.choose_atoms(prepared(body, *changes), hardware)
    function.disabled = frozenset({"persistent-programs"} if in_step == 1 else ())
    fetches, subgroups = find_fetches(function, hardware, False), (4, 4)
    if hardware is BLACKWELL:
        place_accumulators(function)
        hand_over_operands(function, fetches, hardware)
        subgroups += (1,)
    stages = {fetch.ring: 3 for fetch in fetches} | hand_over_stages(function, 512, False)
    plan = Partitioning(subgroups, fetches, stages, ProgramOrder(function, in_step), SHARES)
    return simplify(specialise_warps(function, hardware, plan))


def test_a_converted_operand_goes_on_the_left():
    function = prepared(
        edited(PRODUCT, ("%more = dot %left, %right", "%made = abs %right\n        %more = dot %left, %made"))
    )
    (dot,) = named(swap_operands(function, HOPPER), "dot")
    assert dot.a.op.source.made_by("abs") and dot.b.op.source.made_by("load")
    assert swap_operands(plain := prepared(PRODUCT), HOPPER) is plain


def test_a_half_sum_loses_its_casts():
    _, before, _, after, _ = half_sums.__doc__.split("\n\n")
    stored = ("):\n", ", %to: pointer<fp16>[16, 16], %all: int1[16, 16]):\n")
    before, after = (verified(edited(text, stored) + "\n      store %to, %all, %d") for text in (before, after))
    assert outline(half_sums.narrow_accumulators(before, AMPERE), ".*") == outline(after, ".*") == "dot store"


@pytest.mark.parametrize("mask, expected", [(15, "nv.digit sub"), (4095, "and cast")])
def test_only_small_integers_become_floats_by_bit_tricks(mask, expected):
    function = verified(f"""
        kernel k(%words: int32[64], %to: pointer<bf16>[64], %all: int1[64]):
          %mask: int32[64] = constant value={mask}
          %digits = and %words, %mask
          %weights = cast %digits, to=bf16
          store %to, %all, %weights
    """)
    assert outline(simplify(unpack_by_bit_tricks(function, HOPPER.target)), "nv.digit|sub|and|cast") == expected


def test_halves_are_multiplied_in_the_pairs_that_are_taken():
    function = verified("""
        kernel k(%a: fp16[4], %b: fp16[4], %to: pointer<fp16>[1], %live: int1[1]) {stage='lanes'}:
          %product = mul %a, %b
          %taken = take %product, indices=(0, 2, 1, 3)
          global.store %to, %live, %taken
    """)
    assert outline(remove_dead_code(pair_as_used(function)), ".*") == "take take mul global.store"


def test_a_tall_program_is_halved():
    function = halve_programs(prepared(PRODUCT, ("64", "256")))
    (dot,) = named(function, "dot")
    assert ([value.shape for value in dot.operands], dot.attrs["b_parts"]) == ([(128, 256), (256, 128), (128, 256)], 2)
    assert halve_programs(prepared(PRODUCT)) is None


def test_a_long_sum_is_finished_by_the_clusters_first_block():
    function = prepared(PRODUCT)
    found = outline(split_sums(function, find_long_sum(function)), "dot|nv.cluster_sum|store")
    assert found == "for(dot) nv.cluster_sum if(store)"


def test_regular_tiles_go_by_tma():
    use_tma_for_loads(function := specialised(PRODUCT))
    use_tma_for_stores(function, HOPPER, 1, 2048)
    assert len(named(function, "nv.tma_load")) == 2 and len(named(function, "nv.tma_store")) == 1
    assert all(op.attrs["rare"] for op in named(function, "ring.async_copy") + named(function, "store"))


def test_rows_with_an_odd_pitch_are_shifted_together_instead():
    use_tma_for_loads(function := specialised(PRODUCT, ODD_PITCH))
    widen_misaligned_copies(function, 128)
    assert not named(function, "nv.tma_load") and list(map(has_room, named(function, "ring.async_copy"))) == [True] * 2


def test_only_a_producer_that_computes_no_tile_can_be_paired():
    use_tma_for_loads(function := specialised(PRODUCT, in_step=2))
    assert paired_producer(function) is function
    assert paired_producer(specialised(PRODUCT, in_step=2)) is None


@pytest.mark.parametrize("room, is_held", [(200, True), (96, False)])
def test_queries_wait_in_registers_if_there_is_room(room, is_held):
    hold_in_registers(function := specialised(ATTENTION), TEAM, room)
    assert named(function, "dot")[0].attrs["a_in_registers"] is is_held
    renew_held_operands(function := assign_layouts(function, HOPPER))
    assert outline(function, "nv.renew|dot") == f"partitions(for({'nv.renew ' * is_held}dot dot))"


def test_two_warpgroups_take_turns_at_a_rotated_loops_dots():
    function = overlap_dots(specialised(ATTENTION), HOPPER, 200)
    play_ping_pong(function, TEAM)
    assert not named(function, "nv.ping_pong_wait")
    play_ping_pong(function, Team(32, 8))
    assert "for(nv.ping_pong_wait dot dot nv.ping_pong_pass exp2)" in outline(function, "nv.ping.*|dot|exp2")


def test_an_accumulator_stays_in_tensor_memory_round_its_loop():
    place_accumulators(function := gpu.choose_atoms(prepared(PRODUCT), BLACKWELL))
    expected = "nv.accumulator_open for(nv.tensor_dot) nv.accumulator_close nv.accumulator_read"
    assert outline(function, r"nv\..*") == expected


def test_the_mma_warp_is_handed_the_weights_and_looks_ahead():
    function = specialised(ATTENTION, hardware=BLACKWELL)
    free_tensor_memory(function)
    found = outline(function, "exp2|ring.write|nv.tensor.*")
    assert found == "partitions(for(exp2 ring.write) nv.tensor_memory_end |  | for(nv.tensor_mma nv.tensor_mma))"
    found = outline(overlap_dots(function, BLACKWELL, 200), "nv.tensor_mma")
    assert found.endswith("if(nv.tensor_mma) for(if(nv.tensor_mma) nv.tensor_mma))")


def test_a_direct_copy_is_a_future_until_it_has_landed():
    copy_directly(function := assign_layouts(gpu.choose_atoms(prepared(PRODUCT), AMPERE), AMPERE))
    assert outline(function, r"load|nv\..*|dot") == "for(nv.load_to_shared nv.load_to_shared nv.landed dot)"
    named(function, "dot")[0].operands[0] = named(function, "nv.load_to_shared")[0].result
    with pytest.raises(InvalidIR, match="uses `a` before its wait"):
        verify(function)


def lanes(*lines):
    head = "kernel k(%live: int1, %at: int32, %p: pointer<int32>) {stage='lanes'}:\n  %true: int1 = constant value=True"
    return verified("\n  ".join([head, *lines]))


def test_a_proxy_fence_that_another_follows_goes():
    merge_proxy_fences(function := lanes("nv.proxy_fence", "nv.proxy_fence", "barrier", "nv.proxy_fence"))
    assert outline(function, "nv.*|barrier") == "nv.proxy_fence barrier nv.proxy_fence"


def test_only_the_last_arrival_before_a_commit_stays():
    arrive = "nv.cp_async_arrive %true, %at"
    merge_copy_arrivals(function := lanes(arrive, arrive, "nv.mbarrier_arrive %live, %at", arrive))
    assert outline(function, "nv.*") == "nv.cp_async_arrive nv.mbarrier_arrive nv.cp_async_arrive"


def test_a_launch_waits_after_its_set_up_and_releases_after_its_loads():
    function = lanes(
        "nv.mbarrier_init %live, %at, count=1", "%x = global.load %p, %live, %at", "global.store %p, %live, %x"
    )
    overlap_launches(function)
    assert (
        outline(function, r"nv.*|global.*")
        == "nv.mbarrier_init nv.grid_wait global.load if(nv.grid_release) global.store"
    )


@pytest.mark.parametrize("inside, stays", [("subgroup_barrier", True), ("barrier", False)])
def test_a_barrier_within_a_turn_ends_the_ping_pong(inside, stays):
    function = lanes(
        "for %at", "  region(%i: int32):", "    nv.ping_pong_wait", f"    {inside}", "    nv.ping_pong_pass"
    )
    drop_ping_pong_around_barriers(function)
    assert bool(named(function, "nv.ping_pong_wait")) is stays
