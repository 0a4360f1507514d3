"""Loads one scale for a whole tile, where a test before the loop finds that its elements share one.

    for ...:                                            same = all(n // group == n[0] // group)
      total += dot * load(scales + n // group)     →    for ...:
                                                          first = load(scales + n[0] // group)
                                                          if same: total += dot * first
                                                          else:    total += dot * load(scales + n // group)

A product with scales for blocks is written so, and `n` is often wrapped by `%`, so that nothing can be proven. As a
vector, the scales take as much of shared memory's bandwidth as a quarter of the operands. The first element's load is
one that the kernel makes anyway, under the same mask. The other load moves down to its use, so the loop must not write.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ...analysis.sources import SHAPE_CHANGES, is_arithmetic, is_index_arithmetic, sources
from ...ir import Effect, Function, Op, Rewriter, Value, compiler_pass
from ...ir.types import int1


def _may_be_constant(op: Op) -> bool:
    """Whether it is a quotient whose divisor may be as large as its tile, or a comparison."""
    if op.name not in ("quot", "shr"):
        return op.name in ("lt", "le")
    by = op.operands[1].constant
    return by is None or (by if op.name == "quot" else 1 << min(max(by, 0), 64)) >= op.result.type.numel


def _tiles_to_test(load: Op, inside: set[Value]) -> list[Value]:
    """Tiles from before the loop, if there are any such that the load's operands are uniform where they are."""
    if load.attrs.get("volatile") or sum(size > 1 for size in load.result.shape) != 1:
        return []

    def is_tested(op: Op) -> bool:
        return op.result not in inside and _may_be_constant(op)

    def tiles_behind(ops: Sequence[Op]) -> list[Value]:
        used = [*load.operands, *(value for op in ops for value in op.operands)]
        return [value for value in dict.fromkeys(used) if value.shape and value.op not in ops]

    if tiles_behind(sources(load.operands, is_index_arithmetic)):  # its first element would not be a scalar's work
        return []
    ops = sources(load.operands, lambda op: is_index_arithmetic(op) and not is_tested(op))
    tested = tiles_behind(ops)
    is_divided = any(tile.dtype is not int1 for tile in tested)
    return tested if is_divided and not any(op.name == "arange" for op in ops) else []


def _chain_from(load: Op, loop: Op, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """A load, and the arithmetic through which alone it is used."""
    chain, body = [load], set(loop.body.ops)
    while len(after := users[chain[-1].result]) == 1 and after[0] in body and is_arithmetic(after[0]):
        chain += after
    return chain


def _with_its_factors(chain: Sequence[Op], loop: Op, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The chain, and the products that only its own products use. In the arm with one number, they can be regrouped."""
    body = set(loop.body.ops)
    factors = [value for op in chain if op.name == "mul" for value in op.operands]
    products = sources(factors, lambda op: op.name == "mul" and op in body and len(users[op.result]) == 1)
    return [chain[0], *(op for op in loop.body.ops if op in products and op not in chain or op in chain[1:])]


class _Candidate(NamedTuple):
    loop: Op
    tested: list[Value]
    chain: list[Op]


class _Versioner(Rewriter):
    def __init__(self, function: Function, candidates: Sequence[_Candidate]) -> None:
        super().__init__(function)
        self.candidates = candidates
        self.by_member = {op: candidate for candidate in candidates for op in candidate.chain}
        self.is_uniform: dict[Op, Value] = {}  # by load

    def _first_elements(self, tiles: Sequence[Value]) -> list[Value]:
        first: dict[Value, Value] = {}
        for op in sources(tiles, is_index_arithmetic):
            operands = [first.get(value) or self[value] for value in op.operands]
            if op.name in ("constant", "arange"):
                first[op.result] = self.constant(op.attrs.get("value", 0), op.result.dtype)
            else:
                first[op.result] = operands[0] if op.name in SHAPE_CHANGES else self.op(op.name, *operands, **op.attrs)
        return [first[tile] for tile in tiles]

    def _all_equal(self, tiles: Sequence[Value]) -> Value:
        same = self.constant(True, int1)
        for tile, first in zip(tiles, self._first_elements(tiles)):
            equal = self.reshape(self.eq(self[tile], first), (tile.type.numel,))
            both = self.region([int1, int1], lambda left, right: [self.and_(left, right)])
            same = self.and_(same, self.emit("reduce", equal, regions=[both], axis=0).result)
        return same

    def _versions(self, load: Op, *arithmetic: Op) -> list[Value]:
        self.function.remark("access", "loaded as one number when all its addresses prove equal", load.location)
        first = self.op("load", *self._first_elements(load.operands), **load.attrs)

        def from_tile(tile: Value) -> list[Value]:
            self.mapping[load.result] = tile
            for op in arithmetic:
                self.location = op.location
                (tile,) = (self.mapping[op.result],) = self.copy(op)
            return [tile]

        def with_first() -> list[Value]:
            return from_tile(self.broadcast(first, load.result.shape))

        def as_written() -> list[Value]:
            return from_tile(self.op("load", *self.mapped(load.operands), **load.attrs, ahead=False))

        return self.branch(self.is_uniform[load], with_first, as_written)

    def visit(self, op: Op) -> Sequence[Value]:
        for candidate in self.candidates if op.name == "for" else ():
            if candidate.loop is op:
                self.is_uniform[candidate.chain[0]] = self._all_equal(candidate.tested)
        if op not in self.by_member:
            return self.copy(op)
        chain = self.by_member[op].chain
        self.location = chain[0].location
        return self._versions(*chain) if op is chain[-1] else op.results


def _candidates(loop: Op, users: Mapping[Value, Sequence[Op]]) -> Iterator[_Candidate]:
    inside, taken = loop.body.defined(), set[Op]()
    for load in (op for op in loop.body.ops if op.name == "load"):
        if tested := _tiles_to_test(load, inside):
            # Two scales of one product share the end of their chains, which stays with the first.
            chain = list(takewhile(lambda op: op not in taken, _chain_from(load, loop, users)))
            # Other passes follow a dot's operand back to its loads, and would lose it in a branch.
            if not any(user.name in ("dot", "dot_scaled") for user in users[chain[-1].result]):
                chain = [op for op in _with_its_factors(chain, loop, users) if op not in taken]
                taken.update(chain)
                yield _Candidate(loop, tested, chain)


@compiler_pass
def version_uniform_loads(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    loops = [op for op in function.body.walk() if op.name == "for" and any(each.name == "dot" for each in op.body.ops)]
    if not loops or not function.allows("uniform-loads"):
        return function
    users = function.body.users()
    loops = [loop for loop in loops if not any(op.effect is Effect.WRITE and not op.regions for op in loop.walk())]
    candidates = [candidate for loop in loops for candidate in _candidates(loop, users)]
    return _Versioner(function, candidates).run() if candidates else function
