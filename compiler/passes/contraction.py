"""Fuses products into the sums that use them.

A fused product is not rounded. So one that anything but a sum also reads is never fused: in `x - max(x)` with
`x = s * scale`, the maximum would see the rounded product and the subtraction the exact one, and their difference at
the maximum would be the rounding error instead of 0.

That assumes that all of a product's users are in sight. So a product that the compiler computes twice is marked `exact`
beforehand: by `assign_layouts` where it builds one in two layouts, and by `round_addressing` for the copies that run
ahead of a loop.

    kernel scale(%out: pointer<fp32>, %live: int1, %a: fp32, %b: fp32, %c: fp32) {stage='lanes'}:
      %product = mul %a, %b
      %sum = add %product, %c
      global.store %out, %live, %sum

becomes

    kernel scale(%out: pointer<fp32>, %live: int1, %a: fp32, %b: fp32, %c: fp32) {stage='lanes'}:
      %sum = fma %a, %b, %c
      global.store %out, %live, %sum
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..analysis.sources import inputs_first
from ..ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ..ir.effects import ACCESSES, CONTROL_FLOW, inflows
from .dead_code import remove_dead_code


def _may_fuse(op: Op) -> bool:
    return op.result.dtype.is_floating() and op.result.dtype.bits >= 32 and not op.attrs.get("exact")


def _is_selection(op: Op) -> bool:
    """Whether it picks registers out of one vector, as the steps of a reduction do."""
    return op.name == "take" and len(op.operands) == 1


def _selected_from(term: Value) -> Value:
    return term.op.source if term.op and _is_selection(term.op) else term


def _may_cancel(op: Op) -> bool:
    """Whether it may take an element from itself, as `x[:, None] - x[None, :]` does. That must give 0."""
    return op.left is op.right or op.name == "sub" and _selected_from(op.left) is _selected_from(op.right)


def _only_feeds_sums(value: Value, users: Mapping[Value, Sequence[Op]]) -> bool:
    return all(
        _only_feeds_sums(user.result, users) if _is_selection(user) else user.name in ("add", "sub") and _may_fuse(user)
        for user in users[value]
    )


class _Contractor(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users = function.body.users()
        self.homes: dict[Op, Block] = {}  # of the products that may be fused

    def _factors(self, term: Value) -> list[Value] | None:
        """Those of a product in this block. One from before a loop would keep both factors in registers."""
        selection = term.op if term.op and _is_selection(term.op) else None
        product = (selection.source if selection else term).op
        if product is None or self.homes.get(product) is not self.block:
            return None
        factors = self.mapped(product.operands)
        return [self.op("take", factor, **selection.attrs) for factor in factors] if selection else factors

    def _negated(self, value: Value) -> Value:
        return self.apply("sub", -0.0, value, exact=True)

    def is_fusable(self, op: Op) -> bool:
        return op.name == "mul" and _may_fuse(op) and _only_feeds_sums(op.result, self.users)

    def visit(self, op: Op) -> Sequence[Value]:
        if self.is_fusable(op):
            self.homes[op] = self.block
        if op.name not in ("add", "sub") or not _may_fuse(op) or _may_cancel(op):
            return self.copy(op)
        for side in sorted((0, 1), key=lambda side: len(self.users[op.operands[side]])):
            if factors := self._factors(op.operands[side]):
                left, right, addend = *factors, self[op.operands[1 - side]]
                if op.name == "sub":
                    left, addend = (self._negated(left), addend) if side else (left, self._negated(addend))
                return [self.op("fma", left, right, addend)]
        return self.copy(op)


@compiler_pass
def contract(function: Function) -> Function:
    """For lane IR. The printer fuses nothing more, so the simulator rounds where the binary does."""
    if not function.allows("fma-contraction"):
        return function
    contractor = _Contractor(function)
    return remove_dead_code(contractor.run()) if any(map(contractor.is_fusable, function.body.walk())) else function


def _steering(control: Op) -> list[Value]:
    """A branch's condition, or a loop's count or test."""
    return control.test.yields if control.name == "while" else control.operands[:1]


@compiler_pass
def round_addressing(function: Function) -> None:
    """In place, on block IR. Marks as `exact` the products that decide where or whether a kernel with loops loads, or
    whether it does a dot. Fused in the copy that runs ahead and not in the loop, `floor(i * scale + offset)` could
    differ by a whole 1."""
    ops = list(function.body.walk())
    if not any(op.is_loop for op in ops):
        return
    deciding = [value for op in ops if op.name == "load" for value in (op.pointer, op.mask)]
    inflow = inflows(function.body)
    for op in (op for op in ops if op.name in CONTROL_FLOW):
        if any(inner.name in ("load", "dot") for inner in op.walk()):
            deciding += _steering(op)

    def inputs(value: Value) -> list[Value]:
        if control := value.made_by(*CONTROL_FLOW):
            return [*inflow[value], *_steering(control)]
        if load := value.made_by("load"):
            return load.operands  # which include what stands for a masked element
        is_computed = value.op is not None and not value.made_by("dot", *ACCESSES)
        return value.op.operands if value.op and is_computed else inflow.get(value, [])

    for value in inputs_first(deciding, inputs):
        if (product := value.made_by("mul")) and _may_fuse(product):
            product.attrs = {**product.attrs, "exact": True}


@compiler_pass
def mark_unfusable(function: Function) -> None:
    """In place, for a back end that leaves the fusing to LLVM: marks as `exact` the products that must not be fused."""
    users = function.body.users()
    for op in function.body.walk():
        if op.name == "mul" and _may_fuse(op):
            is_shared = len(users[op.result]) > 1 and not _only_feeds_sums(op.result, users)
            is_hidden = any(user.name == "select" for user in users[op.result])  # until LLVM folds the mask away
            if is_shared or is_hidden or not function.allows("fma-contraction"):
                op.attrs = {**op.attrs, "exact": True}
