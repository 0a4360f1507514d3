"""What the passes that overlap dots with other work ask of a block."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ....compiler.analysis.index.views import untransposed
from ....compiler.ir import Block, Op, Value
from ....compiler.ir.planned import slot_layout
from ....compiler.layout.registers import Team
from ....compiler.layout.shared import SharedLayout
from ..matrix.atoms import uses_wgmma
from ..matrix.descriptors import depth_in_bytes
from ..targets import WARP


def registers_of(values: Sequence[Value], team: Team) -> int:
    return sum(value.type.numel * value.dtype.itemsize // 4 // team.size for value in values)


def tile_registers(block: Block, team: Team) -> int:
    """Roughly the most that a thread holds of dots' results at once: all those of one block."""
    dots = [op for op in block.ops if op.name == "dot"]
    chained = {dot.operands[2] for dot in dots}
    read = [op.result for op in block.ops if op.name in ("nv.accumulator_read", "ring.read")]  # from tensor memory
    own = registers_of([*read, *(dot.result for dot in dots if dot.result not in chained)], team)
    return max([own, *(tile_registers(region, team) for op in block.ops for region in op.regions)])


def fragment_registers(block: Block) -> int:
    """The most that a thread holds of the operands of mma.sync: two steps along K, of which one is being loaded."""
    tiled = [mma for op in block.walk() if (mma := op.attrs.get("mma")) and mma.atom.b]
    steps = [sum(mma.subgroup_tile[:2]) * depth_in_bytes(mma.atom) for mma in tiled]
    return 2 * max(steps, default=0) // 4 // WARP


def slot_of(tile: Value) -> Op | None:
    """The `ring.wait` that a dot's operand comes straight from."""
    return untransposed(tile)[0].made_by("ring.wait")


def layout_in_slot(tile: Value) -> SharedLayout | None:
    source, order = untransposed(tile)
    slot = source.made_by("ring.wait")
    return slot_layout(source).permuted(order) if slot and slot.attrs["ring"].between_partitions else None


def is_busy(op: Op) -> bool:
    return any(inner.name in ("dot", "for", "while") or "ring" in inner.attrs for inner in op.walk())


def with_sources(op: Op | None, block: Block) -> list[Op]:
    """An operation and those of its block that it takes values from, in order."""
    needed = {op}
    for earlier in reversed(block.ops):
        if earlier in needed:
            needed.update(value.op for value in earlier.operands)
    return [op for op in block.ops if op in needed]


def leading_dots(block: Block) -> list[Op]:
    """The dots that need nothing from their own block but slots, with the operations that get them those."""
    found: dict[Op, None] = {}
    # A slot that is filled after an inner loop's must not be waited for before them.
    straight = itertools.takewhile(lambda op: not (op.regions and is_busy(op)), block.ops)
    for dot in filter(uses_wgmma, straight):
        ops = with_sources(dot, block)
        if all(op is dot or op.name in ("ring.wait", "permute", "constant") for op in ops):
            found.update(dict.fromkeys(ops))
    return list(found)
