"""Mask elision: takes masking and scaling off a dot's result in the iterations that can do without them.

    s = where(start + n < length, dot(q, k), -inf)   →   s = dot(q, k)
                                                         if not start + size <= length: s = where(…, s, -inf)

In attention only the last iteration or two have anything to mask. And a positive scale commutes with a maximum, so it
can wait until the subtraction that follows, where it is free as part of an FMA. The FMA leaves the product's rounding
error where the source has an exact 0, so it is used only if the difference goes to nothing but an exponential, and
only while a test at run time finds the maximum small.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.index import AffineReader, IndexAnalysis
from ..analysis.sources import inputs_first
from ..ir import Block, Builder, Function, Op, Rewriter, Value, compiler_pass

_SMALLEST = 2048  # elements; on fewer, the branch costs what it saves
_LARGEST_FUSED = 2.0**12  # an fp32 product up to this size is rounded by at most 2**-13


def _scalar_in(tile: Value) -> Value | float | None:
    """What every element of a uniform tile is."""
    spread = tile.made_by("broadcast")
    return spread.operands[0] if spread and not spread.operands[0].shape else tile.constant


def _added_mask(op: Op) -> tuple[Value, list[Op]] | None:
    """For `x + where(mask, 0, fill)`: x, and the operations from the sum down to the `where`."""
    for tile, bias in (op.operands, op.operands[::-1]) if op.name == "add" else ():
        spread = bias.made_by("broadcast")
        choice = (spread.operands[0] if spread else bias).made_by("select")
        if choice and choice.operands[1].constant == 0:
            return tile, [spread, choice] if spread else [choice]
    return None


def _is_maximum(op: Op) -> bool:
    return op.name == "reduce" and [inner.name for inner in op.regions[0].ops] == ["max"] and len(op.results) == 1


class _MaskElider(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.facts, self.users = IndexAnalysis(function, lazily=True), function.body.users()
        self.shapes: set[tuple[int, ...]] = set()
        # An old tile as a new one times a positive scalar, in the block that computes it.
        self.scaled: dict[tuple[Value, Block], tuple[Value, Value]] = {}

    def whole(self, mask: Value) -> Value | None:
        scratch = Builder()
        scratch.location = self.location
        whole = AffineReader(scratch, self.facts).everywhere(mask)
        if whole is None or whole.constant is False:
            return None
        self.copy_ops(scratch.block.ops)
        return self[whole]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "for":
            dots = [inner.result for inner in op.walk() if inner.name in ("dot", "ring.read")]
            outer, self.shapes = self.shapes, {dot.shape for dot in dots if dot.type.numel >= _SMALLEST}
            results, self.shapes = self.copy(op), outer
            return results
        if _is_maximum(op) and (op.operands[0], self.block) in self.scaled:
            return [self._maximum(op)]
        if op.definition.elementwise and op.result.shape in self.shapes and op.result.dtype.is_floating():
            users = self.users[op.result]
            if any(map(_is_maximum, users)) and all(user.name in ("reduce", "sub") for user in users):
                return [self._scores(op)]
            if op.name == "select" and (whole := self.whole(op.operands[0])):
                return self.branch(whole, lambda: [self[op.operands[1]]], lambda: self.copy(op))
        return self.copy(op)

    def _maximum(self, reduction: Op) -> Value:
        """Of a scaled tile, which from here on is a product that the subtraction can take in."""
        (scores,) = reduction.operands
        tile, scale = self.scaled.pop((scores, self.block))
        peak = self.apply("mul", self.copy(reduction, [tile])[0], scale, exact=True)
        is_large = self.lt(_LARGEST_FUSED, self.apply("abs", peak))

        def scaled_now() -> list[Value]:
            # Unless it is pinned to the branch, LLVM computes the product anyway and then selects.
            return [self.apply("mul", tile, self.op("pinned", scale), exact=True), self.constant(1, scale.type)]

        line = tuple(1 if axis == reduction.attrs["axis"] else size for axis, size in enumerate(tile.shape))
        condition = self.op("anywhere", self.broadcast(self.reshape(is_large, line), tile.shape))
        self.mapping[scores] = self.mul(*self.branch(condition, scaled_now, lambda: [tile, scale]))
        return peak

    def _scores(self, last: Op) -> Value:
        """The tile whose maximum is taken: walks back through its masks and its one scale."""
        steps, tests, scale, tile = list[Op](), list[Value](), None, last.result
        while (op := tile.op) and op.definition.elementwise and (op is last or len(self.users[tile]) == 1):
            if op.name == "select" and (whole := self.whole(op.operands[0])):
                tests, tile = [*tests, whole], op.operands[1]
            elif (added := _added_mask(op)) and (whole := self.whole(added[1][-1].operands[0])):
                tests, tile = [*tests, whole], added[0]
                steps += [op, *added[1][:-1]]
                op = added[1][-1]
            elif op.name == "mul" and scale is None and self._may_sink(op, last) and (pair := self._factor(op)):
                tile, scale = pair
                tests.append(self.lt(scale, self.add(scale, scale)))  # positive, and finite: 0 × inf has no maximum
            else:
                break
            steps.append(op)
        if not steps:
            return self.copy(last)[0]

        def as_written() -> list[Value]:
            with self.own_mapping():
                for step in reversed(steps):
                    self.mapping[step.result] = self.copy(step)[0]
                return [self[last.result], *([self.constant(1, tile.dtype)] if scale else [])]

        plain = [self[tile], *([scale] if scale else [])]
        chosen, *factor = self.branch(AffineReader(self, self.facts).all_of(tests), lambda: plain, as_written)
        if not factor:
            return chosen
        self.scaled[last.result, self.block] = chosen, factor[0]
        return self.apply("mul", chosen, factor[0], exact=True)

    def _may_sink(self, product: Op, scores: Op) -> bool:
        allowed = self.function.allows("fma-contraction") and self.function.allows("scale-sinking")
        is_softmax = all(self._is_an_exponent(op.result) for op in self.users[scores.result] if op.name == "sub")
        return allowed and is_softmax and product.result.dtype.bits >= 32 and not product.attrs

    def _is_an_exponent(self, difference: Value) -> bool:
        """Whether only `exp2` reads it, perhaps after a mask or a change of base. A comparison, a root or a logarithm
        would tell a rounding error from 0."""

        def passes_on(op: Op) -> bool:
            factors = [value.constant for value in op.operands if value.constant is not None]
            return op.name == "select" or op.name == "mul" and any(abs(factor) < 2 for factor in factors)

        values = inputs_first([difference], lambda value: [op.result for op in self.users[value] if passes_on(op)])
        return all(op.name == "exp2" or passes_on(op) for value in values for op in self.users[value])

    def _factor(self, product: Op) -> tuple[Value, Value] | None:
        for tile, other in (product.operands, product.operands[::-1]):
            if (scalar := _scalar_in(other)) is not None:
                return tile, self[scalar] if isinstance(scalar, Value) else self.constant(scalar, tile.dtype)
        return None


@compiler_pass
def elide_masks(function: Function) -> Function:
    """Returns its argument if that has no dots."""
    has_dots = any(op.name in ("dot", "ring.read") for op in function.body.walk())
    return _MaskElider(function).run() if has_dots and function.allows("mask-elision") else function
