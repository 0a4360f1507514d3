"""Loads and stores through buffer descriptors, which take 32-bit offsets and check their bounds.

It assumes that a live access stays inside the storage of the argument that its pointer came from. The checker reports
one that does not, and the launch has seen to it that the storage is compact.
"""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from ....compiler.ir import Op, Value
from ....compiler.ir.types import PointerType, int1, int8, int32, int64, integer
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.lowering import memory
from ....compiler.lowering.memory import access_attributes, access_vectors

if TYPE_CHECKING:
    from .lowering import AmdLowering

# A buffer is a window with its argument in the middle, and so covers all of a compact storage.
_BEFORE, _WINDOW, _OUTSIDE = 2**30, 2**31 - 2, -(2**31)


def compact_root(ctx: AmdLowering, op: Op) -> Value | None:
    """The argument that a tile's access goes through, if there is one, and 32 bits reach all of its tensor."""
    if not ctx.function.allows("buffer-addressing"):
        return None
    pointer = op.pointer
    roots = list(ctx.ownership.roots.arguments(pointer))
    if len(roots) != 1 or roots[0] < 0 or pointer.type.numel == 1 or op.attrs.get("volatile"):
        return None
    if pointer.dtype.element_ty.is_ptr():
        return None
    return ctx[ctx.function.body.args[roots[0]]] if ctx.compact[roots[0]] else None


def _terms(ctx: AmdLowering, pointer: Value, root: Value, indices: list[int]) -> tuple[list[Value], list[Value]]:
    """Scalars and vectors that add up to the bytes from `root` to some of a vector of pointers, modulo 2**32.

    It only regroups a sum in lane IR, which is exact modulo 2**32 for any numbers. So it needs no fact from the index
    analysis, and serves gathered addresses too, which have no affine form."""
    scalars: list[Value] = []
    vectors: list[Value] = []

    def add(term: Value, scale: int) -> None:
        if term.shape and (inner := term.made_by("broadcast")):
            term = inner.source
        term = ctx.mul(ctx.cast(ctx.take(term, indices) if term.shape else term, int32), scale)
        (vectors if term.shape else scalars).append(term)

    while (op := pointer.made_by("offset", "broadcast", "take")) and (op.name != "take" or len(op.operands) == 1):
        if op.name == "offset":
            add(op.operand("offset"), pointer.dtype.element_ty.itemsize)
        elif op.name == "take":
            taken = op.attrs["indices"]
            if isinstance(taken, int):
                break
            indices = [taken[index] for index in indices]
        pointer = op.operands[0]
    if pointer is not root:
        add(ctx.bitcast(pointer, int64), 1)
        add(ctx.bitcast(root, int64), -1)
    return scalars, vectors


def _split_mask(ctx: AmdLowering, masks: Value) -> tuple[Value, Value]:
    """A scalar and a vector that both hold exactly where a load's masks do."""
    if (op := masks.made_by("take")) and len(op.operands) == 1 and op.source.shape:
        uniform, rest = _split_mask(ctx, op.source)
        return uniform, ctx.take(rest, op.attrs["indices"])
    if op := masks.made_by("and"):
        for uniform, rest in (op.operands, op.operands[::-1]):
            if (inner := uniform.made_by("broadcast")) and not inner.source.shape:
                return inner.source, rest
    if (op := masks.made_by("broadcast")) and not op.source.shape:
        return op.source, ctx.constant(True, masks.type)
    return ctx.constant(True, masks.dtype), masks


def _shared_among_equals(ctx: AmdLowering, op: Op, masks: Value) -> Value:
    """Registers whose masks are known to be equal, such as those of neighbouring rows, all take the first one's."""
    if not masks.shape or masks.constant is not None:
        return masks
    layout, axes = ctx.layout_of(op.mask), ctx.ownership.facts[op.mask].axes
    same = {bit for n, axis in enumerate(axes) for bit in axis_bits(layout.shape, n)[: log2(axis.constancy)]}
    ignored = sum(same.intersection(layout.registers))
    return ctx.take(masks, layout.find(index & ~ignored for index in layout.register_of))


def buffer_operands(
    ctx: AmdLowering, op: Op, root: Value, pointers: Value, masks: Value, heads: list[int]
) -> tuple[Value, Value, Value]:
    """A buffer's base and size, and the offsets of the registers `heads`. A masked-off lane gets an offset outside the
    buffer, and the hardware leaves it out."""
    everywhere, each = _split_mask(ctx, masks) if op.name != "store" else (ctx.constant(True, int1), masks)
    scalars, vectors = _terms(ctx, pointers, root, heads)
    offsets = reduce(ctx.add, vectors, ctx.constant(0, int32.with_shape((len(heads),))))
    if op.name == "ring.async_copy" and each.constant is None and any(term.constant is None for term in scalars):
        # Seeing into the sum, LLVM would advance a part of each offset in every iteration, and then add the rest.
        offsets = ctx.op("amd.opaque", offsets)
    offsets = ctx.add(offsets, reduce(ctx.add, scalars, ctx.constant(_BEFORE)))
    base = ctx.offset(ctx.bitcast(root, PointerType(int8)), -_BEFORE)
    return base, ctx.select(everywhere, _WINDOW, 0), ctx.select(ctx.take(each, heads), offsets, _OUTSIDE)


def access(
    ctx: AmdLowering, name: str, op: Op, pointers: Value, masks: Value, *values: Value, width: int | None = None
) -> Value | None:
    root = None if name == "global.atomic" else compact_root(ctx, op)
    if root is None:
        return memory.access(ctx, name, op, pointers, masks, *values, width=width)
    layout, (starts, indices) = ctx.layout_of(op.pointer), access_vectors(ctx, op, width)
    heads = list(layout.find(starts))
    masks = _shared_among_equals(ctx, op, masks)
    buffer = buffer_operands(ctx, op, root, pointers, masks, heads)
    given, attrs = ctx.take(values[0], layout.find(indices)), access_attributes(ctx, op)
    if name == "global.store":
        ctx.emit("amd.buffer_store", *buffer, given, **attrs)
        return None
    loaded = ctx.op("amd.buffer_load", *buffer, type=given.type, **attrs)
    if not given.is_all_zero_bits:
        word = integer(min(32, given.dtype.bits * len(indices) // len(heads)))
        chosen, other = (ctx.op("repack", registers, to=word) for registers in (loaded, given))
        live = ctx.take(masks, (head for head in heads for _ in range(chosen.type.numel // len(heads))))
        loaded = ctx.op("repack", ctx.select(live, chosen, other), to=given.dtype)
    return ctx.in_index_order(loaded, indices)
