"""What the vendor-free planning and lowering need to know of a GPU. A back end overrides what differs."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.index import IndexAnalysis
from ..cost.chip import Chip
from ..ir import Op, Value, Words
from ..ir.planned import CONSUMERS
from ..ir.types import Shape
from .mma import MmaAtom, TiledMma
from .registers import Team
from .shared import BANK_ROW, CopyAtom, SharedLayout, swizzled


class Hardware:
    chip = Chip()  # its capacities and rates, for the cost model
    words = Words()  # for remarks
    # The defaults are the most common values, in bytes. A wrong one of the first three costs only speed.
    bank_row = BANK_ROW  # what all the banks of shared memory serve at a time
    cache_line = 128  # what the lanes of one access to global memory should cover together
    sector = 32  # the part of a line that caches move as one
    tile_alignment = 128  # of a tile in shared memory; more where instructions undo a swizzle from the address
    # Instructions between shared memory and registers, besides plain vector loads and stores.
    shared_loads: tuple[CopyAtom, ...] = ()
    shared_stores: tuple[CopyAtom, ...] = ()
    # The fewest bytes that go from global to shared memory without passing through registers, if any can.
    narrowest_async_copy: int | None = None
    # Whether a ring is only for tiles that are copied asynchronously and that dots read as they are, with the small
    # tiles that ride along. A dot's other operands then wait in registers, as they do where there are no such copies.
    rings_only_feed_dots = False
    panel_width: int | None = None  # the most columns of B that a stepwise dot reads at once
    rounds_to_bf16 = True  # in one instruction
    flushes_half_operands = False  # whether its matrix instructions read a 16-bit subnormal as zero
    prefetches_to_cache = False  # whether it has `global.prefetch`
    most_registers = 128  # of 32 bits, that a thread of this kernel may have
    # Whether a loop with dots has its tiles prefetched whole into the cache, and keeps its registers for the dots.
    has_tile_prefetches = False
    has_scalar_registers = False  # whether a subgroup keeps a loaded scalar once, and not in each thread
    bytes_per_thread = 0  # that should be under way at once, for memory to be busy; 0 if nobody has measured
    prefetch_registers = 8  # that a thread may spend on loads that are under way, besides a dot's operands

    def __init__(self, team: Team) -> None:
        self.team = team

    def mma_atom(self, dot: Op) -> MmaAtom | None:
        """The instruction for a dot, or None to do it by FMA."""
        return None

    def chained_atom(self, atom: MmaAtom) -> MmaAtom:
        """For a dot of computed tiles, not loaded ones: an atom that takes A as a dot's result lies, if any does."""
        return atom

    def scaled_atom(self, dot: Op) -> MmaAtom | None:
        """The block-scaled instruction for a dot with `formats` and scales, or None to decode its operands instead.
        It is asked twice: by `gpu.prepare`, and if it gave one then, again when dots are tiled."""
        return None

    def can_copy_asynchronously(self, load: Op, facts: IndexAnalysis) -> bool:
        """For whatever else its asynchronous copies need of a load that is wide enough, and filled with zeros."""
        return True

    def shared_layout(self, shape: Shape, itemsize: int, axis: int) -> SharedLayout:
        """How a dot's operand that is contiguous along `axis` lies in shared memory."""
        return swizzled(shape, itemsize, axis, self.bank_row, self.bank_row)

    def reads_in_place(self, mma: TiledMma, operand: str, layout: SharedLayout) -> bool:
        """Whether a dot can take its operand "a" or "b" from shared memory in this layout. It must say yes to
        `shared_layout` along K."""
        return True

    # The units that work beside the threads, for the loop scheduler.

    def is_fed_by_producers(self, op: Op) -> bool:
        """Whether it is a dot whose operands are worth a partition that fetches them."""
        return False

    def partition_of(self, op: Op) -> int:
        """Which partition does an operation, in a kernel that has producers."""
        return CONSUMERS

    def fetched_layout(self, tile: Value, users: Sequence[Op], usual: SharedLayout) -> SharedLayout:
        """How a tile that producers fetch lies in its slot."""
        return usual

    def runs_asynchronously(self, op: Op) -> bool:
        """Whether it is a dot that the threads only start. Such dots end in order, and `dot.wait` counts them."""
        return False

    def prefetches_tile(self, load: Op, facts: IndexAnalysis) -> bool:
        """With `has_tile_prefetches`: whether one instruction can ask the cache for all that a load will read."""
        return False
