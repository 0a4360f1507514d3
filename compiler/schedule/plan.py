"""Chooses which of a loop's loads go ahead, how far, and where their tiles wait.

A dot's operands wait in a ring in shared memory, where the hardware has asynchronous copies, and small tiles that can
be copied so ride with them. Every other load waits in registers, one iteration ahead, as far as registers last;
in a loop without dots, tiles that are too large for that get a ring too. An outer loop's loads get what registers its
inner loops leave.

Where an iteration is short and loads little, one ahead is too few bytes under way to keep memory busy. So the loop is
unrolled, and a batch of iterations' loads go ahead together.

An iteration of a recurrence is over long before memory answers, so its small loads are also prefetched into the cache,
several iterations ahead. That is legal whatever the loop writes. It pays only if the grid is too small to keep memory
busy, which is tested at run time. A ragged row goes ahead only in this way. Hardware that prefetches whole tiles does
that for its dots' operands instead.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from ..analysis.alias import Roots
from ..analysis.index import IndexAnalysis
from ..analysis.sources import is_arithmetic, is_index_arithmetic, sources
from ..cost.registers import BESIDE_TILES, RegisterPressure
from ..cost.residency import idle_shared
from ..cost.rings import depth_for_tiny_slots, ring_depth
from ..ir import Block, Function, Op
from ..ir.effects import CONTROL_FLOW
from ..ir.planned import Ring
from ..ir.remarks import Cause, because, pipelined, reason
from ..layout.bits import log2
from ..layout.hardware import Hardware
from ..layout.registers import REGISTER_BYTES
from ..layout.shared import WIDEST_ACCESS
from ..passes.dead_code import needed_for
from .addressing import LOADS, Addressing, address_of, inner_loops
from .dependences import Dependences, Overtaken
from .operands import bytes_of, copies_asynchronously, dots_fed_by, may_ride_with, readers_of, ring_for

_MOST_STREAM_STAGES = 3
_PREFETCHED_BYTES = 6 << 10  # that a subgroup may have on their way to the cache
_NEAREST_PREFETCH, _FURTHEST_PREFETCH = 4, 8  # iterations
_LARGEST_BATCH = 4  # iterations
_MOST_BATCHED_WORK = 256  # operations on single elements, of a thread in an iteration; more hide the latency
_BESIDE_INNER_DOTS = 4  # an outer loop's loads get this many times fewer registers
_BESIDE_BLOCK_LOADS = 2  # likewise those of a loop whose dots load their operands straight into registers
_LONG = ("dot", "for", "while", "ring.wait")  # an iteration with one of these hides the latency by itself
_STAYS_IN_THE_CACHE = because("not pipelined", "its tile stays in the cache")


class Plan(NamedTuple):
    loads: list[Op]
    addressing: Addressing
    ring: Ring | None  # None for registers, or for the cache
    prefetch_distance: int = 0  # if the loads stay where they are, and are only prefetched into the cache
    most_programs: int | None = None  # of a grid that prefetches, if not every grid does
    batch: int = 1  # iterations whose loads wait in registers together

    @property
    def distance(self) -> int:
        """How many iterations ahead the loads run."""
        return self.ring.stages - 1 if self.ring else self.prefetch_distance or 1


class Planner:
    """`stages` is for the loops that do not give their own, and `most_stages` caps even those."""

    def __init__(self, function: Function, hardware: Hardware, stages: int, most_stages: int, with_rings: bool) -> None:
        self.with_rings = with_rings
        self.function, self.hardware, self.stages, self.most_stages = function, hardware, stages, most_stages
        self.facts, self.dependences = IndexAnalysis(function), Dependences(function)
        self.users = self.dependences.users
        self.verdicts: dict[Op, str] = {}  # for each load that was considered

    @cached_property
    def pressure(self) -> RegisterPressure:
        return RegisterPressure(self.function, self.hardware.team.size)

    @cached_property
    def _of_other_partitions(self) -> set[Op]:
        regions = [region for op in self.function.body.ops if op.name == "partitions" for region in op.regions[1:]]
        return {op for region in regions for op in region.walk()}

    def _spare_registers(self, loop: Op) -> int:
        """How many more a thread may hold through an iteration, for loads that are under way."""
        left, most = self.pressure.spare(loop, self.hardware.most_registers), self.hardware.prefetch_registers
        ahead = (self.pressure.in_flight(op) for op in loop.body.ops if op.attrs.get("ahead"))
        under_way = sum(registers for registers in ahead if registers <= most)  # a larger one is a dot's operand
        if self._keeps_its_registers(loop):
            most //= _BESIDE_BLOCK_LOADS
        if inner := inner_loops(loop):  # whose own loads wait far more often, and so come first
            left, most = left - most, most // _BESIDE_INNER_DOTS if any(map(_has_dots, inner)) else most
        if inner and loop in self._of_other_partitions:  # these are ahead already, and have few registers
            return 0
        return max(0, min(left, most - under_way))

    def _stages_of(self, loop: Op) -> int:
        return min(loop.attrs.get("num_stages", self.stages), self.most_stages)

    def _has_one_stage(self, loop: Op) -> bool:
        """A kernel's own `num_stages` is about its dots, as in Triton."""
        stages = self._stages_of(loop) if _has_dots(loop) else loop.attrs.get("num_stages", 2)
        return stages < 2 or "rolled" in loop.attrs

    def verdict(self, load: Op, loop: Op) -> str:
        """For one that is in no plan."""
        if load not in self.verdicts and load not in loop.body.ops:
            self.worth_lifting(loop)  # which says why not
        if not self.function.allows("software-pipelining"):
            cause = "software-pipelining is disabled"
        elif load in self.verdicts:
            return self.verdicts[load]
        elif load.name == "row.load":
            cause = "its row may be misaligned, and realigning it needs the data at once"
        elif self._has_one_stage(loop):
            cause = reason(Cause.ONE_STAGE, "its loop has one stage")
        elif load not in loop.body.walk():
            cause = "it decides whether its loop goes on"
        elif load not in loop.body.ops:
            cause = "it is under a condition"
        elif self._is_left_to_the_cache(load, loop):
            cause = "no 2D block prefetch fits it, and the dots need the registers"
        else:
            cause = "its tile is part of a later load's address"
        return because("not pipelined", cause)

    def _keeps_its_registers(self, loop: Op) -> bool:
        return self.hardware.has_tile_prefetches and _has_dots(loop)

    def _is_left_to_the_cache(self, load: Op, loop: Op) -> bool:
        is_a_tile = "copy" in load.attrs or dots_fed_by(load, self.users)
        return bool(is_a_tile) and self._keeps_its_registers(loop)

    def worth_lifting(self, loop: Op) -> list[Op]:
        """The loads under an `if` that would go ahead if they were masked by its condition instead."""
        body = loop.body
        inner = {op for nested in inner_loops(loop) for op in nested.walk()}
        loads = [op for op in body.walk() if op.name in LOADS and op not in body.ops and op not in inner]
        loads = [op for op in loads if "ahead" not in op.attrs and not op.attrs.get("rare")]
        loads = [op for op in loads if op.name == "load" or self._suits_the_cache(op, loop)]
        loads = [op for op in loads if not self._is_left_to_the_cache(op, loop)]
        if not loads or self._has_one_stage(loop) or not self.function.allows("load-lifting"):
            return []
        overtaken, chosen = self.dependences.overtaken([loop]), []
        others = [op for op in body.ops if op.name == "load" and not dots_fed_by(op, self.users)]
        room = self._spare_registers(loop) - sum(map(self.pressure.in_flight, others))
        for load in loads:
            needed = needed_for(Block(ops=[loop]), [load])
            may_have_a_ring = self.with_rings and not inner and dots_fed_by(load, self.users)
            registers = 0 if may_have_a_ring or load.name == "row.load" else self.pressure.in_flight(load)
            addressing = [op for op in body.walk() if op in needed]
            obstacle = self.dependences.obstacle(load, addressing, overtaken)
            # Running ahead would repeat these, and they may be most of the iteration's work.
            combined = (op for op in addressing if op.regions and not needed.isdisjoint(op.results))
            if any(op.name in CONTROL_FLOW or op.source.dtype.is_floating() for op in combined):
                obstacle = obstacle or "whether or where it reads depends on the kernel's own results"
            if any(op.name == "inline_asm" for op in addressing):
                obstacle = obstacle or "its address comes from assembly, which may be safe only under the condition"
            if any(op in inner for op in addressing):
                obstacle = obstacle or "its address comes out of an inner loop"
            if registers > max(room, 0):
                obstacle = obstacle or _short_of(registers)
            if obstacle:
                self.verdicts[load] = because("not pipelined", obstacle)
            else:
                chosen.append(load)
                room -= registers
        return chosen

    def _obstacle(self, load: Op | None, addressing: Addressing, overtaken: Overtaken) -> str | None:
        """To its going ahead; or, with no load, to computing the addresses ahead."""
        if obstacle := self.dependences.obstacle(load, addressing.all_ops, overtaken):
            return obstacle
        is_nested = any(op.is_loop or op.regions and _has_loads(op) for op in addressing.all_ops)
        return "its address comes out of an inner loop, or of a load under a condition" if is_nested else None

    def _free_loads(self, loop: Op) -> dict[Op, Addressing]:
        """Those of the body that nothing keeps from going ahead."""
        body, overtaken, free = loop.regions[-1], self.dependences.overtaken([loop]), {}
        loads = (op for op in body.ops if op.name == "load" and not op.attrs.get("ahead"))
        for load in (op for op in loads if not self._is_left_to_the_cache(op, loop)):
            addressing = Addressing.of(loop, load.operands)
            if obstacle := self._obstacle(load, addressing, overtaken):
                self.verdicts[load] = because("not pipelined", obstacle)
            else:
                free[load] = addressing
        return free

    def _may_have_a_slot(self, load: Op, loop: Op) -> bool:
        """Shared memory is held through an inner loop only for a dot's operand, and only if that loop has no dots that
        need it more."""
        inner = inner_loops(loop)
        return not inner or bool(dots_fed_by(load, self.users)) and not any(map(_has_dots, inner))

    def _planned(self, loop: Op, loads: list[Op], ring: Ring | None, batch: int = 1) -> Plan | None:
        where = f"{ring.stages} stages of shared memory" if ring else "2 stages, in registers"
        where += f", {batch} iterations at a time" * (batch > 1)
        self.verdicts |= dict.fromkeys(loads, pipelined(f"pipelined through {where}"))
        addressing = Addressing.of(loop, (value for load in loads for value in load.operands))
        return Plan(loads, addressing, ring, batch=batch) if loads else None

    def through_a_ring(self, loop: Op) -> Plan | None:
        if self.hardware.narrowest_async_copy is None:
            return None
        if not _has_dots(loop):
            return None if self.hardware.rings_only_feed_dots else self._streamed(loop)
        if self._stages_of(loop) < 2:
            return None
        free = {load: each for load, each in self._free_loads(loop).items() if self._may_have_a_slot(load, loop)}
        operands = [load for load in free if dots_fed_by(load, self.users) and self._suits_a_ring(load)]
        steering = {op for load in free for op in free[load].ops}
        others = [load for load in free if load not in operands and load not in steering]
        riders = [load for load in others if copies_asynchronously(load, self.facts, self.hardware)]
        if not self.function.allows("auxiliary-loads") or not may_ride_with(riders, operands):
            riders = []
        loads = [load for load in free if load in operands or load in riders]
        stages = self._stages_of(loop)
        if self.function.allows("ring-trimming"):
            stages = ring_depth(loop, stages, bytes_of(loads), self.pressure, self.hardware)
        is_a_hint = "num_stages" not in loop.attrs and not self.hardware.rings_only_feed_dots
        if is_a_hint and self.function.allows("ring-deepening"):
            stages = depth_for_tiny_slots(stages, bytes_of(loads), self.pressure, self.hardware)
        return self._planned(loop, loads, ring_for(loads, stages, self.facts, self.hardware))

    def _streamed(self, loop: Op) -> Plan | None:
        """For a loop without dots whose tiles are too large to wait in registers. Unless the loop asks for stages, it
        gets only the shared memory that the programs which fit the registers would leave idle."""
        free = self._free_loads(loop)
        steering = {op for load in free for op in free[load].ops}
        loads = [op for op in free if op not in steering and copies_asynchronously(op, self.facts, self.hardware)]
        loads = [load for load in loads if self.pressure.in_flight(load) > 1 and self._may_have_a_slot(load, loop)]
        asked = loop.attrs.get("num_stages", 0)
        if not loads or asked <= 2 and sum(map(self.pressure.in_flight, loads)) <= self._spare_registers(loop):
            return None
        registers = min(self.pressure.peak + BESIDE_TILES, self.hardware.most_registers)
        room = idle_shared(self.hardware.chip, self.hardware.team, registers)
        affordable = min(_MOST_STREAM_STAGES, room // bytes_of(loads))
        stages = min(asked or affordable, self.most_stages)
        return self._planned(loop, loads, ring_for(loads, stages, self.facts, self.hardware)) if stages > 1 else None

    def _suits_a_ring(self, operand: Op) -> bool:
        """One that passes through registers on its way in, and is then computed on, gains nothing from a slot.
        A wrapped index may yet give wide copies, once its sign is tested."""
        goes_straight = all(op.name == "dot" for op in readers_of(operand.result, self.users))
        if self.hardware.rings_only_feed_dots:
            return goes_straight and copies_asynchronously(operand, self.facts, self.hardware)
        is_wrapped = any(op.name == "rem" for op in sources(operand.operands[:1], is_index_arithmetic))
        return goes_straight or is_wrapped or copies_asynchronously(operand, self.facts, self.hardware)

    def in_registers(self, loop: Op) -> Plan | None:
        """A load that another's address comes from is left to a later round, which puts it ahead of that one."""
        body = loop.regions[-1]
        if self._has_one_stage(loop):
            return None
        free, loads = self._free_loads(loop), list[Op]()
        if not free:
            return None
        steering, room = {op for load in free for op in free[load].ops}, self._spare_registers(loop)
        # Without asynchronous copies, registers are the only second stage that a dot's operands can have.
        is_only_way = self.hardware.narrowest_async_copy is None or self.hardware.rings_only_feed_dots
        for load in sorted((load for load in free if load not in steering), key=self.pressure.in_flight):
            needed = self.pressure.in_flight(load)
            if is_only_way and dots_fed_by(load, self.users) and self._may_have_a_slot(load, loop):
                loads.append(load)
            elif (needed <= room or self._is_a_free_scalar(load)) and self.function.allows("register-prefetching"):
                loads.append(load)
                room -= needed
            else:
                self.verdicts[load] = because("not pipelined", _short_of(needed))
        return self._planned(loop, sorted(loads, key=body.ops.index), None, self._batch(loop, loads))

    def _is_a_free_scalar(self, load: Op) -> bool:
        return self.hardware.has_scalar_registers and not load.result.shape

    def _batch(self, loop: Op, loads: list[Op]) -> int:
        """More than 1 only for a loop that does a little arithmetic on tiles that all go ahead."""
        work = [op for op in loop.body.ops if op not in loads]
        is_plain = all(is_arithmetic(op) or op.name in ("store", "bounded") for op in work)
        if not (loads and is_plain and loop.name == "for" and self.function.allows("load-batching")):
            return 1
        tiles = [op.result for op in work if op.definition.elementwise and op.result.dtype.is_floating()]
        if sum(tile.type.numel for tile in tiles) > _MOST_BATCHED_WORK * self.hardware.team.size:
            return 1
        room = min(self._spare_registers(loop), self.hardware.bytes_per_thread // REGISTER_BYTES)
        most = min(_LARGEST_BATCH, room // sum(map(self.pressure.in_flight, loads)), loop.iterations.constant or room)
        return 1 << log2(max(1, most))

    def as_whole_tiles(self, loop: Op) -> Plan | None:
        """Prefetches into the cache the tiles that move, in the innermost loop that has any."""
        loads = [op for op in loop.walk() if op.name == "load" and self.hardware.prefetches_tile(op, self.facts)]
        inner = {op for nested in loop.body.walk() if nested.is_loop for op in nested.walk()}
        distance, inside = min(self._stages_of(loop), _FURTHEST_PREFETCH) - 1, loop.body.defined()
        if distance < 1 or not inner.isdisjoint(loads):
            return None
        loads = [load for load in loads if load in loop.body.ops]
        self.verdicts |= {op: _STAYS_IN_THE_CACHE for op in loads if op.pointer not in inside}
        overtaken, moving = self.dependences.overtaken([loop]), (op for op in loads if op.pointer in inside)
        loads = [op for op in moving if not self._obstacle(None, Addressing.of(loop, address_of(op)), overtaken)]
        self.verdicts |= dict.fromkeys(loads, f"prefetched into the cache {distance} iterations ahead")
        addressing = Addressing.of(loop, (value for load in loads for value in load.operands[:2]))
        return Plan(loads, addressing, None, distance) if loads else None

    def _suits_the_cache(self, load: Op, loop: Op) -> bool:
        """Not a wide tile that another loop reads too, as in a norm's two passes, nor a ragged row of more than a
        vector a thread. Those lost up to 8% in a large grid, where nothing is prefetched, by the code's registers."""
        is_allowed = self.hardware.prefetches_to_cache and self.with_rings and self.function.allows("cache-prefetching")
        if not is_allowed or loop.name != "for" or self._has_one_stage(loop) or load.attrs.get("volatile"):
            return False
        if any(op.name in _LONG for op in loop.body.walk()):
            return False
        is_ragged, loaded, vectors = load.name == "row.load", bytes_of([load]), WIDEST_ACCESS * self.hardware.team.size
        if is_ragged and loaded > vectors:
            return False
        return not ((is_ragged or loaded >= vectors) and self._shares_a_tensor(loop))

    def _shares_a_tensor(self, loop: Op) -> bool:
        """Whether another innermost loop loads from one that this one does."""

        def roots(each: Op) -> Roots:
            loads = (op for op in each.body.walk() if op.name in LOADS)
            return frozenset(root for load in loads for root in self.dependences.aliases[address_of(load)[0]])

        others = (op for op in self.function.body.walk() if op.name == "for" and op is not loop)
        innermost = (op for op in others if not inner_loops(op) and not op.attrs.get("rolled"))
        return any(roots(loop) & roots(other) for other in innermost)

    def into_the_cache(self, loop: Op) -> Plan | None:
        """For innermost loops without dots, and the loads whose addresses cost no more than arithmetic."""
        loads = [op for op in loop.body.ops if op.name in LOADS and self._suits_the_cache(op, loop)]
        if not loads:
            return None
        loaded = max(1, bytes_of(loads))
        distance = _PREFETCHED_BYTES * self.hardware.team.subgroups // loaded
        trips = loop.operands[0].constant
        if distance < _NEAREST_PREFETCH or trips is not None and trips <= _NEAREST_PREFETCH:
            return None
        loads = [load for load in loads if all(map(is_arithmetic, Addressing.of(loop, address_of(load)).ops))]
        distance = min(distance, _FURTHEST_PREFETCH)
        most_programs = self.hardware.chip.bytes_in_flight // 2 // loaded  # a larger grid nearly keeps memory busy
        verdict = f"prefetched into the cache {distance} iterations ahead, in a grid of up to {most_programs} programs"
        self.verdicts |= dict.fromkeys(loads, verdict)
        addressing = Addressing.of(loop, (value for load in loads for value in address_of(load)))
        return Plan(loads, addressing, None, distance, most_programs) if loads else None


def _short_of(registers: int) -> str:
    return reason(Cause.NO_REGISTERS, f"its tile would hold {registers} more registers than are free")


def _has_dots(loop: Op) -> bool:
    return any(op.name == "dot" for op in loop.walk())


def _has_loads(op: Op) -> bool:
    return any(inner.name in LOADS for inner in op.walk())
