"""What it takes to treat `indices % size` as contiguous when the indices' sign cannot be proved.

A remainder takes its dividend's sign, so its runs break where the dividend is negative. A start that comes from a
grouped order of programs never is, but the analysis cannot tell. So two passes build the access twice, under a test.
async_copies.py doubles one copy, whose tile is in shared memory either way. wrapped_indices.py doubles the whole loop,
since a tile in registers has one layout in both arms of a branch, and the wide load needs its own.

Nothing is assumed. The test is the index analysis's own, and what is here is only which remainders are worth
a test, and what takes their place.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.index import AffineReader
from ..ir import Builder, Op, Value


def sign_test(op: Op, reader: AffineReader) -> Value | None:
    """For a remainder whose dividend only counts up, and may be negative: a scalar that says that it is not."""
    if op.name != "rem" or reader.facts[op.operands[0]].non_negative:
        return None
    return reader.nowhere_negative(op.left)


def assuming_sign(b: Builder, remainder: Op, operands: Sequence[Value]) -> Value:
    """A remainder of these operands, for where its test has passed. One that is `masked` matters only below its
    divisor (see unwrap.py), where it changes nothing."""
    dividend, divisor = operands
    dividend = b.op("hint", dividend, fact="non_negative", values=(1,) * len(dividend.shape))
    return dividend if remainder.attrs.get("masked") else b.rem(dividend, divisor)
