"""Checks that a function keeps the IR's rules: values are defined before use, once, and operations are well typed."""

from __future__ import annotations

from .core import Block, Function, Value, require
from .errors import InvalidIR


def verify(function: Function) -> None:
    visible: set[Value] = set()

    def check(block: Block) -> None:
        own = list(block.args)
        visible.update(own)
        for op in block.ops:
            require(visible.issuperset(op.operands), op, "uses a value that is not defined here")
            require(visible.isdisjoint(op.results), op, "appears twice")
            require(list(op.definition.infer(op)) == [value.type for value in op.results], op, "has stale types")
            for region in op.regions:
                check(region)
            visible.update(op.results)
            own += op.results
        if not visible.issuperset(block.yields):
            raise InvalidIR("a region yields a value that is not defined in it")
        visible.difference_update(own)

    if [parameter.type for parameter in function.parameters] != [arg.type for arg in function.body.args]:
        raise InvalidIR("the body's arguments do not match the parameters")
    check(function.body)
