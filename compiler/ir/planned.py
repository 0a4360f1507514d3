"""Block operations that planning adds for a GPU. The interpreter never sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .core import Effect, Op, Value, declared_types, define
from .effects import ACCESS
from .schema import Integers, optional, takes
from .types import SPACES, Type, awaited, int32, placed, view_of

# Layout assignment says in which memory an operation leaves its results, if not in registers. From then on that is
# part of their types, and only `convert`, `ring.read` and `ring.write` move a tile from one to another.
_SPACE = {"space": optional(SPACES)}


def _in_its_space(op: Op, types: Sequence[Type]) -> list[Type]:
    return [placed(type, op.attrs.get("space", "registers")) for type in types]


def _infer_slot(op: Op) -> list[Type]:
    """A slot that has just been acquired holds nothing that may be read: that comes out of `ring.wait`."""
    ring = op.attrs["ring"]
    if op.name == "ring.acquire":
        return [placed(type, ring.space, is_future=True) for type in ring.types]
    return _in_its_space(op, ring.types)


def _infer_dot_wait(op: Op) -> list[Type]:
    return [value.type if op.attrs.get("running") else awaited(value.type) for value in op.operands]


# Its operand in the result's layout.
define("convert", lambda op: _in_its_space(op, [op.source.type]), takes("source:registers|shared", **_SPACE))
# Waits until at most `pending` dots are running, and gives the results of those that have then ended. Other tiles pass
# through, and so are computed before it. So do futures that are still `running`, on their way round a loop.
define(
    "dot.wait",
    _infer_dot_wait,
    takes("*tiles:registers|future", passes_through=int, pending=int, running=optional(bool)),
    effect=Effect.WRITE,
)


# A load (whose `other` has one value throughout) or a store of `count` contiguous elements, with element i in place
# (i + shift) mod size. It is `aligned` if place 0 is known to be.
define(
    "row.load",
    lambda op: [op.operands[0].type],
    takes("other origin count shift", **ACCESS, aligned=bool),
    effect=Effect.READ,
)
define("row.store", declared_types, takes("value origin count shift", **ACCESS, aligned=bool), effect=Effect.WRITE)
# The element in each place.
define("row.indices", lambda op: [int32.with_shape((op.attrs["size"],))], takes("shift", size=int))
ROW_ACCESSES = ("row.load", "row.store")
# Asks for what a later load will read to be brought into the cache. No result can depend on it.
define("prefetch", declared_types, takes("pointer mask", **ACCESS), effect=Effect.WRITE)


# The first two partitions of a specialised kernel. A back end may add more, for units that one subgroup drives.
CONSUMERS, PRODUCERS = range(2)


@dataclass(frozen=True, eq=False)
class Ring:
    """A queue with `stages` slots, each of which holds one tile of each of `types`."""

    types: tuple[Type, ...]
    layouts: tuple[Any, ...]
    stages: int
    between_partitions: bool = False  # whether the producer and the consumer are different threads
    space: str = "shared"  # the memory that it is in: "shared", or "tensor" for a matrix unit's own
    filled_by: int = PRODUCERS  # between partitions: the number of the one that acquires and commits
    read_by: tuple[int, ...] = (CONSUMERS,)  # and of those that wait and release
    is_lent: bool = False  # whether its slots start with the readers, which put a first value in each and release it

    def __repr__(self) -> str:
        return f"ring({self.stages} x {', '.join(map(str, self.types))})"


def slot_layout(tile: Value) -> Any:
    """How a result of `ring.acquire` or `ring.wait` lies in its memory."""
    assert tile.op
    return tile.op.attrs["ring"].layouts[tile.op.results.index(tile)]


# The producer acquires a slot, fills each of its tiles and commits it; the consumer waits for it and releases it.
# Each of them goes through the slots in order. `base` is the result of `ring.new`.
define("ring.new", lambda op: [int32], takes(ring=Ring), effect=Effect.WRITE)
define("ring.acquire", _infer_slot, takes("base", ring=Ring), effect=Effect.WRITE)
# A load, into a tile of the acquired slot. One that is `at_once` ends before the commit; one that
# is `rare` should be small rather than fast; and one that is `auxiliary` is read by the threads, and not by a dot.
# One that has `room`, a tile of how many elements are live from each one on along its row, is moved in vectors
# whatever their alignment.
define(
    "ring.async_copy",
    declared_types,
    takes("pointer mask other *room tile:future<shared>", **ACCESS, auxiliary=optional(bool)),
    effect=Effect.WRITE,
)


def has_room(access: Op) -> bool:
    return access.name == "ring.async_copy" and len(access.operands) > 4


SCHEDULE_ATTRIBUTES = ("at_once", "rare", "auxiliary", "ahead")  # these matter only until lowering
# The part of a slot's tile that has `shape` and begins at `starts`, at a multiple of its size along each axis.
define(
    "ring.part",
    lambda op: [view_of(op.tile.type, op.attrs["shape"])],
    takes("tile:future<shared> *starts", shape=Integers),
)
# The slot that this partition will commit or release next, wherever it came to hold it.
define("ring.held", _infer_slot, takes("base", ring=Ring, **_SPACE), effect=Effect.WRITE)
SLOTS = ("ring.acquire", "ring.wait", "ring.held")  # the operations that give a slot's tiles
# Between registers and a slot's tile. `layout` is that in the registers, if the memory allows only one.
define(
    "ring.read",
    lambda op: [placed(op.tile.type)],
    takes("tile:shared|tensor", layout=ACCESS["layout"]),
    effect=Effect.READ,
)
_WRITTEN = "tile:future<shared>|future<tensor>|tensor"
define("ring.write", declared_types, takes(f"value {_WRITTEN}", layout=ACCESS["layout"]), effect=Effect.WRITE)
define("ring.commit", declared_types, takes("base", ring=Ring), effect=Effect.WRITE)
# When producer and consumer are the same threads, `pending` is the number of later commits, which need not have landed,
# and waiting also releases the slot before.
define("ring.wait", _infer_slot, takes("base", ring=Ring, pending=optional(int), **_SPACE), effect=Effect.WRITE)
define("ring.release", declared_types, takes("base", ring=Ring), effect=Effect.WRITE)
# Lets copies that nobody will wait for land.
define("ring.drain", declared_types, takes("base", ring=Ring), effect=Effect.WRITE)

# Before a kernel is split into partitions: a tile that the ring's readers get from the partition that computes it.
define(
    "ring.hand_over",
    lambda op: [op.source.type],
    takes("source", ring=Ring, layout=ACCESS["layout"]),
    effect=Effect.WRITE,
)
# All the partitions wait here for one another, and it orders their accesses to global memory. The consumers may give a
# scalar, which is the result in the others; there it has the scalar's `type`.
define("rendezvous", declared_types, takes("*given", type=optional(Type)), effect=Effect.WRITE)
# Warp specialisation. Runs its regions, the partitions, at the same time, each on its own threads: `subgroups[n]` of
# them, after those of the regions before. The regions share no tile, and a barrier in one concerns only its own
# threads. It is in both dialects.
define(
    "partitions",
    declared_types,
    takes("", "*", subgroups=Integers, cluster=optional(int), registers=optional(object)),
    effect=Effect.REGIONS,
)
