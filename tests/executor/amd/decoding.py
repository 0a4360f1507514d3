"""Turns an instruction's text into a function of a wave: the table of rules, and the readers and writers of operands.

A scalar register holds a Python integer, and a vector register an array of 32-bit words over the lanes. A reader gives
an array of one element where all lanes have the same value.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.ir import ExecutionError

from ..parser import Unsupported
from .parser import fields_of

# Numbers of registers. Accumulation registers follow the vector ones; in a set of both, scalar ones follow those.
ACCUMULATORS, SCALARS = 256, 512
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
_FIRST = {"v": 0, "a": ACCUMULATORS, "s": SCALARS, "ttmp": SCALARS + TTMP}
_NAMED = {"vcc": VCC, "exec": EXEC, "flat_scratch": 102}
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)(?:\.[lh])?|\[(\d+):(\d+)\])")
_PARTS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}
_DPP_CONTROLS = {"row_shl": 0x100, "row_shr": 0x110, "row_ror": 0x120, "row_mirror": 0x140, "row_half_mirror": 0x141}
_DPP_CONTROLS |= {"row_share": 0x150, "row_newbcast": 0x150, "row_xmask": 0x160}
_RULES = []


def rule(pattern):
    """The function gets a `Decoder` and the pattern's groups, and returns a function of a wave, or None to pass. That
    function returns None, the index of the instruction to jump to, or a generator of what it waits for."""

    def register(function):
        _RULES.append((re.compile(pattern), function))
        return function

    return register


def dtype_of(type):
    """Of such as "b32", "i16" or "f64"."""
    return np.dtype(f"{type[0].replace('b', 'u')}{int(type[1:]) // 8}")


def registers_in(text):
    """Their numbers, or none for a constant."""
    if found := _REGISTER.fullmatch(text):
        first, last = (int(found[2] or bound) for bound in found.group(3, 4))
        return range(_FIRST[found[1]] + first, _FIRST[found[1]] + last + 1)
    name, _, half = text.rpartition("_") if text.endswith(("_lo", "_hi")) else (text, "", "")
    if name in _NAMED:
        return range(SCALARS + _NAMED[name] + (half == "hi"), SCALARS + _NAMED[name] + 1 + (half != "lo"))
    return range(SCALARS + M0, SCALARS + M0 + 1) if text == "m0" else range(0)


def lanes_of(mask, count):
    return np.unpackbits(np.frombuffer(mask.to_bytes(8, "little"), "u1"), count=count, bitorder="little").view(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def then(read, change):
    return lambda wave: change(read(wave))


@dataclass(frozen=True)
class Step:
    run: Callable
    registers: frozenset  # that must have no load under way


class Decoder:
    """One instruction. It also stands for an operation of the IR, to the simulator's memories."""

    location = None

    def __init__(self, text, executable):
        self.text, self.executable, self.registers = text, executable, set()
        name, self.operands, self.modifiers = fields_of(text)
        self.name = re.sub(r"(_e32|_e64|_sdwa|_dpp)+$", "", name)
        self.model, self.family, self.lanes = executable.model, executable.family, executable.model.lanes
        self.is_rdna = self.family.name.startswith("rdna")
        self.vcc, self.exec = ("vcc", "exec") if self.lanes == 64 else ("vcc_lo", "exec_lo")
        self._lists = {}
        self._dpp = self._data_parallel() if name.endswith("_dpp") else None

    def step(self):
        for pattern, function in _RULES:
            if (found := pattern.fullmatch(self.name)) and (run := function(self, *found.groups())):
                if self.modifiers:
                    self.refuse(f"there is no model of {', '.join(self.modifiers)}")
                return Step(run, frozenset(self.registers))
        self.refuse("there is no model of it")

    def refuse(self, reason):
        raise Unsupported(f"`{self.text}`: {reason}")

    def fault(self, problem):
        return ExecutionError(problem)

    def flag(self, *names):
        """Whether it has any of these modifiers. Each must be taken by some rule."""
        return any([self.modifiers.pop(name, None) is not None for name in names])  # noqa: C419 (all are taken)

    def number(self, name, default=0):
        return int(self.modifiers.pop(name), 0) if name in self.modifiers else default

    def bit(self, name, position, default=0):
        """Of a modifier that has one for each operand, such as op_sel:[1,0]."""
        if name in self.modifiers:
            self._lists[name] = [int(each) for each in self.modifiers.pop(name)[1:-1].split(",")]
        return self._lists[name][position] if name in self._lists else default

    def used(self, text):
        self.registers.update(registers := registers_in(text))
        return registers

    def constant(self, text, type):
        """Its bits. A program's counter is taken to be 0, so a relative address is the address itself."""
        bits = int(type[1:])
        if found := re.fullmatch(r"([\w.]+)@rel32@(lo|hi)\+\d+", text):
            return self.executable.addresses[found[1]] >> 32 * (found[2] == "hi") & 0xFFFFFFFF
        if found := re.fullmatch(r"\((\.\w+)-\.\w+\)(&4294967295|>>32)", text):
            return self.executable.kernel.labels[found[1]] * (found[2] != ">>32")
        if text in ("null", "off"):
            return 0
        if re.fullmatch(r"-?\d+\.\d+", text):
            format = "d" if bits == 64 else "e" if type == "f16" else "f"
            return int.from_bytes(struct.pack(format, float(text)), "little")
        if not re.fullmatch(r"-?\d+|0x\w+", text):
            self.refuse(f"there is no model of {text}")
        is_high_half = type == "f64" and text.startswith("0x") and len(text) <= 10
        return (int(text, 0) << 32 * is_high_half) % (1 << max(bits, 32))

    # Scalar operands, as integers without a sign.

    def scalar(self, text, type="b32"):
        if text == "src_scc":
            return lambda wave: int(wave.scc)
        if not (registers := self.used(text)):
            value = self.constant(text, type)
            return lambda wave: value
        first = registers[0] - SCALARS
        if len(registers) == 1:
            return lambda wave: wave.s[first]
        return lambda wave: sum(word << 32 * n for n, word in enumerate(wave.s[first : first + len(registers)]))

    def scalar_writer(self, text):
        numbers = [register - SCALARS for register in self.used(text)]

        def write(wave, value):
            for n, number in enumerate(numbers):
                wave.s[number] = value >> 32 * n & 0xFFFFFFFF
            if numbers and numbers[0] >= EXEC:
                wave.exec_changed()

        return write

    def mask(self, text):
        read, count = self.scalar(text, f"b{self.lanes}"), self.lanes
        return lambda wave: lanes_of(read(wave), count)

    def mask_writer(self, text):
        """Lanes that are not active get 0."""
        write = self.scalar_writer(text)
        return lambda wave, lanes: write(wave, mask_of(lanes & wave.active))

    # Vector operands.

    def words(self, text, type="b32"):
        """An operand with no modifiers, as words of 32 bits, or of 64 for such a type."""
        registers, word = self.used(text), "u8" if type[1:] == "64" else "u4"
        if not registers and text != "src_scc":
            value = np.array([self.constant(text, type)], word)
            return lambda wave: value
        if not registers or registers[0] >= SCALARS:
            return then(self.scalar(text), lambda value: np.array([value], word))
        first = registers[0]
        if word == "u4":
            return lambda wave: wave.v[first]
        return lambda wave: wave.v[first + 1].astype("u8") << 32 | wave.v[first]

    def rows(self, text):
        """The slice of a wave's vector registers."""
        registers = self.used(text)
        return slice(registers.start, registers.stop)

    def source(self, text, type, position=None):
        """With all its modifiers. `position` counts the sources, for those that are written after the operands."""
        dtype = dtype_of(type)
        pattern = r"(neg\(|-(?![\d.]))?(\||abs\()?(sext\()?(.*?)[|)]*"
        negated, absolute, extended, core = re.fullmatch(pattern, text).groups()
        read = self.words(core, type)
        if self._dpp and position == 0:
            read = self._from_other_lanes(read)
        first, width = _PARTS[self.modifiers.pop(f"src{position}_sel", "DWORD")]
        if dtype.itemsize == 2 and (core.endswith(".h") or position is not None and self.bit("op_sel", position)):
            first, width = 16, 16
        if width < 32:
            part = f"{'i' if extended else 'u'}{width // 8}"
            read = then(read, lambda words: (words >> first).astype(part).astype("u4"))
        if dtype.itemsize == 2:
            read = then(read, lambda words: words.astype("u2"))
        sign = 1 << 8 * dtype.itemsize - 1
        if absolute:
            read = then(read, lambda bits: bits & sign - 1)
        if negated:
            read = then(read, lambda bits: bits ^ sign)
        return read if dtype.kind == "u" else then(read, lambda bits: bits.view(dtype))

    def sources(self, texts, types):
        return [self.source(text, type, n) for n, (text, type) in enumerate(zip(texts, types))]

    def writer(self, text, type, keeps_other_half=False):
        """RDNA always keeps the other half of a register that gets 16 bits, and CDNA only in some instructions."""
        registers, dtype = self.used(text), dtype_of(type)
        first, unsigned, enabled = registers[0], f"u{dtype.itemsize}", self._enabled_lanes()
        if first >= SCALARS:
            write_scalar = self.scalar_writer(text)
            return lambda wave, values: write_scalar(wave, int(values.astype(dtype).view(unsigned)[0]))
        shift, width = _PARTS[self.modifiers.pop("dst_sel", "DWORD")]
        unused = self.modifiers.pop("dst_unused", "UNUSED_PAD")
        if dtype.itemsize == 2 and (self.is_rdna or keeps_other_half):
            shift, width, unused = 16 * (text.endswith(".h") or self.bit("op_sel", -1)), 16, "UNUSED_PRESERVE"
        if unused == "UNUSED_SEXT":
            self.refuse("there is no model of UNUSED_SEXT")
        own = (1 << width) - 1 << shift
        kept = 0xFFFFFFFF ^ own if unused == "UNUSED_PRESERVE" else 0

        def write(wave, values):
            bits, lanes = values.astype(dtype, copy=False).view(unsigned), enabled(wave)
            if dtype.itemsize == 8:
                np.copyto(wave.v[first + 1], bits >> 32, "unsafe", lanes)
            elif width < 32:
                bits = bits.astype("u4") << shift & own | wave.v[first] & kept
            np.copyto(wave.v[first], bits, "unsafe", lanes)

        return write

    # DPP, by which the first source comes from another lane.

    def _data_parallel(self):
        """The lane that each reads, the lanes that may be written, and whether one with no source reads 0."""
        if "quad_perm" in self.modifiers:
            control = sum(self.bit("quad_perm", n) << 2 * n for n in range(4))
        elif "row_bcast" in self.modifiers:
            control = {15: 0x142, 31: 0x143}[self.number("row_bcast")]
        else:
            name = next((name for name in self.modifiers if name in _DPP_CONTROLS), None) or self.refuse("unknown DPP")
            control = _DPP_CONTROLS[name] + int(self.modifiers.pop(name) or 0)
        if (sources := self.model.dpp_sources(control)) is None:
            self.refuse("this chip has no such control")
        lane = self.model.lane
        chosen = self.number("row_mask") >> lane // 16 & self.number("bank_mask") >> lane // 4 % 4 & 1
        return sources, chosen.astype(bool), self.flag("bound_ctrl")

    def _has_source(self, wave):
        return (self._dpp[0] >= 0) & wave.active[self._dpp[0]]

    def _from_other_lanes(self, read):
        return lambda wave: read(wave)[self._dpp[0]] * self._has_source(wave)

    def _enabled_lanes(self):
        if not self._dpp:
            return lambda wave: wave.enabled
        _, chosen, reads_zero = self._dpp
        return lambda wave: wave.active & chosen & (reads_zero or self._has_source(wave))
