"""The base of every pass: copies a function, and lets a subclass replace operations on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from .builder import Builder
from .core import Block, Function, Op, Value


class Rewriter(Builder):
    """`self[value]` is the new value that stands for an old one. Override `visit` to change what is built."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function
        self.mapping: dict[Value, Value] = {}

    def run(self) -> Function:
        return replace(self.function, body=self.copy_region(self.function.body))

    def __getitem__(self, value: Value) -> Value:
        return self.mapping.get(value, value)

    def mapped(self, values: Iterable[Value]) -> list[Value]:
        return [self[value] for value in values]

    @contextmanager
    def own_mapping(self) -> Iterator[None]:
        """Around code that builds some operations a second time: what it maps is forgotten afterwards."""
        outer, self.mapping = self.mapping, dict(self.mapping)
        yield
        self.mapping = outer

    def visit(self, op: Op) -> Sequence[Value]:
        """Build what stands for `op`, and return the values that stand for its results."""
        return self.copy(op)

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> Sequence[Value]:
        operands = self.mapped(op.operands) if operands is None else operands
        if len(op.results) == 1 and not op.regions:
            return [self.op(op.name, *operands, **op.attrs)]
        regions = [self.copy_region(region) for region in op.regions]
        return self.emit(op.name, *operands, regions=regions, **op.attrs).results

    def copy_ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.location = op.location
            results = self.visit(op)
            if len(results) == len(op.results) == 1:  # nearly always, and several times as quick
                self.mapping[op.results[0]] = results[0]
            else:
                self.mapping.update(zip(op.results, results, strict=True))

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Build a region's operations here, on `args`, and return what it yields."""
        self.mapping.update(zip(block.args, args, strict=True))
        self.copy_ops(block.ops)
        return self.mapped(block.yields)

    def copy_region(self, block: Block) -> Block:
        return self.region([arg.type for arg in block.args], lambda *args: self.inline(block, args))
