"""Walks back from values to what they are computed from.

An unrolled kernel has chains of thousands of operations, and a hash uses each step twice. So nothing that follows
operands may recurse, or visit a value once for each of its uses.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from ..ir import Op, Value

Node = TypeVar("Node", bound=Hashable)
SHAPE_CHANGES = ("broadcast", "reshape", "permute", "hint")


def inputs_first(roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Everything that can be reached from `roots`, once, and each after its own inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    work = [(root, False) for root in reversed(list(roots))]
    while work:
        node, is_ready = work.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            work.append((node, True))
            work += [(source, False) for source in reversed(list(inputs(node)))]
    return order


def sources(values: Iterable[Value], through: Callable[[Op], object]) -> list[Op]:
    """The operations that compute these values, in order, as far back as `through` holds of them."""

    def makers(values: Iterable[Value]) -> list[Op]:
        return [value.op for value in values if value.op and through(value.op)]

    return inputs_first(makers(values), lambda op: makers(op.operands))


def is_arithmetic(op: Op) -> bool:
    """Whether each element of its result follows from one element of each operand, or from its own index."""
    return op.definition.elementwise or op.name in ("constant", "arange", *SHAPE_CHANGES)


def is_index_arithmetic(op: Op) -> bool:
    """Whether it makes a tile that can be built again anywhere, in whole or in part, from its operands alone."""
    return is_arithmetic(op) and bool(op.result.shape)


def is_invariant(value: Value, inside: set[Value], through: Callable[[Op], object] = is_arithmetic) -> bool:
    """Whether it is the same in every iteration of the loop that defines the values `inside`: it is from before the
    loop, or is computed from such values by operations that `through` holds of."""
    ops = sources([value], lambda op: through(op) and op.results[0] in inside)
    made = {result for op in ops for result in op.results}
    return made.issuperset(inside.intersection([value, *(operand for op in ops for operand in op.operands)]))


def increment_of(carried: Value, following: Value) -> tuple[Value, int] | None:
    """If a loop moves what it carries by one value: that value, and 1 if it is added or -1 if it is subtracted."""
    while hint := following.made_by("hint"):
        following = hint.source
    if not (update := following.made_by("add", "sub")):
        return None
    if update.left is carried:
        return update.right, 1 if update.name == "add" else -1
    return (update.left, 1) if update.name == "add" and update.right is carried else None


def is_uniform(tile: Value) -> bool:
    """Whether, in simplified IR, all its elements are one number."""
    spread = tile.made_by("broadcast")
    return tile.constant is not None or spread is not None and not spread.operands[0].shape
