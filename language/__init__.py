"""What a kernel may say: the names and behaviour of `triton.language` 3.6."""

# ruff: noqa: F401

from ..compiler.ir.types import DType as dtype
from ..compiler.ir.types import PointerType as pointer_type
from ..compiler.ir.types import TileType as block_type
from ..compiler.ir.types import (
    bfloat16,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from . import math
from .debugging import (
    assume,
    debug_barrier,
    device_assert,
    device_print,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from .loops import range, static_range
from .math import abs, ceil, div_rn, exp, exp2, floor, fma, log, log2, rsqrt, sigmoid, sqrt, sqrt_rn
from .memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from .operators import PropagateNan, add, cdiv, clamp, maximum, minimum, mul, sub, where
from .products import dot
from .promotion import cast
from .reductions import associative_scan, cumsum, max, min, reduce, sum
from .tiles import (
    arange,
    broadcast,
    broadcast_to,
    expand_dims,
    full,
    join,
    num_programs,
    permute,
    program_id,
    reshape,
    split,
    trans,
    zeros,
    zeros_like,
)
from .values import constexpr, tensor
