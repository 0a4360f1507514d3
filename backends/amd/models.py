"""What AMD's matrix and cross-lane instructions do, for the simulator and for the tests' executor of assembly.

They are written from the formulas in the ISA manuals, and not from the compiler's own tables. Registers are arrays
whose last axis is the wave's lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...compiler.ir.numbers import Array, decode, storage
from ...compiler.ir.types import DType, float8e4nv, float8e5, float32

_E2M1 = 4  # its code in the fields CBSZ and BLGP


class UnequalCopies(Exception):
    """Lanes that must hold copies of a matrix instruction's operand differ."""


def _numbers(elements: Array, dtype: DType, name: str) -> Array:
    if name.endswith("xf32"):
        elements = (elements.view("u4") & np.uint32(0xFFFFE000)).view("f4")
    return decode(elements, dtype).astype("f8")


class WaveModel:
    """What all chips share."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.lane = lanes, np.arange(lanes)
        self._places = cache(self._find_places)

    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        """The k of each lane's elements of A or B. Their row of A, or column of B, is the lane modulo `size`."""
        raise NotImplementedError

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        """The row of each lane's elements of C. Their column is the lane's number modulo `size`."""
        raise NotImplementedError

    def _find_places(self, size: int, depth: int, dtypes: Sequence[DType], items: Sequence[int]) -> list[Array]:
        """Where each of a lane's elements of A, B and C lies in its flattened matrix; B is taken transposed."""
        across, (a, b, c) = self.lane % size, (np.arange(count)[:, None] for count in items)
        places = [across * depth + self.depths(item, size, dtype) for item, dtype in zip((a, b), dtypes)]
        places.append(self.rows(c, size, dtypes[2]) * size + across)
        return [place.ravel() for place in places]

    def multiply(self, name: str, shape: Sequence[int], dtypes: Sequence[DType], a: Array, b: Array, c: Array) -> Array:
        """The elements of several independent instructions lie end to end."""
        (size, _, depth), matrices = shape, []
        count = len(c) * self.lanes // size**2
        *operands, results = self._places(size, depth, dtypes, (len(a) // count, len(b) // count, len(c) // count))
        for registers, dtype, places in zip((a, b), dtypes, operands):
            held, matrix = registers.reshape(count, -1), np.empty((count, size * depth), registers.dtype)
            matrix[:, places] = held
            if places.size > size * depth and matrix.take(places, 1).tobytes() != held.tobytes():
                raise UnequalCopies(f"{name}: lanes that must hold copies of an operand differ")
            matrices.append(_numbers(matrix, dtype, name).reshape(count, size, depth))
        product = (matrices[0] @ matrices[1].transpose(0, 2, 1)).reshape(count, -1).take(results, 1)
        product = product.reshape(-1, self.lanes)
        return ((product if c.dtype.kind == "f" else product.astype("i8")) + c).astype(c.dtype)

    def dpp_sources(self, control: int) -> Array | None:
        """The lane that each lane reads, or -1 for none. None if this chip has no such control."""
        lane = self.lane
        if control <= 0xFF:  # quad_perm
            return lane // 4 * 4 + (control >> 2 * (lane % 4) & 3)
        if 0x101 <= control <= 0x11F:  # row_shl, row_shr
            source = lane + control % 16 * (1 if control < 0x110 else -1)
            return np.where(source // 16 == lane // 16, source, -1)
        if 0x121 <= control <= 0x12F:  # row_ror
            return lane // 16 * 16 + (lane - control % 16) % 16
        if control in (0x140, 0x141):  # row_mirror, row_half_mirror
            width = 16 if control == 0x140 else 8
            return lane // width * width + width - 1 - lane % width
        if 0x150 <= control <= 0x15F:  # row_share, or row_newbcast
            return lane // 16 * 16 + control % 16
        return None

    def swizzle_sources(self, control: int) -> Array:
        keep, set, flip = (control >> at & 31 for at in (0, 5, 10))
        return self.lane // 32 * 32 + ((self.lane & keep | set) ^ flip)

    def bpermute_sources(self, address: Array) -> Array:
        return address // 4 % self.lanes


class CdnaModel(WaveModel):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        return self.lane // size * len(item) + item

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        height = 1 if dtype.is_fp64() else 4  # consecutive rows stay in one lane
        return item % height + height * (self.lane // size + 64 // size * (item // height))

    def dpp_sources(self, control: int) -> Array | None:
        if control == 0x142:  # row_bcast:15
            return self.lane // 16 * 16 - 1
        return np.where(self.lane < 32, -1, 31) if control == 0x143 else super().dpp_sources(control)

    def _scaled(self, registers: Array, code: int, scales: Array, size: int) -> Array:
        """One operand of each of several block-scaled instructions, as [instruction, row or column, k]."""
        count, group, depth = len(scales), self.lane // size, 32 * 64 // size
        data, item = registers.view("u1").reshape(count, -1, 64), np.arange(32)[:, None]
        if code == _E2M1:  # a lane has one block, the earlier of two elements in a byte's low bits
            nibbles = np.stack([data & 15, data >> 4], 2).reshape(count, 32, 64).astype("i4")
            exponent, fraction = nibbles >> 1 & 3, (nibbles & 1) / 2
            values = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 1), fraction) * (1 - (nibbles >> 3) * 2)
            k = 32 * group + item
        else:  # a lane has 16 elements from each half of K
            dtype = (float8e4nv, float8e5)[code]
            values, k = decode(data.view(storage(dtype)), dtype), item // 16 * (depth // 2) + 16 * group + item % 16
        matrices = np.empty((count, size, depth))
        matrices[:, self.lane % size, k] = values
        exponents = scales.reshape(count, -1, size).transpose(0, 2, 1).astype("f8")  # block g in group g
        return matrices * np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127)).repeat(32, -1)

    def multiply_scaled(self, size: int, codes: Sequence[int], a: Array, b: Array, c: Array, *scales: Array) -> Array:
        """CDNA 4's. `a` and `b` hold bytes, and each of the `scales` has one for each instruction."""
        left, right = (self._scaled(*operand, size) for operand in zip((a, b), codes, scales))
        rows = self.rows(np.arange(size * size // 64)[:, None], size, float32)
        return ((left @ right.transpose(0, 2, 1))[:, rows, self.lane % size].reshape(-1, 64) + c).astype(c.dtype)


class Rdna3Model(WaveModel):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        return item + 0 * self.lane

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        return item * (self.lanes // 16) + self.lane // 16

    def dpp_sources(self, control: int) -> Array | None:
        return self.lane ^ control % 16 if 0x160 <= control <= 0x16F else super().dpp_sources(control)  # row_xmask

    def bpermute_sources(self, address: Array) -> Array:
        return self.lane // 32 * 32 + address // 4 % 32


class Rdna4Model(Rdna3Model):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        if dtype.bits == 8:
            return self.rows(item, size, dtype)
        return item // 4 * 8 + self.lane // 16 * 4 + item % 4

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        return self.lane // 16 % 2 * 8 + self.lane // 32 * 4 + item


def swapped_groups(first: Array, second: Array, distance: int) -> tuple[Array, Array]:
    """v_permlane16_swap and v_permlane32_swap: the odd groups of lanes in the first register change places with the
    even groups in the second."""
    first, second = (each.reshape(-1, 32 // distance, 2, distance).copy() for each in (first, second))
    first[:, :, 1], second[:, :, 0] = second[:, :, 0].copy(), first[:, :, 1].copy()
    return first.reshape(-1, 64), second.reshape(-1, 64)


def transposed_read(elements: Array) -> Array:
    """What ds_read_b64_tr_b16 gives, from the four elements that a plain read would give each lane."""
    read = elements.reshape(-1, 4, 4, 16)  # instruction, element, group, lane
    matrices = read.transpose(0, 2, 3, 1).reshape(-1, 4, 4, 16)  # instruction, group, row, column
    return matrices.transpose(0, 2, 1, 3).reshape(-1, 64)


@cache
def model_of(family: str, lanes: int) -> WaveModel:
    return {"rdna3": Rdna3Model, "rdna4": Rdna4Model}.get(family, CdnaModel)(lanes)
