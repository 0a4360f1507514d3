"""Swizzles, checked element by element: each has a place of its own, and accesses spread over all the banks."""

import itertools
import math

import numpy as np
import pytest

from tilewright.compiler.layout.shared import swizzled


def byte_offsets(layout, itemsize):
    return itemsize * np.reshape([layout.offset(index) for index in range(math.prod(layout.shape))], layout.shape)


@pytest.mark.parametrize("row_bytes", [16, 32, 64, 128])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_a_swizzle_is_a_bijection_without_bank_conflicts(itemsize, row_bytes):
    for shape in [*itertools.product((1, 8, 32), (2, 16, 128)), (128, 16), (2, 16, 32)]:
        for axis in (-1, -2):
            places = np.moveaxis(byte_offsets(swizzled(shape, itemsize, axis, row_bytes), itemsize), axis, -1)
            assert sorted(places.flat) == list(range(0, places.size * itemsize, itemsize))
            if places.shape[-1] * itemsize < 16 or places.shape[-2] < 8:
                continue
            chunks = places.reshape(-1, 8, places.shape[-1] * itemsize // 16, 16 // itemsize)
            assert (np.diff(chunks) == itemsize).all() and (chunks[..., 0] % 16 == 0).all()
            # A matrix load takes a chunk from each of eight rows.
            assert (np.sort(chunks[..., 0] % 128 // 16, axis=1) == np.arange(8)[:, None]).all(), (shape, axis)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_permuted_layout_is_a_view_of_the_same_bytes(order):
    layout = swizzled((2, 16, 64), 2, 2)
    assert np.array_equal(byte_offsets(layout.permuted(order), 2), byte_offsets(layout, 2).transpose(order))
    assert layout.permuted(order).inner_axis == order.index(2)
