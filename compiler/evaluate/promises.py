"""Holds the author's hints against the values that they describe."""

from __future__ import annotations

import numpy as np

from ..analysis.index.hints import is_hint, may_count_up
from ..ir import Function, Op
from ..ir.numbers import Array


def _follows(tile: Array, axis: int, step: int) -> Array:
    """Whether each element is `step` more than the one before it along an axis."""
    follows = tile == np.roll(tile, 1, axis) + tile.dtype.type(step)
    np.moveaxis(follows, axis, 0)[0] = False
    return follows


def hints_on_every_element(function: Function) -> set[Op]:
    """The promises of divisibility on tiles from memory, which have no runs unless a hint says so."""
    hints = [op for op in function.body.walk() if is_hint(op, "divisibility") and op.result.shape]
    users = function.body.users() if hints else {}
    alone = [op for op in hints if not any(is_hint(user, "contiguity", "constancy") for user in users[op.result])]
    return {op for op in alone if not may_count_up(op.result, through_scaling=True)}


def broken_promise(op: Op, value: Array, on_every_element: bool) -> tuple[Array, str] | None:
    """The elements of which a `hint` is false, and what it promised; or None if it is true."""
    tile, fact, sizes, dtype = np.atleast_1d(value), op.attrs["fact"], op.attrs["values"], op.result.dtype
    if dtype.is_floating() or dtype.bits == 1:
        if fact != "constancy":
            return None
        tile = tile.view(f"u{tile.itemsize}")
    unit, wrong = dtype.element_ty.itemsize if dtype.is_ptr() else 1, np.zeros(tile.shape, bool)
    if fact == "non_negative":
        wrong, promise = tile < 0, "tl.assume promises that the value is not negative"
    elif fact == "divisibility":
        # It speaks of the first element of each run that counts up by one.
        wrong = tile.astype("u8") % np.uint64(max(sizes)) != 0
        for axis in () if on_every_element else range(tile.ndim):
            wrong &= ~_follows(tile, axis, unit)
        promise = f"tl.multiple_of promises a multiple of {max(sizes)}{' bytes' * dtype.is_ptr()}"
    else:
        for axis, size in enumerate(sizes):
            within_run = (np.arange(tile.shape[axis]) % size != 0).reshape(-1, *[1] * (tile.ndim - 1 - axis))
            wrong |= within_run & ~_follows(tile, axis, unit if fact == "contiguity" else 0)
        runs = sizes[0] if len(sizes) == 1 else list(sizes)
        if fact == "contiguity":
            # Kernels send the indices past a ragged edge back to 0, promise this anyway, and discard what they read.
            wrong, promise = wrong & (tile != 0), f"tl.max_contiguous promises runs of {runs} that count up by one"
        else:
            promise = f"tl.max_constancy promises runs of {runs} equal values"
    return (wrong.reshape(np.shape(value)), promise) if wrong.any() else None
