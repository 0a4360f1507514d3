"""Derives a wgmma matrix descriptor from an operand's layout in shared memory.

The tensor cores read an operand as *core matrices* of 8 rows. A row is `swizzle` bytes (16, 32, 64 or 128) of the
contiguous axis, and a core matrix's rows follow each other. Two strides lead from one core matrix to the next, one
along each axis. Last, the hardware XORs the bits of the address from 7 up into those from 4 up, as many as it takes to
number a row's chunks of 16 bytes. (PTX ISA manual, "Shared Memory Matrix Layout" and
"Matrix Descriptor Format".)
"""

from __future__ import annotations

from typing import NamedTuple

from ....compiler.ir import Builder, Value
from ....compiler.layout.bits import axis_bits, log2, powers_below
from ....compiler.layout.mma import MmaAtom
from ....compiler.layout.shared import SharedLayout

CHUNK = 16  # bytes; a descriptor counts addresses and strides in these
_ADDRESS_MASK = (1 << 18) - 1  # in a cluster, higher bits of an address say whose shared memory it is
_CORE_ROWS = 8
_LEADING_AT, _STRIDE_AT, _MODE_AT = 16, 32, 62


def unswizzled(offset: int, swizzle: int) -> int:
    return offset ^ (offset >> 7) % (swizzle // CHUNK) * CHUNK


class Descriptor(NamedTuple):
    layout: SharedLayout
    itemsize: int
    swizzle: int
    leading: int  # bytes
    stride: int  # bytes
    transposed: bool  # M or N is the contiguous axis, rather than K

    def start(self, index: int) -> int:
        """What to add to the address field for an instruction whose operand starts at this element."""
        return unswizzled(self.layout.offset(index) * self.itemsize, self.swizzle) // CHUNK

    @property
    def bits(self) -> int:
        """All but the address. The mode counts halvings from 256 bytes, so that 16 bytes, no swizzle, wraps to 0."""
        mode = log2(256 // self.swizzle) % 4
        return self.leading // CHUNK << _LEADING_AT | self.stride // CHUNK << _STRIDE_AT | mode << _MODE_AT


def address_field(b: Builder, offset: Value) -> Value:
    """A descriptor's, for an offset in shared memory. Whole chunks that are added to the offset, as for a ring's slot,
    are added to the field instead, which leaves a loop one instruction to run before its dot, and not four."""
    if total := offset.made_by("add"):
        start, term = total.operands
        factor, size = product.operands if (product := term.made_by("mul")) else (b.constant(1), term)
        if size.constant is not None and size.constant % CHUNK == 0:
            return b.add(address_field(b, start), b.mul(factor, size.constant // CHUNK))
    return b.shr(b.and_(b.op("nv.shared_address", offset), _ADDRESS_MASK), log2(CHUNK))


def depth_in_bytes(atom: MmaAtom) -> int:
    """What an instruction takes of each row along K. Where only one operand is packed, it is padded to the other."""
    return atom.shape[2] * atom.dtypes[0].itemsize // min(atom.packing)


def derive_descriptor(layout: SharedLayout, atom: MmaAtom, operand: str) -> Descriptor | None:
    """None if the tensor cores cannot read operand "a" or "b" in this layout."""
    (m, n, _), itemsize = atom.shape, atom.dtypes[0].itemsize
    k_axis, other_axis, other_size = (-1, -2, m) if operand == "a" else (-2, -1, n)
    along_k = axis_bits(layout.shape, k_axis)[: log2(depth_in_bytes(atom) // itemsize)]
    along_other = axis_bits(layout.shape, other_axis)[: log2(other_size)]
    transposed = layout.offset(along_k[0]) != 1
    inner, outer = (along_other, along_k) if transposed else (along_k, along_other)
    swizzle = 1 << log2(layout.offset(outer[0]) * itemsize)  # the distance from one row to the next
    if not CHUNK <= swizzle <= 128 or transposed and itemsize != 2:
        return None

    def steps(bits: tuple[int, ...], unit: int, count: int) -> int | None:
        """The first `count` elements must lie `unit` bytes apart, and such runs evenly spaced: returns that space."""
        found = [unswizzled(layout.offset(bit) * itemsize, swizzle) for bit in bits]
        space = found[log2(count)] if len(found) > log2(count) else 0
        expected = [unit * step if step < count else space * step // count for step in powers_below(1 << len(bits))]
        return space if found == expected else None

    across, down = steps(inner, itemsize, swizzle // itemsize), steps(outer, swizzle, _CORE_ROWS)
    # Starting addresses are added up, which equals the layout's XOR only if nothing else is swizzled.
    additive = all(unswizzled(offset * itemsize, swizzle).bit_count() == 1 for offset in layout.offsets)
    if across is None or down is None or not additive:
        return None
    leading, stride = (down, across) if transposed and swizzle == CHUNK else (across, down)
    return Descriptor(layout, itemsize, swizzle, leading, stride, transposed)
