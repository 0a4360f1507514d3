"""Block operations that touch the world outside a program, and control flow, which both dialects share."""

from __future__ import annotations

from collections.abc import Sequence

from .core import Effect, Op, Value, declared_types, define, require
from .types import Type, int1, int32

ACCESSES = ("load", "store", "atomic", "atomic_cas")

define("program_id", lambda op: [int32])
define("num_programs", lambda op: [int32])


def _infer_access(op: Op) -> list[Type]:
    pointer, mask, *values = op.operands
    require(pointer.dtype.is_ptr() and mask.type == int1.with_shape(pointer.shape), op, "takes a pointer and a mask")
    element = pointer.dtype.element_ty.with_shape(pointer.shape)
    require(values and all(value.type == element for value in values), op, "values must have the pointee's type")
    require(element.scalar is not int1, op, "bools are accessed as bytes")
    return [] if op.name == "store" else [element]


# Every access takes (pointer, mask, ...). Optional attributes: `cache`, `eviction`, and on a load `volatile`.
define("load", _infer_access, effect=Effect.READ)  # (pointer, mask, other)
define("store", _infer_access, effect=Effect.WRITE)  # (pointer, mask, value)
# (pointer, mask, value) -> the old value, or 0 where masked. `kind` is add, and, or, xor, xchg, or (integers only)
# min or max; `order` is relaxed, acquire, release or acq_rel; `scope` is program, device or system.
define("atomic", _infer_access, effect=Effect.WRITE)
define("atomic_cas", _infer_access, effect=Effect.WRITE)  # (pointer, mask, expected, value), on integers

# Waits for the whole program, and orders all of its memory accesses.
define("barrier", declared_types, effect=Effect.WRITE)
# Prints `prefix` and the operands (of one shape), a line per element; in hexadecimal if `hex`.
define("print", declared_types, effect=Effect.WRITE)
# Stops the launch with `message` where an element of its operand is false.
define("assert", declared_types, effect=Effect.WRITE)
# Elementwise assembly: `text`, `constraints`, `pack` elements at a time, with results `types`; `volatile` if impure.
define("inline_asm", declared_types, effect=Effect.READ)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _infer_for(op: Op) -> list[Type]:
    (body,), carried = op.regions, _types(op.operands[1:])
    require(op.operands[0].type.is_int_signed(), op, "the trip count is a signed scalar")
    require(_types(body.args) == _types(op.operands) and _types(body.yields) == carried, op, "carried types changed")
    return carried


def _infer_while(op: Op) -> list[Type]:
    (test, body), carried = op.regions, _types(op.operands)
    require(_types(test.yields) == [int1], op, "the test yields one bool")
    require(_types(test.args) == _types(body.args) == _types(body.yields) == carried, op, "carried types changed")
    return carried


def _infer_if(op: Op) -> list[Type]:
    then, otherwise = op.regions
    require(_types(op.operands) == [int1] and _types(then.yields) == _types(otherwise.yields), op, "mismatched types")
    return _types(then.yields)


# (iterations, *initial), with a body (index, *carried) -> carried. The index counts from 0, and iterations <= 0 runs
# nothing; the front end derives the user's variable from the index. Optional attributes: `num_stages`, and `rolled`
# for a loop that exists to keep the code small.
define("for", _infer_for, effect=Effect.REGIONS)
# (*initial), with a test (*carried) -> bool and a body (*carried) -> carried.
define("while", _infer_while, effect=Effect.REGIONS)
define("if", _infer_if, effect=Effect.REGIONS)

CONTROL_FLOW = ("for", "while", "if")


def carried_groups(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """For each result of a control-flow operation: the values that flow in, and the values that they become."""
    if op.name == "if":
        return [([region.yields[n] for region in op.regions], [result]) for n, result in enumerate(op.results)]
    first = len(op.operands) - len(op.results)
    return [
        ([op.operands[first + n], op.regions[-1].yields[n]], [*(r.args[first + n] for r in op.regions), result])
        for n, result in enumerate(op.results)
    ]
