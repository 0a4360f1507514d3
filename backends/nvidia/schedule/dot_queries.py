"""The registers that a block's dots take."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Block, Value
from ....compiler.layout.registers import Team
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
