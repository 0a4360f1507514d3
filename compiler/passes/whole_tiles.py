"""Takes masking and scaling off a dot's result on the trips of a loop that can do without them.

In attention only the last trip or two have anything to mask. And a positive scale commutes with a maximum, so it can
wait until the subtraction that follows, where it is free as part of an FMA.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.index import AffineReader, IndexAnalysis
from ..ir import Builder, Function, Op, Rewriter, Value

_SMALLEST = 2048  # elements; on fewer, the branch costs what it saves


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


class _Skipper(Rewriter):
    def __init__(self, function: Function, may_fuse: bool) -> None:
        super().__init__(function)
        self.facts, self.users, self.may_fuse = IndexAnalysis(function), function.body.users(), may_fuse
        self.shapes: set[tuple[int, ...]] = set()
        self.scaled: dict[Value, tuple[Value, Value]] = {}  # an old tile as a new one times a positive scalar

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
            dots = [inner.result for inner in op.walk() if inner.name == "dot"]
            outer, self.shapes = self.shapes, {dot.shape for dot in dots if dot.type.numel >= _SMALLEST}
            results, self.shapes = self.copy(op), outer
            return results
        if _is_maximum(op) and op.operands[0] in self.scaled:
            tile, scale = self.scaled[op.operands[0]]
            return [self.mul(self.copy(op, [tile])[0], scale)]
        if op.definition.elementwise and op.result.shape in self.shapes and op.result.dtype.is_floating():
            users = self.users[op.result]
            if any(map(_is_maximum, users)) and all(user.name in ("reduce", "sub") for user in users):
                return [self._scores(op)]
            if op.name == "select" and (whole := self.whole(op.operands[0])):
                return self.branch(whole, lambda: [self[op.operands[1]]], lambda: self.copy(op))
        return self.copy(op)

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
            elif op.name == "mul" and scale is None and self.may_fuse and not op.attrs and (pair := self._factor(op)):
                tile, scale = pair
                tests.append(self.lt(0, scale))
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
        self.scaled[last.result] = chosen, factor[0]
        return self.mul(chosen, factor[0])

    def _factor(self, product: Op) -> tuple[Value, Value] | None:
        for tile, other in (product.operands, product.operands[::-1]):
            if (scalar := _scalar_in(other)) is not None:
                return tile, self[scalar] if isinstance(scalar, Value) else self.constant(scalar, tile.dtype)
        return None


def skip_true_masks(function: Function, may_fuse: bool) -> Function:
    return _Skipper(function, may_fuse).run() if function.allows("mask-elision") else function
