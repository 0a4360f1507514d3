"""What Triton's language gained between 3.6 and 3.9."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def new_keywords(x, a):
    column = tl.unsqueeze(x, -1)
    half = tl.dot(a, a, tl.full((16, 16), 1, tl.float16))
    smallest = tl.topk(x, 3, descending=False)
    products = tl.cumprod(x.to(tl.int8), dtype=tl.int64)
    return column, tl.squeeze(column.T, 0), half, smallest, products, tl.fdiv(tl.expect_zero(x, x == 0), 4, approx=True)


def test_new_functions_and_keywords(check):
    x, a = torch.randperm(12).float() + 3, torch.randint(-2, 3, (16, 16))
    wanted = x[:, None], x, (a @ a + 1).half(), x.sort().values[:3], x.long().cumprod(0), x / 4
    check(new_keywords, [x, a.half()], wanted, rtol=2e-7)


@tw.aggregate
class Moments:
    total: tl.tensor
    count: tl.tensor
    power: tl.constexpr = 2

    @tw.jit
    def with_row(self, row):
        term = row
        for _ in tl.static_range(self.power - 1):
            term *= row
        return tl.aggregate_replace(self, total=self.total + term, count=self.count + 1)

    @tw.jit
    def __neg__(self):
        return Moments(-self.total, self.count, self.power)


@tw.aggregate
class ScaledMoments(Moments):
    scale: tl.constexpr

    @tw.constexpr_function
    def __init__(self, total, inverse_scale):
        super().__init__(total, 0, power=3)
        self.scale = tl.constexpr(1 / inverse_scale)


@tw.jit
def moments(x, n):
    squares, cubes = Moments(tl.zeros_like(x), count=0), ScaledMoments(tl.zeros_like(x), 4)
    for i in range(n):
        squares = squares.with_row(x + i)
        if i % 2 == 0:
            cubes = cubes.with_row(x)
    return (-squares).total, squares.count, cubes.total * cubes.scale, cubes.count


def test_aggregates_cross_loops_and_branches(check):
    x, n = torch.arange(8.0), torch.tensor(5, dtype=torch.int32)
    check(moments, [x, n], [-sum((x + i) ** 2 for i in range(5)), n, 3 * x**3 / 4, n - 2])


@tw.aggregate
class Threshold:
    level: tl.tensor

    @tw.jit
    def __rsub__(self, x):
        return x - 2 * self.level

    @tw.jit
    def __gt__(self, x):
        return self.level > x


@tw.jit
def on_the_right(x):
    threshold = Threshold(tl.to_tensor(x=3))
    return x - threshold, 10 - threshold, x < threshold, len(Threshold.__aggregate_fields__) * x


def test_an_aggregate_on_the_right_of_an_operator_is_asked(check):
    x = torch.arange(8.0)
    check(on_the_right, [x], [x - 6, torch.tensor(4, dtype=torch.int32), x < 3, x])


def with_named_expressions(x, n):
    total, last, count = x * 0, x, 0
    for i in range(n):
        total += last + (last := x * i)
        if (odd := i % 2) == 1:
            total += odd * (count := count + 1)
    chosen = (count := count + 100) if n > 2 else count
    return total, last, count, chosen


def test_named_expressions_are_pythons(check):
    x, n = torch.arange(8.0), torch.tensor(5, dtype=torch.int32)
    total, last, *counts = with_named_expressions(x, n)
    check(tw.jit(with_named_expressions), [x, n], [total, last, *torch.tensor(counts, dtype=torch.int32)])


@tw.jit
def doubled(x):
    return 2 * x


@tw.jit
def built_in_place(x, n):
    parts = []
    if n < 0:
        return x, x
    for k in tl.static_range(3):
        parts.append(x + k)
    parts += [x * x]
    parts.insert(0, doubled(parts.pop()))
    parts[1] = -parts[1]
    copy = list(parts)
    parts.append(x)
    return sum(parts), sum(copy)


def test_lists_change_in_place(check):
    x = torch.arange(4.0)
    check(built_in_place, [x, torch.tensor(1)], [2 * x * x + 2 * x + 3, 2 * x * x + x + 3])


@tw.jit
def common_divisor(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@tw.jit
def product_in_table(a, a_table, b, b_table):
    assert (a < 6) & (b < 6), "an element of the group"
    return tl.load(a_table + a * 6 + b), a_table


@tw.jit
def combine_generally(x, table, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    at, size = rows[:, None] * COLUMNS + columns[None, :], ROWS * COLUMNS
    elements, multiples = tl.load(x + at), tl.load(x + size + at)
    tl.store(out + at, tl.associative_scan((elements, table), 1, product_in_table)[0])
    tl.store(out + size + at, tl.associative_scan((elements, table), 0, product_in_table, reverse=True)[0])
    tl.store(out + 2 * size + rows, tl.reduce(multiples, 1, common_divisor))
    tl.store(out + 3 * size, tl.reduce(multiples, None, common_divisor))


@pytest.mark.parametrize("shape", [(3, 11), pytest.param((4, 64), marks=pytest.mark.slow)], ids=str)
def test_combining_functions_load_loop_and_assert(tw_target, shape):
    """The table multiplies the permutations of three things, which do not commute."""
    permutations, random = list(itertools.permutations(range(3))), np.random.default_rng(0)
    table = np.array([[permutations.index(tuple(p[i] for i in q)) for q in permutations] for p in permutations])
    elements, multiples = random.integers(0, 6, shape), 6 * random.integers(1, 50, shape) * np.c_[1 : shape[0] + 1]
    x, products = (torch.tensor(np.array(v)).int().to(tw_target.device) for v in ([elements, multiples], table))
    out = torch.zeros(4, *shape, dtype=torch.int32, device=tw_target.device)
    combine_generally[(1,)](x, products, out, *shape, debug=True)
    multiply = np.frompyfunc(lambda a, b: table[a, b], 2, 1)
    assert out[0].tolist() == multiply.accumulate(elements, 1).tolist()
    assert out[1].tolist() == multiply.accumulate(elements[::-1], 0)[::-1].tolist()
    assert out[2].ravel()[: shape[0]].tolist() == np.gcd.reduce(multiples, 1).tolist()
    assert out[3, 0, 0] == np.gcd.reduce(multiples, None)


@pytest.mark.parametrize("target", ["cpu", "interpreter", "sm_90a"])
def test_an_assertion_in_a_combining_function_fails(target):
    x, table, out = (torch.ones(4, 2, 8, dtype=torch.int32) for _ in range(3))
    x[0, 1, 5] = 6
    with tw.target(target), pytest.raises(RuntimeError, match="an element of the group"):
        combine_generally[(1,)](x, table, out, 2, 8, debug=True)


@tw.must_use_result("Assign it.")
@tw.jit
def advanced(x):
    return x + 1


@tw.jit
def mistakes(x, WHICH: tl.constexpr):
    tile = tl.load(x + tl.arange(0, 4))
    if WHICH == "has 4":
        tl.squeeze(tile, 0)
    elif WHICH == "no value for its field `count`":
        Moments(tile)
    elif WHICH == "Moments.power must be known":
        Moments(tile, 0, tl.load(x))
    elif WHICH == "no field `sum`":
        tl.aggregate_replace(Moments(tile, 0), sum=tile)
    elif WHICH == "not both":
        tl.fdiv(tile, tile, ieee_rounding=True, approx=True)
    elif WHICH == "not used. Assign it":
        advanced(tile)
    elif WHICH == "in a loop's condition":
        while (tile := tile + 1).sum() < 9:
            tl.store(x, tile.sum())
    elif WHICH == "in a comprehension":
        tl.store(x, [tile := tile + k for k in (1, 2)][0].sum() + tile.sum())


@pytest.mark.parametrize(
    "message",
    ["has 4", "no value for its field `count`", "Moments.power must be known", "no field `sum`", "not both"]
    + ["not used. Assign it", "in a loop's condition", "in a comprehension"],
)
def test_mistakes_are_named(message):
    with pytest.raises(tw.CompilationError, match=message):
        mistakes.compile(torch.float32, message, target="cpu")
