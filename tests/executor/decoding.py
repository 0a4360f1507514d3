"""Turns an instruction into a Python function, once for all warps.

A rule takes a `Decoder`, consumes the instruction's modifiers, and returns `run(warp, lanes)`, where `lanes` is a mask,
or None for all 32. That returns None, the index of an instruction to jump to, or a generator if it may block. A
modifier that no rule consumed is an error, as is an instruction with no rule.

A register is an array over lanes, of bools or unsigned integers, and is never changed in place.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tilewright.compiler.ir import ExecutionError

from .parser import Address, Instruction, Register, Unsupported, Variable

LANE = np.arange(32, dtype="u4")
INTEGERS = {f"{kind}{8 * size}": f"{'i' if kind == 's' else 'u'}{size}" for kind in "bsu" for size in (1, 2, 4, 8)}
# The formats that NumPy does not compute with are held as their bits.
_AS_BITS = {
    "u1": "e2m1x2",
    "u2": "f16 bf16 e4m3x2 e5m2x2 ue8m0x2",
    "u4": "f16x2 bf16x2 tf32 s16x2 u16x2",
    "u8": "f32x2",
}
_TYPES = INTEGERS | {"pred": "?", "f32": "f4", "f64": "f8"}
TYPES = {name: np.dtype(code) for name, code in _TYPES.items()}
TYPES |= {name: np.dtype(code) for code, names in _AS_BITS.items() for name in names.split()}
RULES = {}


def rule(*names):
    """For the instructions whose names start so. The longest match wins."""

    def register(function):
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def register_type(bits):
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


@cache
def constant(value, dtype):
    if isinstance(value, float):
        value = int.from_bytes(struct.pack("<f" if dtype.itemsize == 4 else "<d", value), "little")
    if dtype.kind == "b":
        return np.full(32, value != 0)
    return np.full(32, value % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)


def chosen(values, lanes):
    return values if lanes is None else values[lanes]


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    run: Callable
    guard: Callable | None
    is_collective: bool  # whether all of a warp's lanes must reach it together


class Decoder:
    """It also stands for the instruction in the models' errors, which read `name` and `location`."""

    def __init__(self, instruction, opcode):
        self.instruction, self.opcode, self.operands = instruction, opcode, instruction.operands
        self.name, self.location = instruction.name, instruction.location
        self.modifiers = instruction.name[len(opcode) :].split(".")[1:]
        self.is_collective = False

    def take(self, *choices):
        """Removes and returns the first modifier that is one of the choices, if any is."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def take_prefixed(self, prefix):
        """The rest of a modifier such as `kind::f16`."""
        found = self.take(*(modifier for modifier in self.modifiers if modifier.startswith(prefix)))
        return found and found[len(prefix) :]

    def need(self, *choices):
        return self.take(*choices) or self.refuse(f"it lacks one of {', '.join(choices)}")

    def allow(self, *choices):
        """Modifiers that change nothing in the models, such as hints for caches."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def type(self):
        return self.take(*TYPES) or self.refuse("there is no model of its type")

    def collective(self):
        self.is_collective = True
        self.allow("sync", "aligned")

    def refuse(self, reason):
        raise Unsupported(f"line {self.instruction.line}, `{self.instruction.text[:200]}`: {reason}")

    def fault(self, problem):
        return ExecutionError(f"{self.name}: {problem}", self.location)

    def lookup(self, name):
        return self.instruction.scope[name] if name in self.instruction.scope else self.refuse(f"{name} is unknown")

    def reader(self, operand, type):
        """A function from a warp to the operand's value in each lane."""
        dtype = TYPES[type]
        if isinstance(operand, int | float):
            value = constant(operand, dtype)
            return lambda warp: value
        if isinstance(operand, Address):
            base, offset = self.reader(operand.base, type), constant(operand.offset, dtype)
            return (lambda warp: base(warp) + offset) if operand.offset else base
        if operand[0] == "!":
            read = self.reader(operand[1:], type)
            return lambda warp: ~read(warp)
        if operand[0] == "%" and operand not in self.instruction.scope:
            return lambda warp: warp.special_register(operand).astype(dtype)
        found = self.lookup(operand)
        if isinstance(found, Variable):
            return lambda warp: constant(warp.address_of(found), dtype)
        index, narrow = found.index, register_type(8 * dtype.itemsize)
        if max(found.bits, 8) == 8 * dtype.itemsize:
            return lambda warp: warp.registers[index].view(dtype)
        return lambda warp: warp.registers[index].astype(narrow).view(dtype)

    def readers(self, operand, type):
        """For a vector, or a lone operand in place of one."""
        return [self.reader(each, type) for each in (operand if isinstance(operand, tuple) else [operand])]

    def vector(self, operand, type):
        """A function from a warp to (elements, lanes)."""
        readers = self.readers(operand, type)
        return lambda warp: np.array([read(warp) for read in readers])

    def uniform(self, operand, type):
        """A function from a warp and its active lanes to the one number that they must all have."""
        read = self.reader(operand, type)

        def value(warp, lanes):
            values = chosen(read(warp), lanes)
            if values.size > 1 and (values != values[0]).any():
                raise self.fault(f"the lanes disagree on {operand}")
            return values[0].item()

        return value

    def writer(self, operand, type):
        """A function of a warp, values and active lanes. A register that is wider than the type is extended."""
        if operand == "_":
            return lambda warp, values, lanes: None
        found, dtype = self.lookup(operand), TYPES[type]
        if not isinstance(found, Register):
            self.refuse(f"{operand} is not a register")
        index, held = found.index, register_type(found.bits)
        extended = dtype if dtype.kind == "i" else register_type(8 * dtype.itemsize)
        is_wider = held.itemsize > dtype.itemsize

        def write(warp, values, lanes):
            if values.dtype is not dtype:
                values = values.astype(dtype)
            values = values.view(extended).astype(held) if is_wider else values.view(held)
            if lanes is not None:
                values = np.where(lanes, values, warp.registers[index].view(held))
            warp.registers[index] = values

        return write

    def vector_writer(self, operand, type):
        writers = [self.writer(each, type) for each in (operand if isinstance(operand, tuple) else [operand])]

        def write_all(warp, rows, lanes):
            for write, row in zip(writers, np.ascontiguousarray(rows), strict=True):
                write(warp, row, lanes)

        return write_all

    def pure(self, function, result, *sources):
        """The first operand becomes a function of the others, which have these types."""
        if len(sources) != len(self.operands) - 1:
            self.refuse(f"it should have {len(sources) + 1} operands")
        write, readers = self.writer(self.operands[0], result), list(map(self.reader, self.operands[1:], sources))
        if len(readers) == 2:  # most instructions, so it is worth the time saved
            left, right = readers
            return lambda warp, lanes: write(warp, function(left(warp), right(warp)), lanes)
        return lambda warp, lanes: write(warp, function(*[read(warp) for read in readers]), lanes)


def decode(instruction):
    opcode = instruction.name
    while opcode and opcode not in RULES:
        opcode = opcode.rpartition(".")[0]
    decoder = Decoder(instruction, opcode)
    if not opcode:
        decoder.refuse("there is no model of this instruction")
    run = RULES[opcode](decoder)
    if decoder.modifiers:
        decoder.refuse(f"there is no model of .{decoder.modifiers[0]}")
    guard = instruction.guard and decoder.reader(instruction.guard, "pred")
    return Step(instruction, run, guard, decoder.is_collective)
