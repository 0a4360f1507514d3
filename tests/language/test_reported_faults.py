"""Kinds of kernel that other compilers have got wrong."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

NAN = float("nan")


@tw.jit
def chained(a, b, c):
    first = tl.dot(a, b).to(tl.float16)
    return tl.dot(first, c), tl.dot(c, first)


@pytest.mark.parametrize("num_warps", [4, 8])
def test_a_product_feeds_a_second_product(check, num_warps):
    a, b, c = torch.randint(-3, 4, (3, 16, 16)).float()
    check(chained, [a.half(), b.half(), c.half()], [a @ b @ c, c @ a @ b], num_warps=num_warps)


@tw.jit
def masked_product(a, b, out, valid, steps, SIZE: tl.constexpr):
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for step in range(steps):
        left = tl.load(a + row * 2 * SIZE + step * SIZE + column, mask=step * SIZE + column < valid, other=2.0)
        right = tl.load(b + (step * SIZE + row) * SIZE + column, mask=column < valid - SIZE)
        total += tl.dot(left, right)
    tl.store(out + row * SIZE + column, total)


@pytest.mark.parametrize("size, valid", [(16, 21), (64, 112)])
def test_masked_operands_take_their_fill_and_not_the_memory_behind(tw_target, size, valid):
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, s, device=tw_target.device).half() for s in ((size, 2 * size), (2 * size, size)))
    a[:, valid:], b[:, valid - size :] = NAN, NAN
    out = torch.zeros(size, size, device=tw_target.device)
    masked_product[(1,)](a, b, out, valid, 2, size)
    assert torch.equal(out, a.float().nan_to_num(2.0) @ b.float().nan_to_num(0.0))


@tw.jit
def counted_products(a, b, iterations, out, moved, SIZE: tl.constexpr):
    tile = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    left, right, total = a + tile, b, tl.zeros((SIZE, SIZE), tl.float32)
    for _ in tl.range(tl.load(iterations), num_stages=4):
        total = tl.dot(tl.load(left), tl.load(right + tile), total)
        left += SIZE * SIZE
        right += SIZE * SIZE
    tl.store(out + tile, total)
    tl.store(moved + tile, left.to(tl.int64) - (a + tile).to(tl.int64) + right.to(tl.int64) - b.to(tl.int64))


@pytest.mark.parametrize("iterations", [0, 1, 2, 5, -2])
def test_a_pipeline_stops_with_its_loop(tw_target, iterations):
    torch.manual_seed(0)
    made, device = max(iterations, 0), tw_target.device
    # With no iterations there is too little memory for even one tile, and the simulators refuse a read past the end.
    a, b = (torch.randint(-3, 4, (made, 64, 64) if made else (1, 1, 8), device=device).half() for _ in range(2))
    out, moved = torch.ones(64, 64, device=device), torch.ones(64, 64, dtype=torch.int64, device=device)
    counted_products[(1,)](
        a, b, torch.tensor([iterations], dtype=torch.int32, device=device), out, moved, 64, num_stages=4
    )
    assert torch.equal(out, (a.float() @ b.float()).sum(0) if made else torch.zeros_like(out))
    assert (moved == 2 * made * 64 * 64 * a.itemsize).all()


@tw.jit
def list_range(bounds, out):
    start, end, step, count = tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + 2), 0
    for i in range(start, end, step):
        tl.store(out + count, i)
        count += 1


def test_a_step_given_at_run_time_follows_python(tw_target):
    top = 2**31 - 1
    for bounds in [(13, -1, -3), (-1, 13, 3), (0, 5, -1), (5, 5, 1), (top - 5, top, 4), (top, -top, -(2**30))]:
        out = torch.full((8,), 77, dtype=torch.int32, device=tw_target.device)
        list_range[(1,)](torch.tensor(bounds, dtype=torch.int32, device=tw_target.device), out)
        assert out.tolist() == [*range(*bounds), *[77] * 8][:8]


@tw.jit
def growing_stride(out, stride, count):
    for i in range(count):
        tl.store(out + i, stride.to(tl.int64))
        stride *= 2
    if count > 2:
        count = 0
    tl.store(out + 3, count)


@pytest.mark.parametrize("stride, count, expected", [(1, 3, [1, 2, 4, 0]), (1, 1, [1, 9, 9, 1]), (3, 2, [3, 6, 9, 2])])
def test_an_argument_equal_to_one_keeps_its_type(tw_target, stride, count, expected):
    out = torch.full((4,), 9, device=tw_target.device)
    growing_stride[(1,)](out, stride, count)
    assert out.tolist() == expected


@tw.jit
def compose(scale, shift, later_scale, later_shift):
    return scale * later_scale, shift * later_scale + later_shift


@tw.jit
def recurrences(scale, shift):
    return [tl.associative_scan((scale, shift), -1, compose, reverse=reverse)[1] for reverse in (False, True)]


@pytest.mark.parametrize("shape", [(4,), (16,), (128,), (4, 128), (2, 100)], ids=str)
def test_scans_keep_the_order_of_a_combiner_that_does_not_commute(check, shape):
    scale, shift = torch.randint(-4, 4, shape).int() * 2 + 1, torch.randint(-9, 9, shape).int()
    expected = [torch.empty_like(shift) for _ in range(2)]
    for result, order in zip(expected, (range(shape[-1]), reversed(range(shape[-1])))):
        state = 0
        for n in order:
            result[..., n] = state = state * scale[..., n] + shift[..., n]
    check(recurrences, [scale, shift], expected)


@tw.jit
def extremes(x):
    return tl.argmax(x, 1), tl.argmin(x, 1, tie_break_left=False), tl.max(x, 1), tl.argmax(x[0], 0)


def test_argmax_skips_nan(check):
    x = torch.tensor([[NAN, 2, 9, 4], [3, NAN, 1, NAN], [NAN, NAN, NAN, -torch.inf], [NAN] * 4])
    indices = torch.tensor([[2, 0, 3, 0], [1, 2, 3, 0]], dtype=torch.int32)
    check(extremes, [x], [*indices, torch.tensor([9, 3, -torch.inf, NAN]), indices[0, 0]])


@tw.jit
def signed_offsets(memory, out):
    middle, index = memory + 512, tl.arange(0, 1024)
    quotient, remainder = (index - 512) // 16, (index - 512) % 16
    tl.store(out + index, tl.load(middle + quotient))
    tl.store(out + 1024 + index, tl.load(middle + remainder))
    tl.store(out + 2048 + index, tl.load(middle + (index - 512), mask=quotient < 0, other=-1))
    tl.store(out + 3072 + index, tl.load(middle + (index - 512), mask=remainder >= 0, other=-1))


def test_division_of_negative_offsets_truncates(tw_target):
    memory = torch.arange(1024, dtype=torch.int32, device=tw_target.device)
    out = torch.zeros(4, 1024, dtype=torch.int32, device=tw_target.device)
    signed_offsets[(1,)](memory, out)
    quotient, remainder = (memory - 512).div(16, rounding_mode="trunc"), (memory - 512).fmod(16)
    masked = [torch.where(mask, memory, -1) for mask in (quotient < 0, remainder >= 0)]
    assert torch.equal(out, torch.stack([quotient + 512, remainder + 512, *masked]))


@tw.jit
def narrow_offsets(memory, out):
    middle, index = memory + 256, tl.arange(0, 256)
    tl.store(out + index, tl.load(middle + index.to(tl.uint8)))
    tl.store(out + 256 + index, tl.load(middle + index.to(tl.int8)))
    tl.store(out + 512 + index, tl.load(middle + (index.to(tl.uint8) + 130)))
    tl.store(out + 768 + index, tl.load(middle - index.to(tl.uint8)))


def test_narrow_offsets_extend_by_their_own_sign(tw_target):
    memory, index = torch.arange(-256, 256, device=tw_target.device), torch.arange(256, device=tw_target.device)
    out = torch.zeros(4, 256, dtype=torch.int64, device=tw_target.device)
    narrow_offsets[(1,)](memory, out)
    assert torch.equal(out, torch.stack([index, index.char().long(), (index + 130) % 256, -index]))


@tw.jit
def claim_a_row(counter, out, shape: tl.constexpr):
    row = tl.atomic_add(counter + tl.zeros(shape, tl.int32), 1)
    tl.store(out + row * 512 + tl.arange(0, 512), row + 1)


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_every_lane_sees_the_result_of_a_single_atomic(tw_target, shape):
    counter, out = (torch.zeros(s, dtype=torch.int32, device=tw_target.device) for s in ((1,), (5, 512)))
    claim_a_row[(5,)](counter, out, shape)
    assert counter.item() == 5 and out.tolist() == [[row + 1] * 512 for row in range(5)]


@tw.jit
def through_memory(scratch, out, rounds):
    row, column = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    tile = row * 32 + column
    for _ in range(rounds):
        tl.store(scratch + row * 32 + column, tile + 1)
        tile = tl.load(scratch + (31 - column) * 32 + row)
    tl.store(scratch + 5, -7)
    tl.store(out + row * 32 + column, tile + tl.load(scratch + 5 + 0 * column))


def test_a_load_sees_an_earlier_store_through_the_same_argument(tw_target):
    scratch, out = torch.zeros(2, 32, 32, dtype=torch.int32, device=tw_target.device)
    through_memory[(1,)](scratch, out, 3)
    assert out.tolist() == (torch.arange(1024).reshape(32, 32).rot90(-3) + 3 - 7).tolist()
