"""Folds, merges equal operations, hoists loop invariants, and computes on tiles before they are broadcast.

    for i in range(n):                              step = size * pitch
        p = base + i * (size * pitch)        →      for i in range(n):
        total = total + dot(load(p), b, 0)              total = dot(load(base + i * step), b, total)

It moves only operations that have no effect, and keeps large tiles inside their loops.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from ..analysis.sources import inputs_first, is_uniform, sources
from ..ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ..ir.core import DEFINITIONS
from ..ir.effects import CONTROL_FLOW, carried_groups
from ..ir.elementwise import COMMUTATIVE
from ..ir.types import bfloat16, float16, float32, int32, int64
from .dead_code import remove_dead_code


class _Scope:
    """A region being built, and the pure operations in it by what they compute."""

    def __init__(self, block: Block, kind: str) -> None:
        self.block, self.kind = block, kind
        self.known: dict[Hashable, Op] = {}


def _attributes(op: Op) -> Hashable:
    """Floats as text, which tells the two zeros apart and makes a NaN equal itself."""
    return tuple([repr(value) if isinstance(value, float) else (name, value) for name, value in op.attrs.items()])


def _spelled_out(branch: Op) -> Hashable:
    """Equal for two branches on a vote, whose arms are elementwise, if they compute the same."""
    made = (result for arm in branch.regions for op in arm.ops for result in op.results)
    places = {value: place for place, value in enumerate(made)}

    def named(values: Sequence[Value]) -> Hashable:
        return tuple(places.get(value, value) for value in values)

    def spelled(op: Op) -> Hashable:
        return op if op.regions else (op.name, named(op.operands), repr(op.attrs))

    return branch.operands[0], *((*map(spelled, arm.ops), named(arm.yields)) for arm in branch.regions)


class Simplifier(Rewriter):
    """A rewriter that never builds the same pure operation twice, and builds it outside loops where it can."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.scopes: list[_Scope] = []
        self.depth: dict[Value, int] = {}
        self.owner = "if"  # the kind of operation whose regions are entered next

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.depth.update(dict.fromkeys(block.args, len(self.scopes)))
        self.scopes.append(_Scope(block, self.owner))
        with super().inside(block):
            yield block
        self.owner = self.scopes.pop().kind

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> Sequence[Value]:
        if op.regions:
            self.owner = op.name
        return super().copy(op, operands)

    def may_hoist(self, op: Op) -> bool:
        # A large tile that leaves a loop holds its registers through every iteration.
        return not any(result.shape for result in op.results) or op.name == "constant"

    def append(self, op: Op) -> Op:
        scopes, depth = self.scopes, len(self.scopes) - 1
        if not op.regions and op.effect is Effect.NONE:
            operands = frozenset(op.operands) if op.name in COMMUTATIVE else tuple(op.operands)
            key = (op.name, operands, _attributes(op) if op.attrs else ())
            for scope in reversed(scopes):
                known = scope.known.get(key)
                if known and (op.name == "constant" or self.function.allows("common-subexpressions")):
                    return known
                if scope.kind in ("reduce", "scan"):
                    break
            if self.may_hoist(op) and (op.name == "constant" or self.function.allows("loop-invariant-motion")):
                lowest = max(map(self.depth.__getitem__, op.operands)) if op.operands else 0
                passable = CONTROL_FLOW if op.name == "constant" else ("for", "while")
                while depth > lowest and scopes[depth].kind in passable:
                    depth -= 1
            scopes[depth].known[key] = op
        elif op.name == "if" and op.operands[0].made_by("anywhere") and self.function.allows("common-subexpressions"):
            # A sine and a cosine of one angle then share all that follows from its reduction.
            if (known := scopes[depth].known.setdefault(_spelled_out(op), op)) is not op:
                return known
        scopes[depth].block.ops.append(op)
        for result in op.results:
            self.depth[result] = depth
        return op

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "if":
            condition = self[op.operands[0]]
            if condition.constant is not None:
                return self.inline(op.regions[not condition.constant], ())
            is_cheap = all(self._is_cheap(inner) for region in op.regions for inner in region.ops)
            if is_cheap and self.function.allows("if-conversion"):
                then, otherwise = (self.inline(region, ()) for region in op.regions)
                if not any(value.shape for value in then):
                    return [self.select(condition, *pair) for pair in zip(then, otherwise)]
        if op.name == "for" and (iterations := self[op.operands[0]].constant) is not None and iterations <= 1:
            initial = self.mapped(op.operands[1:])
            return (
                initial
                if iterations < 1
                else self.inline(op.regions[0], [self.constant(0, op.operands[0].type), *initial])
            )
        if op.is_loop:
            return self._without_unchanged(op)
        return self.copy(op)

    @staticmethod
    def _is_cheap(op: Op) -> bool:
        return (op.definition.elementwise or op.name == "constant") and not op.result.shape

    def _without_unchanged(self, op: Op) -> Sequence[Value]:
        """A loop in which the values that every iteration hands on unchanged are read from outside."""
        groups = carried_groups(op)
        fixed = {t: self[first] for (first, last), targets in groups if last in (first, *targets) for t in targets}

        def copy_region(region: Block) -> Block:
            self.owner = op.name
            types = [arg.type for arg in region.args]
            return self.region(types, lambda *new: self.inline(region, [fixed.get(*p) for p in zip(region.args, new)]))

        regions = [copy_region(region) for region in op.regions]
        results = self.emit(op.name, *self.mapped(op.operands), regions=regions, **op.attrs).results
        return [fixed.get(old, new) for old, new in zip(op.results, results)]


def _is_bias(tile: Value) -> bool:
    """A constant, or a mask written as a choice of constants: as an accumulator it would only hold the dot up."""

    def choices(value: Value) -> list[Value]:
        op = value.made_by("broadcast", "select")
        return op.operands[op.name == "select" :] if op else []

    return all(value.constant is not None or choices(value) for value in inputs_first([tile], choices))


def _fills_where_true(chosen: Value, other: Value) -> bool:
    return (
        chosen.dtype.is_floating()
        and chosen.constant is not None
        and (other.constant is None or other.constant == 0 != chosen.constant)
    )


def _before_widening(value: Value) -> Value | None:
    """The 16-bit float that an fp32 is a copy of. Narrower ones saturate, so an infinity would not come back."""
    cast = value.made_by("cast")
    return (
        cast.operands[0] if cast and value.dtype is float32 and cast.operands[0].dtype in (float16, bfloat16) else None
    )


def _uniform_move(pointers: Value) -> Op | None:
    move = pointers.made_by("offset")
    return move if move and pointers.shape and is_uniform(move.operands[1]) else None


class _BlockSimplifier(Simplifier):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users = function.body.users()

    def may_hoist(self, op: Op) -> bool:
        return op.name != "dot" and all(len(result.shape) - result.shape.count(1) <= 1 for result in op.results)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("load", "store") and len(shape := op.operands[0].shape) > 2 and sum(n > 1 for n in shape) == 2:
            # A block such as [1, 64, 64] is a matrix, and only as one can it go straight to a dot.
            matrix = tuple(size for size in shape if size > 1)
            results = self.copy(op, [self.reshape(value, matrix) for value in self.mapped(op.operands)])
            return [self.reshape(result, shape) for result in results]
        if op.name == "add" and self.function.allows("dot-accumulation"):
            for product, addend in (op.operands, op.operands[::-1]):
                dot = self[product].made_by("dot")
                is_precise = dot is not None and "imprecise_terms" not in dot.attrs  # or it would round the addend
                if dot and is_precise and dot.operands[2].constant == 0 and len(self.users[product]) == 1:
                    if self._may_move_here(dot) and not _is_bias(self[addend]):
                        return [self.op("dot", dot.a, dot.b, self[addend], *dot.operands[3:], **dot.attrs)]
        return super().visit(op)

    def _may_move_here(self, dot: Op) -> bool:
        """Not into a region, nor past an operation on a ring, which may give up the slot that the dot reads."""
        passed = takewhile(lambda op: op is not dot, reversed(self.block.ops))
        return self.depth[dot.result] == len(self.scopes) - 1 and not any("ring" in op.attrs for op in passed)

    def _negated(self, mask: Value) -> Value | None:
        """`not mask`, if comparisons turned around can say it."""
        negated: dict[Value, Value | None] = {}

        def of(value: Value) -> Value | None:
            op = value.op
            if op and op.name in ("lt", "le") and op.operands[0].dtype.is_int():
                return self.op("le" if op.name == "lt" else "lt", *op.operands[::-1])
            if op and op.name == "xor" and op.operands[1].constant is True:
                return op.operands[0]
            return negated.get(value)

        for op in sources([mask], lambda op: op.name in ("broadcast", "reshape", "or")):
            parts = [part for part in map(of, op.operands) if part]
            if len(parts) == len(op.operands):
                negated[op.result] = self.op("and" if op.name == "or" else op.name, *parts, **op.attrs)
        return of(mask)

    def _narrow_equality(self, name: str, wide: Value, uniform: Value) -> Value | None:
        """Compares int32 indices with one int64, such as a label, without widening each of them."""
        cast, spread = wide.made_by("cast"), uniform.made_by("broadcast")
        if not cast or not spread or spread.operands[0].shape or (cast.operands[0].dtype, wide.dtype) != (int32, int64):
            return None
        low = self.cast(spread.operands[0], int32)
        fits = self.op(name, self.cast(low, int64), spread.operands[0])
        return self.apply("and" if name == "eq" else "or", self.apply(name, cast.operands[0], low), fits)

    def _uniform_amount(self, offsets: Value) -> Value:
        spread = offsets.made_by("broadcast")
        return self.cast(spread.operands[0] if spread else self.constant(offsets.constant, offsets.dtype), int64)

    def op(self, name: str, *operands: Value, **attrs: Any) -> Value:
        peepholes = self.function.allows("peepholes")
        if peepholes and name == "offset" and is_uniform(operands[1]) and (last := _uniform_move(operands[0])):
            # An unrolled loop moves its pointers again and again, and LLVM takes quadratic time over such a chain.
            if _uniform_move(last.operands[0]):
                return self.offset(
                    last.operands[0], self.add(*map(self._uniform_amount, (last.operands[1], operands[1])))
                )
        if peepholes and name == "cast" and (narrow := _before_widening(operands[0])) and narrow.dtype is attrs["to"]:
            return narrow
        if peepholes and name in ("eq", "ne") and (narrow := self._narrow_equality(name, *operands)):
            return narrow
        if peepholes and name == "select" and operands[0].shape and _fills_where_true(*operands[1:]):
            # Other passes look for tiles that are whole, so the fill belongs on the false side.
            if mask := self._negated(operands[0]):
                operands = (mask, operands[2], operands[1])
        is_on_tiles = DEFINITIONS[name].elementwise and operands[0].shape
        if is_on_tiles and all(made := [value.made_by("broadcast", "constant") for value in operands]):
            sources = [op.operands[0] for op in made if op and op.operands]
            shapes = [source.shape for source in sources if source.shape]
            small = tuple(map(max, zip(*shapes)))
            if small != operands[0].shape and self.function.allows("broadcast-sinking"):
                narrowed = [
                    self.broadcast(op.operands[0], small) if op.operands else self._constant_like(op.result, small)
                    for op in filter(None, made)
                ]
                return self.broadcast(self.op(name, *narrowed, **attrs), operands[0].shape)
        return super().op(name, *operands, **attrs)

    def _constant_like(self, value: Value, shape: tuple[int, ...]) -> Value:
        return self.constant(value.constant, value.type.with_shape(shape))


@compiler_pass
def simplify(function: Function) -> Function:
    """For block IR. It also makes `acc + dot(a, b)` accumulate in the dot."""
    return remove_dead_code(_BlockSimplifier(function).run())


def simplify_if_changed(simplified: Function, after_a_pass: Function) -> Function:
    """For a pass that returns its argument where it has nothing to do."""
    return simplified if after_a_pass is simplified else simplify(after_a_pass)
