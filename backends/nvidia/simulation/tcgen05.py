"""Blackwell's tensor memory and its tcgen05 instructions, from the PTX ISA manual's section on them.

Results are computed at once. What is checked is that nothing could have seen a difference had the hardware taken
longer: an access must know that each earlier one that conflicts with it is complete. A warp numbers its loads, its
stores and its products, and its *progress* says how many of each warp's it knows to be complete. It learns of its own
loads and stores from `wait`, and of products from the mbarrier of a `commit`. Progress passes between warps only from
a `fence_before`, through any synchronisation, to a `fence_after`.

An address in tensor memory is `lane << 16 | column`. Sparsity, `.ws`, `.ashift` and `tcgen05.shift` are not modelled.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ....compiler.ir import ExecutionError, Op
from ....compiler.ir.numbers import Array
from .matrices import DTYPES, NARROW_BITS, SharedMatrix, accumulated, code_values, packed_numbers, padded_numbers
from .warps import FenceLog, Mbarrier, Queue, ThreadBlock, Warp

LANES, COLUMNS = 128, 512
_BAND = 16  # lanes; no instruction touches fewer
_LOADS, _STORES, _PRODUCTS, _ISSUED = range(4)  # the rows of a progress; products include copies
_NEEDS = {
    _LOADS: "a tcgen05.ld, which needs tcgen05.wait::ld",
    _STORES: "a tcgen05.st, which needs tcgen05.wait::st",
    _PRODUCTS: "a tcgen05.mma or cp, which needs a wait on the mbarrier of its commit",
}
_SWIZZLES = {0: 16, 2: 128, 4: 64, 6: 32}
_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_FORMATS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_ACCUMULATORS = {"f16": {0: "f2", 1: "f4"}, "tf32": {1: "f4"}, "i8": {2: "i4"}, "f8f6f4": {0: "f2", 1: "f4"}}
# The rows and bytes of each shape of tcgen05.cp, and which 32 rows each quarter of the lanes gets.
_COPIES = {
    "128x256b": (128, 32, (0, 1, 2, 3)),
    "128x128b": (128, 16, (0, 1, 2, 3)),
    "64x128b.warpx2::02_13": (64, 16, (0, 1, 0, 1)),
    "64x128b.warpx2::01_23": (64, 16, (0, 0, 1, 1)),
    "32x128b.warpx4": (32, 16, (0, 0, 0, 0)),
}


def _fault(op: Op, problem: str) -> ExecutionError:
    return ExecutionError(f"{op.name}: {problem}", op.location)


def shared_matrix(op: Op, descriptor: int) -> SharedMatrix:
    if descriptor >> 46 & 7 != 1 or descriptor >> 53 & 255:
        raise _fault(op, f"the shared memory descriptor {descriptor:#x} has wrong fixed bits")
    if descriptor >> 49 & 15 or descriptor >> 61 & 7 not in _SWIZZLES:
        raise _fault(op, f"the base offset, stride mode or swizzle of the descriptor {descriptor:#x} is not modelled")
    return SharedMatrix.described(descriptor, _SWIZZLES[descriptor >> 61 & 7])


@dataclass(frozen=True)
class Product:
    """What an instruction descriptor says. Each pair is A's, then B's."""

    m: int
    n: int
    formats: tuple[str, ...]
    accumulator: str  # a NumPy type
    negated: tuple[bool, ...]
    transposed: tuple[bool, ...]
    saturates: bool
    scale_format: str | None
    scale_bytes: tuple[int, int]


def product_of(op: Op, descriptor: int, kind: str, cta_group: int) -> Product:
    def bits(first: int, count: int = 1) -> int:
        return descriptor >> first & (1 << count) - 1

    def require(holds: object, problem: str) -> None:
        if not holds:
            raise _fault(op, f"the instruction descriptor {descriptor:#x} of kind::{kind} has {problem}")

    is_scaled, m, n = kind.startswith("mx"), 16 * bits(24, 5), 8 * bits(17, 6)
    reserved = 0x8700_004F if is_scaled else 0xE080_0047 | (0x6000 if kind == "i8" else 8)
    require(not descriptor & reserved, "bits set that are reserved, or ask for sparsity")
    require(bits(7, 3) in _FORMATS[kind] and bits(10, 3) in _FORMATS[kind], "an invalid type for A or B")
    require(is_scaled or bits(4, 2) in _ACCUMULATORS[kind], "an invalid type for D")
    formats = _FORMATS[kind][bits(7, 3)], _FORMATS[kind][bits(10, 3)]
    accumulator = "f4" if is_scaled else _ACCUMULATORS[kind][bits(4, 2)]
    require(kind != "f16" or formats[0] == formats[1], "A and B of different types")
    require(accumulator != "f2" or "bf16" not in formats, "an f16 accumulator for bf16")
    transposed = bool(bits(15)), bool(bits(16))
    for format, flag in zip(formats, transposed):
        require(not flag or format in DTYPES and format != "tf32", f"transposed {format}, which is not modelled")
    is_transposed_bytes = transposed[1] and DTYPES[formats[1]].bits == 8
    step = 8 * cta_group * (2 if is_transposed_bytes or kind == "i8" and (n > 32 or cta_group == 2) else 1)
    heights = (128 * cta_group,) if is_scaled else (64 * cta_group, 128 * cta_group)
    require(m in heights and 0 < n <= 256 and n % step == 0, f"the shape {m} × {n}, for cta_group::{cta_group}")
    require(not is_scaled or bits(23) or kind == "mxf4nvf4", "scales that are not ue8m0")
    scale_format = ("ue8m0" if bits(23) else "ue4m3") if is_scaled else None
    negated = bool(bits(13)), bool(bits(14))
    scale_bytes = bits(29, 2), bits(4, 2)
    return Product(m, n, formats, accumulator, negated, transposed, bool(bits(3)), scale_format, scale_bytes)


@cache
def fragment_places(shape: str, count: int, split: int = 0, packed: bool = False) -> tuple[Array, Array]:
    """The lane and the column of each of the `count` registers of each thread, in a tcgen05.ld or st. With `packed`,
    that is the column of a register's low half, and its high half has the next."""
    register, thread = np.arange(count)[:, None], np.arange(32)
    lane, column = {
        "32x32b": (thread, register),
        "16x32bx2": (thread % 16, register),
        "16x64b": (thread // 4 + 8 * (thread % 2), 2 * register + thread // 2 % 2),
        "16x128b": (thread // 4 + 8 * (register % 2), 4 * (register // 2) + thread % 4),
        "16x256b": (thread // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (thread % 4) + register % 2),
    }[shape]
    lane, column = np.broadcast_arrays(lane, column * (1 + packed) + split * (thread // 16))
    return lane, column


def _cell_set(lanes: Array, columns: Array) -> int:
    """A bit for each column of each band of lanes."""
    touched = np.zeros((LANES // _BAND, COLUMNS), bool)
    touched[np.unique(lanes // _BAND)[:, None], np.unique(columns)] = True
    return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")


@dataclass
class _Access:
    cells: int
    writes: bool
    row: int
    warp: int
    number: int
    pipeline: object  # for a product, its accumulator and shape; for a copy, None


class TensorMemory:
    """One program's."""

    def __init__(self) -> None:
        self.cells = np.full((LANES, COLUMNS), 0xFFFF_FFFF, "u4")  # NaN in every float type
        self.allocations: dict[int, int] = {}  # columns, by the first of them
        self.allocated = np.zeros(COLUMNS, bool)
        self.most_columns, self.may_allocate = COLUMNS, True
        self.cta_group: int | None = None
        self.accesses: list[_Access] = []  # those that no later write has replaced
        self.fences = FenceLog()  # the progress at each `fence_before`
        self.warps = 0  # that have a model and have not exited


def _memory_of(block: ThreadBlock) -> TensorMemory:
    if block.tensor_memory is None:
        block.tensor_memory = TensorMemory()
    return block.tensor_memory


class TensorCore:
    """One warp's tcgen05 instructions. Make one for every warp of the program before any runs, and call `exit` on each.

    `strict` asks for the fences, and for no more order between products than the manual promises. Other compilers'
    code does without either.
    """

    def __init__(self, warp: Warp, strict: bool = True) -> None:
        self.warp, self.strict, self.own, self.memory = warp, strict, warp.clock.subgroup, _memory_of(warp.block)
        self.progress = np.zeros((4, warp.clock.known.size), "i4")
        self.started = [0, 0, 0]  # loads, stores and products
        self.reads = Queue()  # of shared memory, by products
        self.commits = 0
        self.memory.warps += 1

    def exit(self) -> None:
        self.memory.warps -= 1
        if not self.memory.warps and self.memory.allocations:
            raise ExecutionError("the program ends with tensor memory that it has not freed")

    def _blocks(self, op: Op, cta_group: int) -> list[ThreadBlock]:
        if self.memory.cta_group not in (None, cta_group):
            raise _fault(op, "a kernel's tcgen05 instructions must all have the same cta_group")
        self.memory.cta_group, block = cta_group, self.warp.block
        if cta_group == 1:
            return [block]
        if block.rank ^ 1 not in block.cluster:
            raise _fault(op, "cta_group::2 in a program that has no peer")
        return [block.cluster[block.rank & ~1], block.cluster[block.rank | 1]]

    def alloc(self, op: Op, destination: int, columns: int, cta_group: int = 1) -> None:
        """The address goes to `destination` in shared memory. In a pair, a warp of each program calls this."""
        self._blocks(op, cta_group)
        memory = self.memory
        if columns not in (32, 64, 128, 256, 512):
            raise _fault(op, f"{columns} columns are not a power of two from 32 to 512")
        if not memory.may_allocate:
            raise _fault(op, "the program has relinquished its right to allocate")
        if columns > memory.most_columns:
            raise _fault(op, "it asks for more columns than an earlier allocation did")
        free = [at for at in range(0, COLUMNS, columns) if not memory.allocated[at : at + columns].any()]
        if not free:
            raise _fault(op, "it would wait for ever for columns that its own program holds")
        first = free[-1]  # so that code which takes the address to be 0 fails
        memory.allocations[first] = memory.most_columns = columns
        memory.allocated[first : first + columns] = True
        self.warp.shared.store(op, self.warp.clock, np.array([destination]), np.array([[first]], "u4").view("u1"))

    def relinquish(self, op: Op, cta_group: int = 1) -> None:
        self._blocks(op, cta_group)
        self.memory.may_allocate = False

    def dealloc(self, op: Op, address: int, columns: int, cta_group: int = 1) -> None:
        self._blocks(op, cta_group)
        memory = self.memory
        if memory.allocations.get(address) != columns:
            raise _fault(op, f"{columns} columns at {address:#x} are not an allocation")
        cells = _cell_set(np.arange(LANES), address + np.arange(columns))
        # It is synchronous, so it needs no fence of its own.
        self._check_order(op, memory, _Access(cells, True, _STORES, self.own, 0, None), self._heard())
        del memory.allocations[address]
        memory.allocated[address : address + columns] = False
        memory.cells[:, address : address + columns] = 0xFFFF_FFFF

    def _heard(self) -> Array:
        """The progress that a `fence_after` would bring."""
        heard = np.maximum(self.progress, self.warp.progress)
        for block in self.warp.block.cluster.values():
            heard = _memory_of(block).fences.known_to(self.warp.clock, heard)
        return heard

    def fence_before(self) -> None:
        self.memory.fences.add(self.warp.clock, self.progress.copy())

    def fence_after(self) -> None:
        self.progress = self._heard()

    def wait_for_loads(self) -> None:
        self.progress[_LOADS, self.own] = self.started[_LOADS]

    def wait_for_stores(self) -> None:
        self.progress[_STORES, self.own] = self.started[_STORES]

    def _is_pipelined(self, earlier: _Access, later: _Access) -> bool:
        """The manual does not promise that a copy waits for the products before it, but CUTLASS keeps one buffer of
        scales on the strength of it."""
        if not earlier.row == later.row == _PRODUCTS or self.progress[_ISSUED, earlier.warp] < earlier.number:
            return False
        return not self.strict or None in (earlier.pipeline, later.pipeline) or earlier.pipeline == later.pipeline

    def _check_order(self, op: Op, memory: TensorMemory, access: _Access, progress: Array) -> None:
        """Also forgets the accesses that this one stands for from now on."""
        for earlier in memory.accesses:
            if not earlier.cells & access.cells:
                continue
            is_complete = progress[earlier.row, earlier.warp] >= earlier.number
            if (earlier.writes or access.writes) and not is_complete and not self._is_pipelined(earlier, access):
                if self._heard()[earlier.row, earlier.warp] >= earlier.number:
                    raise _fault(op, "no tcgen05.fence::after_thread_sync follows the wait that it depends on")
                onward = ", then tcgen05.fence::before_thread_sync and a signal" * (earlier.warp != self.own)
                raise _fault(op, f"race in tensor memory with {_NEEDS[earlier.row]}{onward}")
            is_same_stream = (earlier.row, earlier.warp, earlier.writes) == (access.row, access.warp, access.writes)
            if access.writes or is_same_stream:
                earlier.cells &= ~access.cells
        memory.accesses = [earlier for earlier in memory.accesses if earlier.cells]

    def _touch(
        self, op: Op, block: ThreadBlock, row: int, lanes: Array, columns: Array, writes: bool, pipeline: object = None
    ) -> Array:
        """Checks and records an access of the instruction that started last, and returns all of the block's cells."""
        memory = _memory_of(block)
        if lanes.max() >= LANES or columns.max() >= COLUMNS or not memory.allocated[columns].all():
            raise _fault(op, "it reaches tensor memory that is not allocated")
        if not self.strict:
            self.fence_after()
        access = _Access(_cell_set(lanes, columns), writes, row, self.own, self.started[row], pipeline)
        self._check_order(op, memory, access, self.progress)
        memory.accesses.append(access)
        return memory.cells

    def _fragment(
        self, op: Op, row: int, address: int, shape: str, count: int, split: int, packed: bool
    ) -> tuple[Array, Array, Array]:
        lanes, columns = fragment_places(shape, count, split, packed)
        lanes, columns = lanes + (address >> 16), columns + (address & 0xFFFF)
        quarter = self.warp.index % 4
        if (address >> 16) % _BAND or (lanes // 32 != quarter).any():
            raise _fault(op, f"warp {self.warp.index} may reach only lanes {32 * quarter} to {32 * quarter + 31}")
        self.started[row] += 1
        touched = np.append(columns, columns + 1) if packed else columns
        return self._touch(op, self.warp.block, row, lanes, touched, writes=row == _STORES), lanes, columns

    def load(self, op: Op, address: int, shape: str, count: int, split: int = 0, packed: bool = False) -> Array:
        """tcgen05.ld: `count` registers of 32 bits for each lane. `split` is the offset of .16x32bx2's second half."""
        cells, lanes, columns = self._fragment(op, _LOADS, address, shape, count, split, packed)
        return cells[lanes, columns] & 0xFFFF | cells[lanes, columns + 1] << 16 if packed else cells[lanes, columns]

    def store(self, op: Op, address: int, shape: str, registers: Array, split: int = 0, packed: bool = False) -> None:
        """tcgen05.st, of (count, lanes) registers of 32 bits."""
        cells, lanes, columns = self._fragment(op, _STORES, address, shape, len(registers), split, packed)
        words = registers.view("u4")
        if packed:
            cells[lanes, columns], cells[lanes, columns + 1] = words & 0xFFFF, words >> 16
        else:
            cells[lanes, columns] = words

    def _start_product(self) -> None:
        self.started[_PRODUCTS] += 1
        self.progress[_ISSUED, self.own] = self.started[_PRODUCTS]

    def copy(self, op: Op, address: int, descriptor: int, shape: str, cta_group: int = 1) -> None:
        """tcgen05.cp, once for the thread that issues it. `shape` includes the multicast: "32x128b.warpx4"."""
        if shape not in _COPIES or address >> 16:
            raise _fault(op, f"a copy of the shape {shape} to lane {address >> 16} is not modelled")
        (rows, size, quarters), matrix = _COPIES[shape], shared_matrix(op, descriptor)
        columns = address + np.arange(size // 4)
        self._start_product()
        for block in self._blocks(op, cta_group):
            data = self.warp.shared_operand(op, matrix, range(rows), 1, False, self.reads.open, block, size)
            cells = self._touch(op, block, _PRODUCTS, np.arange(LANES), columns, writes=True)
            cells[:, columns] = data.view("u4").reshape(-1, 32, size // 4)[list(quarters)].reshape(LANES, -1)

    def _shared_factor(
        self, op: Op, block: ThreadBlock, descriptor: int, rows: int, product: Product, side: int, kind: str
    ) -> Array:
        format, matrix = product.formats[side], shared_matrix(op, descriptor)
        itemsize, transposed = DTYPES[format].itemsize if format in DTYPES else 1, product.transposed[side]
        data = self.warp.shared_operand(op, matrix, range(rows), itemsize, transposed, self.reads.open, block)
        if format in NARROW_BITS and not kind.startswith("mxf4"):  # 16 elements are padded to 16 bytes
            data = data.reshape(rows, 2, 16)[..., : 2 * NARROW_BITS[format]].reshape(rows, -1)
        return packed_numbers(data, format)

    def _scales(
        self, op: Op, block: ThreadBlock, address: int, product: Product, side: int, blocks: int, pipeline: object
    ) -> Array:
        """(rows or columns, blocks). Each quarter of the lanes has its own copy, and they must agree."""
        count, byte = product.n if side else LANES, product.scale_bytes[side]
        if address >> 16 or byte % blocks:
            raise _fault(op, f"scales must start in lane 0, and at a multiple of {blocks} bytes")
        columns = address + np.arange(-(-count // 32))
        cells = self._touch(op, block, _PRODUCTS, np.arange(LANES), columns, False, pipeline)
        words = np.ascontiguousarray(cells[:, columns].reshape(4, 32, -1).transpose(0, 2, 1))
        codes = words.view("u1").reshape(4, -1, 4)[:, :count, byte : byte + blocks]
        if (codes != codes[0]).any():
            raise _fault(op, f"the scales of {'AB'[side]} are not repeated in all four quarters of the lanes")
        return code_values(product.scale_format)[codes[0]]

    def mma(
        self,
        op: Op,
        kind: str,
        d: int,
        a: int,
        b: int,
        descriptor: int,
        accumulate: bool,
        *,
        a_in_tensor_memory: bool = False,
        scales: tuple[int, int] | None = None,
        scale_block: int = 32,
        cta_group: int = 1,
    ) -> None:
        """tcgen05.mma, once for the thread that issues it. `kind` is such as "f16" or "mxf4". `d` and `scales` are
        addresses in tensor memory, `b` is a shared memory descriptor, and `a` is one or the other. A scale serves
        `scale_block` elements along K."""
        blocks, product = self._blocks(op, cta_group), product_of(op, descriptor, kind, cta_group)
        if (scales is None) != (product.scale_format is None):
            raise _fault(op, "the kinds that start with mx take scales, and no others do")
        if scale_block not in ((16,) if product.scale_format == "ue4m3" else (32, 16 if kind == "mxf4nvf4" else 32)):
            raise _fault(op, f"kind::{kind} has no {product.scale_format} scales for blocks of {scale_block}")
        rows, pipeline = product.m // cta_group, (d, product.m, product.n, kind)
        lanes, columns = _accumulator_places(op, d, rows, product.n, cta_group)
        self._start_product()
        # In a pair, each program has half of B's columns, and its own rows of A and D.
        halves = [self._shared_factor(op, block, b, product.n // cta_group, product, 1, kind) for block in blocks]
        for block in blocks:
            right = np.concatenate(halves)
            if not a_in_tensor_memory:
                left = self._shared_factor(op, block, a, rows, product, 0, kind)
            elif a >> 16 != d >> 16 or product.transposed[0] or lanes.shape[1] > 1:
                raise _fault(op, "A in tensor memory must have D's lanes, a row to each, and cannot be transposed")
            else:
                held = (a & 0xFFFF) + np.arange(8)
                data = self._touch(op, block, _PRODUCTS, lanes, held, False, pipeline)[lanes, held]
                unpack = packed_numbers if kind.startswith("mxf4") else padded_numbers
                left = unpack(np.ascontiguousarray(data).view("u1"), product.formats[0])
            if scales is not None:
                count = left.shape[1] // scale_block
                left = left * self._scales(op, block, scales[0], product, 0, count, pipeline).repeat(scale_block, 1)
                right = right * self._scales(op, block, scales[1], product, 1, count, pipeline).repeat(scale_block, 1)
            cells = self._touch(op, block, _PRODUCTS, lanes, columns, True, pipeline)
            total = left @ right.T * (-1 if product.negated[0] != product.negated[1] else 1)
            cells[lanes, columns] = _added(total, cells[lanes, columns] * np.uint32(accumulate), product)

    def commit(self, op: Op, barriers: Sequence[Mbarrier], cta_group: int = 1) -> None:
        """One arrival on each barrier, of which a multicast has several, once the warp's products so far are done."""
        self._blocks(op, cta_group)
        self.reads.commit()
        self.commits += 1
        progress = self.progress.copy()
        progress[_PRODUCTS, self.own] = self.started[_PRODUCTS]
        for barrier in barriers:
            barrier.current.progress = np.maximum(barrier.current.progress, progress)
            barrier.current.finishers.append(partial(self._finish_reads, self.commits))
            self.warp.arrive(op, barrier, 1)

    def _finish_reads(self, commits: int) -> None:
        self.reads.wait(self.commits - commits)


def _accumulator_places(op: Op, address: int, rows: int, n: int, cta_group: int) -> tuple[Array, Array]:
    """The lane and the column of each element of a program's part of D: the manual's "Data Path Layout"."""
    lane, row, column = address >> 16, np.arange(rows)[:, None], np.arange(n)
    if lane not in ((0, _BAND) if (rows, cta_group) == (64, 1) else (0,)):
        raise _fault(op, f"D cannot start in lane {lane}")
    if rows == LANES:
        return row, (address & 0xFFFF) + column
    if cta_group == 1:
        return lane + row // _BAND * 32 + row % _BAND, (address & 0xFFFF) + column
    return row + 64 * (column // (n // 2)), (address & 0xFFFF) + column % (n // 2)


def _added(total: Array, cells: Array, product: Product) -> Array:
    """The cells of D after a product. One of 16 bits has a cell to itself."""
    if product.accumulator == "f2":
        return accumulated(total, cells.astype("u2").view("f2")).view("u2")
    if product.saturates:
        return np.clip(total + cells.view("i4"), -(2**31), 2**31 - 1).astype("i4").view("u4")
    return accumulated(total, cells.view(product.accumulator)).view("u4")
