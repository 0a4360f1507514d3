"""The lane dialect: what one thread of a GPU does.

A value is a scalar, or a vector of registers (a one-axis tile type). Elementwise operations, `constant`, `broadcast`,
`program_id`, `barrier`, `assert`, `inline_asm` and control flow are those of the block dialect. All lanes of a
subgroup take the same branches, so whatever only some lanes do has a mask.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .core import Effect, Op, Value, declared_types, define, require
from .effects import ACCESS, ATOMIC_KINDS, ORDERING, TOUCHES
from .schema import Integers, optional, takes
from .types import Type, int32

if TYPE_CHECKING:
    from .builder import Builder


@dataclass(eq=False)
class Buffer:
    """A piece of shared memory. Operations name those that they touch in the attributes `reads` and `writes`."""

    size: int
    alignment: int = 16
    # Who must wait between a write and a read of it: "program", "subgroup" if each subgroup has its own part, or
    # "none" if its operations see to that themselves.
    sharing: str = "program"
    offset: int = -1  # until it is allocated

    def __repr__(self) -> str:
        return f"buffer({self.size} bytes at {self.offset})"


define("thread_id", lambda op: [int32], takes())  # within the program
define("subgroup_id", lambda op: [int32], takes())  # the same in every lane, which some targets can exploit
define(
    "literal", lambda op: [op.attrs["dtype"].with_shape((len(op.attrs["values"]),))], takes(values=tuple, dtype=Type)
)


def _infer_take(op: Op) -> list[Type]:
    indices, dtype = op.attrs["indices"], op.operands[0].dtype
    require(all(value.dtype == dtype for value in op.operands), op, "operands must have one dtype")
    return [dtype if isinstance(indices, int) else dtype.with_shape((len(indices),))]


def _fold_take(b: Builder, op: Op) -> Value | None:
    value, indices = op.operands[0], op.attrs["indices"]
    if len(op.operands) > 1:
        return None
    if value.type == op.result.type and (not value.shape or indices == tuple(range(len(indices)))):
        return value
    if value.constant is not None:
        return b.constant(value.constant, op.result.type)
    if inner := value.made_by("broadcast"):
        return b.broadcast(inner.operands[0], op.result.shape)
    if inner := value.made_by("take"):
        old = inner.attrs["indices"]
        if not isinstance(old, int):
            new = old[indices] if isinstance(indices, int) else tuple(old[index] for index in indices)
            return b.op("take", *inner.operands, indices=new)
    return None


# Picks `indices` from its operands' registers laid end to end; a single index gives a scalar. It costs nothing.
define("take", _infer_take, takes("source *more", indices=int | Integers), fold=_fold_take)


def _infer_repack(op: Op) -> list[Type]:
    (value,), to = op.operands, op.attrs["to"]
    require(value.type.numel * value.dtype.bits % to.bits == 0, op, "the bits must divide evenly")
    return [to.with_shape((value.type.numel * value.dtype.bits // to.bits,))]


def _fold_repack(b: Builder, op: Op) -> Value | None:
    (value,) = op.operands
    if inner := value.made_by("repack"):
        return b.op("repack", inner.operands[0], to=op.attrs["to"])
    return value if value.type == op.result.type else None


define(
    "repack", _infer_repack, takes("source", to=Type), fold=_fold_repack
)  # the same bits as registers of type `to`, low bits first

# Its scalar operand, as if it were new here. What is computed from it stays out of the registers of enclosing loops.
define(
    "pinned", lambda op: [op.operands[0].type], takes("source"), evaluate=lambda op, value: value, effect=Effect.READ
)

# Of int32 registers: those of `lane`, or of this lane ^ `mask`.
define("shuffle", lambda op: [op.operands[0].type], takes("source lane"), effect=Effect.READ)
define("shuffle_xor", lambda op: [op.operands[0].type], takes("source", mask=int), effect=Effect.READ)
define("subgroup_barrier", declared_types, takes(), effect=Effect.WRITE)

GLOBAL_ACCESSES = ("global.load", "global.store", "global.atomic", "global.prefetch")  # each starts (pointer, mask)
GLOBAL_ACCESS = {**ACCESS, **TOUCHES}
# Each pointer and mask serves an equal share of the values, as one aligned vector.
# A load's masked-off registers get `other`. The block dialect's attributes carry over.
define(
    "global.load",
    lambda op: [op.operands[2].type],
    takes("pointer mask other", **GLOBAL_ACCESS, volatile=optional(bool)),
    effect=Effect.READ,
)
define("global.store", declared_types, takes("pointer mask value", **GLOBAL_ACCESS), effect=Effect.WRITE)
define("global.prefetch", declared_types, takes("pointer mask"), effect=Effect.WRITE)
# An `atomic`, or with `expected` an `atomic_cas`. Masked-off registers get 0.
define(
    "global.atomic",
    lambda op: [op.operands[2].type],
    takes("pointer mask *expected value", **GLOBAL_ACCESS, **ORDERING, kind=optional(ATOMIC_KINDS)),
    effect=Effect.WRITE,
)

SHARED_ACCESS = {"offsets": Integers, **TOUCHES}
# Addresses in shared memory are int32 byte offsets. An access is at `addresses[n] + offsets[n]`, where `offsets` is an
# attribute, and each serves an equal share of the values as one aligned vector.
define(
    "shared.base", lambda op: [int32], takes(buffer=Buffer), effect=Effect.READ
)  # starts the life of `buffer`, and gives its address
define("shared.load", declared_types, takes("addresses", **SHARED_ACCESS, type=Type), effect=Effect.READ)
define("shared.store", declared_types, takes("addresses value mask", **SHARED_ACCESS), effect=Effect.WRITE)
define("shared.add", declared_types, takes("addresses value mask", **TOUCHES), effect=Effect.WRITE)  # atomically

# A thread's own int32 variable, for state that would otherwise have to be carried through every loop and branch.
# All lanes of a subgroup have the same number in it, unless it is `varying`.
define("cell.new", lambda op: [int32], takes("value", varying=optional(bool)), effect=Effect.READ)
define("cell.get", lambda op: [int32], takes("cell"), effect=Effect.READ)
define("cell.set", declared_types, takes("cell value"), effect=Effect.WRITE)

# Like the block dialect's `print`. The first `rank` columns are each line's indices, and the rest its values.
define("print_lanes", declared_types, takes("mask *columns", rank=int, prefix=str, hex=bool), effect=Effect.WRITE)
