"""Reads a binary's real instructions: their kinds, their lines of source, and the loops that they make."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .excerpts import Line
from .listings import Listing

MATRIX, FLOAT, INTEGER, SPECIAL = "matrix", "floating-point", "integer and logic", "special functions"
GLOBAL, SHARED, SPILLS, SHUFFLES, WAITS = "global memory", "shared memory", "spills", "shuffles", "barriers and waits"
_CONVERSIONS, _MOVES, _BRANCHES = "conversions", "moves", "branches"
_SHORTEST_LOOP = 4  # instructions; a shorter one only waits for a barrier
_DISASSEMBLER_SECONDS = 120


@dataclass(frozen=True)
class _Syntax:
    name: str
    instruction: str  # a pattern, whose group is the opcode
    kinds: tuple[tuple[str, str], ...]  # the first pattern that matches the start of an opcode gives its kind


# The opcodes are from CUDA Binary Utilities, "Instruction Set Reference", and from AMD's ISA manuals.
_SYNTAXES = {
    "sass": _Syntax(
        "SASS",
        r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?(?!NOP)([A-Z][\w.]*)",
        (
            (r"(?!HFMA2)\w*MMA", MATRIX),
            (r"LDL|STL", SPILLS),
            (r"SYNCS|BAR|WARPGROUP|WARPSYNC|DEPBAR|LDGDEPBAR|MEMBAR|FENCE|UCGABAR|UTCBAR|ERRBAR|ARRIVES", WAITS),
            (r"LDG|STG|ATOMG?\b|REDG?\b|UTMA|UBLK|CCTL|LD\b|ST\b", GLOBAL),
            (r"LDS|STS|ATOMS|LDTM|STTM", SHARED),
            (r"SHFL|REDUX|VOTE|MATCH|MOVM", SHUFFLES),
            (r"MUFU", SPECIAL),
            (r"F2[FI]|I2[FI]|FRND", _CONVERSIONS),
            (r"U?MOV|IMAD\.MOV|U?LDC|CS2R|S2U?R|R2UR", _MOVES),
            (r"(?!FLO)[FDH]", FLOAT),
            (r"BRA|BRX|BSSY|BSYNC|BREAK|CALL|RET|EXIT|YIELD", _BRANCHES),
        ),
    ),
    "amdgcn": _Syntax(
        "AMD's assembly",
        r"\s+((?:[sv]|ds|buffer|global|flat|scratch)_\w+)",
        (
            (r"v_(mfma|wmma)", MATRIX),
            (r"scratch_", SPILLS),
            (r"buffer_|global_|flat_|s_load", GLOBAL),
            (r"ds_(swizzle|b?permute)|v_(permlane|read(first)?lane)|\w+_dpp", SHUFFLES),
            (r"ds_", SHARED),
            (r"s_(wait|barrier|nop|delay|setprio)", WAITS),
            (r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_", SPECIAL),
            (r"v_cvt", _CONVERSIONS),
            (r"[sv]_(dual_)?mov|v_accvgpr", _MOVES),
            (r"\w+_b?f(16|32|64)", FLOAT),
            (r"s_(c?branch|endpgm)", _BRANCHES),
        ),
    ),
}


class Instruction(NamedTuple):
    kind: str
    line: Line | None


@dataclass(frozen=True)
class MachineCode:
    name: str
    instructions: list[Instruction]
    loops: list[list[Instruction]]  # each with those of the loops inside it


def find_nvdisasm() -> str | None:
    from_wheel = (str(path) for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm*"))
    return shutil.which("nvdisasm") or next(from_wheel, None)


def _with_lines(text: str, symbol: str, paths: Mapping[str, str]) -> Iterator[tuple[str, Line | None]]:
    """The kernel's own section. The cubin also has the empty functions that carried the PTX to the assembler."""
    place, is_inside = None, False
    for line in text.splitlines():
        if section := re.match(r"\s*\.section\s+([^,\s]+)", line):
            is_inside = section[1] == f".text.{symbol}"
        elif source := re.match(r'\s*//## File "([^"]*)", line (\d+)', line):
            place = Line(paths.get(source[1], ""), int(source[2]))
        elif is_inside and re.match(r"\s+/\*|\S+:", line):
            yield re.sub(r"\*/\s+", "*/  ", re.sub(r"^\s+", "  ", line)), place


def sass_of(binary: bytes, symbol: str, paths: Mapping[str, str]) -> Listing | None:
    """None if there is no nvdisasm, or it is too old for this binary, or the binary is still PTX."""
    if not binary.startswith(b"\x7fELF") or not (program := find_nvdisasm()):
        return None
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary)
        try:
            command = [program, "--print-code", "--print-line-info", str(cubin)]
            text = subprocess.run(command, capture_output=True, check=True, timeout=_DISASSEMBLER_SECONDS).stdout
        except (OSError, subprocess.SubprocessError):
            return None
    return list(_with_lines(text.decode(errors="replace"), symbol, paths)) or None


@cache
def _kind(stage: str, opcode: str) -> str:
    return next((kind for pattern, kind in _SYNTAXES[stage].kinds if re.match(pattern, opcode)), INTEGER)


def machine_code(listings: Mapping[str, Listing]) -> MachineCode | None:
    stage = next((stage for stage in _SYNTAXES if stage in listings), None)
    if stage is None:
        return None
    instructions, opcodes, labels, ends = list[Instruction](), list[str](), dict[str, int](), dict[int, int]()
    for text, line in listings[stage]:
        if label := re.match(r"(\.L\w+):", text):
            labels[label[1]] = len(instructions)
        elif found := re.match(_SYNTAXES[stage].instruction, text):
            # A wait that failed is retried out of line, after the kernel's end, and jumps back: that is no loop.
            is_retry = "@" not in text and any("TRYWAIT" in opcode for opcode in opcodes[-2:])
            opcodes.append(found[1])
            instructions.append(Instruction(_kind(stage, found[1]), line))
            goal = re.search(r"\.L\w+", text)
            if goal and goal[0] in labels and re.match("BRA|s_c?branch", found[1]) and not is_retry:
                ends[labels[goal[0]]] = len(instructions)
    loops = [instructions[first:end] for first, end in sorted(ends.items()) if end - first >= _SHORTEST_LOOP]
    return MachineCode(_SYNTAXES[stage].name, instructions, loops)
