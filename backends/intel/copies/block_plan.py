"""Chooses the accesses that become 2D block copies: those that fill a dot's operands, or lie like its accumulator.

It assumes nothing, since block_copies.py tests each tile as it runs, and keeps the general path beside it.
"""

from __future__ import annotations

from collections.abc import Iterator

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.ir import Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.remarks import because
from ....compiler.layout.choice import LayoutChoice
from ....compiler.layout.hardware import Hardware
from ....compiler.layout.registers import Layout
from ....compiler.layout.rules import MOVES, backward
from .block_atoms import BlockCopy, best_block_copy
from .surfaces import PITCH_ALIGNMENT, read_surface


def _loads_behind(operand: Value, wanted: Layout) -> Iterator[tuple[Op, Layout]]:
    """The loads from which a tile is made without moving between threads, each with the layout that this takes."""
    work, seen = [(operand, wanted)], set()
    while work:
        value, layout = work.pop()
        if (op := value.op) is None or op in seen:
            continue
        seen.add(op)
        if op.name == "load":
            yield op, layout
        elif (op.definition.elementwise or op.name in MOVES) and (source := backward(op, layout)):
            work += [(inner, source) for inner in op.operands]


def comes_by_block_copy(load: Op, dot: Op, operand: str, facts: IndexAnalysis) -> bool:
    """Whether it would, if it were loaded only as operand "a" or "b" of this dot."""
    if not dot.attrs["mma"] or not facts.function.allows("block-copies"):
        return False
    layout = dict(_loads_behind(dot.operand(operand), dot.attrs["mma"].layout(operand))).get(load)
    return layout is not None and not isinstance(_copy_for(load, layout, operand == "b", facts), str)


def is_aligned_block_copy(load: Op, facts: IndexAnalysis) -> bool:
    """Whether it has a `copy`, and its rows are known to lie as far apart as that needs."""
    form = AffineReader(Builder(), facts).form(load.pointer) if "copy" in load.attrs else None
    if form is None:
        return False
    pitch = facts[form.strides[1 - load.attrs["copy"].axis]]
    return pitch.common_divisor * load.result.dtype.itemsize >= PITCH_ALIGNMENT


@compiler_pass
def plan_block_copies(function: Function, hardware: Hardware) -> None:
    """In place: `load %p, %mask, %other` becomes `load %p, %mask, %other, copy=#BlockCopy`, and so does a store."""
    dots = [op for op in function.body.walk() if op.name == "dot" and op.attrs["mma"]]
    if not dots or not function.allows("block-copies"):
        return
    wanted: dict[Op, tuple[Layout, bool]] = {}  # the layout, and whether it is B's
    for dot in dots:
        for name, operand in zip("ab", dot.operands):
            for load, layout in _loads_behind(operand, dot.attrs["mma"].layout(name)):
                wanted.setdefault(load, (layout, name == "b"))
    choice, accumulators = LayoutChoice(function, hardware), {dot.attrs["mma"].layout("c") for dot in dots}
    for op in choice.accesses:
        if op.name in ("load", "store") and choice[op] in accumulators:
            wanted[op] = choice[op], False
    for op, (layout, is_b) in wanted.items():
        copy = _copy_for(op, layout, is_b, choice.facts)
        if isinstance(copy, str):
            function.remark("block copy", because("not a 2D block copy", copy), op.location)
        else:
            op.attrs["copy"] = copy
            function.remark("block copy", f"{copy} per sub-group, for tiles that are aligned", op.location)


def _copy_for(op: Op, layout: Layout, is_b: bool, facts: IndexAnalysis) -> BlockCopy | str:
    pointer, mask, values = op.operands
    if op.attrs.get("volatile"):
        return "it is volatile"
    surface = read_surface(AffineReader(Builder(), facts), pointer, mask)
    if isinstance(surface, str):
        return surface
    copy = best_block_copy(layout, surface.axis, values.dtype.itemsize, op.name == "store", is_b)
    return copy or f"no instruction moves {values.type} in the layout {layout}"
