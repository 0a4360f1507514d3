"""The passes that peel loops and spare elementwise work, on a few lines of IR: what each leaves, that this computes the
right values, and the nearest cases that it must leave alone."""

import itertools
import math

import numpy as np
import pytest

from tests.compiler.on_text import PRODUCT, computed, edited, named, on_squares, outline, verified
from tilewright.compiler.ir import to_text
from tilewright.compiler.passes.elements.comparisons import minimise_comparisons
from tilewright.compiler.passes.elements.pairs import exchange_pairs
from tilewright.compiler.passes.elements.periods import compute_one_period
from tilewright.compiler.passes.loads.interleaved import merge_interleaved_loads
from tilewright.compiler.passes.loads.last_iteration import peel_last_iterations
from tilewright.compiler.passes.peeling import peel_and_unroll, peel_scheduled
from tilewright.compiler.passes.simplify import simplify


def on_rows(parameters, body, dtype="int32"):
    """A kernel that stores the 64 elements of `%result` in its first argument. `%xs` is its second, 64 times."""
    return f"""
    kernel k(%out: pointer<{dtype}> {{divisor=16}}, %x: pointer<{dtype}> {{divisor=16}}{parameters}):
      %line = arange size=64
      %all: int1[64] = constant value=True
      %zeros: {dtype}[64] = constant value=0
      %xs = broadcast %x, shape=(64,)
      {body.strip()}
      %outs = broadcast %out, shape=(64,)
      %to = offset %outs, %line
      store %to, %all, %result
    """


def rewritten(run, text):
    return simplify(run(simplify(verified(text))))


OUT, NUMBERS = np.zeros(64, "i4"), np.random.default_rng(0).integers(-99, 99, 256, "i4")
MASKED_SUM = on_rows(
    ", %n: int32, %end: int32",
    """
      %step: int32 = constant value=64
      %ends = broadcast %end, shape=(64,)
      %result = for %n, %zeros
        region(%i: int32, %total: int32[64]):
          %start = mul %i, %step
          %starts = broadcast %start, shape=(64,)
          %index = add %starts, %line
          %inside = lt %index, %ends
          %term = select %inside, %index, %zeros
          %more = add %total, %term
          yield %more
    """,
)


@pytest.mark.parametrize("n, end", [(4, 127), (4, 128), (4, 129), (2, 999), (3, -(2**31)), (-1, 64)])
def test_the_iterations_that_need_no_mask_get_a_loop_of_their_own(n, end):
    function = rewritten(peel_scheduled, MASKED_SUM)
    assert [len(named(loop, "select")) for loop in named(function, "for")] == [0, 1]
    index = np.arange(64 * n).reshape(-1, 64)
    assert computed(function, OUT, NUMBERS, n, end) == np.where(index < end, index, 0).sum(0).tolist()


def test_the_first_iteration_of_a_loop_with_a_dot_is_peeled_if_the_dot_is_under_the_test():
    branch = """%is_first = eq %i, %zero
        %more = if %is_first
          region():
            %started = dot %left, %right, %zeros, precision='ieee'
            yield %started
          region():
            %added = dot %left, %right, %total, precision='ieee'
            yield %added"""
    function = simplify(on_squares(edited(PRODUCT, ("%more = dot %left, %right, %total, precision='ieee'", branch))))
    assert outline(simplify(peel_and_unroll(function)), "dot") == "if(dot for(dot))"


def test_a_test_beside_a_dot_stays_in_its_loop():
    restart = """%is_first = eq %i, %zero
        %firsts = broadcast %is_first, shape=(64, 64)
        %kept = select %firsts, %zeros, %total
        %more = dot %left, %right, %kept"""
    function = simplify(on_squares(edited(PRODUCT, ("%more = dot %left, %right, %total", restart))))
    assert peel_and_unroll(function) is function and peel_scheduled(function) is function


RAGGED_ROW = on_rows(
    ", %n: int32, %end: int32, %other_end: int32",
    """
      %zero: int32 = constant value=0
      %step: int32 = constant value=64
      %ends = broadcast %end, shape=(64,)
      %result = for %n, %zeros
        region(%i: int32, %total: int32[64]):
          %moved = mul %i, %step
          %start = bounded %moved, %zero, %end
          %starts = broadcast %start, shape=(64,)
          %index = add %starts, %line
          %inside = lt %index, %ends
          %at = offset %xs, %index
          %term = load %at, %inside, %zeros
          %more = add %total, %term
          yield %more
    """,
)


@pytest.mark.parametrize("end", [0, 3, 128, 129, 255])
def test_only_the_last_iteration_keeps_its_mask(end):
    function = rewritten(peel_last_iterations, RAGGED_ROW)
    assert outline(function, "load") == "if(for(load) load)"
    assert [load.mask.constant for load in named(function, "load")] == [True, None]
    expected = np.where(np.arange(256) < end, NUMBERS, 0).reshape(4, 64).sum(0)
    assert computed(function, OUT, NUMBERS[:end], math.ceil(end / 64), end, 0) == expected.tolist()


AT_LEAST_OR_NAN = on_rows(
    ", %y: pointer<fp32>, %c: fp32",
    """
      %ys = broadcast %y, shape=(64,)
      %cs = broadcast %c, shape=(64,)
      %a.at = offset %xs, %line
      %b.at = offset %ys, %line
      %a = load %a.at, %all, %zeros
      %b = load %b.at, %all, %zeros
      %above = lt %b, %a
      %equal = eq %a, %b
      %a.nan = ne %a, %a
      %b.nan = ne %b, %b
      %both = and %a.nan, %b.nan
      %first = or %above, %both
      %second = or %equal, %a.nan
      %either = or %first, %second
      %result = cast %either, to=fp32
    """,
    "fp32",
)


def test_four_comparisons_of_two_floats_become_two():
    function = rewritten(minimise_comparisons, AT_LEAST_OR_NAN)
    assert len(outline(function, "lt|le|eq|ne").split()) == 2
    numbers = [-math.inf, -1.0, -0.0, 0.0, 1e-45, 1.0, math.inf, math.nan]
    a, b = np.array(list(itertools.product(numbers, numbers)), "f4").T
    assert computed(function, np.zeros(64, "f4"), a, b, 0.0) == ((a >= b) | np.isnan(a)).tolist()


SECOND_OF_EACH_PAIR = on_rows(
    "",
    """
      %at = offset %xs, %line
      %row = load %at, %all, %zeros
      %pairs = reshape %row, shape=(8, 2, 4)
      %places = arange size=2
      %upright = reshape %places, shape=(1, 2, 1)
      %factors = broadcast %upright, shape=(8, 2, 4)
      %terms = mul %pairs, %factors
      %sums = reduce %terms, axis=1
        region(%left: int32, %right: int32):
          %sum = add %left, %right
          yield %sum
      %kept = reshape %sums, shape=(8, 1, 4)
      %picked = broadcast %kept, shape=(8, 2, 4)
      %result = reshape %picked, shape=(64,)
    """,
)


def test_a_sum_that_picks_one_of_a_pair_becomes_an_exchange():
    function = rewritten(exchange_pairs, SECOND_OF_EACH_PAIR)
    assert outline(function, "mul|add|butterfly|select") == "butterfly select"
    assert computed(function, OUT, NUMBERS) == NUMBERS[np.arange(64) | 4].tolist()


TWELVE_SUMS = "".join(f"      %sum{n + 1} = add %sum{n}, %sum0\n" for n in range(12))
PERIODIC = on_rows(
    ", %start: int32 {divisor=64, non_negative=True, largest=4096}",
    f"""
      %starts = broadcast %start, shape=(64,)
      %index = add %starts, %line
      %period: int32[64] = constant value=8
      %place = rem %index, %period
      %at = offset %xs, %place
      %sum0 = load %at, %all, %zeros
{TWELVE_SUMS}
      %ramp = cast %line, to=fp32
      %result = sub %sum12, %ramp
    """,
    "fp32",
)


def test_one_period_is_loaded_and_computed():
    function = rewritten(compute_one_period, PERIODIC)
    assert {op.result.shape for name in ("load", "add") for op in named(function, name)} == {(8,)}
    expected = 13 * np.tile(NUMBERS[:8], 8) - np.arange(64)
    assert computed(function, np.zeros(64, "f4"), NUMBERS[:8].astype("f4"), 192) == expected.tolist()


FIELDS = on_rows(
    ", %n: int32",
    """
      %ones: int32[64] = constant value=1
      %pitch: int32[64] = constant value=2
      %ends = broadcast %n, shape=(64,)
      %inside = lt %line, %ends
      %starts = mul %line, %pitch
      %even.at = offset %xs, %starts
      %odd.at = offset %even.at, %ones
      %odd = load %odd.at, %inside, %zeros
      %even = load %even.at, %inside, %zeros
      %result = sub %even, %odd
    """,
)


def test_the_fields_of_a_record_are_loaded_together():
    function = rewritten(merge_interleaved_loads, FIELDS)
    assert outline(function, "load|split") == "load split"
    assert computed(function, OUT, NUMBERS[:100], 50) == [*(NUMBERS[:100:2] - NUMBERS[1:100:2]), *[0] * 14]


FLOAT_FACTORS = "%upright = reshape %places", "%floats = cast %places, to=fp32\n      %upright = reshape %floats"
DOUBLED_FACTORS = "%places = arange size=2", "%ramp = arange size=2\n      %places = add %ramp, %ramp"
STORE_BETWEEN = "%even = load", "store %even.at, %inside, %ones\n      %even = load"
# A pass, the text that it rewrites above, and edits after which it must change nothing.
LEFT_ALONE = {
    "a mask that holds only late": (peel_scheduled, MASKED_SUM, ("lt %index, %ends", "lt %ends, %index")),
    "a mask that does not move evenly": (peel_scheduled, MASKED_SUM, ("mul %i, %step", "mul %i, %i")),
    "tiles that overlap": (peel_last_iterations, RAGGED_ROW, ("value=64", "value=32")),
    "a mask with another end": (peel_last_iterations, RAGGED_ROW, ("broadcast %end", "broadcast %other_end")),
    "a third float": (minimise_comparisons, AT_LEAST_OR_NAN, ("ne %b, %b", "ne %cs, %cs")),
    "floats, which may be infinite": (exchange_pairs, SECOND_OF_EACH_PAIR, ("int32", "fp32"), FLOAT_FACTORS),
    "a factor of two": (exchange_pairs, SECOND_OF_EACH_PAIR, DOUBLED_FACTORS),
    "a maximum": (exchange_pairs, SECOND_OF_EACH_PAIR, ("add %left", "max %left")),
    "an index that may be negative": (compute_one_period, PERIODIC, (", non_negative=True, largest=4096", "")),
    "a period that does not divide the tile": (compute_one_period, PERIODIC, ("value=8", "value=6")),
    "a store between the fields": (merge_interleaved_loads, FIELDS, STORE_BETWEEN),
    "fields with different masks": (merge_interleaved_loads, FIELDS, ("%odd.at, %inside", "%odd.at, %all")),
    "records that are not aligned": (merge_interleaved_loads, FIELDS, ("value=2", "value=3")),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_pass_leaves_alone(case):
    run, text, *changes = LEFT_ALONE[case]
    before = to_text(function := simplify(verified(edited(text, *changes))))
    assert to_text(run(function)) == before
