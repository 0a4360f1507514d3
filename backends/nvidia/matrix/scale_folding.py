"""Multiplies a dot's scales together before it applies them, which leaves one FMA for each element.

    for ...:                              for ...:
        part = dot(a, b)                      part = dot(a, b)
        total += part * sa * sb      →        if any scale is extreme:  part, scale = part * sa, sb
                                              else:                     scale = sa * sb
                                              total += part * scale

Either way a term is rounded once on its way to the sum, and far more finely than the matrix unit rounds the dot. Where
the rounding happens is all that changes, as long as no product on the way overflows or underflows. A dot of narrow
operands has a known range, so that depends only on the scales, of which a thread has few. A warp that finds one too
large or too small multiplies as the source does. Zero and NaN need no care: they give the same in any order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ....compiler.analysis.sources import inputs_first
from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.types import float16, float32

_NORMAL_EXPONENT = 126  # fp32 holds the numbers from 2 to the minus this up to 2 to this, at full precision
# Products of fp16, fp8 or int8 are multiples of 2^-48 below 2^32, and no tile is 2^20 deep.
_DOT_EXPONENT = 52
_TEST, _BRANCH = 3, 4  # instructions: for each register of a scale, and for the vote and the branch
_PASSING = ("nv.wgmma_wait", "nv.wgmma_fence")

_Users = Mapping[Value, Sequence[Op]]


class _Scale(NamedTuple):
    """A vector whose n-th register is `source`'s register `indices[n]`."""

    source: Value
    indices: tuple[int, ...]

    @staticmethod
    def of(vector: Value) -> _Scale:
        if vector.constant is not None:
            return _Scale(vector, (0,) * vector.type.numel)
        if spread := vector.made_by("broadcast"):
            return _Scale(spread.operands[0], (0,) * vector.type.numel)
        if (take := vector.made_by("take")) and len(take.operands) == 1:
            return _Scale(take.operands[0], take.attrs["indices"])
        return _Scale(vector, tuple(range(vector.type.numel)))


class _Product(NamedTuple):
    part: Value  # the dot's result
    scales: tuple[_Scale, ...]  # in the source's order

    @property
    def combinations(self) -> list[tuple[int, ...]]:
        """For each element, the register that it takes of each scale."""
        return list(zip(*(scale.indices for scale in self.scales)))

    @property
    def limit(self) -> float:
        """With all scales between its reciprocal and it, every product on the way is a normal number."""
        count = len(self.scales)
        return 2.0 ** min(_NORMAL_EXPONENT // count, (_NORMAL_EXPONENT - _DOT_EXPONENT) // (count - 1))

    def pays(self) -> bool:
        """It must save twice what it costs, which rules out scales that differ along both axes."""
        folded, tested = len(self.scales) - 1, sum(len(set(scale.indices)) for scale in self.scales)
        return 2 * (_TEST * tested + _BRANCH + folded * len(set(self.combinations))) <= folded * self.part.type.numel


def _is_narrow_dot(op: Op) -> bool:
    atom = op.attrs.get("atom")
    return bool(atom and not atom.block and all(dtype.itemsize == 1 or dtype is float16 for dtype in atom.dtypes[:2]))


def _terms(value: Value) -> Sequence[Value]:
    """What a dot's result is moved, widened or added up from."""
    op = value.op
    if op is None:
        return ()
    if op.name in _PASSING:
        return [op.operands[op.results.index(value)]]
    if op.name in ("take", "add") or op.name == "cast" and value.dtype is float32:
        return op.operands
    return [op.c] if _is_narrow_dot(op) else ()


def _has_known_range(value: Value) -> bool:
    """Whether it is dots of narrow operands, and nothing else: they start from zero."""
    ends = [term for term in inputs_first([value], _terms) if not _terms(term)]
    return value.constant is None and all(end.constant == 0 for end in ends)


def _is_accumulated(product: Value, users: _Users) -> bool:
    """Whether it only goes into a sum, which a loop hands on to its next iteration."""

    def sums(value: Value) -> list[Value]:
        added = [op.result for op in users[value] if op.name in ("add", "sub") and not op.attrs.get("exact")]
        arms = ((op, arm) for op in users[value] if op.name == "if" for arm in op.regions)
        return [
            *added,
            *(result for op, arm in arms for result, given in zip(op.results, arm.yields) if given is value),
        ]

    if [op.name for op in users[product]] not in (["add"], ["sub"]):
        return False
    totals = inputs_first([product], sums)
    return any(op.is_loop and total in op.body.yields for total in totals for op in users[total])


def _as_product(op: Op, users: _Users) -> _Product | None:
    def multiplied(value: Value) -> list[Value]:
        product = value.made_by("mul")
        return product.operands if product and not product.attrs.get("exact") and len(users[value]) == 1 else []

    if op.name != "mul" or op.result.dtype is not float32 or not _is_accumulated(op.result, users):
        return None
    part, scales = op.result, list[_Scale]()
    while factors := multiplied(part):
        part, scale = sorted(factors, key=lambda factor: not multiplied(factor) and not _has_known_range(factor))
        scales.insert(0, _Scale.of(scale))
    product = _Product(part, tuple(scales))
    return product if len(scales) > 1 and product.pays() and _has_known_range(part) else None


class _Folder(Rewriter):
    def __init__(self, function: Function, products: Mapping[Op, _Product]) -> None:
        super().__init__(function)
        self.products, self.verdicts = products, dict[Op, Value]()
        self.awaited: defaultdict[Op, list[Op]] = defaultdict(list)  # the products that each wait holds up
        for op, product in products.items():
            waits = (term.made_by("nv.wgmma_wait") for term in reversed(inputs_first([product.part], _terms)))
            if wait := next(filter(None, waits), None):
                self.awaited[wait].append(op)

    def _registers(self, scale: _Scale, indices: Sequence[int]) -> Value:
        if scale.source.constant is not None:
            return self.constant(scale.source.constant, float32.with_shape((len(indices),)))
        return self.op("take", self[scale.source], indices=tuple(indices))

    def _has_extreme_scale(self, product: _Product) -> Value:
        flags: list[Value] = []
        for scale in product.scales:
            size = self.op("abs", self._registers(scale, sorted(set(scale.indices))))
            is_tiny = self.and_(self.lt(size, 1 / product.limit), self.ne(size, 0.0))
            is_extreme = self.or_(is_tiny, self.lt(product.limit, size))
            flags += [self.op("take", is_extreme, indices=n) for n in range(size.type.numel)]
        return self.op("nv.vote", reduce(self.or_, flags))

    def _regrouped(self, op: Op, product: _Product) -> Value:
        distinct = list(dict.fromkeys(product.combinations))
        scales = [self._registers(scale, indices) for scale, indices in zip(product.scales, zip(*distinct))]
        places, part = tuple(map(distinct.index, product.combinations)), self[product.part]
        together = reduce(self.mul, scales)

        def as_written() -> list[Value]:
            return [
                reduce(self.mul, (self.op("take", scale, indices=places) for scale in scales[:-1]), part),
                scales[-1],
            ]

        is_extreme = self.verdicts.get(op) or self._has_extreme_scale(product)
        arms = [self.region([], as_written), self.region([], lambda: [part, together])]
        scaled, last = self.emit("if", is_extreme, regions=arms, divergent=True).results
        return self.mul(scaled, self.op("take", last, indices=places))

    def visit(self, op: Op) -> Sequence[Value]:
        for later in self.awaited.get(op, ()):  # the test costs nothing while the dot runs
            product = self.products[later]
            if all(scale.source in self.mapping or scale.source.constant is not None for scale in product.scales):
                self.verdicts[later] = self._has_extreme_scale(product)
        if op not in self.products:
            return self.copy(op)
        text = "the dot's scales are multiplied together first, unless one is very large or very small"
        self.function.remark("arithmetic", text, op.location)
        return [self._regrouped(op, self.products[op])]


@compiler_pass
def fold_scales(lanes: Function) -> Function:
    """Takes lane IR before contraction. Returns its argument, or else leaves dead code."""
    ops = list(lanes.body.walk())
    if not (lanes.allows("fma-contraction") and lanes.allows("scale-folding") and any(map(_is_narrow_dot, ops))):
        return lanes
    users = lanes.body.users()
    products = {op: product for op in ops if (product := _as_product(op, users))}
    return _Folder(lanes, products).run() if products else lanes
