"""`tl.core`: every public name of the language, gathered from the module that defines it.

To a type checker, `x as x` says that the name is exported.
"""

# ruff: noqa: F401

import typing as _typing
from builtins import slice as slice
from builtins import tuple as tuple

from ..compiler.ir.types import DType as _DType
from ..compiler.ir.types import PointerType as _PointerType
from ..compiler.ir.types import TileType as _TileType
from . import math as math
from .block_pointers import advance as advance
from .block_pointers import make_block_ptr as make_block_ptr
from .debugging import assume as assume
from .debugging import debug_barrier as debug_barrier
from .debugging import device_assert as device_assert
from .debugging import device_print as device_print
from .debugging import expect_zero as expect_zero
from .debugging import max_constancy as max_constancy
from .debugging import max_contiguous as max_contiguous
from .debugging import multiple_of as multiple_of
from .debugging import static_assert as static_assert
from .debugging import static_print as static_print
from .descriptors import load_tensor_descriptor as load_tensor_descriptor
from .descriptors import make_tensor_descriptor as make_tensor_descriptor
from .descriptors import store_tensor_descriptor as store_tensor_descriptor
from .descriptors import tensor_descriptor as tensor_descriptor
from .dtypes import constexpr_type as constexpr_type
from .dtypes import get_int_dtype as get_int_dtype
from .dtypes import pi32_t as pi32_t
from .dtypes import str_to_ty as str_to_ty
from .dtypes import tensor_descriptor_type as tensor_descriptor_type
from .dtypes import tuple_type as tuple_type
from .dtypes import void as void
from .indexing import cat as cat
from .indexing import flip as flip
from .indexing import gather as gather
from .indexing import interleave as interleave
from .loops import condition as condition
from .loops import range as range
from .loops import static_range as static_range
from .math import abs as abs
from .math import ceil as ceil
from .math import cos as cos
from .math import div_rn as div_rn
from .math import erf as erf
from .math import exp as exp
from .math import exp2 as exp2
from .math import fdiv as fdiv
from .math import floor as floor
from .math import fma as fma
from .math import log as log
from .math import log2 as log2
from .math import rsqrt as rsqrt
from .math import sigmoid as sigmoid
from .math import sin as sin
from .math import sqrt as sqrt
from .math import sqrt_rn as sqrt_rn
from .math import umulhi as umulhi
from .memory import atomic_add as atomic_add
from .memory import atomic_and as atomic_and
from .memory import atomic_cas as atomic_cas
from .memory import atomic_max as atomic_max
from .memory import atomic_min as atomic_min
from .memory import atomic_or as atomic_or
from .memory import atomic_xchg as atomic_xchg
from .memory import atomic_xor as atomic_xor
from .memory import load as load
from .memory import store as store
from .microscaling import dot_scaled as dot_scaled
from .operators import PropagateNan as PropagateNan
from .operators import add as add
from .operators import cdiv as cdiv
from .operators import clamp as clamp
from .operators import maximum as maximum
from .operators import minimum as minimum
from .operators import mul as mul
from .operators import sub as sub
from .operators import swizzle2d as swizzle2d
from .operators import where as where
from .per_element import extern_elementwise as extern_elementwise
from .per_element import inline_asm_elementwise as inline_asm_elementwise
from .per_element import map_elementwise as map_elementwise
from .products import dot as dot
from .random import pair_uniform_to_normal as pair_uniform_to_normal
from .random import philox as philox
from .random import philox_impl as philox_impl
from .random import rand as rand
from .random import rand4x as rand4x
from .random import randint as randint
from .random import randint4x as randint4x
from .random import randn as randn
from .random import randn4x as randn4x
from .random import uint_to_uniform_float as uint_to_uniform_float
from .reductions import argmax as argmax
from .reductions import argmin as argmin
from .reductions import associative_scan as associative_scan
from .reductions import cumprod as cumprod
from .reductions import cumsum as cumsum
from .reductions import histogram as histogram
from .reductions import max as max
from .reductions import min as min
from .reductions import reduce as reduce
from .reductions import reduce_or as reduce_or
from .reductions import softmax as softmax
from .reductions import sum as sum
from .reductions import xor_sum as xor_sum
from .semantics.aggregates import aggregate as _aggregate
from .semantics.aggregates import aggregate_replace as aggregate_replace
from .semantics.promotion import cast as cast
from .semantics.promotion import to_tensor as to_tensor
from .semantics.source import builtin as builtin
from .semantics.source import constexpr_function as constexpr_function
from .semantics.source import must_use_result as must_use_result
from .semantics.values import MAX_TILE_ELEMENTS as _MAX_TILE_ELEMENTS
from .semantics.values import tensor as tensor
from .semantics.values import unwrap as _unwrap_if_constexpr
from .sorting import bitonic_merge as bitonic_merge
from .sorting import sort as sort
from .sorting import topk as topk
from .synchronisation import atomic_load as atomic_load
from .synchronisation import atomic_poll as atomic_poll
from .synchronisation import atomic_store as atomic_store
from .tiles import arange as arange
from .tiles import broadcast as broadcast
from .tiles import broadcast_to as broadcast_to
from .tiles import expand_dims as expand_dims
from .tiles import full as full
from .tiles import item as item
from .tiles import join as join
from .tiles import num_programs as num_programs
from .tiles import permute as permute
from .tiles import program_id as program_id
from .tiles import ravel as ravel
from .tiles import reshape as reshape
from .tiles import split as split
from .tiles import squeeze as squeeze
from .tiles import trans as trans
from .tiles import unsqueeze as unsqueeze
from .tiles import view as view
from .tiles import zeros as zeros
from .tiles import zeros_like as zeros_like

if _typing.TYPE_CHECKING:
    from .semantics.annotations import bfloat16 as bfloat16
    from .semantics.annotations import const as const
    from .semantics.annotations import constexpr as constexpr
    from .semantics.annotations import float8e4b8 as float8e4b8
    from .semantics.annotations import float8e4b15 as float8e4b15
    from .semantics.annotations import float8e4nv as float8e4nv
    from .semantics.annotations import float8e5 as float8e5
    from .semantics.annotations import float8e5b16 as float8e5b16
    from .semantics.annotations import float16 as float16
    from .semantics.annotations import float32 as float32
    from .semantics.annotations import float64 as float64
    from .semantics.annotations import int1 as int1
    from .semantics.annotations import int8 as int8
    from .semantics.annotations import int16 as int16
    from .semantics.annotations import int32 as int32
    from .semantics.annotations import int64 as int64
    from .semantics.annotations import uint8 as uint8
    from .semantics.annotations import uint16 as uint16
    from .semantics.annotations import uint32 as uint32
    from .semantics.annotations import uint64 as uint64
else:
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
    from .dtypes import const
    from .semantics.values import constexpr

dtype = _DType
pointer_type = _PointerType
block_type = _TileType
extern = builtin
TRITON_MAX_TENSOR_NUMEL = _MAX_TILE_ELEMENTS
"""The most elements that a tile may have."""
CONSTEXPR_0 = constexpr(0)
"""Zero, as a constexpr."""
