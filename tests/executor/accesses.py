"""Loads, stores, atomics and asynchronous copies. Global memory is sequentially consistent here."""

import numpy as np

from tilewright.backends.nvidia.simulation.matrices import SHARED_WINDOW
from tilewright.compiler.ir.types import integer

from .decoding import INTEGERS, LANE, TYPES, chosen, rule
from .floats import held_as, numbers_of
from .integers import LOGIC
from .parser import Register

RANK_SHIFT = 24  # an address in shared memory has its program's rank in the cluster above this bit
# Where the other spaces lie among generic addresses; no host pointer is as high.
_WINDOW_BITS = 56
SHARED_GENERIC, LOCAL_WINDOW, PARAMETER_WINDOW = (n << _WINDOW_BITS for n in (1, 2, 3))
_WINDOWS = {"global": 0, "const": 0, "shared": SHARED_GENERIC, "local": LOCAL_WINDOW, "param": PARAMETER_WINDOW}
SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
SCOPES = ("cta", "cluster", "gpu", "sys")
_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_HINTS = ("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B")
_HINTS += tuple(f"L1::{policy}" for policy in ("evict_first", "evict_last", "evict_normal", "no_allocate"))


def split_address(addresses):
    """The rank of the program, and the offset in its shared memory."""
    return addresses >> RANK_SHIFT, (addresses & (1 << RANK_SHIFT) - 1).astype("i4") - SHARED_WINDOW


def own_offsets(d, warp, addresses):
    ranks, offsets = split_address(addresses)
    if (ranks != warp.block.rank).any():
        raise d.fault("the address is not in this program's shared memory")
    return offsets


def _global_units(d, addresses, size):
    if int(np.bitwise_or.reduce(addresses)) % size:
        raise d.fault(f"{size} bytes are accessed at a misaligned address")
    unit = min(size, 8)
    return addresses[:, None] + np.arange(0, size, unit, dtype="u8"), integer(8 * unit, signed=False)


def _local_places(d, warp, addresses, size, lanes):
    if (addresses % size).any() or addresses.max() + size > warp.local.shape[1]:
        raise d.fault("local memory is accessed out of bounds, or misaligned")
    return lanes[:, None], addresses.astype("i8")[:, None] + np.arange(size)


def running_block(d, warp, rank):
    block = warp.block.cluster.get(rank)
    if block is None or not block.live_warps:
        raise d.fault(f"the program of rank {rank} has exited, or is not in the cluster")
    return block


def _read_in_cluster(d, warp, addresses, size, lanes):
    (ranks, offsets), data = split_address(addresses), np.empty((len(addresses), size), "u1")
    for rank in set(ranks.tolist()):
        at = ranks == rank
        if rank == warp.block.rank:
            warp.lane_order.load(d, offsets[at], size, lanes[at])
        data[at] = running_block(d, warp, rank).shared.load(d, warp.clock, offsets[at], size)
    return data


def read_bytes(d, warp, space, addresses, size, lanes):
    """(addresses, size) bytes, for the lanes of these numbers."""
    if space == "shared::cluster":
        return _read_in_cluster(d, warp, addresses, size, lanes)
    if space == "global":
        units, dtype = _global_units(d, addresses, size)
        return warp.memory.load(d, units, True, np.uint8(0), dtype).view("u1")
    if space == "shared":
        offsets = own_offsets(d, warp, addresses)
        warp.lane_order.load(d, offsets, size, lanes)
        return warp.shared.load(d, warp.clock, offsets, size)
    if space == "local":
        return warp.local[_local_places(d, warp, addresses, size, lanes)]
    return np.frombuffer(warp.launch.parameters, "u1")[addresses.astype("i8")[:, None] + np.arange(size)]


def _read_overhanging(d, warp, addresses, size):
    """Only the vectors that are shifted together ask for their whole line. One of their bytes must be in a tensor."""
    places = _global_units(d, addresses, size)[0][:, :1] + np.arange(size, dtype="u8")
    inside = np.any([places - np.uint64(each.address) < each.size for each in warp.launch.memory.buffers], 0)
    return warp.memory.load(d, places, inside | ~inside.any(1, keepdims=True), np.uint8(0xFF), integer(8, signed=False))


def write_bytes(d, warp, space, addresses, data, lanes):
    size = data.shape[-1]
    if space == "global":
        units, dtype = _global_units(d, addresses, size)
        warp.memory.store(d, units, True, data.view(f"u{dtype.itemsize}"), dtype)
    elif space == "shared":
        offsets = own_offsets(d, warp, addresses)
        warp.lane_order.store(d, offsets, size, lanes)
        warp.shared.store(d, warp.clock, offsets, data)
    elif space == "local":
        warp.local[_local_places(d, warp, addresses, size, lanes)] = data
    else:
        raise d.fault("a kernel's parameters cannot be written")


def _locator(d, address):
    """A function from a warp and its active lanes to the space that they access, and their addresses in it."""
    if d.opcode == "ld" and d.take("shared::cluster"):
        in_cluster = d.reader(address, "u32")
        return lambda warp, lanes: ("shared::cluster", chosen(in_cluster(warp), lanes))
    named = d.take(*_WINDOWS, "shared::cta", "param::entry")
    space = named and named.partition("::")[0].replace("const", "global")
    read = d.reader(address, "u32" if space == "shared" else "u64")

    def generic(warp, lanes):
        addresses = chosen(read(warp), lanes)
        window = int(addresses[0]) >> _WINDOW_BITS << _WINDOW_BITS
        found = next((name for name, start in _WINDOWS.items() if start == window), "global")
        return found, addresses - np.uint64(_WINDOWS[found])

    return (lambda warp, lanes: (space, chosen(read(warp), lanes))) if space else generic


def _element_type(d):
    d.allow(*_HINTS, *SCOPES, "v2", "v4", "v8")
    return d.type()


def _spread(rows, lanes):
    """(elements, 32), from a row for each active lane."""
    if lanes is None:
        return rows.T
    everyone = np.zeros((32, rows.shape[1]), rows.dtype)
    everyone[lanes] = rows
    return everyone.T


def _is_call_parameter(d, address):
    return (
        "param" in d.modifiers
        and d.instruction.scope.get(address.base).__class__ is Register
        and address.base[0] != "%"
    )


@rule("ld")
def load(d):
    is_read_only, may_overhang = "nc" in d.modifiers, "L2::128B" in d.modifiers
    (target, address), type, polls = d.operands, _element_type(d), d.take(*_ORDERS)
    if _is_call_parameter(d, address):
        d.take("param")
        return d.pure(lambda a: a, type, type)
    locate, write, dtype = _locator(d, address), d.vector_writer(target, type), TYPES[type]
    size = dtype.itemsize * (len(target) if isinstance(target, tuple) else 1)

    def run(warp, lanes):
        if is_read_only and warp.launch.shape.starts_early:
            raise d.fault("ptxas may move a load through the read-only cache ahead of griddepcontrol.wait")
        space, addresses = locate(warp, lanes)
        if may_overhang and space == "global":
            data = _read_overhanging(d, warp, addresses, size)
        else:
            data = read_bytes(d, warp, space, addresses, size, chosen(LANE, lanes))
        write(warp, _spread(data.view(dtype), lanes), lanes)
        if polls:
            warp.polled = warp.launch.memory.version

    return run


@rule("st")
def store(d):
    (address, source), type = d.operands, _element_type(d)
    d.allow(*_ORDERS)
    if _is_call_parameter(d, address):
        d.take("param")
        d.operands = address.base, source
        return d.pure(lambda a: a, type, type)
    locate, read = _locator(d, address), d.vector(source, type)

    def run(warp, lanes):
        data = np.ascontiguousarray(chosen(read(warp).T, lanes)).view("u1")
        write_bytes(d, warp, *locate(warp, lanes), data, chosen(LANE, lanes))

    return run


_UPDATES = LOGIC | {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


@rule("atom", "red")
def atomic(d):
    kind, type = d.need(*_UPDATES), _element_type(d)
    d.allow(*_ORDERS, "noftz")
    target, address, *sources = d.operands if d.opcode == "atom" else (None, *d.operands)
    locate, readers = _locator(d, address), [d.vector(source, type) for source in sources]
    write = target and d.vector_writer(target, type)

    def updated(old, *operands):
        if type in INTEGERS:
            return _UPDATES[kind](old, *operands)
        values = (numbers_of(each.ravel(), type) for each in (old, *operands))
        return held_as(_UPDATES[kind](*values), type).reshape(old.shape)

    def run(warp, lanes):
        (space, addresses), numbers = locate(warp, lanes), chosen(LANE, lanes)
        operands = [np.ascontiguousarray(chosen(read(warp).T, lanes)) for read in readers]
        old, waiting, size = np.empty_like(operands[0]), np.arange(len(addresses)), operands[0][0].nbytes
        while waiting.size:  # lanes that share an address take their turns
            first = np.unique(addresses[waiting], return_index=True)[1]
            turn, waiting = waiting[first], np.delete(waiting, first)
            if space == "shared":  # atomics do not race with each other
                offsets = own_offsets(d, warp, addresses[turn])
                words, units = warp.shared.words(d, offsets, size), warp.shared.units(size)
                warp.shared.check_write(d, warp.clock, words)
                old[turn] = units[offsets // size, None].view(old.dtype)
                units[offsets // size] = updated(old[turn], *(each[turn] for each in operands)).view(units.dtype)[:, 0]
                warp.shared.note_write(warp.clock, words)
            else:
                old[turn] = read_bytes(d, warp, space, addresses[turn], size, numbers[turn]).view(old.dtype)
                new = updated(old[turn], *(each[turn] for each in operands))
                write_bytes(d, warp, space, addresses[turn], new.view("u1"), numbers[turn])
        if write:
            write(warp, _spread(old, lanes), lanes)
            warp.polled = warp.launch.memory.version

    return run


@rule("cvta")
def convert_address(d):
    sign, space = -1 if d.take("to") else 1, d.need(*_WINDOWS, "shared::cta", "shared::cluster")
    step = np.uint64(sign * _WINDOWS[space.partition("::")[0]] % 2**64)
    return d.pure(lambda a: a + step, d.need("u64"), "u64")


@rule("mapa")
def map_address(d):
    d.need("shared::cluster")
    return d.pure(lambda a, rank: a & (1 << RANK_SHIFT) - 1 | rank << RANK_SHIFT, d.need("u32"), "u32", "u32")


@rule("prefetch")
def prefetch(d):
    """It changes nothing that a program can see."""
    d.allow("tensormap", "global", "param", "L1", "L2")
    return lambda warp, lanes: None


@rule("cp.async")
def copy_asynchronously(d):
    d.allow(*_HINTS, "global", "shared", "shared::cta")
    target, source, size, limit = (*d.operands, d.operands[2])[:4]
    targets, sources = d.reader(target, "u32"), d.reader(source, "u64")
    is_flag = isinstance(limit, str) and d.lookup(limit).bits == 1  # which means zeros; otherwise it counts bytes
    limits = d.reader(limit, "pred" if is_flag else "u32")

    def run(warp, lanes):
        counts = chosen(~limits(warp) * size if is_flag else limits(warp), lanes)
        addresses, data, whole = chosen(sources(warp), lanes), np.zeros((len(counts), size), "u1"), counts == size
        if (counts > size).any():
            raise d.fault("it reads more bytes than it writes")
        data[whole] = read_bytes(d, warp, "global", addresses[whole], size, None)
        for row in np.flatnonzero(~whole & (counts > 0)):
            each = addresses[row] + np.arange(counts[row], dtype="u8")
            data[row, : counts[row]] = read_bytes(d, warp, "global", each, 1, None)[:, 0]
        warp.cp_async(d, own_offsets(d, warp, chosen(targets(warp), lanes)), data)

    return run


@rule("cp.async.commit_group")
def commit_copies(d):
    d.collective()  # groups are each thread's own, and are modelled only where a warp's threads agree
    return lambda warp, lanes: warp.copies.commit()


@rule("cp.async.wait_group", "cp.async.wait_all")
def wait_for_copies(d):
    def run(warp, lanes):
        if not d.operands:
            warp.copies.commit()
        warp.copies.wait(d.operands[0] if d.operands else 0)

    d.collective()
    return run
