"""`tl.core`: every public name of the language, gathered from the module that defines it."""

# ruff: noqa: F401

from builtins import slice, tuple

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
from .block_pointers import advance, make_block_ptr
from .debugging import (
    assume,
    debug_barrier,
    device_assert,
    device_print,
    expect_zero,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from .descriptors import load_tensor_descriptor, make_tensor_descriptor, store_tensor_descriptor, tensor_descriptor
from .dtypes import const, constexpr_type, get_int_dtype, pi32_t, str_to_ty, tensor_descriptor_type, tuple_type, void
from .indexing import cat, flip, gather, interleave
from .loops import condition, range, static_range
from .math import (
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)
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
from .microscaling import dot_scaled
from .operators import PropagateNan, add, cdiv, clamp, maximum, minimum, mul, sub, swizzle2d, where
from .per_element import extern_elementwise, inline_asm_elementwise, map_elementwise
from .products import dot
from .random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from .reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    histogram,
    max,
    min,
    reduce,
    reduce_or,
    softmax,
    sum,
    xor_sum,
)
from .semantics.aggregates import aggregate as _aggregate
from .semantics.aggregates import aggregate_replace
from .semantics.promotion import cast, to_tensor
from .semantics.source import builtin, constexpr_function, must_use_result
from .semantics.source import builtin as extern
from .semantics.values import MAX_TILE_ELEMENTS as TRITON_MAX_TENSOR_NUMEL
from .semantics.values import constexpr, tensor
from .semantics.values import unwrap as _unwrap_if_constexpr
from .sorting import bitonic_merge, sort, topk
from .synchronisation import atomic_load, atomic_poll, atomic_store
from .tiles import (
    arange,
    broadcast,
    broadcast_to,
    expand_dims,
    full,
    item,
    join,
    num_programs,
    permute,
    program_id,
    ravel,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)

CONSTEXPR_0 = constexpr(0)
