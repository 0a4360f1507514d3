"""How each operator may be split among ranks. A rule takes the operator, and then the operator's own arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from .. import epilogues
from ..arguments import FLOATS, SEED_LIMIT, accumulator_dtype, check_tensors, common_shape
from .sharding import Label, Operand, on_shards

Operator = Callable[..., Tensor]


def _product(
    operator: Operator, operands: list[Operand], result: Sequence[Label], epilogue: Any = None,
    epilogue_args: Sequence[Any] = (), out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Each rank can take a part of K only if all that follows the product is a sum."""
    is_sum = (epilogue is None or epilogue is epilogues.residual) and (out_dtype or operands[0].tensor.dtype) in FLOATS
    if not (is_sum and operands[0].tensor.dtype in FLOATS and all([isinstance(x, Tensor) for x in epilogue_args])):
        operands = [Operand(x.tensor, [None if label == "k" else label for label in x.labels]) for x in operands]
    count = len(operands)

    def local(*shards: Any) -> Tensor:
        return operator(*shards[:count], epilogue=epilogue, epilogue_args=shards[count:], out_dtype=out_dtype)

    return on_shards(local, [*operands, *[Operand(x, result, is_added=True) for x in epilogue_args]], result)


def matmul(operator: Operator, input: Tensor, other: Tensor, **options: Any) -> Tensor:
    check_tensors("matmul", input=input, other=other)
    rows, columns = ["m"] * (input.ndim > 1), ["n"] * (other.ndim > 1)
    return _product(
        operator, [Operand(input, [*rows, "k"]), Operand(other, ["k", *columns])], rows + columns, **options
    )


def linear(operator: Operator, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    check_tensors("linear", input=input, weight=weight)
    columns = ["n"] * (weight.ndim > 1)
    operands = [Operand(input, ["k"]), Operand(weight, [*columns, "k"]), Operand(bias, columns, is_added=True)]
    return _product(operator, operands, columns, **options)


def softmax(operator: Operator, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    labels = [None if dim in (None, axis, axis - input.ndim) else axis for axis in range(input.ndim)]
    return on_shards(lambda x: operator(x, dim, *args, **kwargs), [Operand(input, labels)], labels)


def _norm(local: Operator, shape: Any, *tensors: Tensor | None) -> Tensor:
    whole = [None] * (len(shape) if isinstance(shape, (tuple, list)) else 1)
    return on_shards(local, [Operand(x, whole) for x in tensors], whole)


def layer_norm(
    operator: Operator, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _norm(lambda x, w, b: operator(x, normalized_shape, w, b, eps), normalized_shape, input, weight, bias)


def rms_norm(operator: Operator, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    return _norm(lambda x, w: operator(x, normalized_shape, w, eps), normalized_shape, input, weight)


def swiglu(operator: Operator, gate: Tensor, up: Tensor | None = None) -> Tensor:
    last = [None if up is None else "n"]
    return on_shards(operator, [Operand(gate, last), Operand(up, last)], last)


def rope(operator: Operator, input: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    return on_shards(lambda *x: operator(*x, **options), [Operand(x, [None]) for x in (input, cos, sin)], [None])


def scaled_dot_product_attention(
    attend: Operator, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: Any = None, enable_gqa: bool = False, *, softcap: Any = None,
) -> Tensor:  # fmt: skip
    """A causal mask counts positions from the first query, so there the queries stay together."""
    check_tensors("scaled_dot_product_attention", query=query, key=key, value=value)
    rows, seeds = None if is_causal else "query", None
    if dropout_p:  # drawn as a DTensor, so that PyTorch's rules for random numbers across ranks apply
        leading = common_shape(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        seeds = torch.randint_like(query.detach()[..., 0].expand(*leading, -1), SEED_LIMIT, dtype=torch.int64)
    operands = [Operand(query, [rows, None]), Operand(key, [None, None]), Operand(value, [None, None])]
    operands += [Operand(attn_mask, [rows, None]), Operand(seeds, [rows])]
    settings = dict(dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, softcap=softcap)
    return on_shards(lambda *shards: attend(*shards, **settings), operands, [rows, None])


def cross_entropy(
    operator: Operator, input: Tensor, target: Tensor, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """Samples may be split, and classes not. PyTorch adds up the samples' losses."""
    check_tensors("cross_entropy", input=input, target=target)
    samples: list[Label] = [*range(target.ndim)]
    operands = [Operand(input, [*samples[:1], None, *samples[1:]]), Operand(target, samples), Operand(weight, [None])]
    each = "none" if reduction in ("mean", "sum") else reduction
    losses = on_shards(
        lambda *x: operator(*x, size_average, ignore_index, reduce, each, label_smoothing), operands, samples
    )
    if reduction == "none":
        return losses

    def counted(_: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        is_counted = labels.long() != ignore_index
        return is_counted if weights is None else weights[labels.long() * is_counted] * is_counted

    def total(terms: Any) -> Tensor:
        everywhere = [Replicate()] * terms.device_mesh.ndim
        return terms.sum(dtype=accumulator_dtype(input.dtype)).redistribute(placements=everywhere)

    result = total(losses) if reduction == "sum" else total(losses) / total(on_shards(counted, operands, samples))
    return result.to(losses.dtype)
