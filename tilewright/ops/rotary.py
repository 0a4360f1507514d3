"""`rope`: rotary position embedding."""

from __future__ import annotations

from typing import Any, no_type_check

import torch
from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv, next_power_of_2
from .arguments import FLOATS, broadcast, check_dtypes, check_tensors
from .configurations import for_rows, machine_of
from .registration import primitive, public
from .replay import launch
from .tiles import index, is_wide, load_tile, rows_of, store_tile, strided, widened

_LARGEST_HEAD = 16384  # a program holds whole heads


@jit
def _load_pairs(matrix, i, j, height, pairs, INTERLEAVED: tl.constexpr):
    """The first and second member of each pair."""
    pointer, down, across = matrix
    if INTERLEAVED:
        both = tl.reshape(tl.join(2 * j, 2 * j + 1), (2 * j.shape[0],))
        tile = widened(load_tile(matrix, i, both, height, 2 * pairs))
        return tl.split(tl.reshape(tile, (i.shape[0], j.shape[0], 2)))
    second = (pointer + pairs * across.to(j.dtype), down, across)
    return widened(load_tile(matrix, i, j, height, pairs)), widened(load_tile(second, i, j, height, pairs))


@jit
@no_type_check
def rotate(
    tensors, heads, height, pairs, INTERLEAVED: tl.constexpr, SHARED: tl.constexpr, TRANSPOSED: tl.constexpr,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """With SHARED, a pair has one angle; otherwise each member has its own. TRANSPOSED gives the gradient."""
    tiles = tl.cdiv(height, ROWS)
    head, rest = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads  # neighbours share their angles
    z, i, j = (rest // tiles).to(tl.int64), rows_of(rest % tiles, ROWS), index(tl.arange(0, BN), WIDE)
    x, cos, sin, out = [(t[0] + z * t[1] + head * t[2], t[3], t[4]) for t in tensors]
    x1, x2 = _load_pairs(x, i, j, height, pairs, INTERLEAVED)
    if SHARED:
        cos1 = cos2 = widened(load_tile(cos, i, j, height, pairs))
        sin1 = sin2 = widened(load_tile(sin, i, j, height, pairs))
    else:
        cos1, cos2 = _load_pairs(cos, i, j, height, pairs, INTERLEAVED)
        sin1, sin2 = _load_pairs(sin, i, j, height, pairs, INTERLEAVED)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    if INTERLEAVED:
        store_tile(out, tl.reshape(tl.join(y1, y2), (ROWS, 2 * BN)), i, tl.arange(0, 2 * BN), height, 2 * pairs)
    else:
        store_tile(out, y1, i, j, height, pairs)
        store_tile((out[0] + pairs * out[2].to(j.dtype), out[1], out[2]), y2, i, j, height, pairs)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, cos, sin, ctx.interleaved, ctx.transposed = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    if any(ctx.needs_input_grad[1:3]):
        raise NotImplementedError("rope has no gradient for cos or sin: detach them")
    return _rope(upstream, *ctx.saved_tensors, ctx.interleaved, not ctx.transposed), *[None] * 4


def _allocate(x: Tensor, *_: Any) -> Tensor:
    """Heads that were split off a projection stay where they are, so that its gradient needs no copy."""
    return torch.empty_like(x) if x.stride(-1) == 1 and x.ndim <= 4 else x.new_empty(x.shape)


@primitive(
    "_rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool transposed) -> Tensor", _allocate, _save, _backward
)
def _rope(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> None:
    if not x.numel():
        return
    views = [t if t.ndim == 4 else t[None, None, None].flatten(0, -4) for t in (x, cos, sin, out)]
    batch, heads, height, size = views[0].shape
    tiling, columns = for_rows(machine_of(x), size), next_power_of_2(size // 2)
    rows = min(tiling.rows, next_power_of_2(height))
    launch(
        rotate, (batch * heads * cdiv(height, rows),),
        tuple(map(strided, views)), heads, height, size // 2, INTERLEAVED=interleaved, SHARED=cos.shape[-1] < size,
        TRANSPOSED=transposed, WIDE=is_wide(*views), ROWS=rows, BN=columns, num_warps=tiling.warps,
    )  # fmt: skip


@public("rope(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=False) -> Tensor")
def rope(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`input * cos + rotate_half(input) * sin`, as in Llama; with `interleaved`, neighbours pair up, as in GPT-J.

    `cos` and `sin` broadcast to `input`. Their last axis is as long as its own, or half as long for one angle a pair.
    """
    check_tensors("rope", input=input, cos=cos, sin=sin)
    check_dtypes("rope", FLOATS, input=input, cos=cos, sin=sin)
    if input.ndim == 0 or input.shape[-1] % 2 or input.shape[-1] > _LARGEST_HEAD:
        rule = f"input's last axis must be even and at most {_LARGEST_HEAD}"
        raise ValueError(f"rope: {rule}, but its shape is {tuple(input.shape)}")
    size = input.shape[-1]
    shape = (*input.shape[:-1], size // 2 if cos.ndim and cos.shape[-1] == size // 2 else size)
    return _rope(input, broadcast("rope", "cos", cos, shape), broadcast("rope", "sin", sin, shape), interleaved, False)
