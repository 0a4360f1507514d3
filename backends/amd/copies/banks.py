"""The banks of LDS, and swizzles under which a tile's writer and readers never meet in one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import xor

from ....compiler.ir.types import Shape
from ....compiler.layout.bits import image, log2, powers_below, span
from ....compiler.layout.shared import Copy, SharedLayout, in_order
from ..targets import CDNA4, AmdTarget

_BANK = 4  # bytes
_MOST_TRIES = 1000
_Served = tuple[int, list[int]]  # the elements in a row of banks, and the indices that one phase asks for


@dataclass(frozen=True)
class Phase:
    """The lanes that LDS serves in one cycle: those whose numbers differ by an XOR of some of `lanes`."""

    row: int  # the bytes that all banks together hold
    lanes: tuple[int, ...]


def phase_of(target: AmdTarget, reads: bool, size: int) -> Phase:
    """For an instruction that moves `size` bytes a lane. CDNA 3's are from Composable Kernel's manual ("Understanding
    AMD GPU LDS and Bank Conflicts"), and CDNA 4's from the measurements in the HipKittens paper."""
    row = 256 if target.family is CDNA4 and reads and size >= 8 else 128
    if reads and size == 16 and not target.is_rdna:
        return Phase(row, (1, 2, 20, 12)[: log2(row // size)])
    return Phase(row, tuple(powers_below(row // max(size, _BANK))))


def _independent(vectors: Iterable[int]) -> list[int]:
    basis: list[int] = []
    for vector in vectors:
        if vector not in span(basis):
            basis.append(vector)
    return basis


def _spread(choices: Mapping[int, Sequence[int]], place: dict[int, int], phases: Sequence[_Served]) -> bool:
    """Gives some bits each a place among its `choices`, such that no phase has a conflict, if that can be done."""
    tries = itertools.count()

    def is_free() -> bool:
        known = sum(place)
        for row, steps in phases:
            reached = [step for step in steps if not step & ~known]
            banks = {reduce(xor, (at for bit, at in place.items() if bit & step), 0) % row for step in reached}
            if len(banks) < len(reached):
                return False
        return True

    def extend(left: Sequence[int]) -> bool:
        for choice in choices[left[0]] if left else ():
            place[left[0]] = choice
            if next(tries) < _MOST_TRIES and is_free() and extend(left[1:]):
                return True
            del place[left[0]]
        return not left

    return extend(list(choices))


def _served(target: AmdTarget, vector: Sequence[int], copy: Copy, reads: bool) -> _Served:
    itemsize = copy.atom.itemsize
    in_word = sum(vector[: log2(max(1, _BANK // itemsize))])  # one bank serves these together
    phase = phase_of(target, reads, itemsize << len(copy.atom.row))
    steps = _independent(image(copy.addresses, lanes) & ~in_word for lanes in phase.lanes)
    return phase.row // itemsize, span(steps)


def swizzle_rows(
    target: AmdTarget, shape: Shape, order: Sequence[int], vector: int, movable: Sequence[int], readers: Sequence[Copy]
) -> SharedLayout:
    """The layout whose bits count up in `order`, but for a swizzle that frees as many of the readers from conflicts as
    it can. It flips only the `movable` bits, and never parts the first `vector` bits."""
    plain = {bit: 1 << position for position, bit in enumerate(order)}
    for count in range(len(readers), 0, -1):
        phases = [_served(target, order[:vector], copy, reads=True) for copy in readers[:count]]
        row = max(row for row, _ in phases)
        flips = sorted(span(plain[bit] for bit in movable if plain[bit] < row), key=int.bit_count)
        fixed = {*order[:vector], *(bit for bit in movable if plain[bit] < row)}
        involved = [bit for bit in order if bit not in fixed and any(bit & s for _, steps in phases for s in steps)]
        place = {bit: at for bit, at in plain.items() if bit not in involved}
        if _spread({bit: [plain[bit] ^ flip for flip in flips] for bit in involved}, place, phases):
            return SharedLayout(shape, tuple(place[bit] for bit in sorted(order)))
    return in_order(shape, order)


def swizzle(
    target: AmdTarget, shape: Shape, vector: Sequence[int], writer: Copy, readers: Sequence[Copy]
) -> SharedLayout | None:
    """A layout that keeps the bits of `vector` together, and in which these copies have no conflicts."""
    size, phases = math.prod(shape), [_served(target, vector, copy, copy is not writer) for copy in (*readers, writer)]
    row, bits = min(size, max(row for row, _ in phases)), [bit for bit in powers_below(size) if bit not in vector]
    place = {bit: 1 << n for n, bit in enumerate(vector)}
    # A bit whose place in the row is 0 only ever adds a constant to an address, which costs no register.
    choices = sorted(range(0, row, 1 << len(vector)), key=int.bit_count)
    involved = dict.fromkeys(bit for _, steps in phases for step in steps for bit in bits if bit & step)
    if not _spread(dict.fromkeys(involved, choices), place, phases):
        return None
    # Bits whose places are independent fill the row; every other bit also moves to another row.
    taken, rest = powers_below(1 << len(vector)), []
    for bit in sorted(bits, key=lambda bit: bit in place):
        if place.setdefault(bit, 0) in span(taken):
            rest.append(bit)
        else:
            taken.append(place[bit])
    unused = _independent([*taken, *powers_below(row)])[len(taken) :]
    for bit, step in zip(rest, [*unused, *powers_below(size)[log2(row) :]], strict=True):
        place[bit] ^= step
    return SharedLayout(shape, tuple(place[bit] for bit in powers_below(size)))
