"""The scheduler's passes on a few lines of IR, for hardware that is no vendor's, and the types of what is in flight."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.on_text import ATTENTION, PRODUCT, computed, edited, named, on_squares, outline, verified
from tilewright.compiler.ir import InvalidIR, Op, Stage, to_text
from tilewright.compiler.ir.planned import CONSUMERS
from tilewright.compiler.lane_program import LaneProgram
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.parser import parse
from tilewright.compiler.passes.dead_code import remove_dead_code
from tilewright.compiler.passes.loads.hoisting import move_loads
from tilewright.compiler.passes.program_order import ProgramOrder
from tilewright.compiler.passes.simplify import simplify
from tilewright.compiler.schedule.async_copies import shape_async_copies, split_async_copies_by_sign
from tilewright.compiler.schedule.counted_loops import count_while_loops
from tilewright.compiler.schedule.expand import Guard, Schedule, Step, expand
from tilewright.compiler.schedule.fetches import find_fetches
from tilewright.compiler.schedule.lifting import lift_counters, lift_loads
from tilewright.compiler.schedule.overlap import overlap_dots
from tilewright.compiler.schedule.packing import pack_programs
from tilewright.compiler.schedule.partition import Partitioning, specialise_warps
from tilewright.compiler.schedule.pipelining import software_pipeline
from tilewright.compiler.schedule.slot_order import take_out_late_operands
from tilewright.compiler.schedule.waits import place_waits

TEAM = Team(32, 4)


class Imagined(Hardware):
    """It has asynchronous copies, producers, and dots that run asynchronously."""

    narrowest_async_copy, most_registers = 4, 255

    def is_fed_by_producers(self, op):
        return op.name == "dot"

    runs_asynchronously = is_fed_by_producers


HARDWARE = Imagined(TEAM)


def scheduled(body, *changes):
    function = replace(simplify(on_squares(body, *changes)), stage=Stage.SCHEDULED)
    for dot in named(function, "dot"):
        dot.attrs["mma"] = None
    return replace(function, disabled=frozenset({"persistent-programs", "ring-trimming"}))


def specialised(function, hardware=HARDWARE, subgroups=(4, 1), stages=3):
    fetches = find_fetches(function, hardware, with_auxiliary_loads=False)
    depths = {fetch.ring: stages if fetch.in_loop else 1 for fetch in fetches}
    plan = Partitioning(subgroups, fetches, depths, ProgramOrder(function), {})
    return simplify(specialise_warps(function, hardware, plan))


CHAIN = """
    kernel k(%x: pointer<int32>, %out: pointer<int32>, %live: int1, %n: int32) {stage='scheduled'}:
      %sum = for %n, %n
        region(%i: int32, %total: int32):
          %at = offset %x, %i
          %value = load %at, %live, %n
          %square = mul %value, %value
          %more = add %total, %square
          yield %more
      store %out, %live, %sum
"""


def chain_expanded(steps, **settings):
    function = verified(CHAIN)
    (loop,) = named(function, "for")
    return remove_dead_code(expand(function, [Schedule(loop, steps(loop.body.ops), **settings)]))


def test_any_number_of_leads_is_expanded():
    function = chain_expanded(lambda ops: [Step(3, ops[:2], Guard.MASK), Step(1, ops[2:3]), Step(0, ops[3:])])
    assert outline(function, "load|mul") == "load load load mul for(load mul)"
    (loop,) = named(function, "for")
    total, second, square, third = loop.body.args[1:]
    # Each trip squares the load of two trips before, and adds the square of the one before.
    assert loop.body.yields[1] is third and loop.body.yields[2].op.left is second
    assert loop.body.yields[0].op.operands == [total, square] and loop.body.yields[3].made_by("load")


def test_a_peeled_schedule_has_an_epilogue_and_no_masks():
    function = chain_expanded(lambda ops: [Step(1, ops[:2]), Step(0, ops[2:])], is_peeled=True)
    assert outline(function, "load|mul|and") == "if(load for(load mul) mul)"


def test_an_unrolled_schedule_skips_the_iterations_past_the_end():
    def steps(ops):
        return [Step(1, ops[:2], Guard.MASK), Step(0, ops[2:], Guard.BRANCH, [ops[3].left])]

    assert outline(chain_expanded(steps, unroll=2), "load") == "load load for(load load)"
    assert len(named(chain_expanded(steps, unroll=2), "if")) == 1


def test_a_use_may_not_lead_what_it_uses():
    with pytest.raises(InvalidIR, match="before a step has made it"):
        chain_expanded(lambda ops: [Step(0, ops[:2]), Step(1, ops[2:])])


def test_an_invariant_load_leaves_its_loop():
    function = verified(edited(CHAIN, ("load %at", "load %x")))
    assert outline(move_loads(function, TEAM), "load|mul") == "load for(mul)"


def test_a_lifted_load_is_masked_by_every_condition_above_it():
    function = verified("""
        kernel k(%x: pointer<int32>, %live: int1, %outer: int1, %inner: int1, %n: int32):
          if %outer
            region():
              if %inner
                region():
                  yield
                region():
                  %value = load %x, %live, %n
                  store %x, %live, %value
                  yield
              yield
            region():
              yield
    """)
    lifted = lift_loads(function, named(function, "load"))
    assert outline(lifted, "load|store") == "load if(if( | store))"
    _, live, outer, inner, _ = lifted.body.args
    own, reached = named(lifted, "load")[0].mask.op.operands
    assert own is live and reached.op.left is outer and reached.op.right.made_by("xor").left is inner


COUNTING = """
    kernel k(%out: pointer<int32>, %start: int32, %n: int32):
      %step: int32 = constant value=64
      %live: int1 = constant value=True
      %last, %hash = while %start, %step
        region(%k: int32, %unread: int32):
          %goes_on = lt %k, %n
          yield %goes_on
        region(%at: int32, %seen: int32):
          %next = add %at, %step
          %mixed = xor %seen, %at
          yield %next, %mixed
      %both = sub %last, %hash
      store %out, %live, %both
"""
DOWNWARD = ("lt %k, %n", "le %n, %k"), ("add %at", "sub %at")


@pytest.mark.parametrize("start, n", [(3, 200), (3, 195), (195, 3), (7, 7), (2**31 - 200, 2**31 - 9)])
@pytest.mark.parametrize("changes", [(), DOWNWARD], ids=["up to", "down to and including"])
def test_a_while_loop_that_counts_becomes_a_for(changes, start, n):
    function = count_while_loops(verified(edited(COUNTING, *changes)))
    assert outline(function, "xor") == "for(xor)"
    visited, step = (range(start, n - 1, -64), -64) if changes else (range(start, n, 64), 64)
    expected = start + step * len(visited) - np.bitwise_xor.reduce([64, *visited])
    assert computed(function, np.zeros(1, "i4"), start, n) == [expected]


@pytest.mark.parametrize(
    "change",
    [("value=64", "value=48"), ("add %at, %step", "add %at, %seen"), ("add %at", "sub %at")],
    ids=["it may wrap and then end", "its step varies", "it goes away from its bound"],
)
def test_a_while_loop_is_not_counted(change):
    assert count_while_loops(function := verified(edited(COUNTING, change))) is function


CURSOR = """
    kernel k(%x: pointer<int32>, %live: int1, %n: int32):
      %zero: int32 = constant value=0
      %two: int32 = constant value=2
      %end = for %n, %zero
        region(%i: int32, %at: int32):
          %wanted = ne %i, %two
          %next = if %wanted
            region():
              %place = offset %x, %at
              %value = load %place, %live, %zero
              %product = mul %value, %i
              store %place, %live, %product
              %moved = add %at, %two
              yield %moved
            region():
              yield %at
          yield %next
"""


def test_a_counter_leaves_its_branch():
    function = remove_dead_code(lift_counters(verified(CURSOR)))
    assert outline(function, "add|select|load|store") == "for(add select if(load store))"
    assert computed(function, np.full(7, 10, "i4"), True, 5) == [0, 10, 10, 10, 30, 10, 40]


def test_a_counter_that_moves_by_what_its_branch_loads_stays():
    assert lift_counters(function := verified(edited(CURSOR, ("add %at, %two", "add %at, %value")))) is function


ROTATED_ROWS = """
    kernel k(%x: pointer<int32>, %skipped: int32) {stage='lanes'}:
      %one: int32 = constant value=1
      %width: int32 = constant value=8
      %live: int1[1] = constant value=True
      %none: int32[1] = constant value=0
      %program = program_id axis=0
      %lane = thread_id
      %start = mul %program, %width
      %index = add %start, %lane
      %at = offset %x, %index
      %pointers = take %at, indices=(0,)
      %wanted = ne %program, %skipped
      if %wanted
        region():
          %value = global.load %pointers, %live, %none
          %neighbour = add %lane, %one
          %rotated = shuffle %value, %neighbour
          global.store %pointers, %live, %rotated
        region():
          yield
"""


def four_to_a_subgroup(*changes):
    return pack_programs(LaneProgram(verified(edited(ROTATED_ROWS, *changes)), Team(8, 1), 0), 32, 128)


def test_programs_that_share_a_subgroup_branch_by_masks():
    code, rows = four_to_a_subgroup(), np.arange(48, dtype="i4").reshape(6, 8)
    assert outline(code.function, "global.*|shuffle") == "global.load shuffle global.store"
    expected = np.roll(rows, -1, 1)
    expected[2] = rows[2]
    assert computed(code, rows, 2, len(rows), 32) == expected.tolist()


def test_a_branch_that_all_packed_programs_take_alike_stays():
    code = four_to_a_subgroup(("ne %program", "ne %one"))
    assert outline(code.function, "global.*") == "if(global.load global.store)"


def test_programs_with_a_loop_cannot_share_a_subgroup():
    looping = ("if %wanted\n        region()", "for %program\n        region(%i: int32)")
    assert four_to_a_subgroup(looping, ("        region():\n          yield\n", "")) is None


def test_operands_go_through_a_ring():
    function = software_pipeline(scheduled(PRODUCT), HARDWARE, 3)
    fill = "ring.acquire ring.async_copy ring.async_copy"
    expected = f"{fill} ring.commit {fill} ring.commit for(ring.wait {fill} dot ring.commit) ring.drain"
    assert outline(function, r"dot|ring\.[^n].*") == expected


def test_without_asynchronous_copies_operands_wait_in_registers():
    assert (
        outline(software_pipeline(scheduled(PRODUCT), Hardware(TEAM), 2), "load|dot") == "load load for(load load dot)"
    )


def test_a_copy_with_too_many_vectors_becomes_a_loop():
    function = software_pipeline(scheduled(PRODUCT), HARDWARE, 2)
    assert "ring.part" not in to_text(shape_async_copies(function, 32, 4))
    assert outline(shape_async_copies(function, 8, 4), "ring.part").startswith("for(ring.part) for(ring.part)")


def test_a_wrapped_copy_is_wide_where_its_index_is_not_negative():
    wrapped = "%first = mul %n, %size\n  %shift = broadcast %first, shape=(64, 64)\n  %moved = add %shift, %columns\n"
    wrapped += "  %wrapped = rem %moved, %pitch\n  %offsets = add %starts, %wrapped"
    function = software_pipeline(scheduled(PRODUCT, ("%offsets = add %starts, %columns", wrapped)), HARDWARE, 2)
    split_async_copies_by_sign(function)
    assert outline(function, "ring.async_copy").startswith("if(ring.async_copy | ring.async_copy)")
    assert [copy.attrs.get("rare") for copy in named(function, "ring.async_copy")[:2]] == [None, True]


def test_producers_keep_only_the_fetches():
    found = outline(specialised(scheduled(PRODUCT)), r"dot|store|ring\.[^n].*")
    producer = "for(ring.acquire ring.async_copy ring.async_copy ring.commit)"
    assert found == f"partitions(for(ring.wait dot ring.release) store | {producer})"


def test_there_may_be_any_number_of_partitions():
    class WithHelpers(Imagined):
        def partition_of(self, op):
            return {"print": 2, "assert": 3}.get(op.name, CONSUMERS)

    extra = "    print %n, prefix='n', hex=False\n    %some = lt %zero, %n\n    assert %some, message='empty'\n"
    function = specialised(scheduled(PRODUCT + extra), WithHelpers(TEAM), (4, 1, 1, 1))
    assert (
        outline(function, "store|print|assert|ring.commit") == "partitions(store | for(ring.commit) | print | assert)"
    )


def consumers(function, names):
    return outline(function, names).removeprefix("partitions(").removesuffix(")")


def test_the_last_dot_moves_behind_the_next_first_one():
    function = simplify(overlap_dots(specialised(scheduled(ATTENTION)), HARDWARE, 200))
    assert consumers(function, "dot|exp2") == "if(dot exp2 for(dot dot exp2) dot)"


def test_what_is_computed_from_the_last_dot_moves_with_it_and_comes_after_the_other_work():
    function = scheduled(ATTENTION, ("yield %more", "%norm = abs %more\n      yield %norm"))
    found = consumers(simplify(overlap_dots(specialised(function), HARDWARE, 200)), "dot|exp2|abs")
    assert found == "if(dot exp2 for(dot dot exp2 abs) dot abs)"


def test_the_total_is_rescaled_under_the_next_first_dot():
    function = scheduled(
        ATTENTION,
        ("%more = dot %rounded, %values, %total", "%norm = abs %total\n      %more = dot %rounded, %values, %norm"),
    )
    found = consumers(simplify(overlap_dots(specialised(function), HARDWARE, 200)), "dot|exp2|abs")
    assert found == "if(dot exp2 for(dot abs dot exp2) abs dot)"


def test_keys_that_are_the_values_are_held_through_the_next_iteration():
    function = scheduled(ATTENTION, ("%rounded, %values", "%rounded, %keys"))
    found = consumers(simplify(overlap_dots(specialised(function), HARDWARE, 200)), "dot|ring.(wait|held|release)")
    late = "ring.held dot ring.release"
    assert found == f"ring.wait if(ring.wait dot for(ring.wait dot {late}) {late}) ring.release"


@pytest.mark.parametrize(
    "change, room",
    [
        (("exp2", "abs"), 64),
        (("%keys, %zeros", "%keys, %total"), 200),
        (("yield %more", "print %more, prefix='more', hex=False\n      yield %more"), 200),
    ],
    ids=["too few registers", "the first dot reads the total", "the last dot's result is printed"],
)
def test_a_loop_is_not_rotated(change, room):
    function = specialised(scheduled(ATTENTION, change))
    assert overlap_dots(function, HARDWARE, room) is function


def test_a_dot_that_only_accumulates_runs_into_the_next_iteration():
    place_waits(function := specialised(scheduled(PRODUCT)), HARDWARE)
    found = consumers(function, "dot.*|ring.release|store")
    assert found == "if(for(dot dot.wait if(ring.release)) dot.wait ring.release) store"
    assert str(named(function, "for")[0].result.type) == "future<fp32[64, 64]>"


def test_a_slot_is_released_only_after_its_dot_has_ended():
    place_waits(function := specialised(scheduled(ATTENTION)), HARDWARE)
    step = "dot dot.wait ring.release"
    assert consumers(function, "dot.*|ring.release|exp2") == f"for({step} exp2 {step}) ring.release"


def with_one_ring(function):
    """As if two blocks that shared a ring had been folded into the consumers' loop."""
    first, *others = (op for op in named(function, "for")[0].body.ops if "ring" in op.attrs)
    for op in others:
        op.operands, op.attrs["ring"] = first.operands, first.attrs["ring"]
    return function


def test_a_loop_that_takes_one_ring_twice_is_not_rotated():
    function = with_one_ring(specialised(scheduled(ATTENTION)))
    assert overlap_dots(function, HARDWARE, 200) is function
    assert "share a ring" in function.remarks[-1].text


def in_two_steps(ending):
    """A loop through a ring, as it is once its two iterations have been folded into the code around it."""
    function = simplify(software_pipeline(scheduled(PRODUCT), HARDWARE, 2))
    (loop,), (wait,), (dot,) = (named(function, name) for name in ("for", "ring.wait", "dot"))
    dot.operands[2] = loop.operands[1]
    after = Op(ending, wait.operands, {"ring": wait.attrs["ring"]})
    function.body.ops[function.body.ops.index(loop) :] = [wait, dot, after]
    return function


@pytest.mark.parametrize("ending", ["ring.wait", "ring.drain"])
def test_a_dot_ends_before_its_own_partition_reopens_its_slot(ending):
    place_waits(function := in_two_steps(ending), HARDWARE)
    assert outline(function, "dot.*|ring.wait|ring.drain") == f"ring.wait dot dot.wait {ending}"


@pytest.mark.parametrize("ending", ["ring.wait", "ring.drain"])
def test_a_dot_that_comes_after_its_slot_is_reopened_reads_a_copy(ending):
    ops = (function := in_two_steps(ending)).body.ops
    ops[-2:] = ops[:-3:-1]
    take_out_late_operands(function)
    assert outline(function, "dot|bitcast|ring.wait|ring.drain") == f"ring.wait bitcast bitcast {ending} dot"


IN_FLIGHT = """
    kernel k(%a: fp16[64, 64], %c: fp32[64, 64], %p: pointer<fp16>[64, 64], %all: int1[64, 64]) {stage='scheduled'}:
      %ring = ring.new ring=#ring
      %slot: future<shared<fp16[64, 64]>> = ring.acquire %ring, ring=#ring
      ring.async_copy %p, %all, %a, %slot
      ring.commit %ring, ring=#ring
      %b: shared<fp16[64, 64]> = ring.wait %ring, ring=#ring, pending=0, space='shared'
      %first: future<fp32[64, 64]> = dot %a, %b, %c, precision='ieee', mma=None, asynchronous=True
      %second = dot %a, %a, %c, precision='ieee', mma=None, asynchronous=True
      %done: fp32[64, 64] = dot.wait %first, passes_through=1, pending=1
      %used = exp2 %done
    #ring = compiler.ir.planned.Ring(types=(fp16[64, 64],), layouts=(None,), stages=2)
"""


def test_places_print_and_parse():
    text = to_text(verified(IN_FLIGHT))
    assert to_text(parse(text)) == text and "future<shared<fp16[64, 64]>> = ring.acquire" in text


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("exp2 %done", "exp2 %first", "before its wait"),
        ("exp2 %done", "dot %a, %a, %second, precision='ieee', mma=None", "uses `c` before its wait"),
        ("dot %a, %b", "dot %a, %slot", "uses `b` before its wait"),
        ("dot.wait %first", "dot.wait %second", "leaves running the dot"),
        ("pending=1", "pending=1, running=True", r"gives \(future"),
        ("exp2 %done", "cast %b, to=fp32", "takes `source` in registers, not in shared"),
        ("%used = exp2 %done", "ring.async_copy %p, %all, %a, %b", r"takes `tile` in future<shared>, not in shared"),
    ],
)
def test_a_tile_in_the_wrong_place_is_a_type_error(old, new, message):
    with pytest.raises(InvalidIR, match=message):
        verified(edited(IN_FLIGHT, (old, new)))
