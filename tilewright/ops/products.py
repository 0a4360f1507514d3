"""`matmul` and `linear`: shapes, epilogues and gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.ir import CompilationError
from ..runtime.jit import JITFunction
from . import epilogues
from .arguments import (
    FLOATS,
    NUMBERS,
    accumulator_dtype,
    autocast,
    broadcast,
    check_dtypes,
    check_tensors,
    common_shape,
)
from .columns import sum_columns
from .epilogue_names import name_of, named
from .product_kernel import multiply_into
from .registration import primitive, public

_OPERANDS = (*FLOATS, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_STORABLE = (*_OPERANDS, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)


def _allocate(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, *_: Any) -> Tensor:
    """The primitives multiply two batches of matrices, or else each row of `a`, of any rank, by one matrix."""
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype)


def _product_like(model: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """In the model's order, so that autograd need not copy a weight's gradient to match the weight."""
    if model.ndim == b.ndim and model.stride(-2) == 1 and model.stride(-1) != 1:
        return _product(b.mT, a.mT, None, model.dtype).mT
    return _product(a, b, None, model.dtype)


def _operand_gradients(needed: Sequence[bool], d_acc: Tensor, a: Tensor, b: Tensor, bias: Any) -> tuple[Any, ...]:
    if a.element_size() == 1:
        raise NotImplementedError(f"a product of {a.dtype} operands has no gradient")
    if d_acc.dtype != a.dtype:
        d_acc = d_acc.to(a.dtype)
    if 1 not in d_acc.stride()[-2:]:  # such as the gradient of a sum
        d_acc = d_acc.contiguous()
    d_a = _product_like(a, d_acc, b.mT) if needed[0] else None
    if a.ndim != b.ndim:
        height = math.prod(a.shape[:-1])
        a, d_acc = a.reshape(height, a.shape[-1]), d_acc.reshape(height, b.shape[1])
    d_b = _product_like(b, a.mT, d_acc) if needed[1] else None
    return d_a, d_b, sum_columns(d_acc, bias.dtype) if needed[2] else None


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    return *_operand_gradients(ctx.needs_input_grad, upstream, *ctx.saved_tensors), None


@primitive("_product(Tensor a, Tensor b, Tensor? bias, ScalarType dtype) -> Tensor", _allocate, _save, _backward)
def _product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    multiply_into(out, a, b, bias)


def _save_fused(ctx: Any, inputs: Any, output: Tensor) -> None:
    a, b, bias, _, ctx.epilogue, ctx.numbers, ctx.order, ctx.pick, *tensors = inputs
    ctx.passes_through = named(ctx.epilogue) is epilogues.residual
    ctx.save_for_backward(a, b, bias, *([] if ctx.passes_through else tensors))


def _backward_fused(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    """The accumulator is not saved: the product is recomputed, which is dead code unless the gradient reads it."""
    (a, b, bias, *tensors), needed = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.pick is not None:
        raise NotImplementedError("an epilogue has no second derivative")
    if not hasattr(named(ctx.epilogue), "gradient"):
        advice = "give it one with tilewright.ops.epilogues.gradient_of, or call it under torch.no_grad()"
        raise NotImplementedError(f"the epilogue {named(ctx.epilogue).__name__} has no gradient: {advice}")

    def gradient(pick: int) -> Tensor:
        """0 picks the accumulator's, and each further number that of one of the epilogue's tensors."""
        if ctx.passes_through:
            return upstream
        dtype = (a, *tensors)[pick].dtype
        return _fused(a, b, bias, dtype, ctx.epilogue, ctx.numbers, "t" + ctx.order, pick, [upstream, *tensors])

    operands = _operand_gradients(needed, gradient(0), a, b, bias) if any(needed[:3]) else (None,) * 3
    # Between the operands and the epilogue's tensors stand five settings; after them, `registration`'s own argument.
    extras = [gradient(1 + i) if is_needed else None for i, is_needed in enumerate(needed[8:-1])]
    return *operands, *[None] * 5, *extras


def _literal(text: str) -> float:
    return text == "True" if text in ("True", "False") else float(text)


@primitive(
    "_fused_product(Tensor a, Tensor b, Tensor? bias, ScalarType dtype, str epilogue, Scalar[] numbers, "
    "str order, int? pick, Tensor[] tensors) -> Tensor",
    _allocate,
    _save_fused,
    _backward_fused,
)
def _fused(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, epilogue: str, numbers: list[float],
    order: str, pick: int | None, tensors: list[Tensor],
) -> None:  # fmt: skip
    """`order` says how the tensors (t), numbers (n) and literals (l) interleave as the epilogue's arguments. The
    literals follow it, each after a space."""
    function = named(epilogue) if pick is None else vars(named(epilogue))["gradient"]
    kinds, *literals = order.split(" ")
    supplies = {"t": iter(tensors), "n": iter(numbers), "l": map(_literal, literals)}
    extras = [next(supplies[kind]) for kind in kinds]
    try:
        multiply_into(out, a, b, bias, function, extras, pick)
    except CompilationError:
        try:  # the kernel knows the function only as EPILOGUE, so say which one does not fit
            function.signature.bind(None, *extras)
        except TypeError as error:
            raise TypeError(f"epilogue_args do not fit {function.__name__}{function.signature}: {error}") from None
        raise


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def _multiply(
    operator: str, a: Tensor, b: Tensor, bias: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None,
    epilogue: Any, args: Sequence[Any],
) -> Tensor:  # fmt: skip
    """`a` and `b` are as the primitives take them, and `shape` is the result's as the caller knows it."""
    dtype = dtype or (a.dtype if a.element_size() > 1 else accumulator_dtype(a.dtype))
    if dtype not in _STORABLE:
        raise TypeError(f"{operator}: out_dtype cannot be {dtype}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{operator}: epilogue_args must be a tuple, not {type(args).__name__}")
    if epilogue is None:
        if args:
            raise ValueError(f"{operator}: epilogue_args were given without an epilogue")
        return _shaped(_product(a, b, bias, dtype), shape)
    if not isinstance(epilogue, JITFunction):
        raise TypeError(f"{operator}: the epilogue must be a @tw.jit function, not {type(epilogue).__name__}")
    # torch.export cannot save a list of numbers that is empty or of mixed types. So there, floats and bools are
    # written out as text, and the list has the integers, or else one that nothing reads.
    is_exported = torch.compiler.is_exporting()
    tensors, numbers, order, literals = [], [], "", ""
    for position, arg in enumerate(args):
        if is_exported and isinstance(arg, (float, bool)):
            literals += f" {arg}"
            order += "l"
            continue
        if isinstance(arg, NUMBERS):
            numbers.append(arg)
            order += "n"
            continue
        name = f"epilogue_args[{position}]"
        check_tensors(operator, input=a, **{name: arg})
        check_dtypes(operator, _STORABLE, **{name: arg})
        tensors.append(_shaped(broadcast(operator, name, arg, shape), (*a.shape[:-1], b.shape[-1])))
        order += "t"
    if is_exported and not numbers:
        numbers.append(0)
    name = name_of(epilogue._handle)
    return _shaped(_fused(a, b, bias, dtype, name, numbers, order + literals, None, tensors), shape)


@public("matmul(Tensor input, Tensor other, *, ScalarType? out_dtype=None) -> Tensor")
def matmul(
    input: Tensor,
    other: Tensor,
    *,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.matmul`, then `epilogue(acc, *epilogue_args)` on each tile of the accumulator, before it is rounded."""
    check_tensors("matmul", input=input, other=other)
    a, b = autocast(input), autocast(other)
    check_dtypes("matmul", _OPERANDS, input=a)
    check_dtypes("matmul", (a.dtype,), other=b)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if b.ndim == 1:
        b = b[:, None]
    elif b.ndim > 2:
        a = a[None] if a.ndim == 1 else a
        a = broadcast("matmul", "input", a, (*batch, *a.shape[-2:])).flatten(0, -3)
        b = broadcast("matmul", "other", b, (*batch, *b.shape[-2:])).flatten(0, -3)
    return _multiply("matmul", a, b, None, shape, out_dtype, epilogue, epilogue_args)


def _bias_dtypes(operands: torch.dtype) -> Sequence[torch.dtype]:
    if operands == torch.int8:
        return (torch.int32,)
    return (operands,) if operands in FLOATS else FLOATS


@public("linear(Tensor input, Tensor weight, Tensor? bias=None, *, ScalarType? out_dtype=None) -> Tensor")
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`. An epilogue, as in `matmul`, sees the accumulator with the bias added."""
    check_tensors("linear", input=input, weight=weight, bias=bias, optional=("bias",))
    input, weight, bias = autocast(input), autocast(weight), None if bias is None else autocast(bias)
    check_dtypes("linear", _OPERANDS, input=input)
    check_dtypes("linear", (input.dtype,), weight=weight)
    if input.ndim == 0 or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ValueError(f"linear: input of shape {tuple(input.shape)} does not fit weight of {tuple(weight.shape)}")
    b = weight.t() if weight.ndim == 2 else weight[:, None]
    shape = (*input.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        check_dtypes("linear", _bias_dtypes(input.dtype), bias=bias)
        if bias.ndim <= 1:
            bias = broadcast("linear", "bias", bias, b.shape[1:])
        elif epilogue is None and not epilogue_args:
            epilogue, epilogue_args = epilogues.residual, (broadcast("linear", "bias", bias, shape),)
            bias = None
        else:
            raise ValueError(f"linear: with an epilogue, bias must be a vector, not of shape {tuple(bias.shape)}")
    return _multiply("linear", input, b, bias, shape, out_dtype, epilogue, epilogue_args)
