"""Hides from ptxas two kinds of constant operand that it compiles to wrong answers.

- A register of a wgmma's left operand: ptxas 12.9 and 13.0 move its definition down to the wgmma, past a vector store
  that reads the same registers.
- The pair of fp8 values that a `cvt` widens: ptxas 12.9 to 13.4 take some other constant for the upper half of a word.

Both arise where a mask is false for every thread. LLVM or ptxas may be the first to find that out, so this works on the
PTX, and takes any masked load for one that might never run. It stops at what surely varies, such as a tile from shared
memory, and so leaves a pipelined product as it is. An operand stays exposed if ptxas alone finds that a varying input
does not matter to it, as in a `selp` whose condition it can decide.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from ....compiler.analysis.sources import inputs_first

_EXPOSED = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}|cvt\.rn\.f16x2\.e\dm\dx2 %r\d+, (%rs\d+)")
_REGISTER = re.compile(r"%(?:rs|rd|r|p)\d+")
_CONSTANT = re.compile(r"mov\.b(16|32)\s+(%rs?\d+), (-?\d+|0[xf][0-9A-F]+);")
_INSTRUCTION = re.compile(r"(?:@!?(%p\d+)\s+)?\b([a-z][\w.:]*+)[ \t]+(\{[^};]*\}|%\w+), ([^;]*);")
_COPIES = ("mov.b16", "mov.b32", "cvt.u16.u32")
_FROM_ELSEWHERE = ("ld.", "ldmatrix", "atom", "shfl", "mma", "wgmma", "tcgen05")


class _Definition(NamedTuple):
    opcode: str
    inputs: list[str]  # registers
    mask: str  # the predicate, if it has one
    is_literal: bool

    @property
    def is_masked_load(self) -> bool:
        return bool(self.mask) and self.opcode.startswith("ld.")


def _definitions(ptx: str) -> defaultdict[str, list[_Definition]]:
    """A register has several if a loop carries it, or if a masked load writes over its `other`."""
    found: defaultdict[str, list[_Definition]] = defaultdict(list)
    for mask, opcode, results, operands in _INSTRUCTION.findall(ptx):
        inputs = [] if opcode.startswith(_FROM_ELSEWHERE) else _REGISTER.findall(operands)
        is_literal = not inputs and operands[0] in "-0123456789"
        definition = _Definition(opcode, inputs, mask, is_literal)
        for result in _REGISTER.findall(results):
            found[result].append(definition)
    return found


def _varying(definitions: dict[str, list[_Definition]]) -> set[str]:
    """The registers that come, at least in part, from memory, from other lanes or from the hardware."""
    readers: defaultdict[str, list[str]] = defaultdict(list)
    origins = []
    for name, own in definitions.items():
        for definition in own:
            origins += [name] * (not (definition.inputs or definition.is_literal or definition.is_masked_load))
            for source in definition.inputs:
                readers[source].append(name)
    return set(inputs_first(origins, readers.__getitem__))


def _exposed_registers(ptx: str) -> set[str]:
    """The endangered operands, and the registers by which they might become constants."""
    operands = [name for found in _EXPOSED.findall(ptx) for name in _REGISTER.findall("".join(found))]
    if not operands:
        return set()
    definitions = _definitions(ptx)
    varying = _varying(definitions)

    def is_literal(name: str) -> bool:
        return all(definition.is_literal for definition in definitions[name])

    def sources(name: str) -> list[str]:
        found = []
        for definition in definitions[name]:
            if definition.opcode in _COPIES:
                found += definition.inputs
            elif name not in varying:  # one hidden input is enough, so a bit mask or a scale may stay a literal
                found += [each for each in definition.inputs if not is_literal(each)] or definition.inputs
        return found

    # What a load leaves that surely never runs may also decide a condition, or cancel something that varies.
    never = {name for name in list(definitions) if name.startswith("%p") and is_literal(name)}
    unloaded = [name for name, own in definitions.items() if any(d.is_masked_load and d.mask in never for d in own)]
    return set(inputs_first([*operands, *unloaded], sources))


def hide_constants(ptx: str) -> str:
    """Computes each such constant from the top bit of the grid's size, which is 0, though ptxas does not know it."""
    exposed = _exposed_registers(ptx)

    def hidden(move: re.Match[str]) -> str:
        bits, name, value = move.groups()
        if name not in exposed:
            return move[0]
        return (
            f"{{ .reg .b32 hidden; mov.u32 hidden, %nctaid.x; shr.u32 hidden, hidden, 31; "
            f"xor.b32 hidden, hidden, {value.replace('0f', '0x')}; cvt.u{bits}.u32 {name}, hidden; }}"
        )

    return _CONSTANT.sub(hidden, ptx) if exposed else ptx
