"""Finds the operands of dots that another program may need again, and wraps the work of making each in a `keep`.

    a = cast(load(p + row * K + start + tile))   →   a = keep(row * K + start): cast(load(p + row * K + start + tile))
    dot(a, b)                                        dot(a, b)

An operand that is computed from scalars, and from memory that the kernel does not write, is the same wherever those
scalars are the same. So they are its key in an operand cache (operand_cache.py), and it is loaded, converted and packed
only once.

Programs are unordered, so it is assumed that none writes what another reads, unless they signal one another; such
kernels keep nothing. What a program itself overwrites, through any argument, is found at run time.
"""

from __future__ import annotations

from ....compiler.analysis.alias import AliasAnalysis, may_alias
from ....compiler.analysis.sources import sources
from ....compiler.ir import Block, Effect, Function, Op, Stage, Value, compiler_pass, define, legalise, takes
from ..runtime.job import signals

# (*key), with a region that yields the tile. The region runs only if no tile with that key is at hand. `side` is the
# tile's place among the dot's operands.
define("keep", lambda op: [op.regions[0].yields[0].type], takes("*key", "body", side=int), effect=Effect.REGIONS)
legalise("keep", Stage.BLOCK)

_LARGEST_TILE = 1 << 19  # bytes
_MOST_DOTS = 4
_LONGEST_KEY = 16
_WRITES = ("store", "atomic", "atomic_cas")


def writes_before(function: Function, target: Op) -> list[Op]:
    """The writes that a program may have made by the time that it comes to an operation, in any iteration."""
    ops = list(function.body.walk())
    outermost = next((op for op in ops if op.is_loop and target in op.walk()), target)
    *_, last = outermost.walk()
    return [op for op in ops[: ops.index(last) + 1] if op.name in _WRITES]


def _same_for_every_program(function: Function) -> set[Value]:
    fixed = set(function.body.args)
    for op in function.body.walk():
        if op.name in ("constant", "num_programs") or op.definition.elementwise and fixed.issuperset(op.operands):
            fixed.update(op.results)
    return fixed


def _is_plain(op: Op) -> bool:
    """Whether it makes tiles out of nothing but its operands and memory. A dot may skip what no store needs."""
    return op.name not in ("for", "while", "if", "keep", "dot", *_WRITES) and bool(op.results[0].shape)


class _Keeper:
    def __init__(self, function: Function) -> None:
        self.function, self.roots, self.fixed = function, AliasAnalysis(function), _same_for_every_program(function)
        self.users = function.body.users()

    def _key(self, cone: list[Op]) -> list[Value] | None:
        made = {result for op in cone for result in op.results}
        leaves = dict.fromkeys(value for op in cone for value in op.operands if value not in made)
        key = [leaf for leaf in leaves if leaf not in self.fixed]
        return None if len(key) > _LONGEST_KEY or any(leaf.shape for leaf in leaves) else key

    def _work_for(self, operand: Value, dot: Op, block: Block) -> list[Op]:
        """The operations that serve only this operand, back to its loads, and that can wait until the dot."""
        wanted: set[Value] = {operand}
        work: dict[Op, None] = {}
        for op in reversed(block.ops[: block.ops.index(dot)]):
            if op.effect is Effect.WRITE:
                break
            if wanted.isdisjoint(op.results) or not _is_plain(op):
                continue
            outside = [user for value in op.results for user in self.users[value] if user not in work]
            if outside == ([dot] if operand in op.results else []):
                work[op] = None
                wanted.update(op.operands if op.name != "load" else ())
        return list(reversed(work))

    def keep(self, dot: Op, side: int, block: Block) -> None:
        operand = dot.operands[side]
        cone, work = sources([operand], _is_plain), self._work_for(operand, dot, block)
        key, loads = self._key(cone), {op for op in cone if op.name == "load"}
        if key is None or loads.isdisjoint(work) or operand.type.numel * operand.dtype.itemsize > _LARGEST_TILE:
            return
        if any(may_alias(self.roots[load.operands[0]], self.roots.written) for load in loads):
            return
        if writes_before(self.function, dot) and not loads.issubset(work):
            return  # arguments may overlap, and the operand cache watches over only the loads that it runs
        keep, moved = Op("keep", key, {"side": side}, [Block([], work, [operand])], dot.location), set(work)
        block.ops[:] = [op for op in block.ops if op not in moved]
        block.ops.insert(block.ops.index(dot), keep)
        dot.operands[side] = keep.result


@compiler_pass
def keep_operands(function: Function) -> None:
    """It works in place."""
    if not function.allows("packed-operand-cache"):
        return
    keeper, ops = _Keeper(function), list(function.body.walk())
    if any(signals(op) and (op.name == "load" or keeper.users[op.result]) for op in ops):
        return  # such programs can order themselves, and so could tell a stale tile from a fresh one
    if not any(op.name in ("program_id", "for", "while") for op in ops):
        return
    blocks = [function.body, *(region for op in ops for region in op.regions)]
    dots = [(op, block) for block in blocks for op in block.ops if op.name == "dot"]
    for dot, block in dots[:_MOST_DOTS]:
        for side in (0, 1):
            keeper.keep(dot, side, block)
