"""Control flow means what it means in Python: each function here runs as a kernel and as plain Python."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def early_returns(a, b):
    if a > 3:
        if b > 3:
            return a * b
        a += 100
    if b == 2:
        return -a
    return a + b


def break_and_continue(a, b):
    total = 0
    for i in range(10):
        if i == a:
            continue
        if i > b + 3:
            break
        total += i
    return total


def return_from_nested_loops(a, b):
    for i in range(a):
        j = 0
        while True:
            j += 1
            if i * j == 2 * b:
                return i * 100 + j
            if j > 4:
                break
    return -1


def run_time_step(a, b):
    total = 0
    for i in range(13 * (a - 2), b, 2 * b - 5):
        total = total * 3 % 1001 + abs(i)
    return total


def exits_from_an_unrolled_loop(a, b):
    total = 0
    for i in (1, 2, 3, 4):
        if i == a:
            continue
        if i == b:
            break
        total += 10 * i
    return total


def swapped_pairs(a, b):
    pair = (a, b)
    for _ in range(a):
        pair = (pair[1], pair[0] + pair[1])
    return pair[0] if 1 < a < 4 else pair[1]


@tw.jit
def apply_to_pairs(out, function: tl.constexpr):
    a, b = tl.program_id(0), tl.program_id(1)
    tl.store(out + a * 6 + b, function(a, b))


@pytest.mark.parametrize(
    "function",
    [
        early_returns,
        break_and_continue,
        return_from_nested_loops,
        run_time_step,
        exits_from_an_unrolled_loop,
        swapped_pairs,
    ],
)
def test_matches_python(tw_target, function):
    out = torch.zeros(6, 6, dtype=torch.int32, device=tw_target.device)
    apply_to_pairs[6, 6](out, tw.jit(function))
    assert out.tolist() == [[function(a, b) for b in range(6)] for a in range(6)]


@tw.jit
def first_above(x, out, n):
    i = -1
    for i in range(n):
        value = tl.load(x + i)
        if value < 0:
            continue
        value = value.to(tl.float64)
        if value > 5:
            break
    tl.store(out, i)
    total, count = 0, n.to(tl.uint32)
    for j in range(count - 1, -1, -1):
        total = total * 10 + j.to(tl.int32)
    tl.store(out + 1, total)


def test_indices_after_a_break_and_unsigned_bounds(tw_target):
    x, out = torch.tensor([1.0, -9, 7, 8], device=tw_target.device), torch.zeros(2, device=tw_target.device)
    first_above[(1,)](x, out, 4)
    assert out.tolist() == [2, 3210]


@tw.jit
def tiles_through_control_flow(out, n, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    state = index[:, None] - index[None, :]
    while tl.max(state) < n:
        if tl.sum(state) % 2 == 0:
            state = state.T + 3
            continue
        state += tl.max(state, 0)[:, None]
    tl.store(out + index[:, None] * SIZE + index[None, :], state)


@pytest.mark.parametrize("size", [16, 5])
def test_tiles_cross_loops_and_branches(tw_target, size):
    out, state = torch.zeros(size, size, device=tw_target.device), torch.arange(size)[:, None] - torch.arange(size)
    tiles_through_control_flow[(1,)](out, 50, size)
    while state.max() < 50:
        state = state.T + 3 if state.sum() % 2 == 0 else state + state.amax(0)[:, None]
    assert out.tolist() == state.tolist()


@tw.jit
def first_multiple(out, START: tl.constexpr, END: tl.constexpr):
    found = tl.zeros((), tl.int64)
    for candidate in range(START, END):
        if candidate > 0 and candidate % 7 == 0:
            found = candidate.to(tl.int64)
            break
    tl.store(out, found)


@pytest.mark.parametrize("start, end", [(0, 2**32 - 1), (-3, 2**31 - 1), (-3, 2**63 - 1)])
def test_a_search_may_have_a_range_of_any_length(start, end):
    with tw.target("interpreter"):
        first_multiple[(1,)](out := torch.zeros(1), start, end)
    assert out.item() == 7


@tw.jit
def count_and_last(out, start, end, STEP: tl.constexpr):
    count, last = tl.zeros((), tl.int64), start
    for each in range(start, end, STEP):
        count, last = count + 1, each
    tl.store(out + tl.arange(0, 2), tl.join(count, last.to(tl.int64)))


@pytest.mark.parametrize("bounds", [(-5, 2**31 - 1, 1), (2**31 - 1, -1, -1), (-(2**31), 2**31 - 1, 2), (7, -9, 1)])
def test_a_range_of_int32_may_have_more_iterations_than_one_holds(bounds):
    """LLVM works the sum out without looping."""
    with tw.target("cpu"):
        count_and_last[(1,)](out := torch.zeros(2, dtype=torch.int64), *bounds)
    assert out.tolist() == [len(range(*bounds)), (range(*bounds) or bounds[:1])[-1]]


@pytest.mark.parametrize("start, step, counter", [(-5, 1, "int64"), (5, 1, "int32"), (-5, 3, "int32")])
def test_a_loop_counts_in_64_bits_only_if_it_may_be_that_long(tw_target, start, step, counter):
    compiled = count_and_last[(1,)](out := torch.zeros(2, dtype=torch.int64, device=tw_target.device), start, 20, step)
    assert out.tolist() == [len(range(start, 20, step)), 19]
    assert [op.iterations.dtype.name for op in compiled.function.body.ops if op.name == "for"] == [counter]
