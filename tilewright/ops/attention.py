"""`scaled_dot_product_attention`: shapes, launches and gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import cdiv, next_power_of_2
from . import attention_kernels as kernels
from .arguments import (
    FLOATS,
    accumulator_dtype,
    autocast,
    broadcast,
    check_dtypes,
    check_numbers,
    check_tensors,
    common_shape,
)
from .configurations import dot_precision, for_attention, machine_of
from .registration import primitive, public, save_with_statistics
from .tiles import is_wide, strided

_NAME = "scaled_dot_product_attention"
_LARGEST_HEAD = 512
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


def _launch(kernel: Any, tensors: list[Any], scale: float, causal: bool, softcap: float, **flags: bool) -> None:
    """`tensors` start with query, key, value and mask."""
    q, k, v, mask = tensors[:4]
    (batch, heads, queries, d), (_, key_heads, keys, dv) = q.shape, v.shape
    own, other = (keys, queries) if kernel is kernels.attention_backward_keys else (queries, keys)
    if not batch * heads * own:
        return
    held = 1 if kernel is kernels.attention_forward else 2
    head = next_power_of_2(max(d, dv, 16))
    tiling = for_attention(machine_of(q), own, other, head, q.element_size(), held, mask is not None)
    wide = is_wide(*[x for x in tensors if x is not None and x.ndim == 4])
    with_strides = [x if x is None or x.ndim < 4 else strided(x) for x in tensors]
    kernel[(batch * heads * cdiv(own, tiling.rows),)](
        *with_strides, heads, heads // key_heads, queries, keys, scale, **flags, CAUSAL=causal, D=d, DV=dv,
        PRECISION=dot_precision(q.dtype), WIDE=wide, OWN=tiling.rows, STEP=tiling.columns, CAP=softcap,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


# Saved programs may have no softcap, and the dispatcher drops one that equals the default, which means no cap.
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal, float softcap=0.0"


@primitive(
    f"_{_NAME}_backward(Tensor upstream, Tensor out, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    lambda upstream, out, lse, *rest: tuple([_like(x, x.shape[3]) for x in rest[:3]]),
)
def _gradients(
    outputs: Any, upstream: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    scale: float, causal: bool, softcap: float = 0.0,
) -> None:  # fmt: skip
    upstream, out, q, k, v = _dense_features(upstream, out, q, k, v)
    (batch, heads, queries, _), (_, key_heads, keys, dv) = q.shape, v.shape
    lse, sums = lse.contiguous(), lse.new_empty(lse.shape)
    kernels.attention_row_sums[(batch * heads * cdiv(queries, _SUM_ROWS),)](
        strided(out), strided(upstream), sums, heads, queries, DV=dv, WIDE=is_wide(out, upstream), OWN=_SUM_ROWS
    )
    given = [q, k, v, mask, upstream, lse, sums]
    _launch(kernels.attention_backward_queries, [*given, outputs[0]], scale, causal, softcap)
    by_head = outputs[1:] if heads == key_heads else [_like(x, x.shape[3], heads) for x in (k, v)]
    _launch(kernels.attention_backward_keys, [*given, *by_head], scale, causal, softcap)
    for parts, total in zip(by_head, outputs[1:]):
        if parts is not total:
            kernels.attention_group_sums[(batch * key_heads * cdiv(keys, _SUM_ROWS),)](
                strided(parts), strided(total), key_heads, heads // key_heads, keys, D=total.shape[3],
                WIDE=is_wide(parts, total), OWN=_SUM_ROWS,
            )  # fmt: skip


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    out, lse = output
    save_with_statistics(ctx, lse, out, *inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if ctx.needs_input_grad[3]:
        raise NotImplementedError(f"{_NAME} has no gradient for attn_mask: detach it")
    if upstream is None:
        return (None,) * 7
    lse, out, *inputs = ctx.saved_tensors
    return *_gradients(upstream, out, lse, *inputs, *ctx.options), None, None, None, None


@primitive(f"_{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate, _save, _backward)
def _attention(
    outputs: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, softcap: float = 0.0
) -> None:
    tensors = [*_dense_features(q, k, v), mask, *outputs]
    _launch(kernels.attention_forward, tensors, scale, causal, softcap, POSITIVE=scale > 0)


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


@public(
    f"{_NAME}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False, *, float? softcap=None) -> Tensor"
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
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout.

    With `softcap`, each scaled score s becomes `softcap * tanh(s / softcap)` before the mask applies.
    """
    check_tensors(_NAME, query=query, key=key, value=value, attn_mask=attn_mask, optional=("attn_mask",))
    check_numbers(_NAME, scale=scale, softcap=softcap)
    if softcap is not None and not 0 < softcap < 1e38:
        raise ValueError(f"{_NAME}: softcap must be None, or above 0 and below 1e38, not {softcap}")
    q, k, v = autocast(query), autocast(key), autocast(value)
    check_dtypes(_NAME, FLOATS, query=q)
    check_dtypes(_NAME, (q.dtype,), key=k, value=v)
    check_dtypes(_NAME, (torch.bool, *FLOATS), attn_mask=attn_mask)
    if dropout_p != 0:
        raise NotImplementedError(f"{_NAME}: dropout_p must be 0, not {dropout_p}")
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        shapes = f"query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
        raise ValueError(f"{_NAME}: the shapes of {shapes} do not fit together")
    if q.shape[-1] > _LARGEST_HEAD or v.shape[-1] > _LARGEST_HEAD:
        sizes = f"query has {q.shape[-1]} and value {v.shape[-1]}"
        raise NotImplementedError(f"{_NAME}: the head size can be at most {_LARGEST_HEAD}, but {sizes}")

    leading = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    for_keys = _leading_for_keys(q, k, v, leading, enable_gqa)
    queries, keys = q.shape[-2], k.shape[-2]
    out, _ = _attention(
        _four_axes("query", q, leading, q.shape[-2:]),
        _four_axes("key", k, for_keys, k.shape[-2:]),
        _four_axes("value", v, for_keys, v.shape[-2:]),
        None if attn_mask is None else _four_axes("attn_mask", attn_mask, leading, (queries, keys)),
        1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale,
        is_causal,
        0.0 if softcap is None else float(softcap),
    )
    return out if len(leading) == 2 else out.view(*leading, queries, v.shape[-1])
