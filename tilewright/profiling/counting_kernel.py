"""Derives from a kernel another that counts its bytes and FLOPs, and writes none of its memory.

    for %trips                                  %elements, %flops = for %trips, 0, 0
      %x = load %pointers, %mask                  store %marks + min((%pointers - %low) >> %shift, %last), %mask, 1
      %y = mul %x, %x                             %n = the number of true elements of %mask
      store %out, %mask, %y                       ...the same for the store, in marks of its own
                                                  yield %elements + %n, %flops + %n
                                                atomic add %totals, ...

Each access leaves a mark for each element that it touches, so an element that many programs read counts once. Removing
dead code then leaves only what steers: the addresses, the masks, the trip counts, and the loads that these depend on.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.analysis.alias import UNKNOWN, AliasAnalysis
from ..compiler.ir import Block, Effect, Function, Op, Parameter, Rewriter, Value, verify_structure
from ..compiler.ir.effects import ACCESSES, CONTROL_FLOW, carried_groups, writes_memory
from ..compiler.ir.types import PointerType, Type, float32, float64, int1, int64, uint8, uint64
from ..compiler.passes.dead_code import remove_dead_code
from .foresight import Foresight
from .padding import DOTS, RealElements

_ARITHMETIC = frozenset("add sub mul fma div div_rn min max sqrt sqrt_rn rsqrt exp2 log2 sin cos tanh".split())


class Traffic(NamedTuple):
    """The accesses that are counted together."""

    parameter: int | None  # that their pointers come from, if there is just one
    is_write: bool
    itemsize: int


# Elements that are accessed; or FLOPs, by their kind, such as "fp32" or "bf16 dots".
Quantity = Traffic | str


@dataclass(frozen=True)
class CountingKernel:
    """After the kernel's own arguments, `function` takes an int64 for each of `quantities`, in one array. Then, for
    each of `marked`: its marks, the address that the first stands for, log2 of the bytes that each stands for, and the
    index of the last, which stands for any address outside."""

    function: Function
    quantities: list[Quantity]
    marked: list[Traffic]
    steering: list[int]  # the kernel's parameters, other than pointers, on which the counts depend
    reads_tensors: bool  # whether they also depend on what is in memory
    is_exact: bool


def _kind_of_dot(dot: Op) -> str:
    if dot.name == "dot_scaled":
        return "bf16 dots" if {"bf16", "fp16"} & set(dot.attrs["formats"]) else "fp8 dots"
    dtype = dot.a.dtype
    if dtype is float32 and dot.attrs["precision"] == "tf32":
        return "tf32 dots"
    return f"{'fp8' if dtype.is_fp8() else dtype.name if dtype.is_floating() else 'int8'} dots"


def _expression(op: Op) -> int:
    """Equal for the operations that one operator or one call of the language's library has emitted."""
    return id(op.location.user) if op.location else id(op)


def _is_arithmetic(op: Op) -> bool:
    return op.name in _ARITHMETIC and op.result.dtype.is_floating()


def _is_inside_a_function(op: Op) -> bool:
    """Whether this is the maths library's own branch or loop, which counts as part of one operation."""
    return op.effect is Effect.NONE and all(_expression(inner) == _expression(op) for inner in op.walk())


class _Counting(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.aliases, self.real = AliasAnalysis(function), RealElements(self)
        self.foresight = Foresight(function, self.aliases)
        self.is_exact = self.foresight.knows_all_that_steers()
        self.added: list[tuple[Parameter, Value]] = []
        self.totals = self._parameter(PointerType(int64))
        self.marks: dict[Traffic, list[Value]] = {}
        self.places: dict[Quantity, int] = {}  # in `totals`
        # For the region that is being built: what each mask or count adds, for each of its elements, to each quantity.
        self.tally: defaultdict[Value, Counter[Quantity]] = defaultdict(Counter)
        self.is_plain_copy = False
        ops = list(function.body.walk())
        self.with_dots = {_expression(op) for op in ops if op.name in DOTS}
        self.arithmetic_in = Counter(_expression(op) for op in ops if _is_arithmetic(op))
        self.counted: set[tuple[int, object]] = set()

    def _parameter(self, type: Type) -> Value:
        alignment = type.element_ty.itemsize if isinstance(type, PointerType) else 1
        self.added.append((Parameter(f"count.{len(self.added)}", type, alignment), Value(type)))
        return self.added[-1][1]

    def build(self) -> CountingKernel:
        own, body = self.function.parameters, self._flushed(self.function.body)
        body.args += [value for _, value in self.added]
        parameters = [*own, *(parameter for parameter, _ in self.added)]
        function = Function(f"count_{self.function.name}", parameters, body, disabled=self.function.disabled)
        verify_structure(remove_dead_code(function))
        used = body.users()
        steering = [n for n, arg in enumerate(body.args[: len(own)]) if arg in used and not arg.dtype.is_ptr()]
        reads_tensors = any(op.name in ("load", "inline_asm") for op in body.walk())
        return CountingKernel(function, list(self.places), list(self.marks), steering, reads_tensors, self.is_exact)

    def _with_sums(self, block: Block) -> tuple[Block, dict[Quantity, Value]]:
        """A copy of a region, and what one run of it adds to each quantity."""
        outer, self.tally = self.tally, defaultdict(Counter)
        region, sums = self.copy_region(block), dict[Quantity, Value]()
        with self.inside(region):
            for counted, weights in self.tally.items():
                total = self.real.total(counted)
                for quantity, weight in weights.items():
                    term = self.mul(total, weight)
                    sums[quantity] = self.add(sums[quantity], term) if quantity in sums else term
        self.tally = outer
        return region, sums

    def _flushed(self, block: Block) -> Block:
        """For a region that cannot yield its sums."""
        region, sums = self._with_sums(block)
        with self.inside(region):
            for quantity, total in sums.items():
                place = self.offset(self.totals, self.places.setdefault(quantity, len(self.places)))
                self.emit(
                    "atomic", place, self.constant(True, int1), total, kind="add", order="relaxed", scope="device"
                )
        return region

    def visit(self, op: Op) -> Sequence[Value]:
        if self.is_plain_copy:
            return self.copy(op)
        if op.name in ACCESSES:
            return self._access(op)
        if op.name in CONTROL_FLOW and not _is_inside_a_function(op):
            return self._branch(op) if op.name == "if" else self._loop(op)
        if op.effect is Effect.WRITE:  # a print, an assertion, a barrier, a clock, or assembly with effects
            return [self.constant(0, result.type) for result in op.results]
        self.is_plain_copy = True
        results = self.copy(op)
        self.is_plain_copy = False
        self.real.follow(op)
        self._count_flops(op)
        return results

    def _is_first(self, op: Op, aspect: object) -> bool:
        """So that `tl.exp` is one operation on every target, and a dot in three pieces of tf32 is one dot."""
        is_first = (key := (_expression(op), aspect)) not in self.counted
        self.counted.add(key)
        return is_first

    def _count_flops(self, op: Op) -> None:
        if op.name in DOTS:
            if self._is_first(op, "dot"):
                self.tally[self.real.products(op)][_kind_of_dot(op)] += 2
        elif op.name in ("reduce", "scan"):
            self._count_each(op.source, 1)
        elif op.results and any(map(_is_arithmetic, op.walk())) and _expression(op) not in self.with_dots:
            # The two FLOPs of a product include the addition in `acc += tl.dot(a, b)`.
            accumulates = op.name == "add" and any(map(self._is_fresh_product, op.operands))
            if not accumulates and self._is_first(op, op.results[0].shape):
                is_only_fma = op.name == "fma" and self.arithmetic_in[_expression(op)] == 1
                self._count_each(op.results[0], 2 if is_only_fma else 1)

    def _is_fresh_product(self, value: Value) -> bool:
        maker = value.op
        if maker is None or _expression(maker) not in self.with_dots:
            return False
        return maker.name not in DOTS or maker.c.constant == 0

    def _count_each(self, tile: Value, flops: int, mask: Value | None = None) -> None:
        if tile.dtype.is_floating():
            self.tally[mask or self.real.of(tile)]["fp64" if tile.dtype is float64 else "fp32"] += flops

    def _access(self, op: Op) -> Sequence[Value]:
        pointer, mask, roots = self[op.pointer], self[op.mask], self.aliases.arguments(op.pointer)
        root = min(roots) if len(roots) == 1 and UNKNOWN not in roots else None
        only_writes = op.name == "store" or op.attrs.get("kind") == "store"
        is_inside = self.constant(False, mask.type)
        for is_write in [False] * (not only_writes) + [True] * writes_memory(op):
            traffic = Traffic(root, is_write, pointer.dtype.element_ty.itemsize)
            self.tally[mask][traffic] += 1
            if root is not None:
                is_inside = self._mark(traffic, pointer, mask)
        if op.attrs.get("kind") == "add":
            self._count_each(op.value, 1, mask)
        if not op.results:
            return []
        self.real.follow(op, mask)
        # An address that follows from a guess may be anything, so it is read only if it is inside its tensor.
        safe = mask if self.is_exact else self.and_(mask, is_inside)
        other = self[op.other] if op.name == "load" else self.constant(0, op.result.type)
        return [self.op("load", pointer, safe, other)]

    def _mark(self, traffic: Traffic, pointer: Value, mask: Value) -> Value:
        """Returns which of the addresses are inside the tensor."""
        if traffic not in self.marks:
            self.marks[traffic] = [self._parameter(type) for type in (PointerType(uint8), uint64, uint64, uint64)]
        marks, low, shift, last = self.marks[traffic]
        index = self.min(self.shr(self.sub(self.bitcast(pointer, uint64), low), shift), last)
        self.emit("store", self.offset(marks, index), mask, self.constant(1, uint8.with_shape(mask.shape)))
        return self.lt(index, last)

    def _branch(self, op: Op) -> Sequence[Value]:
        arms, sums = zip(*map(self._with_sums, op.regions))
        quantities = list(sums[0] | sums[1])
        masked = [
            n for n, (yields, _) in enumerate(carried_groups(op)) if not self.real.masks.keys().isdisjoint(yields)
        ]
        for arm, own, original in zip(arms, sums, op.regions):
            with self.inside(arm):
                arm.yields += [own.get(quantity) or self.constant(0, int64) for quantity in quantities]
                arm.yields += [self.real.of(original.yields[n]) for n in masked]
        return self._with_extras(op, self.emit("if", self[op.condition], regions=arms), quantities, masked)

    def _loop(self, op: Op) -> Sequence[Value]:
        operands, groups, masks = self.mapped(op.operands), carried_groups(op), self.real.masks
        for (initial, _), names in groups:
            if initial in masks:
                masks |= dict.fromkeys(names, masks[initial])
        tests = [self._flushed(op.test)] if op.name == "while" else []
        body, sums = self._with_sums(op.body)

        def carry(initial: Value, combine: str, term: Value) -> None:
            operands.append(initial)
            for region in (*tests, body):
                region.args.append(Value(initial.type))
            with self.inside(body):
                body.yields.append(self.apply(combine, body.args[-1], term))

        for total in sums.values():
            carry(self.constant(0, int64), "add", total)
        masked = [n for n, ((_, following), _) in enumerate(groups) if following in masks]
        for n in masked:
            initial, following = groups[n][0]
            carry(masks.get(initial) or self.constant(False, masks[following].type), "or", masks[following])
        # With its writes gone, a loop that waits for one would never end. It runs once.
        if not self.foresight.knows_trips_of(op):
            if tests:
                carry(self.constant(True, int1), "and", self.constant(False, int1))
                with self.inside(tests[0]):
                    tests[0].yields = [self.and_(tests[0].yields[0], tests[0].args[-1])]
            else:
                operands[0] = self.min(operands[0], 1)
        return self._with_extras(op, self.emit(op.name, *operands, regions=[*tests, body]), list(sums), masked)

    def _with_extras(self, op: Op, copy: Op, quantities: Sequence[Quantity], masked: Sequence[int]) -> Sequence[Value]:
        """After its own results, the copy of a branch or a loop has its sums, and then the masks of those results."""
        extras = iter(copy.results[len(op.results) :])
        for quantity in quantities:
            self.tally[next(extras)][quantity] += 1
        for n in masked:
            self.real.masks[op.results[n]] = next(extras)
        return copy.results[: len(op.results)]


def counting_kernel(function: Function) -> CountingKernel:
    """From the front end's block IR. What the kernel computes or loads and never uses is not counted."""
    return _Counting(remove_dead_code(Rewriter(function).run())).build()
