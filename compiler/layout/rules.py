"""For each kind of operation, how the layouts of its operands and of its results go together.

An operation works in one layout, that of its first tile operand, or for a broadcast that of its result.
"""

from __future__ import annotations

from ..ir import Op
from ..ir.effects import ACCESSES
from ..ir.planned import ROW_ACCESSES
from .bits import axis_bits, stride
from .registers import Layout

# Their results depend only on their operands, element by element, so they can be built again in any layout.
MOVES = ("reshape", "permute", "hint")
_SAME_THROUGHOUT = (
    *ACCESSES,
    *ROW_ACCESSES,
    "scan",
    "butterfly",
    "hint",
    "inline_asm",
    "print",
    "assert",
    "ring.async_copy",
    "prefetch",
)


def keeps_layout(op: Op) -> bool:
    return op.definition.elementwise or op.name in _SAME_THROUGHOUT


def workable(op: Op, layout: Layout) -> Layout:
    """The nearest layout in which the operation needs no other thread's elements."""
    if op.name != "split" or 1 not in layout.threads:
        return layout
    spare = layout.registers[0] if layout.registers else 0
    return layout.renamed(layout.shape, lambda bit: spare if bit == 1 else bit)


def forward(op: Op, layout: Layout) -> Layout | None:
    """The results' layout, given the operands'; None if any will do."""
    shape = op.results[0].shape
    if op.name == "reshape":
        return layout.reshaped(shape)
    if op.name == "permute":
        return layout.permuted(op.attrs["order"])
    if op.name in ("reduce", "split"):
        return workable(op, layout).without(op.attrs.get("axis", -1))
    if op.name == "join":
        return layout.renamed(shape, lambda bit: 2 * bit)
    return layout if keeps_layout(op) else None


def before_reducing(reduction: Op, layout: Layout) -> Layout:
    """The operands' layout that gives results in `layout`. Threads that hold copies of a result share out its terms."""
    shape, axis = reduction.source.shape, reduction.attrs["axis"]
    step, terms = stride(shape, axis), iter(axis_bits(shape, axis))
    lanes, subgroups = (
        tuple(bit * shape[axis] if bit >= step else bit or next(terms, 0) for bit in bits)
        for bits in (layout.lanes, layout.subgroups)
    )
    return Layout(shape, lanes, subgroups)


def backward(op: Op, layout: Layout) -> Layout | None:
    """The operands' layout that best gives results in `layout`; None if there is nothing to say."""
    shape = op.operands[0].shape
    if op.name == "broadcast":
        return layout.narrowed(shape)
    if op.name == "reshape":
        return layout.reshaped(shape)
    if op.name == "permute":
        return layout.permuted([op.attrs["order"].index(axis) for axis in range(len(shape))])
    if op.name == "join":
        return layout.without(-1)
    if op.name == "split":
        return layout.renamed(shape, lambda bit: 2 * bit)
    return layout if keeps_layout(op) else None
