"""Where the kernels that Inductor writes for Triton would give a wrong value, or could not be compiled.

Its C++ has none of these faults, so a model on the CPU would meet them only on coming to us. Each function takes
Inductor's own as its first argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from ..runtime.pytorch import internals

_WITHOUT_ATOMICS = (torch.int8, torch.uint8, torch.int16)
_MASK_BLOCK = 128  # queries, by `create_block_mask`'s default


def _magnitude(expression: Any, extents: Mapping[Any, Any], found: list[Any]) -> Any:
    """A bound on an integer expression's absolute value. Those of its sums and products are added to `found`."""
    if expression.is_Integer:
        return abs(expression)
    if expression in extents or (expression.is_Symbol and expression.is_positive):  # a loop's index, or a size
        return extents.get(expression, expression)
    parts = [_magnitude(part, extents, found) for part in expression.args]
    if not parts or expression.is_integer is not True:
        return sympy.Integer(1)
    match type(expression).__name__:
        case "ModularIndexing" | "Mod" | "PythonMod":
            return parts[-1]
        case "FloorDiv" | "CleanDiv":
            divisor = expression.args[1]
            is_fixed = divisor.is_positive and not divisor.free_symbols & extents.keys()
            return expression.func(parts[0], divisor) if is_fixed else parts[0]
        case "Pow" | "PowByNatural":
            found.append(parts[0] ** parts[1])
        case "Mul":
            found.append(math.prod(parts))
        case _:
            found.append(sum(parts))
    return found[-1]


def index_dtype(to_inductor: Callable[..., torch.dtype], features: Any) -> torch.dtype:
    """Inductor folds `arange(n) * 1000003` into index arithmetic, and then takes 32 bits if the addresses fit in them.
    With dynamic sizes, `fits_32_bits` guards the graph on its answer."""
    if to_inductor(features) != torch.int32:
        return torch.int64
    bounds: list[Any] = []
    for node in features.scheduler_nodes():
        for value in node.read_writes.index_exprs:
            _magnitude(value.index, dict(zip(value.var_names, value.size)), bounds)
    fits = all(internals.fits_32_bits(bound, []) for bound in dict.fromkeys(bounds))
    return torch.int32 if fits else torch.int64


def divide_sizes(to_inductor: Callable[..., str], printer: Any, quotient: Any) -> str:
    """`size / 7` is a Python float, but `/` gives float32. GPUs keep that, since most are slow at float64."""
    if set(internals.V.graph.device_types) - {"cpu"}:
        return to_inductor(printer, quotient)
    dividend, divisor = map(printer.doprint, quotient.args)
    return f"(tl.cast({dividend}, tl.float64) / ({divisor}))"


def sign_bit(to_inductor: Callable[..., str], x: Any) -> str:
    """Inductor compares a float64 with zero, which misses -0.0."""
    return f"(libdevice.signbit({x}) != 0) if ({x}).dtype is tl.float64 else ({to_inductor(x)})"


def negate(to_inductor: Callable[..., str], x: Any) -> str:
    """A kernel's `-x` subtracts from zero, and so never gives -0.0."""
    return f"({x}) * -1.0 if ({x}).dtype.is_floating() else {to_inductor(x)}"


def bitcast(to_inductor: Callable[..., str], x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
    """A bool is a byte in memory, but one bit in a kernel."""
    if src_dtype == torch.bool:
        x, src_dtype = internals.V.ops.to_dtype(x, torch.uint8), torch.uint8
    if dtype == torch.bool:
        return f"({to_inductor(x, torch.uint8, src_dtype)} != 0)"
    return to_inductor(x, dtype, src_dtype)


def lacks_atomic_add(to_inductor: Callable[..., bool], dtype: torch.dtype) -> bool:
    """Such a sum goes to PyTorch's own kernel, as Inductor sends those of bool and int64."""
    return dtype in _WITHOUT_ATOMICS or to_inductor(dtype)


def is_scattered_by_pytorch(
    to_inductor: Callable[..., bool], operator: Any, reduction: str | None, dtype: torch.dtype, *rest: Any
) -> bool:
    return (reduction is not None and dtype in _WITHOUT_ATOMICS) or to_inductor(operator, reduction, dtype, *rest)


def suits_flex_decoding(
    to_inductor: Callable[..., bool], query: Any, blocks: Any, value: Any, options: Mapping[str, Any], *rest: Any
) -> bool:
    """That kernel takes all the queries of a group of heads as one tile, which has to fit in a block of the mask."""
    if not to_inductor(query, blocks, value, options, *rest):
        return False
    (_, heads, queries, _), key_heads = query.get_size(), value.get_size()[1]
    fits = sympy.Le(queries * heads, _MASK_BLOCK * key_heads)
    return "BLOCK_M" in options or bool(internals.V.graph.sizevars.evaluate_expr(fits))


def cpu_stream(to_inductor: Callable[..., str], device: Any, name: str) -> str:
    """One line, since `benchmark_kernel` pastes it into indented text."""
    return f"{name} = lambda index: 0"


def cpu_guard(to_inductor: Callable[..., str], device: Any, index: int | None) -> str:
    """It follows a `with`, where PyTorch 2.11 puts `pass`."""
    return "__import__('contextlib').nullcontext()"


# By the names in `internals`.
CORRECTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(index_dtype, divide_sizes, sign_bit, negate, bitcast),
        *(lacks_atomic_add, is_scattered_by_pytorch, suits_flex_decoding, cpu_stream, cpu_guard),
    )
}
