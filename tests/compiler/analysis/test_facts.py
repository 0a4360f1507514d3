"""Every fact about random index arithmetic, which often wraps, holds of the interpreter's values."""

import numpy as np
import pytest

from tests.compiler.analysis.random_indices import SHAPE, Indices
from tilewright.compiler.analysis.index import IndexAnalysis
from tilewright.compiler.ir import to_text


def broken_fact(facts, array, is_integer):
    array = np.atleast_1d(array).astype(object if array.dtype == np.uint64 else np.int64)
    if is_integer and not facts.interval.low <= array.min() <= array.max() <= facts.interval.high:
        return "interval"
    if (array % facts.common_divisor).any():
        return "common divisor"
    for n, axis in enumerate(facts.axes):
        lines = np.moveaxis(array, n, -1)
        rising, equal = lines.reshape(-1, axis.contiguity), lines.reshape(-1, axis.constancy)
        aligned = lines.reshape(-1, min(axis.contiguity, max(1, axis.divisor // facts.unit)))
        if (np.diff(rising) % 2**32 != facts.unit).any() or (np.diff(aligned) != facts.unit).any():
            return f"contiguity along {n}"
        if (rising[:, 0] % axis.divisor).any():
            return f"divisor along {n}"
        if (equal != equal[:, :1]).any():
            return f"constancy along {n}"
    return None


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(250, 5000, 250))])
def test_facts_hold(first):
    informative = 0
    for seed in range(first, first + 250):
        b = Indices(seed)
        b.offset(b.broadcast(b.pointer, SHAPE), b.tile(1 + seed % 4))
        b.mask(seed % 3)
        analysis = IndexAnalysis(b.function)
        for values in b.runs(2):
            for value, array in values.items():
                if value.constant is None:
                    broken = broken_fact(analysis[value], array, value.dtype.is_int())
                    assert not broken, f"seed {seed}: {broken} of {value}, {analysis[value]}\n{to_text(b.function)}"
                    informative += (
                        value.op is not None and value.op.definition.elementwise and max(analysis[value].axes)[0] > 1
                    )
    assert informative > 50


def test_rows_of_an_aligned_matrix_move_four_floats_at_a_time():
    b = Indices(0)
    _, odd, _, aligned = b.numbers
    rows, columns, base = b.indices(SHAPE, 0), b.indices(SHAPE, 1), b.broadcast(b.pointer, SHAPE)
    pointers = [b.offset(base, b.add(b.mul(rows, pitch), columns)) for pitch in (aligned, odd)]
    mask, analysis = b.lt(columns, aligned), IndexAnalysis(b.function)
    assert [analysis.vector_width(pointer, axis) for pointer in pointers for axis in (0, 1)] == [1, 4, 1, 1]
    assert [axis.constancy for axis in analysis[mask].axes] == [8, 16]
