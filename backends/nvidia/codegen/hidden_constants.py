"""Keeps two kinds of constant from ptxas, which compiles them to wrong answers.

- A register of a wgmma's left operand: ptxas 12.9 and 13.0 move its definition down to the wgmma, past a vector store
  that reads the same registers.
- The pair of fp8 values that a `cvt` widens: ptxas 12.9 to 13.4 take some other constant for the upper half of a word.

Both arise where a mask is false for every thread, and often only LLVM finds that out, so this works on its PTX. A
constant that ptxas finds and LLVM does not stays exposed.
"""

from __future__ import annotations

import re
from collections import defaultdict

_EXPOSED = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}|cvt\.rn\.f16x2\.e\dm\dx2 %r\d+, (%rs\d+)")
_REGISTER = re.compile(r"%rs?\d+")
_CONSTANT = re.compile(r"mov\.b(16|32)\s+(%rs?\d+), (-?\d+|0x[0-9A-F]+);")
_MOVE = re.compile(r"(?:mov\.b(?:16|32)|cvt\.u16\.u32)\s+(\{[^}]*\}|%rs?\d+), (\{[^}]*\}|%rs?\d+);")
_LOAD = re.compile(r"@(%p\d+) ld\.\S+ (\{[^}]*\}|%rs?\d+)")
_PREDICATE = re.compile(r"^\s*(\S+)\s+(%p\d+), (\w*)", re.M)


def _false_predicates(ptx: str) -> set[str]:
    definitions = _PREDICATE.findall(ptx)
    other = {name for opcode, name, value in definitions if (opcode, value) != ("mov.pred", "0")}
    return {name for _, name, _ in definitions} - other


def _exposed_registers(ptx: str) -> set[str]:
    """The endangered operands, and the registers that they are copied from, unless a load may overwrite them."""
    pending = [name for operands in _EXPOSED.findall(ptx) for name in _REGISTER.findall("".join(operands))]
    if not pending:
        return set()
    never = _false_predicates(ptx)
    loads = [(mask, name) for mask, words in _LOAD.findall(ptx) for name in _REGISTER.findall(words)]
    loaded = {name for mask, name in loads if mask not in never}
    # LLVM does not fold through a load that never runs, and ptxas does, on through any arithmetic.
    pending += [name for mask, name in loads if mask in never]
    copied_from: defaultdict[str, list[str]] = defaultdict(list)
    for results, sources in _MOVE.findall(ptx):
        for result in _REGISTER.findall(results):
            copied_from[result] += _REGISTER.findall(sources)
    exposed: set[str] = set()
    while pending:
        if (name := pending.pop()) not in exposed and name not in loaded:
            exposed.add(name)
            pending += copied_from[name]
    return exposed


def hide_constants(ptx: str) -> str:
    """Computes each such constant from the top bit of the grid's size, which is 0, though ptxas does not know it."""
    exposed = _exposed_registers(ptx)

    def hidden(move: re.Match[str]) -> str:
        bits, name, value = move.groups()
        if name not in exposed:
            return move[0]
        return (
            f"{{ .reg .b32 hidden; mov.u32 hidden, %nctaid.x; shr.u32 hidden, hidden, 31; "
            f"xor.b32 hidden, hidden, {value}; cvt.u{bits}.u32 {name}, hidden; }}"
        )

    return _CONSTANT.sub(hidden, ptx) if exposed else ptx
