"""The index analysis: all that the compiler knows of integers, addresses and masks.

Integers wrap, and the IR cannot tell an index from a hash. So a fact here is proven for every input, or comes with a
scalar condition that the code must test at run time. One thing is assumed: an offset whose sums and products overflow
is not used in a live access. The checker reports a kernel that does so.

    facts.py      `IndexAnalysis`: for each value its interval (intervals.py) and its runs along each axis (runs.py)
    hints.py      how far a promise of divisibility holds of a tile
    affine.py     a tile as `origin + Σ index × stride`
    masks.py      a mask as a count of live elements along each axis
    bounds.py     whether two comparisons with a limit are the same one
    steps.py      how a tile steps along one row, where the whole of it is not affine
    iterations.py in which of a loop's iterations a comparison holds
    views.py      which axis becomes which, through a change of shape
    addresses.py  whether a tile's addresses all differ, whether two tiles have the same, and where a row starts
    grid.py       how many programs a kernel can have before its own arithmetic on their numbers wraps
"""

from .facts import IndexAnalysis
from .masks import AffineReader
from .steps import Steps

__all__ = ["AffineReader", "IndexAnalysis", "Steps"]
