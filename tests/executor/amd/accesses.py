"""Loads, stores and atomics: to global memory, to LDS and to scratch memory."""

import ctypes
import re
from functools import partial
from types import SimpleNamespace

import numpy as np

from tilewright.backends.amd.models import transposed_read
from tilewright.compiler.evaluate.simulator import as_bytes, as_registers
from tilewright.compiler.ir import types as t
from tilewright.compiler.ir.numbers import storage

from .decoding import M0, SCALARS, registers_in, rule

PER_LANE = 1 << 23  # in the last word of a buffer's descriptor, ADD_TID_ENABLE: that of scratch memory has it
_UNITS = {1: t.uint8, 2: t.uint16, 4: t.uint32}
_COHERENT, _HINTS = ("glc", "sc0", "sc1", "scope"), ("slc", "dlc", "nt", "th", "scc")
_ATOMICS = {"smin": "min", "umin": "min", "smax": "max", "umax": "max", "min_num": "min", "max_num": "max"}
_ATOMICS |= {"swap": "xchg", "pk_add": "add"}


class Format:
    """What the end of an access's name says of its data, in either generation's spelling."""

    def __init__(self, text):
        self.half = "hi" if "d16_hi" in text else "lo" if "d16" in text else None
        text = re.sub(r"_?d16(_hi)?_?", "", text)
        self.is_signed = text in ("sbyte", "sshort", "i8", "i16")
        if found := re.fullmatch(r"dword(?:x(\d+))?", text):
            self.size = 4 * int(found[1] or 1)
        else:
            self.size = 1 if "byte" in text else 2 if "short" in text else int(text[1:]) // 8

    def of(self, registers):
        """The bytes of each lane."""
        return as_bytes(registers, 1)[0][:, 2 * (self.half == "hi") :][:, : self.size].copy()

    def into(self, wave, registers, data):
        rows = wave.v[registers.start : registers.stop]
        if self.size >= 4:
            words = as_registers(data[None], "u4")
        else:
            words = np.ascontiguousarray(data).view(f"{'i' if self.is_signed else 'u'}{self.size}").T.astype("u4")
        if self.half:
            words = words << 16 | rows & 0xFFFF if self.half == "hi" else words & 0xFFFF | rows & 0xFFFF0000
        np.copyto(rows, words, where=wave.enabled)


def _in_units(addresses, size, most):
    """The hardware takes any alignment, and the simulator's memories do not. Returns (lanes, parts) and their size."""
    every = int(np.bitwise_or.reduce(addresses, None, initial=0)) | size | most
    unit = every & -every
    return addresses[:, None] + np.arange(0, size, unit, addresses.dtype), unit


# Each of these gives a function from a wave to its lanes' addresses, and to how many bytes from there are in range.


def _global_places(d, vector, base):
    offset = d.number("offset") % 2**64
    own, shared = d.words(vector, "b64" if base == "off" else "b32"), d.words(base, "b64")
    return lambda wave: (own(wave) + shared(wave) + np.uint64(offset), None)


def _buffer_places(d, vector, descriptor, scalar):
    first, offset = d.used(descriptor)[0] - SCALARS, d.number("offset")
    own, shared = d.words(vector if d.flag("offen") else "0"), d.scalar(scalar)

    def places(wave):
        low, high, size, flags = wave.s[first : first + 4]
        offsets = np.broadcast_to(own(wave).astype("i8") + offset + shared(wave), d.lanes)
        if flags & PER_LANE and not d.is_rdna:
            return wave.scratch_addresses(d, offsets), None
        if flags >> 28 & 3 != 3 if d.is_rdna else not flags >> 15 & 15:
            raise d.fault(f"a buffer's descriptor ends in {flags:#x}, with which its range is not checked by the byte")
        return (offsets + (high % 2**16 << 32 | low)).astype("u8"), size - offsets

    return places


def _scratch_places(d, vector, scalar):
    own, shared, offset = d.words(vector, "i32"), d.words(scalar, "i32"), d.number("offset")
    return lambda wave: (wave.scratch_addresses(d, (own(wave) + shared(wave)).view("i4") + offset), None)


_PLACES = {"global": _global_places, "buffer": _buffer_places, "scratch": _scratch_places}


def _elements(wave, places, size):
    """Their addresses, which of them are accessed, and their type."""
    addresses, room = places(wave)
    addresses = np.broadcast_to(addresses, wave.active.shape)
    live = wave.active if room is None else wave.active & (room > 0)
    addresses, unit = _in_units(addresses * live, size, 4)
    live = live[:, None] if room is None else live[:, None] & (np.arange(unit, size + 1, unit) <= room[:, None])
    return addresses, np.broadcast_to(live, addresses.shape), _UNITS[unit]


def _load(d, wave, places, size):
    wave.land_stores()
    addresses, live, dtype = _elements(wave, places, size)
    return wave.memory.load(d, addresses, live, np.zeros((), storage(dtype)), dtype).view("u1")


def _polls(d):
    """Whether it sees what other programs write."""
    d.flag(*_HINTS)
    return d.flag(*_COHERENT)


@rule(r"(buffer|global)_load(_lds)?_(dword(?:x\d)?)")
def load_directly(d, space, in_name, data):
    """M0 has the address in LDS of the first lane's bytes."""
    if not in_name and not d.flag("lds"):
        return None
    size, offset, _ = Format(data).size, int(d.modifiers.get("offset", "0")), _polls(d)
    places = _PLACES[space](d, *d.operands)

    def run(wave):
        shared, targets = wave.group.shared, (wave.s[M0] + offset + size * d.model.lane)[wave.active]
        loaded = _load(d, wave, places, size)[wave.active]
        targets, unit = _in_units(targets, size, 16)
        words = shared.begin_copy(d, wave.clock, targets, unit)
        land = partial(shared.land, wave.clock, targets, loaded.reshape(*targets.shape, unit), words)
        wave.counters.start(d, "loads", finish=land)

    return run


@rule(r"(buffer|global|scratch)_load_(\w+)")
def load(d, space, data):
    format, results, polls = Format(data), registers_in(d.operands[0]), _polls(d)
    places = _PLACES[space](d, *d.operands[1:])

    def run(wave):
        format.into(wave, results, _load(d, wave, places, format.size))
        wave.counters.start(d, "loads", results)
        wave.polled = wave.memory.version if polls else wave.polled

    return run


def _without(operands, position):
    return [*operands[:position], *operands[position + 1 :]]


@rule(r"(buffer|global|scratch)_store_(\w+)")
def store(d, space, data):
    """The waves of a workgroup share one cache on CDNA. On RDNA they may not, and see a store once it is waited for."""
    position, format, _ = int(space != "buffer"), Format(data), _polls(d)
    rows, places = d.rows(d.operands[position]), _PLACES[space](d, *_without(d.operands, position))

    def run(wave):
        addresses, live, dtype = _elements(wave, places, format.size)
        write = partial(
            wave.memory.store, d, addresses, live.copy(), format.of(wave.v[rows]).view(storage(dtype)), dtype
        )
        if d.is_rdna:
            wave.hold_store(d, write)
        else:
            write()
            wave.counters.start(d, "loads")

    return run


def _atomic_type(name, ending):
    if ending in (None, "x2"):
        return getattr(t, f"{'int' if name in ('smin', 'smax') else 'uint'}{64 if ending else 32}")
    kind = {"b": "uint", "u": "uint", "i": "int", "f": "float", "bf": "bfloat"}[ending[:-2]]
    return getattr(t, kind + ending[-2:])


@rule(r"(buffer|global)_atomic_([a-z_]+?)(?:_(x2|b?[biuf]\d\d))?")
def atomic(d, space, name, ending):
    if name not in (*_ATOMICS, "add", "sub", "and", "or", "xor", "min", "max", "cmpswap"):
        return None
    dtype, returns = _atomic_type(name, ending), d.flag("glc", "sc0") or "ATOMIC_RETURN" in d.text
    format, _ = Format(f"b{max(32, dtype.bits)}"), _polls(d)
    results = registers_in(d.operands[0])[: format.size // 4 * returns]
    operands, position = d.operands[returns and space == "global" :], int(space == "global")
    rows, places = d.rows(operands[position]), _PLACES[space](d, *_without(operands, position))
    attrs = {"kind": "add" if name == "sub" else _ATOMICS.get(name, name)}
    op = SimpleNamespace(name=d.name, location=None, attrs=attrs, operands=[SimpleNamespace(dtype=dtype)])

    def run(wave):
        wave.land_stores()
        addresses, live, _ = _elements(wave, places, format.size)
        given = as_bytes(wave.v[rows], 1)[0].view(storage(dtype))
        values = [given[:, 1:], given[:, :1]] if name == "cmpswap" else [-given if name == "sub" else given]
        addresses = addresses[:, :1] + np.arange(0, format.size, dtype.itemsize, "u8")
        old = wave.memory.update(op, addresses, live[:, :1], *values)
        if returns:
            format.into(wave, results, old.view("u1"))
            wave.polled = wave.memory.version
        wave.counters.start(d, "stores" if d.is_rdna and not returns else "loads", results)

    return run


@rule(r"s_load_(dword(?:x\d+)?|[biu]\d+)")
def load_scalars(d, data):
    """LLVM widens these, so one may end past its tensor."""
    format, results, _ = Format(data), registers_in(d.operands[0]), _polls(d)
    base, constant = d.scalar(d.operands[1]), d.number("offset")
    offset = d.scalar(d.operands[2]) if registers_in(d.operands[2]) else lambda wave: int(d.operands[2], 0)

    def run(wave):
        address = (base(wave) + offset(wave) + constant) % 2**64 & -min(4, format.size)
        if not wave.memory.reaches(np.array([address], "u8"), 1)[0]:
            raise d.fault(f"{d.name} at address {address:#x}, which is outside every tensor")
        end = max(buffer.address + buffer.size for buffer in wave.memory.buffers if buffer.holds(address, 1))
        data = ctypes.string_at(address, min(format.size, end - address)).ljust(format.size, b"\xff")
        value = int.from_bytes(data, "little", signed=format.is_signed)
        for n, register in enumerate(results):
            wave.s[register - SCALARS] = value >> 32 * n & 0xFFFFFFFF
        wave.counters.start(d, "scalar", results)

    return run


def _lds_places(d, text, size, twice, strided):
    """A function from a wave to the addresses of its active lanes' parts, and their size."""
    read, step = d.words(text), size * (64 if strided else 1)
    offsets = np.array(
        [d.number("offset0") * step, d.number("offset1") * step] if twice else [d.number("offset")], "u4"
    )
    return lambda wave: _in_units((read(wave)[wave.active, None] + offsets).view("i4").ravel(), size, 16)


@rule(r"ds_(?:read|load)(2|_2addr)?(st64|_stride64)?_([biu]\d+(?:_d16(?:_hi)?)?)(_tr_b16)?")
def read_lds(d, twice, strided, data, transposes):
    format, results = Format(data), registers_in(d.operands[0])
    places = _lds_places(d, d.operands[1], format.size, twice, strided)
    format.size *= 2 if twice else 1

    def run(wave):
        shared, (addresses, unit) = wave.group.shared, places(wave)
        data = np.zeros((d.lanes, format.size), "u1")
        data[wave.active] = shared.load(d, wave.clock, addresses, unit).reshape(-1, format.size)
        if transposes:
            if unit < 8 or wave.enabled is not True:
                raise d.fault(f"{d.name} needs all lanes, and addresses that are multiples of 8")
            data = as_bytes(transposed_read(data.view("u2").T), 1)[0]
        format.into(wave, results, data)
        wave.counters.start(d, "lds", results, repeat=partial(shared.load, d, wave.clock, addresses, unit))

    return run


def _noted_again(d, wave, addresses, unit):
    wave.group.shared.note_write(wave.clock, wave.group.shared.words(d, addresses, unit))


@rule(r"ds_(?:write|store)(2|_2addr)?(st64|_stride64)?_(b\d+(?:_d16_hi)?)")
def write_lds(d, twice, strided, data):
    format, sources = Format(data), [d.rows(text) for text in d.operands[1:]]
    places = _lds_places(d, d.operands[0], format.size, twice, strided)

    def run(wave):
        addresses, unit = places(wave)
        data = np.concatenate([format.of(wave.v[rows]) for rows in sources], 1)[wave.active]
        wave.group.shared.store(d, wave.clock, addresses, data.reshape(*addresses.shape, unit))
        wave.counters.start(d, "lds", repeat=partial(_noted_again, d, wave, addresses, unit))

    return run


@rule(r"ds_(add|sub)_u32")
def add_to_lds(d, name):
    places, read = _lds_places(d, d.operands[0], 4, False, False), d.words(d.operands[1])

    def run(wave):
        shared, (addresses, _) = wave.group.shared, places(wave)
        shared.check_write(d, wave.clock, shared.words(d, addresses, 4))
        (np.add if name == "add" else np.subtract).at(
            shared.bytes.view("u4"), addresses[:, 0] // 4, read(wave)[wave.active]
        )
        _noted_again(d, wave, addresses, 4)
        wave.counters.start(d, "lds", repeat=partial(_noted_again, d, wave, addresses, 4))

    return run
