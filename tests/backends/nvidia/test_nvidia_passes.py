"""Each of NVIDIA's own passes on a few lines of IR."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.on_text import ATTENTION, PRODUCT, computed, edited, named, on_squares, outline, verified
from tilewright.backends.nvidia import ops  # noqa: F401 (importing ops defines them)
from tilewright.backends.nvidia.codegen.fences import merge_copy_arrivals, merge_proxy_fences
from tilewright.backends.nvidia.copies.auxiliary import add_auxiliary_warps
from tilewright.backends.nvidia.copies.clusters import paired_producer
from tilewright.backends.nvidia.copies.direct import copy_directly
from tilewright.backends.nvidia.copies.misaligned import widen_misaligned_copies
from tilewright.backends.nvidia.copies.tma import use_tma_for_loads, use_tma_for_stores
from tilewright.backends.nvidia.grid.assembly import with_assembly_respected
from tilewright.backends.nvidia.grid.dependent_launch import overlap_launches
from tilewright.backends.nvidia.grid.halves import halve_programs
from tilewright.backends.nvidia.grid.split_sums import find_long_sum, split_sums
from tilewright.backends.nvidia.matrix import half_sums
from tilewright.backends.nvidia.matrix.atoms import NvidiaHardware
from tilewright.backends.nvidia.matrix.dequantisation import unpack_by_bit_tricks
from tilewright.backends.nvidia.matrix.nibbles import unpack_whole_bytes
from tilewright.backends.nvidia.matrix.operand_swap import swap_operands
from tilewright.backends.nvidia.matrix.register_pairs import pair_as_used
from tilewright.backends.nvidia.matrix.scalar_scales import load_scalars_as_tiles
from tilewright.backends.nvidia.matrix.scale_folding import fold_scales
from tilewright.backends.nvidia.matrix.waves import split_into_waves
from tilewright.backends.nvidia.schedule.accumulators import PARTITION_RULES, free_tensor_memory, place_accumulators
from tilewright.backends.nvidia.schedule.hand_overs import hand_over_operands, hand_over_stages
from tilewright.backends.nvidia.schedule.held_operands import hold_in_registers, renew_held_operands
from tilewright.backends.nvidia.schedule.lone_dots import start_dots_first
from tilewright.backends.nvidia.schedule.ping_pong import (
    drop_ping_pong_around_barriers,
    pass_turns_late,
    play_ping_pong,
)
from tilewright.backends.nvidia.targets import TARGETS
from tilewright.compiler import gpu
from tilewright.compiler.evaluate.simulator import Simulator
from tilewright.compiler.ir import InvalidIR, Stage, verify
from tilewright.compiler.ir.planned import has_room
from tilewright.compiler.lane_program import LaneProgram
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
    plan = Partitioning(subgroups, fetches, stages, ProgramOrder(function, in_step), PARTITION_RULES)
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


def test_a_kernel_that_is_short_of_registers_waits_but_does_not_branch_to_release():
    function = lanes("%x = global.load %p, %live, %at", "global.store %p, %live, %x")
    overlap_launches(function, is_crowded=lambda: True)
    assert outline(function, r"nv.*|global.*") == "nv.grid_wait global.load global.store"


@pytest.mark.parametrize("inside, stays", [("subgroup_barrier", True), ("barrier", False)])
def test_a_barrier_within_a_turn_ends_the_ping_pong(inside, stays):
    function = lanes(
        "for %at", "  region(%i: int32):", "    nv.ping_pong_wait", f"    {inside}", "    nv.ping_pong_pass"
    )
    drop_ping_pong_around_barriers(function)
    assert bool(named(function, "nv.ping_pong_wait")) is stays


@pytest.mark.parametrize(
    "between, expected",
    [
        ("subgroup_barrier", "for(shuffle_xor shuffle_xor nv.ping_pong_pass exp2 shuffle_xor)"),
        ("barrier", "for(shuffle_xor nv.ping_pong_pass shuffle_xor exp2 shuffle_xor)"),
    ],
)
def test_a_turn_lasts_until_the_maxima_are_known_but_not_through_a_barrier(between, expected):
    function = lanes(
        "%words: int32[2] = constant value=1",
        "%scores: fp32[64] = constant value=1.0",
        "for %at, rotated=True, takes_turns=True",
        "  region(%i: int32):",
        "    nv.ping_pong_pass",
        "    %near = shuffle_xor %words, mask=1",
        f"    {between}",
        "    %far = shuffle_xor %near, mask=2",
        "    %weights = exp2 %scores",
        "    %sum = shuffle_xor %far, mask=1",
    )
    pass_turns_late(function, HOPPER.chip)
    assert outline(function, "shuffle_xor|nv.ping.*|exp2") == expected


SCALED = """
    %live: int1 = constant value=True
    %nothing: fp32 = constant value=0.0
    %sum = for %n, %zeros
      region(%i: int32, %total: fp32[64, 64]):
        %left = tile %a, %i
        %right = tile %b, %i
        %at = offset %c, %i
        %scale = load %at, %live, %nothing
        %part = dot %left, %right, %zeros, precision='ieee'
        %scales = broadcast %scale, shape=(64, 64)
        %scaled = mul %part, %scales
        %more = add %total, %scaled
        yield %more
    %out = pointers %c, %zero
    store %out, %all, %sum
"""


def printing(name):
    return "yield %more", f"print {name}, prefix='', hex=False\n      yield %more"


def scaled(*changes, hardware=HOPPER):
    return gpu.choose_atoms(prepared(SCALED, *changes), hardware)


def with_one_producer(function, stages=4, with_auxiliary_loads=False):
    function.disabled = frozenset({"persistent-programs"})
    fetches = find_fetches(function, HOPPER, with_auxiliary_loads)
    plan = Partitioning(
        (4, 1), fetches, {fetch.ring: stages for fetch in fetches}, ProgramOrder(function), PARTITION_RULES
    )
    return simplify(specialise_warps(function, HOPPER, plan))


def test_two_iterations_start_their_dots_before_either_loads_its_scale():
    function = start_dots_first(with_one_producer(scaled()), TEAM, 232, 1)
    head, tail = "ring.wait dot", "load ring.release"
    expected = f"partitions(for({head} {head} {tail} {tail}) if({head} {tail}))"
    assert outline(function, "dot|load|ring.wait|ring.release") == expected


@pytest.mark.parametrize("stages, registers", [(3, 232), (4, 96)], ids=["too few slots", "too few registers"])
def test_a_dot_that_cannot_be_paired_still_starts_before_the_load(stages, registers):
    function = with_one_producer(scaled(), stages)
    assert outline(function, "dot|load") == "partitions(for(load dot))"
    assert outline(start_dots_first(function, TEAM, registers, 1), "dot|load") == "partitions(for(dot load))"


def test_a_loop_that_writes_keeps_its_order():
    assert start_dots_first(function := with_one_producer(scaled(printing("%i"))), TEAM, 232, 1) is function


def test_a_scalar_scale_is_loaded_as_a_tile():
    verify(function := load_scalars_as_tiles(scaled()))
    assert [load.result.shape for load in named(function, "load")] == [(64, 64), (64, 64), (1,)]
    assert named(function, "mul")[-1].right.op.source.op.source is named(function, "load")[-1].result


def test_a_scale_stays_a_scalar_if_it_has_another_use_or_no_wgmma_to_hold_up():
    for function in (scaled(printing("%scale")), scaled(hardware=AMPERE)):
        assert load_scalars_as_tiles(function) is function


@pytest.mark.parametrize("resident, copies", [(1, [2, 1]), (2, [3])])
def test_scales_get_a_warp_of_their_own_unless_another_program_hides_the_producer(resident, copies):
    function = with_one_producer(load_scalars_as_tiles(scaled()), with_auxiliary_loads=True)
    add_auxiliary_warps(function, resident)
    loops = [f"for(ring.acquire {'ring.async_copy ' * count}ring.commit)" for count in copies]
    assert outline(function, "dot|ring.(acquire|async_copy|commit)") == f"partitions(for(dot) | {' | '.join(loops)})"
    assert function.body.ops[-1].attrs["subgroups"] == (4, *[1] * len(copies))
    assert named(function, "ring.async_copy")[-1].attrs["auxiliary"]


class WithStandInDots(Simulator):
    """Register n of a dot's result is `a + n`, so that each can be told from the others. Nothing waits."""

    def do_nv_wgmma(self, op, a, b, c):
        return (a + np.arange(len(c))[:, None]).astype("f4")

    def do_nv_wgmma_wait(self, op, *operands):
        return operands[: op.attrs.get("passes_through", 0)]

    do_nv_wgmma_fence = do_nv_wgmma_commit = do_nv_mbarrier_arrive = do_nv_wgmma_wait

    def do_nv_vote(self, op, flag):
        return flag.any(-1, keepdims=True)


def in_a_warp(function, *arguments):
    return computed(LaneProgram(function, Team(32, 1), 1024), *arguments, simulator=WithStandInDots)


WGMMA = "a_high=0, b_high=0, transposed=(False, False), atom=#atom, accumulate=False"
SUM_OF_DOTS = f"""
    kernel k(%out: pointer<fp32>, %n: int32, %a: int32, %b: int32, %sa: fp32, %sb: fp32) {{stage='lanes'}}:
      %live: int1 = constant value=True
      %none: fp32[16] = constant value=0.0
      %zeros: fp32[32] = constant value=0.0
      %sum = for %n, %zeros
        region(%i: int32, %total: fp32[32]):
          nv.wgmma_fence passes_through=0
          %upper = nv.wgmma %a, %b, %none, {WGMMA}
          %lower = nv.wgmma %b, %b, %none, {WGMMA}
          nv.wgmma_commit
          %running = take %upper, %lower, indices={tuple(n // 2 + n % 2 * 16 for n in range(32))}
          %part = nv.wgmma_wait %running, passes_through=1, pending=0
          nv.mbarrier_arrive %live, %a
          %first = broadcast %sa, shape=(32,)
          %second = broadcast %sb, shape=(32,)
          %once = mul %part, %first
          %twice = mul %once, %second
          %more = add %total, %twice
          yield %more
      %starts = broadcast %out, shape=(32,)
      %places = literal values={tuple(range(32))}, dtype=int32
      %to = offset %starts, %places
      %all: int1[32] = constant value=True
      global.store %to, %all, %sum
    #atom = compiler.layout.mma.MmaAtom(name='', op='', shape=(), dtypes=(fp16, fp16, fp32), a=None, b=None, c=None)
"""
PARTS = np.array([start + n for n in range(16) for start in (100, 200)], "f4")
MIXED = "%once = mul %part", f"%mixed = take %part, indices={tuple(range(32))[::-1]}\n          %once = mul %mixed"


def test_a_dot_is_done_in_waves_and_only_the_last_releases_the_slot():
    function = split_into_waves(verified(SUM_OF_DOTS), room=48)
    wave = "nv.wgmma_fence nv.wgmma nv.wgmma_commit nv.wgmma_wait"
    assert outline(function, "nv.*|add") == f"for({wave} add nv.renew {wave} nv.mbarrier_arrive add)"
    assert [wait.result.shape for wait in named(function, "nv.wgmma_wait")] == [(16,)] * 2
    assert in_a_warp(function, np.zeros(32, "f4"), 3, 100, 200, 2.0, 5.0) == (30 * PARTS).tolist()


@pytest.mark.parametrize(
    "room, changes",
    [(64, []), (48, [MIXED]), (48, [("nv.mbarrier_arrive %live, %a", "nv.mbarrier_expect %live, %a, size=16")])],
    ids=["all of it fits", "registers are mixed", "an effect would be repeated"],
)
def test_a_dot_stays_whole(room, changes):
    assert split_into_waves(function := verified(edited(SUM_OF_DOTS, *changes)), room) is function


@pytest.mark.parametrize("sa, sb", [(2.0, 5.0), (0.0, 3.0), (2.0**125, 2.0**-125), (2.0**-76, 2.0**-76)])
def test_scales_are_multiplied_together_unless_one_is_extreme(sa, sb):
    """The last two tell the orders apart: `part * sa` overflows in one, and `sa * sb` underflows in the other."""
    function = remove_dead_code(fold_scales(verified(SUM_OF_DOTS)))
    assert outline(function, "nv.vote|nv.wgmma_wait|mul") == "for(nv.vote nv.wgmma_wait mul if(mul) mul)"
    assert [op.result.type.numel for op in named(function, "mul")] == [1, 32, 32]
    with np.errstate(all="ignore"):
        expected = PARTS * np.float32(sa) * np.float32(sb)
    assert in_a_warp(function, np.zeros(32, "f4"), 1, 100, 200, sa, sb) == expected.tolist()


@pytest.mark.parametrize(
    "change",
    [
        ("fp16, fp16", "bf16, bf16"),
        ("%none: fp32[16] = constant value=0.0", "%none = broadcast %sa, shape=(16,)"),
        ("mul %part, %first", "mul %part, %first, exact=True"),
    ],
    ids=["operands with fp32's range", "a dot that does not start from zero", "an exact product"],
)
def test_scales_stay_apart(change):
    assert fold_scales(function := verified(edited(SUM_OF_DOTS, change))) is function


NIBBLES = """
    kernel k(%out: pointer<fp16>, %word: int32) {stage='lanes'}:
      %three: int32 = constant value=3
      %live: int1[1] = constant value=True
      %lane = thread_id
      %place = and %lane, %three
      %bits = shl %place, %three
      %spread = broadcast %bits, shape=(2,)
      %halves = literal values=(0, 4), dtype=int32
      %amounts = add %spread, %halves
      %held = take %word, indices=(0,)
      %words = take %held, indices=(0, 0)
      %shifted = shr %words, %amounts
      %digits = nv.digit %shifted, mask=15, to=fp16
      %index = add %lane, %lane
      %at = offset %out, %index
      %to = take %at, indices=(0,)
      global.store %to, %live, %digits
"""
THROUGH_SHARED = (
    "%held = take %word, indices=(0,)",
    """%address: int32[1] = constant value=0
      %given = take %word, indices=(0,)
      %true: int1 = constant value=True
      shared.store %address, %given, %true, offsets=(16,)
      %held: int32[1] = shared.load %address, offsets=(16,)""",
)


@pytest.mark.parametrize("changes, source", [((), "nv.byte"), ([THROUGH_SHARED], "shared.load")])
def test_both_nibbles_of_a_byte_are_unpacked_by_one_product(changes, source):
    function = remove_dead_code(unpack_whole_bytes(verified(edited(NIBBLES, *changes))))
    assert outline(function, "nv.*|shared.load|mul|repack") == f"{source} mul repack nv.digit"
    expected = [1024 + digit for digit in (0xC, 0x3, 0x5, 0xA, 0x1, 0xF, 0x7, 0x9)] * 8
    assert in_a_warp(function, np.zeros(64, "f2"), 0x97F1A53C - 2**32) == expected


@pytest.mark.parametrize(
    "change",
    [
        ("(0, 4)", "(4, 8)"),
        ("(0, 4)", "(4, 0)"),
        ("mask=15", "mask=31"),
        ("and %lane", "and %word"),
        ("and %lane", "or %lane"),
    ],
    ids=["two bytes", "the high nibble first", "five bits", "a place that is not known", "a byte past the word"],
)
def test_nibbles_stay_apart(change):
    assert unpack_whole_bytes(function := verified(edited(NIBBLES, change))) is function


@pytest.mark.parametrize(
    "text, volatile, disabled",
    [
        ("mov.u32 $0, %ctaid.x;", False, {"persistent-programs", "longest-first"}),
        ("mov.u32 $0, %laneid;", False, set()),
        ("ld.global.nc.u32 $0, [$1];", True, {"dependent-launch"}),
        ("ld.global.u32 $0, [$1];", False, {"dependent-launch"}),
        ("ld.global.u32 $0, [$1];", True, set()),
    ],
)
def test_assembly_switches_off_what_it_could_notice(text, volatile, disabled):
    function = verified(f"""
        kernel k(%x: pointer<int32>, %live: int1):
          %read: int32 = inline_asm %x, text={text!r}, constraints='=r,l', pack=1, types=(int32,), volatile={volatile}
          store %x, %live, %read
    """)
    assert with_assembly_respected(function).disabled == disabled
