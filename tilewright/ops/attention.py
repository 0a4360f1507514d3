"""`scaled_dot_product_attention`: shapes, launches and gradients."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.sizes import cdiv, next_power_of_2
from . import attention_kernels as kernels
from .arguments import (
    FLOATS,
    SEED_LIMIT,
    accumulator_dtype,
    autocast,
    broadcast,
    check_dtypes,
    check_numbers,
    check_tensors,
    common_shape,
)
from .configurations import Tiling, dot_precision, for_attention, machine_of, share_of_keys
from .registration import primitive, public, save_with_statistics
from .replay import launch
from .tiles import dense, is_wide, strided

_NAME = "scaled_dot_product_attention"
_LARGEST_HEAD = 512
_FEW_QUERIES = 64  # with fewer, one head does not fill a tile
_SUM_ROWS = 32  # positions a program, in the kernels that only add


def _like(model: Tensor, features: int, heads: int | None = None) -> Tensor:
    """Where heads were split off a projection, they stay innermost, so that joining them again needs no copy."""
    batch, heads, length = model.shape[0], model.shape[1] if heads is None else heads, model.shape[2]
    if model.stride(1) < model.stride(2):
        return model.new_empty_strided(
            (batch, heads, length, features), (length * heads * features, features, heads * features, 1)
        )
    return model.new_empty(batch, heads, length, features)


def _dense_features(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(3) == 1 else x.contiguous() for x in tensors]


class _Options(NamedTuple):
    """The primitives' arguments after the mask. Saved programs may lack the last three, and the dispatcher drops those
    that equal their defaults."""

    scale: float
    causal: bool
    softcap: float = 0.0  # 0 for no cap
    dropout: float = 0.0
    seeds: Tensor | None = None  # with dropout, a random int64 for each query


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal, float softcap=0.0, float dropout=0.0, "
    "Tensor? seeds=None"
)


def _padded_head(q: Tensor, v: Tensor) -> int:
    return next_power_of_2(max(q.shape[3], v.shape[3], 16))


def _launch(
    kernel: Any, grid: tuple[int, ...], tiling: Tiling, tensors: list[Any], options: _Options, **more: Any
) -> None:
    """`tensors` start with query, key, value and mask."""
    (_, heads, queries, d), (_, key_heads, keys, dv) = tensors[0].shape, tensors[2].shape
    wide = is_wide(*[x for x in tensors if x is not None and x.ndim == 4])
    with_strides = [x if x is None or x.ndim < 4 else strided(x) for x in tensors]
    launch(
        kernel, grid, *with_strides, dense(options.seeds), heads, heads // key_heads, queries, keys, options.scale,
        options.dropout, **more, CAUSAL=options.causal, D=d, DV=dv, PRECISION=dot_precision(tensors[0].dtype),
        WIDE=wide, OWN=tiling.rows, STEP=tiling.columns, CAP=options.softcap, num_warps=tiling.warps,
        num_stages=tiling.stages,
    )  # fmt: skip


def _launch_backward(kernel: Any, own: int, other: int, tensors: list[Any], options: _Options) -> None:
    q, _, v, mask = tensors[:4]
    if matrices := q.shape[0] * q.shape[1]:
        tiling = for_attention(machine_of(q), own, other, _padded_head(q, v), q.element_size(), 2, mask is not None)
        _launch(kernel, (matrices * cdiv(own, tiling.rows),), tiling, tensors, options)


@primitive(
    f"_{_NAME}_backward(Tensor upstream, Tensor out, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    lambda upstream, out, lse, *rest: tuple([_like(x, x.shape[3]) for x in rest[:3]]),
)
def _gradients(
    outputs: Any, upstream: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    *rest: Any,
) -> None:  # fmt: skip
    upstream, out, q, k, v = _dense_features(upstream, out, q, k, v)
    (batch, heads, queries, _), (_, key_heads, keys, dv) = q.shape, v.shape
    lse, sums, options = lse.contiguous(), lse.new_empty(lse.shape), _Options(*rest)
    launch(
        kernels.attention_row_sums, (batch * heads * cdiv(queries, _SUM_ROWS),), strided(out), strided(upstream), sums,
        heads, queries, DV=dv, WIDE=is_wide(out, upstream), OWN=_SUM_ROWS,
    )  # fmt: skip
    given = [q, k, v, mask, upstream, lse, sums]
    _launch_backward(kernels.attention_backward_queries, queries, keys, [*given, outputs[0]], options)
    by_head = outputs[1:] if heads == key_heads else [_like(x, x.shape[3], heads) for x in (k, v)]
    _launch_backward(kernels.attention_backward_keys, keys, queries, [*given, *by_head], options)
    for parts, total in zip(by_head, outputs[1:]):
        if parts is not total:
            launch(
                kernels.attention_group_sums, (batch * key_heads * cdiv(keys, _SUM_ROWS),), strided(parts),
                strided(total), key_heads, heads // key_heads, keys, D=total.shape[3], WIDE=is_wide(parts, total),
                OWN=_SUM_ROWS,
            )  # fmt: skip


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    (out, lse), (*ctx.options, seeds) = output, _Options(*inputs[4:])
    save_with_statistics(ctx, lse, out, seeds, *inputs[:4])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if ctx.needs_input_grad[3]:
        raise NotImplementedError(f"{_NAME} has no gradient for attn_mask: detach it")
    if upstream is None:
        return (None,) * 9
    lse, out, seeds, *inputs = ctx.saved_tensors
    return *_gradients(upstream, out, lse, *inputs, *ctx.options, seeds), *[None] * 6


def forward_into(outputs: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> None:
    (out, lse), options, given = outputs, _Options(*rest), [*_dense_features(q, k, v), mask]
    (batch, heads, queries, _), (_, key_heads, keys, dv) = q.shape, v.shape
    if not lse.numel():
        return
    is_packed = not options.causal and heads > key_heads and queries < _FEW_QUERIES
    matrices, own = (batch * key_heads, heads // key_heads * queries) if is_packed else (batch * heads, queries)
    machine = machine_of(q)
    tiling = for_attention(machine, own, keys, _padded_head(q, v), q.element_size(), 1, mask is not None)
    programs, flags = matrices * cdiv(own, tiling.rows), {"POSITIVE": options.scale > 0, "PACKED": is_packed}
    share = keys if options.causal else share_of_keys(machine, tiling, programs, keys)
    if share >= keys:
        _launch(kernels.attention_forward, (programs,), tiling, [*given, out, lse], options, share=None, **flags)
        return
    parts = cdiv(keys, share)
    partial = lse.new_empty(batch * parts, heads, queries, dv), lse.new_empty(batch * parts, heads, queries)
    _launch(kernels.attention_forward, (programs, parts), tiling, [*given, *partial], options, share=share, **flags)
    merged = strided(out), lse, heads, queries, parts
    launch(kernels.attention_merge, (lse.numel(),), *partial, *merged, DV=dv, PARTS=next_power_of_2(parts))


_attention = primitive(f"_{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate, _save, _backward)(forward_into)


def _four_axes(name: str, x: Tensor, leading: tuple[int, ...], matrix: Any) -> Tensor:
    x = broadcast(_NAME, name, x, (*leading, *matrix))
    return x if x.ndim == 4 else x[None, None].flatten(0, -4)


def _leading_for_keys(q: Tensor, k: Tensor, v: Tensor, leading: tuple[int, ...], enable_gqa: bool) -> tuple[int, ...]:
    """The batch and head axes of keys and values: those of the result, but with fewer heads if queries share them."""
    if min(q.ndim, k.ndim, v.ndim) <= 2 or leading[-1] == k.shape[-3]:
        return leading
    heads, key_heads = leading[-1], k.shape[-3]
    if key_heads != 1 and not (enable_gqa and key_heads and q.shape[-3] % key_heads == 0):
        advice = "they must divide evenly" if enable_gqa else "pass enable_gqa=True for grouped queries"
        raise ValueError(f"{_NAME}: query has {heads} heads and key has {key_heads}; {advice}")
    return (*leading[:-1], key_heads) if heads and v.shape[-3] in (1, key_heads) else leading


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, seeds: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool, softcap: float | None,
) -> Tensor:  # fmt: skip
    """The public operator, for a caller that may have drawn the seeds for dropout itself."""
    check_tensors(_NAME, query=query, key=key, value=value, attn_mask=attn_mask, optional=("attn_mask",))
    check_numbers(_NAME, dropout_p=dropout_p, scale=scale, softcap=softcap)
    if softcap is not None and not 0 < softcap < 1e38:
        raise ValueError(f"{_NAME}: softcap must be None, or above 0 and below 1e38, not {softcap}")
    q, k, v = autocast(query), autocast(key), autocast(value)
    check_dtypes(_NAME, FLOATS, query=q)
    check_dtypes(_NAME, (q.dtype,), key=k, value=v)
    check_dtypes(_NAME, (torch.bool, *FLOATS), attn_mask=attn_mask)
    if dropout_p is None or not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be between 0 and 1, not {dropout_p}")
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        shapes = f"query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
        raise ValueError(f"{_NAME}: the shapes of {shapes} do not fit together")
    if q.shape[-1] > _LARGEST_HEAD or v.shape[-1] > _LARGEST_HEAD:
        sizes = f"query has {q.shape[-1]} and value {v.shape[-1]}"
        raise NotImplementedError(f"{_NAME}: the head size can be at most {_LARGEST_HEAD}, but {sizes}")

    leading = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    for_keys = _leading_for_keys(q, k, v, leading, enable_gqa)
    queries, keys = q.shape[-2], k.shape[-2]
    q = _four_axes("query", q, leading, q.shape[-2:])
    # From PyTorch's generator, so that seeding, checkpointing, CUDA graphs and torch.compile treat it as any dropout.
    if dropout_p:
        seeds = torch.randint(SEED_LIMIT, q.shape[:3], device=q.device) if seeds is None else seeds.reshape(q.shape[:3])
    out, _ = _attention(
        q,
        _four_axes("key", k, for_keys, k.shape[-2:]),
        _four_axes("value", v, for_keys, v.shape[-2:]),
        None if attn_mask is None else _four_axes("attn_mask", attn_mask, leading, (queries, keys)),
        1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale,
        is_causal,
        0.0 if softcap is None else float(softcap),
        float(dropout_p),
        seeds,
    )
    return out if len(leading) == 2 else out.view(*leading, queries, v.shape[-1])


@public(
    f"{_NAME}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False, *, float? softcap=None) -> Tensor",
    for_shards=attend,
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    softcap: float | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`.

    With `softcap`, each scaled score s becomes `softcap * tanh(s / softcap)` before the mask applies.
    """
    return attend(query, key, value, attn_mask, None, dropout_p, is_causal, scale, enable_gqa, softcap)
