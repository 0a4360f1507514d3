"""Writes the text of one LLVM function: its types, constants, basic blocks and instructions."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ..ir.numbers import bits_of
from ..ir.types import Type

_SPELT = [chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in range(256)]
_FLOATS = {"fp32": "float", "fp64": "double"}


class Typed(NamedTuple):
    """An LLVM value. Formatted, it is an operand with its type: `i32 %7`."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def symbol(name: str) -> str:
    """A user's name for a kernel as one that every assembler accepts."""
    return "tw_" + re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):x}_", name)


@lru_cache(maxsize=1024)  # an instruction's text comes again for each register
def quoted(text: str) -> str:
    """Any text as an LLVM string literal."""
    return f'"{text.encode().decode("latin-1").translate(_SPELT)}"'


@cache
def mangled(type: str) -> str:
    """A type as it appears in an intrinsic's name."""
    if vector := re.fullmatch(r"<(\d+) x (.+)>", type):
        return f"v{vector[1]}{mangled(vector[2])}"
    if type.startswith("ptr"):
        return "p" + ("".join(filter(str.isdigit, type)) or "0")
    return {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}.get(type, type)


def vector_of(element: str, width: int | None) -> str:
    return element if width is None else f"<{width} x {element}>"


class Writer:
    """Floats narrower than 32 bits are held as integers (see passes/narrow_floats.py)."""

    global_pointer = "ptr"

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}  # everything at the module's top level, by name
        self.label = "entry"
        self.attachment = ""  # metadata for the instructions being written: see line_table.py
        self._count = 0
        self._numbered: list[dict[str, str]] = [{}]

    def type(self, scalar: Type, width: int | None = None) -> str:
        element = self.global_pointer if scalar.is_ptr() else _FLOATS.get(scalar.name) or f"i{scalar.bits}"
        return vector_of(element, width)

    def constant(self, value: Any, scalar: Type, width: int | None = None) -> Typed:
        element = self.type(scalar)
        if element in ("float", "double"):
            text = f"0x{struct.pack('>d', value).hex().upper()}"
        else:
            bits = bits_of(value, scalar) if scalar.is_floating() else int(value) % (1 << scalar.bits)
            text = f"inttoptr (i64 {bits} to {element})" if scalar.is_ptr() else str(bits)
        return Typed(self.type(scalar, width), text if width is None else f"splat ({element} {text})")

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self.attachment}")

    def effect(self, type: str, instruction: str) -> Typed:
        """An instruction that is written every time."""
        name = self.fresh()
        self.line(f"{name} = {instruction}")
        return Typed(type, name)

    def pure(self, type: str, instruction: str) -> Typed:
        """An instruction whose earlier result, if one is in scope, serves again."""
        for numbered in self._numbered:
            if instruction in numbered:
                return Typed(type, numbered[instruction])
        result = self.effect(type, instruction)
        self._numbered[-1][instruction] = result.name
        return result

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Around code that does not dominate what follows it."""
        self._numbered.append({})
        yield
        self._numbered.pop()

    def start_block(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def call(self, returns: str, name: str, *args: Typed, pure: bool = False, flags: str = "") -> Typed:
        """Declare a function, and call it."""
        self.declarations.setdefault(name, f"declare {returns} @{name}({', '.join(arg.type for arg in args)})")
        return self._invoke(returns, f"call {flags}{returns} @{name}({', '.join(map(str, args))})", pure)

    def assembly(self, returns: str, text: str, constraints: str, *args: Typed, pure: bool = False) -> Typed:
        attributes = " memory(none) nounwind willreturn" if pure else " nounwind convergent"
        call = f"asm {'' if pure else 'sideeffect '}{quoted(text)}, {quoted(constraints)}({', '.join(map(str, args))})"
        return self._invoke(returns, f"call {returns} {call}{attributes}", pure)

    def _invoke(self, returns: str, instruction: str, pure: bool) -> Typed:
        if returns == "void":
            self.line(instruction)
            return Typed("void", "")
        return (self.pure if pure else self.effect)(returns, instruction)

    def convert(self, instruction: str, value: Typed, to: str) -> Typed:
        return value if value.type == to else self.pure(to, f"{instruction} {value} to {to}")

    def binary(self, instruction: str, left: Typed, right: Typed | int) -> Typed:
        return self.pure(left.type, f"{instruction} {left}, {right.name if isinstance(right, Typed) else right}")

    def string(self, text: str, address_space: int = 0) -> Typed:
        """A pointer to a constant, zero-terminated string."""
        name, space = self.fresh("@text"), f" addrspace({address_space})" * bool(address_space)
        content = f"[{len(text.encode()) + 1} x i8] c{quoted(text + chr(0))}"
        self.declarations[name] = f"{name} = private unnamed_addr{space} constant {content}"
        return Typed(f"ptr{space}", name)

    def module(self, header: str, footer: Sequence[str] = ()) -> str:
        """The whole module, given the function's `define` line without its brace."""
        return "\n".join([*self.declarations.values(), f"{header} {{", "entry:", *self.lines, "}", *footer, ""])
