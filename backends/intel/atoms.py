"""DPAS as matrix atoms, and which one a dot gets.

The fragments are from cl_intel_subgroup_matrix_multiply_accumulate and its _tf32 companion, for sub-groups of 16.
"""

from __future__ import annotations

from functools import cache

from ...compiler.analysis.index import IndexAnalysis
from ...compiler.ir import Op
from ...compiler.ir import types as t
from ...compiler.ir.types import DType
from ...compiler.layout.bits import powers_below
from ...compiler.layout.hardware import Hardware
from ...compiler.layout.mma import Fragment, MmaAtom, columns, rows
from .chips import CHIP
from .copies.block_plan import is_aligned_block_copy
from .targets import SUBGROUP, WORDS

_NAMES = {t.float16: "f16", t.bfloat16: "bf16", t.float32: "tf32", t.int8: "i8", t.uint8: "u8"}
_ROWS = 8  # the largest repeat count
_DEPTH_BYTES = 32  # eight systolic stages, each of which takes one 32-bit word along K
_A_FRAGMENTS = {
    1: Fragment(columns(1) + rows(1, 2, 4), columns(2, 4, 8, 16)),  # two columns to a lane
    2: Fragment(rows(1, 2, 4), columns(1, 2, 4, 8)),
    4: Fragment(rows(2, 4), columns(1, 2, 4) + rows(1)),  # the upper eight lanes have the odd rows
}


@cache
def dpas(a: DType, b: DType, c: DType) -> MmaAtom:
    """A lane holds a column of C, and a column of B, whose neighbouring rows share a word (the VNNI packing)."""
    depth, lanes = _DEPTH_BYTES // a.itemsize, columns(*powers_below(SUBGROUP))
    in_b, in_c = (Fragment(rows(*powers_below(height)), lanes) for height in (depth, _ROWS))
    name, builtin = f"dpas.m{_ROWS}n{SUBGROUP}k{depth}.{_NAMES[a]}.{_NAMES[b]}", f"{_NAMES[a]}_{_NAMES[b]}_matrix_mad"
    fragments = _A_FRAGMENTS[a.itemsize], in_b, in_c
    return MmaAtom(name, "xe.dpas", (_ROWS, SUBGROUP, depth), (a, b, c), *fragments, f"{builtin}_k{depth}")


class XeHardware(Hardware):
    chip, words = CHIP, WORDS
    has_tile_prefetches = has_scalar_registers = True
    panel_width = 32  # each 16-bit element that is gathered from shared memory arrives in a whole register

    def prefetches_tile(self, load: Op, facts: IndexAnalysis) -> bool:
        return is_aligned_block_copy(load, facts)

    def mma_atom(self, dot: Op) -> MmaAtom | None:
        a, b, c = (value.dtype for value in dot.operands)
        if a not in _NAMES or b not in _NAMES or a is t.float32 and dot.attrs["precision"] != "tf32":
            return None
        return dpas(a, b, c) if dot.operands[0].shape[-1] * a.itemsize >= _DEPTH_BYTES else None
