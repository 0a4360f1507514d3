"""Traces a function of scalars that a kernel hands to the language: to combine elements, or to map over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...compiler.ir import Block, Effect, Value
from ...compiler.ir.types import Type
from .promotion import to_tensor
from .source import SourceFunction
from .tracing import tracer
from .values import sequence, show, tensor


def _drop_unused(block: Block, used: set[Value]) -> None:
    used.update(block.yields)
    kept = []
    for op in reversed(block.ops):
        if op.effect is Effect.WRITE or used.intersection(op.results):
            kept.append(op)
            used.update(op.operands)
            for region in op.regions:
                _drop_unused(region, used)
    block.ops = kept[::-1]


def trace_on_scalars(function: Any, dtypes: Sequence[Type], what: str) -> tuple[Block, bool]:
    """The function as a region with an argument of each dtype, and whether it returned a tuple."""
    if not callable(function):
        raise TypeError(f"{what} must be a @tw.jit function, not {show(function)}")
    if isinstance(function, SourceFunction):
        try:
            function.signature.bind(*dtypes)
        except TypeError:
            raise TypeError(f"{what}, {function.__name__}, must take {len(dtypes)} arguments here") from None
    with tracer().inside(Block([Value(dtype) for dtype in dtypes])) as region:
        returned = function(*map(tensor, region.args))
        region.yields = [to_tensor(value).handle for value in sequence(returned)]
    # Helpers make a tile only to ask for its type, as TorchInductor's do. That leaves the function one of scalars.
    _drop_unused(region, set())
    return region, isinstance(returned, tuple)
