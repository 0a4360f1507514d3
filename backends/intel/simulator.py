"""DPAS and the 2D block copies, written from Intel's extension specifications and not from the compiler's tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from ...compiler.evaluate.simulator import Simulator
from ...compiler.ir import ExecutionError, Op
from ...compiler.ir.numbers import Array, decode
from ...compiler.ir.types import integer

_M, _N = 8, 16
_TF32_BITS = np.uint32(0xFFFFE000)


@cache
def _dealt(blocks: int, rows: int, columns: int, size: int, transposed: bool, lanes: int) -> Array:
    """The row and the byte, from a copy's corner, of each element of each lane."""
    block, row, column = np.indices((blocks, rows, columns))
    places = np.stack([row, (block * columns + column) * size])
    if transposed:
        places = places.swapaxes(2, 3)
    # Row after row is dealt to the lanes, with neighbours in one lane if a row is longer than the subgroup.
    together = max(1, places.shape[3] // lanes)
    return places.reshape(2, -1, lanes, together).swapaxes(2, 3).reshape(2, -1, lanes)


class XeSimulator(Simulator):
    def do_xe_dpas(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        a_type, b_type = (value.dtype for value in op.operands[:2])
        a, b, c = self.full(a), self.full(b), self.full(c)
        if a_type.is_fp32():
            a, b = ((x.view("u4") & _TF32_BITS).view("f4") for x in (a, b))
        a, b, depth = decode(a, a_type).astype("f8"), decode(b, b_type).astype("f8"), 256 // a_type.bits
        if a_type.bits == 8:  # a lane's 16 bits of a row are two neighbouring columns
            a = a.reshape(-1, 2, _N).transpose(0, 2, 1)
        # Otherwise the matrix is dealt to the lanes in row-major order, so that a register holds one row or two.
        total = a.reshape(-1, _M, depth) @ b.reshape(-1, depth, _N) + c.reshape(-1, _M, _N)
        return (total if c.dtype.kind == "f" else total.astype("i8")).astype(c.dtype).reshape(c.shape)

    def _block(self, op: Op, name: str, operands: Sequence[Array]) -> tuple[Array, Array, int]:
        """The address of each element that a built-in moves, as (elements, lanes); which are inside the surface; and
        their size. Anything that the specification leaves undefined is an error."""
        base, width, height, pitch, x, y = (self.uniform(op, operand) for operand in operands)
        ((kind, *numbers),) = re.findall(r"^(\w+)_(\d+)b_(\d+)r(\d+)x(\d)c$", name)
        bits, rows, columns, blocks = map(int, numbers)
        size = bits // 8
        rules = {
            "its base is not a multiple of 64 bytes": base % 64 == 0,
            "its width is not a multiple of 4 bytes, from 64 to 2**24": 64 <= width <= 2**24 and width % 4 == 0,
            "its height is not from 1 to 2**24": 0 < height <= 2**24,
            "its pitch is less than its width, or not a multiple of 16 bytes": pitch >= width and pitch % 16 == 0,
            "its x is not a multiple of 4 bytes": x * size % 4 == 0,
            "it is larger than any instruction": columns * blocks * size <= 64
            and rows <= (8 if kind == "write" else 32),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ExecutionError(f"this 2D block copy is undefined: {broken[0]}", op.location)
        rows_down, bytes_along = _dealt(blocks, rows, columns, size, kind == "read_transpose", self.lanes)
        row, byte = y + rows_down, x * size + bytes_along
        inside = (0 <= row) & (row < height) & (0 <= byte) & (byte < width)
        return (base + row * pitch + byte).astype("u8"), inside, size

    def do_xe_block_read(self, op: Op, *operands: Array) -> Array:
        # A transform packs a lane's consecutive rows into words, low bits first, which leaves its bytes in this order.
        addresses, inside, size = self._block(op, op.attrs["atom"].name, operands)
        loaded = self.memory.load(op, addresses, inside, np.zeros(1, f"i{size}"), integer(8 * size))
        return self.do_repack(op, loaded)

    def do_xe_block_write(self, op: Op, *operands: Array) -> None:
        addresses, inside, _ = self._block(op, op.attrs["atom"].name, operands[:-1])
        self.memory.store(op, addresses, inside, operands[-1], op.value.dtype)

    def do_xe_block_prefetch(self, op: Op, *operands: Array) -> None:
        """It reads too, so that a prefetch outside every tensor is found."""
        addresses, inside, size = self._block(op, op.attrs["builtin"], operands)
        self.memory.load(op, addresses, inside, np.zeros(1, f"i{size}"), integer(8 * size))
