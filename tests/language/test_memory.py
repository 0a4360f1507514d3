"""Loads, stores, block pointers and tensor descriptors."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def masked_copy(source, filled, zeroed, count, stride, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(filled + index, tl.load(source + index * stride, mask=index < count, other=1, cache_modifier=".cg"))
    value = tl.load(source + index * stride, index < count, eviction_policy="evict_first")
    (zeroed + index).store(value, mask=index != 2, cache_modifier=".cs", eviction_policy="evict_last")


@pytest.mark.parametrize(
    "dtype, block, start, stride",
    [
        (torch.bool, 64, 0, 1),
        (torch.int8, 1024, 3, 1),
        (torch.bfloat16, 512, 0, 1),
        (torch.float16, 512, 2, 1),
        (torch.float32, 1, 1, 3),
        (torch.float32, 96, 0, 1),
        (torch.float64, 256, 1, 2),
    ],
    ids=str,
)
def test_masked_loads_and_stores(tw_target, dtype, block, start, stride):
    count = 3 * block - block // 3
    memory = (torch.arange(start + (count - 1) * stride + 1, device=tw_target.device) % 7).to(dtype)
    filled, zeroed = (torch.full((4 * block + 1,), 9, device=tw_target.device).to(dtype) for _ in range(2))
    expected = [filled.clone(), zeroed.clone()]
    for result, other in zip(expected, (1, 0)):
        result[:-1], result[:count] = other, memory[start::stride]
    expected[1][2] = 9
    masked_copy[(4,)](memory[start:], filled, zeroed, count, stride, block)
    assert [filled.tolist(), zeroed.tolist()] == [result.tolist() for result in expected]


@tw.jit
def handed_on(flags, values, CACHE: tl.constexpr):
    """Each program waits for the one before it, with a loop of another form."""
    own, seen = tl.program_id(0), 0
    if own == 1:
        while tl.load(flags, cache_modifier=CACHE) == 0:
            pass
    elif own == 2:
        while seen < 2:
            seen = tl.sum(tl.load(flags + tl.arange(0, 2), cache_modifier=CACHE))
    elif own == 3:
        for _ in range(1 << 30):
            if tl.load(flags + 2, cache_modifier=CACHE):
                break
    tl.store(values + own + 1, tl.load(values + own, cache_modifier=CACHE) * 3)
    tl.atomic_xchg(flags + own, 1)


@pytest.mark.parametrize("cache", [".cg", ".cv"])
def test_a_loop_waits_with_a_load_that_goes_past_the_cache(tw_target, cache):
    flags, values = (torch.full((5,), n, dtype=torch.int32, device=tw_target.device) for n in (0, 1))
    handed_on[(4,)](flags, values, cache)
    assert values.tolist() == [1, 3, 9, 27, 81]


@tw.jit
def grid_coordinates(out):
    x, y, z = tl.program_id(0), tl.program_id(axis=1), tl.program_id(2)
    tl.store(out + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, x + 10 * y + 100 * z * tl.num_programs(2))


def test_three_axes_of_programs(tw_target):
    out = torch.zeros(2, 3, 5, dtype=torch.int32, device=tw_target.device)
    grid_coordinates[5, 3, 2](out)
    assert out.tolist() == [[[x + 10 * y + 200 * z for x in range(5)] for y in range(3)] for z in range(2)]


@tw.jit
def pointer_games(table, first, second, out):
    index = tl.arange(0, 8)
    tl.store(out + index, tl.load(tl.load(table + index % 2).to(tl.pointer_type(tl.int32)) + index))
    tl.store(out + 8 + index, tl.load(tl.where(index < 3, first, second) + 7 - index, volatile=True))
    tl.store(out + 16 + index, tl.load(first.to(tl.pointer_type(tl.int16)) + index))
    chosen = second
    if tl.load(first) > 0:
        chosen = first
    tl.store(out + 24 + index, tl.load(chosen, mask=index < 5, other=-1))
    tl.store(out + 32 + index, (first + index).to(tl.int64) - first.to(tl.int64) + (first + index == first + 2))


def test_pointers_are_loaded_chosen_cast_and_compared(tw_target):
    first, second = (torch.arange(8, dtype=torch.int32, device=tw_target.device) * 70001 + n for n in (1, 5))
    table = torch.tensor([first.data_ptr(), second.data_ptr()], device=tw_target.device)
    out, index = torch.zeros(5, 8, dtype=torch.int32, device=tw_target.device), torch.arange(8, device=tw_target.device)
    pointer_games[(1,)](table, first, second, out)
    expected = [torch.where(index % 2 == 0, first, second), torch.where(index < 3, first.flip(0), second.flip(0))]
    expected += [first.view(torch.int16)[:8], torch.where(index < 5, 1, -1), 4 * index + (index == 2)]
    assert out.tolist() == [row.tolist() for row in expected]


@tw.jit
def hinted_copy(source, out, start, BLOCK: tl.constexpr):
    tl.assume(start >= 0)
    tl.multiple_of(start, 8)
    index = tl.max_contiguous(tl.multiple_of(start + tl.arange(0, BLOCK), 8), BLOCK)
    tl.store(out + index, tl.load(source + index) + tl.load(source + tl.max_constancy(index // 4, 4)))


@pytest.mark.parametrize("block", [256, 24])
def test_hints_change_no_result(tw_target, block):
    source, out = torch.arange(8.0 + block, device=tw_target.device), torch.zeros(8 + block, device=tw_target.device)
    hinted_copy[(1,)](source, out, 8, block)
    assert out.tolist() == [0] * 8 + [n + n // 4 for n in range(8, 8 + block)]


@tw.jit
def block_pointer_product(a, b, c, m, n, k, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    left = tl.make_block_ptr(a, (m, k), (k, 1), (row, 0), (BLOCK, BLOCK), (1, 0))
    right = tl.make_block_ptr(
        b, shape=(k, n), strides=(1, k), offsets=(0, column), block_shape=(BLOCK, BLOCK), order=(0, 1)
    )
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(0, k, BLOCK):
        total += tl.dot(
            tl.load(left, boundary_check=(0, 1)), tl.load(right, boundary_check=(0, 1), padding_option="zero")
        )
        left, right = tl.advance(left, (0, BLOCK)), right.advance([BLOCK, 0])
    out = tl.make_block_ptr(c, (m, n), (n, 1), (row, column), (BLOCK, BLOCK), (1, 0))
    tl.store(out, total.to(out.dtype.element_ty), boundary_check=(0, 1))


@tw.jit
def descriptor_product(a, b, c, m, n, k, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BLOCK, BLOCK])
    right = tl.make_tensor_descriptor(b, shape=[n, k], strides=[k, 1], block_shape=[BLOCK, BLOCK])
    total = tl.zeros(left.block_shape, tl.float32)
    for step in range(0, k, BLOCK):
        total = tl.dot(left.load([row, step]), tl.load_tensor_descriptor(right, [column, step]).T, total)
    tl.make_tensor_descriptor(c, [m, n], [n, 1], [BLOCK, BLOCK]).store([row, column], total)


@pytest.mark.parametrize("kernel", [block_pointer_product, descriptor_product], ids=["block_pointer", "descriptor"])
def test_a_product_over_ragged_edges(tw_target, kernel):
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, (rows, 88), device=tw_target.device).half() for rows in (50, 40))
    c = torch.zeros(50, 40, dtype=torch.float16, device=tw_target.device)
    kernel[2, 2](a, b, c, 50, 40, 88, 32)
    assert torch.equal(c.float(), a.float() @ b.float().T)


@tw.jit
def beyond_the_edges(source, out, rows, total):
    place = out + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)
    block = tl.make_block_ptr(source, (3, 4), (4, 1), (-1, -2), (4, 8), (1, 0))
    tl.store(place, tl.load(block, boundary_check=(0, 1), padding_option="nan"))
    tl.store(place + 32, tl.make_tensor_descriptor(source, (3, 4), (4, 1), (4, 8), "nan").load((-1, -2)))
    picked = tl.make_tensor_descriptor(source, (3, 4), (4, 1), (1, 8)).gather(tl.load(rows + tl.arange(0, 4)), 0)
    tl.store(place + 64, picked)
    tl.make_tensor_descriptor(out + 96, (4, 8), (8, 1), (1, 8)).scatter(picked, 4 - tl.arange(0, 4), 4)
    tl.make_tensor_descriptor(total, (2, 4), (4, 1), (4, 8)).atomic_add((0, 0), picked)


def test_padding_gathers_scatters_and_atomics_stop_at_the_edges(tw_target):
    source, rows = torch.arange(1.0, 13).reshape(3, 4), torch.tensor([2, 0, 7, 1], dtype=torch.int32)
    out, total = torch.zeros(4, 4, 8, device=tw_target.device), torch.ones(2, 4, device=tw_target.device)
    beyond_the_edges[(1,)](source.to(tw_target.device), out, rows.to(tw_target.device), total)
    expected = torch.zeros(4, 4, 8)
    expected[:2] = torch.nn.functional.pad(source, (2, 2, 1, 0), value=float("nan"))
    expected[2, [0, 1, 3], :4], expected[3, [3, 1], 4:] = source[[2, 0, 1]], source[:2]
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(total.cpu(), source[[2, 0]] + 1)
