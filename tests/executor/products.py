"""The tensor cores' instructions: their operands are gathered here, and given to the simulator's models."""

import re

import numpy as np

from tilewright.backends.nvidia.simulation import matrices
from tilewright.backends.nvidia.simulation.matrices import DTYPES, NARROW_BITS, SharedMatrix
from tilewright.compiler.ir import ExecutionError

from .accesses import own_offsets
from .decoding import LANE, chosen, rule
from .mbarriers import mbarrier_at, place_finder, ranks_in
from .parser import Address

_FORMATS = (*DTYPES, *NARROW_BITS)
_ACCUMULATORS = {"f16": "f2", "f32": "f4", "f64": "f8", "s32": "i4"}
_FRAGMENTS = ("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b")


def _shape(d):
    found = d.need(*(modifier for modifier in d.modifiers if re.fullmatch(r"m\d+n\d+k\d+", modifier)))
    return tuple(map(int, re.findall(r"\d+", found)))


def _elements(registers, unpack):
    """(elements, lanes), from (registers, lanes) and a function of each register's bytes."""
    return unpack(registers[..., None].view("u1")).transpose(0, 2, 1).reshape(-1, 32)


def _sums(registers, type):
    return _elements(registers, lambda data: data.view(_ACCUMULATORS[type]))


def _as_registers(sums):
    pairs = sums.reshape(-1, max(1, 4 // sums.itemsize), 32).transpose(0, 2, 1)
    return np.ascontiguousarray(pairs).view(f"u{max(4, sums.itemsize)}")[..., 0]


@rule("ldmatrix", "stmatrix")
def move_matrices(d):
    d.collective()
    d.allow("shared", "shared::cta")
    d.need("m8n8"), d.need("b16")
    count, transposed = int(d.need("x1", "x2", "x4")[1]), d.take("trans")
    registers, address = d.operands if d.opcode == "ldmatrix" else d.operands[::-1]
    addresses, read, write = d.reader(address, "u32"), d.vector(registers, "b32"), None

    def rows(warp):
        return own_offsets(d, warp, addresses(warp)[: 8 * count]).reshape(count, 8)

    def load(warp, lanes):
        warp.lane_order.load(d, places := rows(warp), 16)
        write(warp, np.ascontiguousarray(warp.ldmatrix(d, places, transposed)).view("u4")[..., 0], None)

    def store(warp, lanes):
        warp.lane_order.store(d, places := rows(warp), 16)
        warp.stmatrix(d, places, read(warp).view("u2"), transposed)

    if d.opcode == "stmatrix":
        return store
    write = d.vector_writer(registers, "b32")
    return load


def _scale_reader(d, kind):
    """For a block-scaled mma.sync: a function from a warp to the scales of A and B."""
    format, size = d.need("ue8m0", "ue4m3"), d.take_prefixed("scale_vec::")
    blocks = int(size[0]) if size else {"mxf8f6f4": 1, "mxf4": 2}[kind]
    words = d.readers(d.operands[4::2], "b32")
    selectors = [[d.uniform(each, "u16") for each in pair] for pair in d.operands[5::2]]

    def scales(warp, side):
        byte, thread = (read(warp, None) for read in selectors[side])
        if byte % blocks or byte > 3 or thread > (3 if side else 1):
            raise d.fault(f"{byte} and {thread} select no scales")
        return matrices.register_scales(words[side](warp), side, format, blocks, byte, thread)

    return lambda warp: (scales(warp, 0), scales(warp, 1))


@rule("mma")
def mma_sync(d):
    d.collective()
    d.need("row"), d.need("col")
    shape, kind, type = _shape(d), d.take_prefixed("kind::") or "", d.need(*_ACCUMULATORS)
    formats = d.need(*_FORMATS), d.need(*_FORMATS)
    d.need(type)
    scales = _scale_reader(d, kind) if d.take("block_scale") else lambda warp: None
    is_packed = kind.startswith("mxf4")
    bits = 4 if is_packed else DTYPES[formats[0]].bits if formats[0] in DTYPES else 8
    unpack, word = matrices.packed_numbers if is_packed else matrices.padded_numbers, "b64" if type == "f64" else "b32"
    write, (a, b, c) = d.vector_writer(d.operands[0], word), (d.vector(each, word) for each in d.operands[1:4])
    saturates = d.take("satfinite")

    def run(warp, lanes):
        left = _elements(a(warp), lambda data: unpack(data, formats[0]))
        right = _elements(b(warp), lambda data: unpack(data, formats[1]))
        sums = _sums(c(warp), type)
        total = matrices.mma_sync(
            left[None], right[None], sums[None].astype("i8" if saturates else sums.dtype), shape, bits, scales(warp)
        )[0]
        write(warp, _as_registers(total.clip(-(2**31), 2**31 - 1).astype("i4") if saturates else total), None)

    return run


class _Unfinished:
    """A register that a wgmma is still writing. Only another wgmma may use it."""

    __slots__ = ("value", "group")

    def __init__(self, value, group):
        self.value, self.group = value, group

    def view(self, dtype):
        if not self.group.done:
            raise ExecutionError("the result of a wgmma is read before it has been waited for")
        return self.value.view(dtype)

    def astype(self, dtype):
        return self.view("u4").astype(dtype)


@rule("wgmma.mma_async")
def wgmma(d):
    d.collective()
    (_, n, _), type, formats = _shape(d), d.need(*_ACCUMULATORS), (d.need(*DTYPES), d.need(*DTYPES))
    targets, a, b, accumulates, *rest = d.operands
    indices, accumulates = [d.lookup(name).index for name in targets], d.reader(accumulates, "pred")
    dtype, in_registers = DTYPES[formats[0]], isinstance(a, tuple)
    sign = rest[0] * rest[1] if dtype.is_floating() else 1
    transposed = ([0, 0] + rest[2:])[-2:]
    read_a, read_b = d.vector(a, "b32") if in_registers else d.uniform(a, "b64"), d.uniform(b, "b64")

    def shared_factor(warp, side, descriptor, rows):
        matrix, group = SharedMatrix.of_wgmma(descriptor), warp.products.open
        if descriptor >> 49 & 7:
            d.refuse("there is no model of a descriptor's base offset")
        data = warp.shared_operand(d, matrix, rows, dtype.itemsize, bool(transposed[side]), group)
        return matrices.packed_numbers(data, formats[side])

    def run(warp, lanes):
        warp.check_wgmma_fence(d)
        first, registers, group = 16 * (warp.index % 4), warp.registers, warp.products.open
        if in_registers:
            values = _elements(read_a(warp), lambda data: matrices.packed_numbers(data, formats[0]))
            left = matrices.wgmma_rows(values, dtype.bits)
        else:
            left = shared_factor(warp, 0, read_a(warp, None), range(first, first + 16))
        right = shared_factor(warp, 1, read_b(warp, None), range(n))
        held = np.array([getattr(registers[index], "value", registers[index]) for index in indices])
        total = matrices.wgmma_sum(sign * left, right, _sums(held * accumulates(warp), type), dtype.is_fp8())
        for index, row in zip(indices, _as_registers(total.astype(_ACCUMULATORS[type])), strict=True):
            registers[index] = _Unfinished(row, group)

    return run


@rule("wgmma.fence")
def wgmma_fence(d):
    d.collective()
    return lambda warp, lanes: setattr(warp, "has_wgmma_fence", True)


@rule("wgmma.commit_group")
def wgmma_commit(d):
    d.collective()
    return lambda warp, lanes: warp.wgmma_commit()


@rule("wgmma.wait_group")
def wgmma_wait(d):
    d.collective()
    return lambda warp, lanes: warp.products.wait(d.operands[0])


def _cta_group(d):
    return int(d.need("cta_group::1", "cta_group::2")[-1])


@rule("tcgen05.alloc")
def allocate(d):
    d.collective()
    d.need("b32")
    group, places = _cta_group(d), place_finder(d, d.operands[0], d.need("shared::cta"))
    columns = d.uniform(d.operands[1], "u32")
    return lambda warp, lanes: warp.tensor_core.alloc(d, places(warp, lanes)[0][1], columns(warp, lanes), group)


@rule("tcgen05.dealloc")
def deallocate(d):
    d.collective()
    d.need("b32")
    group, (address, columns) = _cta_group(d), (d.uniform(each, "u32") for each in d.operands)
    return lambda warp, lanes: warp.tensor_core.dealloc(d, address(warp, lanes), columns(warp, lanes), group)


@rule("tcgen05.relinquish_alloc_permit")
def relinquish(d):
    d.collective()
    group = _cta_group(d)
    return lambda warp, lanes: warp.tensor_core.relinquish(d, group)


def _fragment(d, registers, packing):
    d.collective()
    d.need("b32")
    shape = d.need(*_FRAGMENTS)
    d.need(f"x{len(registers) // {'16x128b': 2, '16x256b': 4}.get(shape, 1)}")
    return shape, bool(d.take(packing))


@rule("tcgen05.ld")
def load_from_tensor_memory(d):
    """The manual has its registers wait for it, so only other accesses to tensor memory need wait::ld."""
    registers, address, split = (*d.operands, 0)[:3]
    (shape, packed), address = _fragment(d, registers, "pack::16b"), d.uniform(address, "u32")
    write = d.vector_writer(registers, "b32")

    def run(warp, lanes):
        write(warp, warp.tensor_core.load(d, address(warp, None), shape, len(registers), split, packed), None)

    return run


@rule("tcgen05.st")
def store_to_tensor_memory(d):
    address, *split, registers = d.operands
    (shape, packed), address = _fragment(d, registers, "unpack::16b"), d.uniform(address, "u32")
    read = d.vector(registers, "b32")
    return lambda warp, lanes: warp.tensor_core.store(d, address(warp, None), shape, read(warp), sum(split), packed)


@rule("tcgen05.wait::ld", "tcgen05.wait::st")
def wait_for_tensor_memory(d):
    d.collective()
    if d.opcode.endswith("ld"):
        return lambda warp, lanes: warp.tensor_core.wait_for_loads()
    return lambda warp, lanes: warp.tensor_core.wait_for_stores()


@rule("tcgen05.fence::before_thread_sync")
def fence_before(d):
    """Each lane fences its own part of the warp's loads and stores, so one lane's signal cannot yet pass them on."""

    def run(warp, lanes):
        if lanes is None and warp.strict:
            warp.lane_order.fenced_progress = warp.tensor_core.progress.copy()
        else:
            warp.tensor_core.fence_before()

    return run


@rule("tcgen05.fence::after_thread_sync")
def fence_after(d):
    return lambda warp, lanes: warp.tensor_core.fence_after()


def _by_one_thread(d, issue):
    """A commit covers only its own thread's products, so one lane of a warp must issue them all."""

    def run(warp, lanes):
        lane, *others = chosen(LANE, lanes)
        if others or warp.product_lane not in (None, lane):
            raise d.fault("more than one lane of the warp issues products, copies and commits")
        warp.product_lane = lane
        issue(warp, lanes)

    return run


@rule("tcgen05.mma")
def mma_in_tensor_memory(d):
    group, kind, is_scaled = _cta_group(d), d.take_prefixed("kind::"), d.take("block_scale")
    target, a, b, descriptor, *rest, accumulates = d.operands
    size = d.take("block16", "block32", "scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    options = {"a_in_tensor_memory": isinstance(a, Address), "cta_group": group}
    options["scale_block"] = 16 if size in ("block16", "scale_vec::4X") else 32
    if len(rest) > (2 if is_scaled else 1) or rest and not is_scaled and not isinstance(rest[0], tuple):
        d.refuse("there is no model of scale-input-d")
    types = "u32", "u32" if isinstance(a, Address) else "u64", "u64", "u32", "pred"
    operands = list(map(d.uniform, (target, a, b, descriptor, accumulates), types))
    others = [d.uniform(each, "u32") for each in (rest if is_scaled or not rest else rest[0])]

    def issue(warp, lanes):
        values = tuple(read(warp, lanes) for read in others)
        if not is_scaled and any(values):
            d.refuse("there is no model of disabled lanes")
        scales = values if is_scaled else None
        warp.tensor_core.mma(d, kind, *(read(warp, lanes) for read in operands), scales=scales, **options)

    return _by_one_thread(d, issue)


@rule("tcgen05.cp")
def copy_to_tensor_memory(d):
    group, address, descriptor = _cta_group(d), d.uniform(d.operands[0], "u32"), d.uniform(d.operands[1], "u64")
    parts = d.need("128x256b", "128x128b", "64x128b", "32x128b"), d.take("warpx4", "warpx2::02_13", "warpx2::01_23")
    shape = ".".join(filter(None, parts))

    def issue(warp, lanes):
        warp.tensor_core.copy(d, address(warp, lanes), descriptor(warp, lanes), shape, group)

    return _by_one_thread(d, issue)


@rule("tcgen05.commit")
def commit(d):
    d.need("mbarrier::arrive::one"), d.need("b64")
    d.take("shared::cluster")  # a generic address has the same low bits
    group, places = _cta_group(d), place_finder(d, d.operands[0], "shared::cluster")
    multicast = d.take("multicast::cluster") and d.uniform(d.operands[1], "u16")

    def issue(warp, lanes):
        ((rank, offset),) = places(warp, lanes)
        ranks = ranks_in(multicast(warp, lanes)) if multicast else [rank]
        warp.before_signal()
        warp.tensor_core.commit(d, [mbarrier_at(d, warp, each, offset) for each in ranks], group)

    return _by_one_thread(d, issue)
