"""Where their conditions hold, affine forms and boxes rebuild exactly the tile that the interpreter computes."""

import numpy as np
import pytest

from tests.compiler.analysis.random_indices import AFFINE, ANY, SHAPE, Indices
from tilewright.compiler.analysis.index import AffineReader, IndexAnalysis
from tilewright.compiler.ir import to_text

seeds = pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(400, 8000, 400))])


def reader_of(b):
    return AffineReader(b, IndexAnalysis(b.function))


@seeds
def test_forms_give_the_indices_and_the_addresses(first):
    plain = guarded = wrapped = 0
    for seed in range(first, first + 400):
        b = Indices(seed, AFFINE if seed % 5 else ANY)
        indices = b.tile(1 + seed % 4)
        pointers, reader = b.offset(b.broadcast(b.pointer, SHAPE), indices), reader_of(b)
        exact, addresses = reader.exact(indices), reader.form(pointers)
        for values in b.runs(4) if exact else ():
            holds = all(values[condition] for condition in exact.conditions)
            for form, tile, step in ((exact, indices, 1), (addresses, pointers, 4)) if holds else ():
                steps = sum(index * int(values[stride]) for index, stride in zip(np.indices(SHAPE), form.strides))
                expected = values[tile].astype(np.int64)
                assert (int(values[form.origin]) + step * steps == expected).all(), (
                    f"seed {seed}\n{to_text(b.function)}"
                )
            plain, guarded = plain + (not exact.conditions), guarded + (holds and bool(exact.conditions))
            wrapped += not holds and reader.are_likely(exact.conditions)
    assert plain > 200 and guarded > 40 and wrapped > 10


@seeds
def test_boxes_give_the_masks(first):
    partial = 0
    for seed in range(first, first + 400):
        b = Indices(seed, AFFINE if seed % 5 else ANY)
        mask = b.mask(seed % 3)
        reader = reader_of(b)
        box, whole = reader.box(mask), reader.everywhere(mask)
        for values in b.runs(4) if box else ():
            assert values[mask].all() or not values[whole], f"seed {seed}\n{to_text(b.function)}"
            if all(values[condition] for condition in box.conditions):
                counts = [int(values[count]) for count in box.counts]
                inside = np.all([index < count for index, count in zip(np.indices(SHAPE), counts)], 0)
                assert (inside & values[box.alive] == values[mask]).all(), f"seed {seed}\n{to_text(b.function)}"
                assert all(0 <= count <= size for count, size in zip(counts, SHAPE))
                partial += values[mask].any() and not values[mask].all()
    assert partial > 40
