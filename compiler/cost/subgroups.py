"""How many threads a program is best run by, whatever `num_warps` says.

With too many, threads repeat one another's work and load less than a vector each, so too few bytes are under way. With
too few, each has a long chain of instructions, or more tiles than registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..analysis.index import IndexAnalysis
from ..analysis.sources import is_arithmetic, sources
from ..ir import Function, Op
from ..ir.effects import ACCESSES
from ..ir.planned import ROW_ACCESSES
from ..layout.accesses import describe_access
from ..layout.bits import log2
from ..layout.registers import Team
from ..layout.shared import WIDEST_ACCESS
from .chip import Chip
from .workload import bytes_accessed, bytes_moved

_PER_ACCESS = 4  # instructions, with its address and its mask
_FEW_ITERATIONS = 8


class _Demands(NamedTuple):
    vectors: int  # of its longest access
    instructions: int  # of all threads together


def _largest_tile(function: Function) -> int:
    return max((value.type.numel for op in function.body.walk() for value in op.results), default=1)


def _demands(function: Function) -> _Demands:
    """Of prepared IR without loops. Addresses are worked out once for a vector, so they count with the accesses."""
    facts, ops = IndexAnalysis(function, lazily=True), list(function.body.walk())
    accesses = dict.fromkeys(op for op in ops if op.name in (*ACCESSES, *ROW_ACCESSES))
    shapes = [describe_access(op, facts) for op in accesses if op.operands[0].shape]
    vectors = [math.prod(access.shape) // access.widest for access in shapes]
    data = [value for op in ops if op.regions for value in op.operands + op.regions[0].yields + op.regions[-1].yields]
    data += [op.operands[0 if op.name in ROW_ACCESSES else -1] for op in accesses]
    arithmetic = [op for op in sources(data, lambda op: op not in accesses) if op.definition.elementwise]
    instructions = sum(op.result.type.numel for op in arithmetic) + _PER_ACCESS * sum(vectors)
    return _Demands(max(vectors, default=1), instructions)


def _threads_to_hold(function: Function, tiles: int, chip: Chip) -> int:
    """So many of its largest tile, a register for each element, in threads that can fill a multiprocessor."""
    return tiles * _largest_tile(function) >> log2(chip.register_file // chip.most_threads)


def _is_read_again(op: Op) -> bool:
    """Whether it is a load that asks to stay in the cache, at an index that other programs' indices fold onto."""
    is_kept = op.name == "load" and op.attrs.get("eviction") == "last"
    return is_kept and any(maker.name in ("quot", "rem") for maker in sources([op.pointer], is_arithmetic))


def is_light(function: Function, subgroup_size: int, chip: Chip) -> bool:
    """Whether memory may wait for its workgroups to start, and one subgroup could hold its tiles. For any block IR."""
    cached = sum(bytes_accessed(op) for op in function.body.ops if _is_read_again(op))
    moves_little = bytes_moved(function.body) - cached <= 2 * chip.bytes_per_start
    return moves_little and _threads_to_hold(function, 1, chip) <= subgroup_size


def is_tiny(function: Function, subgroup_size: int, chip: Chip) -> bool:
    """Whether memory is sure to wait, and one subgroup has room to spare."""
    return bytes_moved(function.body) <= chip.bytes_per_start and _threads_to_hold(function, 2, chip) <= subgroup_size


def is_short(function: Function, threads: int, chip: Chip) -> bool:
    """Whether so many threads delay even a lone program by no more than one more trip to memory would."""
    return _demands(function).instructions <= threads * chip.instructions_per_trip


def fewest_threads(function: Function, most: int, chip: Chip) -> int:
    """With these, every access still covers its tile with one vector each, and a thread's work is short."""
    if any(op.name in ROW_ACCESSES for op in function.body.walk()):  # which were chosen for the threads at the time
        return most
    vectors, instructions = _demands(function)
    least = max(vectors, -(-instructions // chip.instructions_per_trip), _threads_to_hold(function, 2, chip))
    return min(most, 1 << (least - 1).bit_length())


def _subgroups_to_fill(team: Team, chip: Chip) -> int:
    """A multiprocessor takes only so many workgroups, and they should fill it."""
    return min(team.subgroups, 1 << log2(max(1, chip.most_threads // chip.most_programs // team.subgroup_size)))


def fewest_subgroups(function: Function, team: Team, chip: Chip) -> int:
    """For a workgroup to each program."""
    return max(_subgroups_to_fill(team, chip), fewest_threads(function, team.size, chip) // team.subgroup_size)


def subgroups_for_brief_loops(function: Function, team: Team, chip: Chip) -> int:
    """For prepared IR. A few iterations over small tiles are over too soon to need every scheduler."""
    ops, fewest = list(function.body.walk()), _subgroups_to_fill(team, chip)
    loops = [op for op in ops if op.is_loop]
    looped = [op for loop in loops for region in loop.regions for op in region.walk()]
    widest = max((bytes_accessed(op) for op in looped if op.name in ACCESSES), default=0)
    is_small = max(widest // WIDEST_ACCESS, _threads_to_hold(function, 2, chip)) <= fewest * team.subgroup_size
    is_plain = not any(op.name in ("while", *ROW_ACCESSES) for op in ops) and set(loops).isdisjoint(looped)
    if fewest == team.subgroups or not (loops and is_small and is_plain):
        return team.subgroups
    facts = IndexAnalysis(function)
    return fewest if sum(facts[loop.iterations].interval.high for loop in loops) <= _FEW_ITERATIONS else team.subgroups


def streams_ragged_rows(function: Function) -> bool:
    """For prepared IR. Such loads do not run ahead, so only the number of threads keeps memory busy."""
    return any(op.name == "row.load" for loop in function.body.walk() if loop.name == "for" for op in loop.walk())


def subgroups_for_vectors(function: Function, team: Team, chip: Chip) -> int:
    """For any block IR. A thread works out addresses and masks once however many neighbours it has, so it should have a
    whole vector of them. Each scheduler keeps a subgroup, so even a long program in a grid of one loses little."""
    vectors = max(
        (bytes_accessed(op) // WIDEST_ACCESS for op in function.body.walk() if op.name in ACCESSES), default=0
    )
    threads = max(vectors, _threads_to_hold(function, 4, chip), chip.schedulers * team.subgroup_size)
    return min(team.size, 1 << (threads - 1).bit_length()) // team.subgroup_size
