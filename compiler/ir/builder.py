"""Appends operations to a function, folding them as they come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import numbers
from .core import Block, Op, Value
from .errors import Location
from .types import Shape, Type, int1, int32

Operand = Value | int | float


def _binary(name: str) -> Callable[[Builder, Operand, Operand], Value]:
    return lambda self, left, right: self.apply(name, left, right)


class Builder:
    def __init__(self, block: Block | None = None) -> None:
        self.block = Block() if block is None else block
        self.location: Location | None = None

    def emit(self, name: str, *operands: Value, regions: Sequence[Block] = (), **attrs: Any) -> Op:
        """Append an operation exactly as given."""
        return self.append(Op(name, operands, attrs, regions, self.location))

    def op(self, name: str, *operands: Value, **attrs: Any) -> Value:
        """The result of an operation that has one; folding may give an older value instead."""
        op = Op(name, operands, attrs, (), self.location)
        return self._folded(op) or self.append(op).result

    def append(self, op: Op) -> Op:
        self.block.ops.append(op)
        return op

    def _folded(self, op: Op) -> Value | None:
        definition = op.definition
        may_be_constant = definition.elementwise and op.operands[0].constant is not None
        if may_be_constant and definition.evaluate and all(v.constant is not None for v in op.operands):
            with np.errstate(all="ignore"):
                element = definition.evaluate(op, *(numbers.from_python(v.constant, v.dtype) for v in op.operands))
                value = numbers.to_python(element, op.result.dtype)
            if value == value or op.name != "bitcast":  # a Python float does not keep a NaN's payload
                return self.constant(value, op.result.type)
        return definition.fold(self, op) if definition.fold else None

    def constant(self, value: Any, type: Type = int32) -> Value:
        scalar = type.scalar
        if not (value.__class__ is int and scalar.is_int() and scalar is not int1 and scalar.holds(value)):
            value = numbers.to_python(numbers.from_python(value, scalar), scalar)
        return self.emit("constant", value=value, type=type).result

    def apply(self, name: str, *operands: Operand, **attrs: Any) -> Value:
        """An elementwise operation. Python numbers take the last value's dtype, and scalars are broadcast."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        shape = max([value.shape for value in values], key=len)
        dtype = int32 if name == "offset" else values[-1].dtype
        type = dtype.with_shape(shape)
        return self.op(name, *[self.coerce(operand, type) for operand in operands], **attrs)

    def coerce(self, operand: Operand, type: Type = int32) -> Value:
        """A Python number as a constant of `type`, or a value broadcast to its shape."""
        if not isinstance(operand, Value):
            return self.constant(operand, type)
        return operand if operand.shape == type.shape else self.broadcast(operand, type.shape)

    add, sub, mul, quot, rem = map(_binary, ("add", "sub", "mul", "quot", "rem"))
    and_, or_, xor, shl, shr = map(_binary, ("and", "or", "xor", "shl", "shr"))
    min, max, lt, le, eq, ne, offset = map(_binary, ("min", "max", "lt", "le", "eq", "ne", "offset"))

    def select(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        if not isinstance(chosen, Value) and not isinstance(other, Value):
            other = self.constant(other)
        return self.apply("select", condition, chosen, other)

    def bounded(self, value: Value, low: Operand, high: Operand) -> Value:
        return self.op("bounded", value, self.coerce(low, value.type), self.coerce(high, value.type))

    def logical_not(self, value: Value) -> Value:
        return self.xor(value, True)

    def cast(self, value: Value, to: Type) -> Value:
        if value.dtype == to:
            return value
        return self.ne(value, 0) if to is int1 else self.op("cast", value, to=to)

    def bitcast(self, value: Value, to: Type) -> Value:
        return value if value.dtype == to else self.op("bitcast", value, to=to)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == tuple(shape) else self.op("broadcast", value, shape=tuple(shape))

    def reshape(self, value: Value, shape: Shape) -> Value:
        return self.op("reshape", value, shape=tuple(shape))

    def indices(self, shape: Shape, axis: int) -> Value:
        """A tile of `shape` in which each element is its own index along `axis`."""
        line = tuple(size if n == axis else 1 for n, size in enumerate(shape))
        return self.broadcast(self.reshape(self.op("arange", size=shape[axis]), line), shape)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, location, self.block = self.block, self.location, block
        try:
            yield block
        finally:
            self.block, self.location = outer, location

    def region(self, types: Sequence[Type], build: Callable[..., Sequence[Value] | None]) -> Block:
        """A new region. `build` takes its arguments, emits its operations and returns what it yields."""
        with self.inside(Block([Value(type) for type in types])) as block:
            block.yields = list(build(*block.args) or ())
        return block

    def loop(self, iterations: Value, initial: Sequence[Value], body: Callable[..., Any], **attrs: Any) -> list[Value]:
        region = self.region([value.type for value in (iterations, *initial)], body)
        return self.emit("for", iterations, *initial, regions=[region], **attrs).results

    def branch(
        self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: ()
    ) -> list[Value]:
        if condition.constant is not None:
            return list((then if condition.constant else otherwise)() or ())
        return self.emit("if", condition, regions=[self.region([], then), self.region([], otherwise)]).results
