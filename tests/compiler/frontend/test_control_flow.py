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
