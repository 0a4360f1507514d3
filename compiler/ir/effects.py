"""Block operations that touch the world outside a program, and control flow, which both dialects share."""

from __future__ import annotations

from collections.abc import Sequence

from .core import Block, Effect, Op, Value, declared_types, define, require
from .schema import InstanceOf, Integers, optional, takes
from .types import Type, awaited, int1, int32, uint64

ACCESSES = ("load", "store", "atomic", "atomic_cas")

define("program_id", lambda op: [int32], takes(axis=int))
define("num_programs", lambda op: [int32], takes(axis=int))
# Nanoseconds since some moment; the same for every thread of a program. In lane IR it is each thread's own.
define("clock", lambda op: [uint64], takes(), effect=Effect.WRITE)


def _infer_access(op: Op) -> list[Type]:
    pointer, mask, *values = op.operands
    require(pointer.dtype.is_ptr() and mask.type == int1.with_shape(pointer.shape), op, "takes a pointer and a mask")
    element = pointer.dtype.element_ty.with_shape(pointer.shape)
    require(values and all(value.type == element for value in values), op, "values must have the pointee's type")
    require(element.scalar is not int1, op, "bools are accessed as bytes")
    return [] if op.name == "store" else [element]


ACCESS = {
    "cache": optional(str),
    "eviction": optional(str),
    "rare": optional(bool),  # it seldom runs, so its code should be small rather than fast
    "at_once": optional(bool),  # nothing of it is left in flight afterwards
    # It loads for a later iteration, so nothing should wait for it in this one. If False, it is to stay in its branch.
    "ahead": optional(bool),
    "layout": optional(InstanceOf("Layout")),  # that it must take and give its tiles in
    "copy": optional(object),  # a back end's own instruction for the whole tile
    "axis": optional(int),  # from layout assignment on: it moves `width` elements at a time along this
    "width": optional(int),
}
ORDERING = {"order": ("relaxed", "acquire", "release", "acq_rel"), "scope": ("program", "device", "system")}
ATOMIC_KINDS = ("add", "and", "or", "xor", "xchg", "min", "max", "load", "store")
# In lane IR, what barriers are placed from: the buffers of shared memory, and the part of global memory.
TOUCHES = {"reads": optional(tuple), "writes": optional(tuple), "footprint": optional(InstanceOf("Footprint"))}

define("load", _infer_access, takes("pointer mask other", **ACCESS, volatile=optional(bool)), effect=Effect.READ)
define("store", _infer_access, takes("pointer mask value", **ACCESS), effect=Effect.WRITE)
# These give the old value, or 0 where masked. `min`, `max` and `atomic_cas` are for integers only.
# So are the kinds `load`, whose `value` is 0, and `store`, whose result is unspecified.
define(
    "atomic", _infer_access, takes("pointer mask value", **ACCESS, **ORDERING, kind=ATOMIC_KINDS), effect=Effect.WRITE
)
define("atomic_cas", _infer_access, takes("pointer mask expected value", **ACCESS, **ORDERING), effect=Effect.WRITE)

# Waits for the whole program, and orders all of its memory accesses. An `explicit` one is the author's own.
define("barrier", declared_types, takes(explicit=optional(bool), **TOUCHES), effect=Effect.WRITE)
# Prints `prefix` and the operands (of one shape), a line per element; in hexadecimal if `hex`. After padding,
# `extent` is the shape of the real elements.
define("print", declared_types, takes("*values", prefix=str, hex=bool, extent=optional(Integers)), effect=Effect.WRITE)
# Calls Python with the program's number and the operands, for `print` and `breakpoint`. Only the interpreter has it.
define("callback", declared_types, takes("*values", call=InstanceOf("Callback")), effect=Effect.WRITE)
# Stops the launch with `message` where an element of its operand is false.
define("assert", declared_types, takes("condition", message=str), effect=Effect.WRITE)
# Elementwise assembly: `text`, `constraints`, `pack` elements at a time, with results `types`; `volatile` if impure.
define(
    "inline_asm",
    declared_types,
    takes("*inputs", text=str, constraints=str, pack=int, types=tuple[Type, ...], volatile=bool),
    effect=Effect.READ,
)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _infer_for(op: Op) -> list[Type]:
    """A dot may run on into the next iteration. The loop then carries a future, which starts as a finished tile."""
    (body,), given = op.regions, _types(op.operands)
    args = _types(body.args)
    require(op.operands[0].type.is_int_signed(), op, "the trip count is a signed scalar")
    starts_well = given == args or given == list(map(awaited, args))
    require(starts_well and _types(body.yields) == args[1:], op, "carried types changed")
    return args[1:]


def _infer_while(op: Op) -> list[Type]:
    (test, body), carried = op.regions, _types(op.operands)
    require(_types(test.yields) == [int1], op, "the test yields one bool")
    require(_types(test.args) == _types(body.args) == _types(body.yields) == carried, op, "carried types changed")
    return carried


def _infer_if(op: Op) -> list[Type]:
    then, otherwise = op.regions
    require(_types(op.operands) == [int1] and _types(then.yields) == _types(otherwise.yields), op, "mismatched types")
    return _types(then.yields)


_LOOP = {
    "unroll": optional(int),  # the factor that the kernel asks for
    "num_stages": optional(int),
    "rolled": optional(bool),  # it exists to keep the code small, so nothing may unroll it
    "takes_turns": optional(bool),  # groups of its threads start their dots one after another, so those stay in place
    "rotated": optional(bool),  # its last dots are those of the iteration before, and its order is settled
    "over_programs": optional(bool),  # each iteration is a program of a persistent kernel
}
# The body is (index, *carried) -> carried. The index counts from 0, and iterations <= 0 runs nothing; the front end
# derives the user's variable from the index.
define("for", _infer_for, takes("iterations *initial", "body", **_LOOP), effect=Effect.REGIONS)
# The test is (*carried) -> bool, and the body (*carried) -> carried.
define("while", _infer_while, takes("*initial", "test body", **_LOOP), effect=Effect.REGIONS)
# In lane IR, the subgroups of a program may take different arms of one that is `divergent`.
define("if", _infer_if, takes("condition", "then otherwise", divergent=optional(bool)), effect=Effect.REGIONS)

CONTROL_FLOW = ("for", "while", "if")


def writes_memory(access: Op) -> bool:
    return access.name != "load" and access.attrs.get("kind") != "load"


def carried_groups(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """For each result of a control-flow operation: the values that flow in, and the values that they become."""
    if op.name == "if":
        return [([region.yields[n] for region in op.regions], [result]) for n, result in enumerate(op.results)]
    first = len(op.operands) - len(op.results)
    return [
        ([op.operands[first + n], op.regions[-1].yields[n]], [*(r.args[first + n] for r in op.regions), result])
        for n, result in enumerate(op.results)
    ]


def inflows(block: Block) -> dict[Value, list[Value]]:
    """For each value that control flow carries, anywhere in a block: the values that flow into it."""
    groups = (group for op in block.walk() if op.name in CONTROL_FLOW for group in carried_groups(op))
    return {target: incoming for incoming, targets in groups for target in targets}
