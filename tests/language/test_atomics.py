"""Every atomic, with each ordering and scope."""

import itertools

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

MEANINGS = {
    **{"add": torch.add, "min": torch.minimum, "max": torch.maximum, "xchg": lambda old, new: new},
    **{"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor},
}
ORDERINGS = tuple(itertools.product((None, "relaxed", "acquire", "release", "acq_rel"), ("gpu", "cta", "sys")))


@tw.jit
def update_rows(memory, values, old, kinds: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    for n in tl.static_range(len(kinds)):
        sem, scope = ORDERINGS[(4 * n + SIZE) % len(ORDERINGS)]
        atomic = getattr(tl, "atomic_" + kinds[n])
        before = atomic(memory + n * SIZE + index, tl.load(values + index), index != 1, sem, scope)
        tl.store(old + n * SIZE + index, before, index != 1)


@pytest.mark.parametrize(
    "dtype, kinds, size",
    [
        (torch.int32, "add min max xchg and or xor", 256),
        (torch.int64, "add min max xchg and or xor", 4),
        (torch.uint32, "min max", 32),
        (torch.float32, "add min max xchg", 24),
        (torch.float64, "add min max xchg", 8),
        (torch.float16, "add", 512),
        (torch.bfloat16, "add", 2),
    ],
    ids=str,
)
def test_each_element_is_updated_once_and_the_old_value_returned(tw_target, dtype, kinds, size):
    torch.manual_seed(0)
    kinds, exact = tuple(kinds.split()), torch.float64 if dtype.is_floating_point else torch.int64
    before, values = (torch.randint(-99, 99, shape).to(dtype) for shape in ((len(kinds), size), (size,)))
    memory, old = before.to(tw_target.device, copy=True), before.to(tw_target.device, copy=True)
    old[:, 2:] = 0
    update_rows[(1,)](memory, values.to(tw_target.device), old, kinds, size)
    expected = torch.stack([MEANINGS[kind](row, values.to(exact)) for kind, row in zip(kinds, before.to(exact))])
    expected[:, 1] = before.to(exact)[:, 1]
    assert memory.tolist() == expected.tolist() and old.tolist() == before.tolist()


@tw.jit
def contend(counts, sums, largest):
    index = tl.arange(0, 16)[:, None] * 8 + tl.arange(0, 8)
    (counts + index % 3).atomic_add(1, sem="relaxed")
    tl.atomic_add(sums + index % 2, 0.5)
    tl.atomic_max(largest, tl.program_id(0) - 20.0)


def test_lanes_and_programs_contend_for_one_address(tw_target):
    counts = torch.zeros(3, dtype=torch.int32, device=tw_target.device)
    sums, largest = torch.zeros(2, device=tw_target.device), torch.full((1,), -99.0, device=tw_target.device)
    contend[(6,)](counts, sums, largest)
    assert (counts.tolist(), sums.tolist(), largest.item()) == ([258, 258, 252], [192, 192], -15)


@tw.jit
def swap_if_even(memory, old, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(old + index, tl.atomic_cas(memory + index, index // 2 * 2, index + 50, sem="acquire", scope="sys"))


@pytest.mark.parametrize("dtype, size", [(torch.int32, 64), (torch.float64, 6), (torch.float16, 4)], ids=str)
def test_compare_and_swap(tw_target, dtype, size):
    memory = torch.arange(size + 2, device=tw_target.device).to(dtype)
    old = torch.zeros_like(memory)
    swap_if_even[(1,)](memory, old, size)
    assert old.tolist() == [*range(size), 0, 0]
    assert memory.tolist() == [n + 50 * (n % 2 == 0 and n < size) for n in range(size + 2)]


@tw.jit
def add_under_a_lock(lock, total):
    place = total + tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(place, tl.load(place) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_spin_lock(tw_target):
    lock, total = (torch.zeros(size, dtype=torch.int32, device=tw_target.device) for size in (1, 256))
    add_under_a_lock[(8,)](lock, total)
    assert total.tolist() == [28] * 256 and lock.item() == 0


@tw.jit
def extremes_through_descriptors(values, low, high):
    block = tl.make_tensor_descriptor(values, [4, 6], [8, 1], [1, 8]).load([tl.program_id(0), 0])
    tl.make_tensor_descriptor(low, [1, 6], [8, 1], [1, 8]).atomic_min([0, 0], block)
    tl.make_tensor_descriptor(high, [1, 6], [8, 1], [1, 8]).atomic_max([0, 0], block)


def test_descriptors_have_min_and_max_of_16_bit_floats(tw_target):
    torch.manual_seed(0)
    values = torch.randn(4, 8, device=tw_target.device).bfloat16()
    low, high = values.new_full((8,), 9), values.new_full((8,), -9)
    extremes_through_descriptors[(4,)](values, low, high)
    assert low.tolist() == [*values.amin(0)[:6].tolist(), 9, 9]
    assert high.tolist() == [*values.amax(0)[:6].tolist(), -9, -9]
