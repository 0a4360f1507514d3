"""A step that is not limited to a stretch holds along the whole of every row that the interpreter computes."""

import numpy as np

from tests.compiler.analysis.random_indices import AFFINE, ANY, SHAPE, Indices
from tilewright.compiler.analysis.index import IndexAnalysis, Steps
from tilewright.compiler.analysis.index.steps import read_in_full
from tilewright.compiler.analysis.index.views import untransposed
from tilewright.compiler.ir import Builder, Value, to_text
from tilewright.compiler.ir import types as t


def differences(array, axis):
    return np.diff(array.astype(object), axis=axis)


def test_steps_hold_and_whatever_wraps_is_tested():
    moving = proven = wrapped = 0
    for seed in range(800):
        b = Indices(seed, AFFINE if seed % 2 else ANY)
        b.mask(seed % 4)
        steps = Steps(IndexAnalysis(b.function))
        tiles = [op.result for op in b.block.ops if op.results[0] in steps.indices and op.result.shape == SHAPE]
        for values in b.runs(3):
            for tile, axis in ((tile, axis) for tile in tiles for axis in (0, 1)):
                step, context = steps.along(tile, axis), f"seed {seed}"
                if step and not (step.limited or step.widened):
                    errors = differences(values[tile], axis) - step.amount
                    assert not (errors % (1 << tile.dtype.bits)).any(), f"{context}\n{to_text(b.function)}"
                    moving += step.amount != 0
                for operand in read_in_full(tile.op) if step else ():
                    own = steps.along(operand, axis)
                    if own.amount and not (own.limited or own.widened):
                        wraps = (differences(values[operand], axis) != own.amount).any()
                        assert operand in step.must_not_wrap or not wraps, f"{context}\n{to_text(b.function)}"
                        proven, wrapped = proven + (operand not in step.must_not_wrap), wrapped + wraps
    assert moving > 1000 and proven > 200 and wrapped > 10


def test_a_chain_of_transpositions_is_one():
    b, array = Builder(), np.zeros((2, 3, 4))
    source = tile = Value(t.float32.with_shape(array.shape))
    for order in ((1, 2, 0), (0, 2, 1), (1, 2, 0)):
        tile = b.emit("permute", tile, order=order).result
        found, whole = untransposed(tile)
        assert found is source and array.transpose(whole).shape == tile.shape
