"""The banks of LDS, and swizzles under which a tile's writer and readers never meet in one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...compiler.ir.types import Shape
from ...compiler.layout.bits import image, log2, powers_below, span
from ...compiler.layout.shared import Copy, SharedLayout
from .targets import CDNA4, AmdTarget

_BANK = 4  # bytes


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


def swizzle(
    target: AmdTarget, shape: Shape, vector: Sequence[int], writer: Copy, readers: Sequence[Copy]
) -> SharedLayout:
    """A layout that keeps the bits of `vector` together, and spreads the lanes of each phase over the banks."""
    itemsize, bits = writer.atom.itemsize, [bit for bit in powers_below(math.prod(shape)) if bit not in vector]
    place, groups = {bit: 1 << n for n, bit in enumerate(vector)}, []
    for copy in (*readers, writer):
        phase = phase_of(target, copy is not writer, itemsize << len(copy.atom.row))
        # Neighbours within one bank's word are served together.
        in_word = sum(vector[: log2(max(1, _BANK // itemsize))])
        steps = _independent(image(copy.addresses, lanes) & ~in_word for lanes in phase.lanes)
        groups.append((phase.row // itemsize, steps))
    row = min(max(size for size, _ in groups), math.prod(shape))

    def conflicts(known: dict[int, int]) -> int:
        offsets, total = [known.get(bit, 0) for bit in powers_below(math.prod(shape))], 0
        for size, steps in groups:
            banks = [image(offsets, step) % size for step in span(steps) if not step & ~sum(known)]
            total += len(banks) // len(set(banks))
        return total

    # Each bit takes the first place in the row that causes no conflict. One that takes 0 only ever adds a constant to
    # an address, which costs no register.
    choices = sorted(range(0, row, 1 << len(vector)), key=int.bit_count)
    involved = [bit for _, steps in groups for step in steps for bit in bits if bit & step]
    for bit in dict.fromkeys(involved):
        place[bit] = min(choices, key=lambda choice: conflicts(place | {bit: choice}))  # noqa: B023
    # Bits whose places are independent fill the row; every other bit also moves to another row.
    taken = [*powers_below(1 << len(vector))]
    rest = []
    for bit in sorted(bits, key=lambda bit: bit in place):
        if place.setdefault(bit, 0) in span(taken):
            rest.append(bit)
        else:
            taken.append(place[bit])
    unused = _independent([*taken, *powers_below(row)])[len(taken) :]
    for bit, step in zip(rest, [*unused, *powers_below(math.prod(shape))[log2(row) :]], strict=True):
        place[bit] ^= step
    return SharedLayout(shape, tuple(place[bit] for bit in powers_below(math.prod(shape))))
