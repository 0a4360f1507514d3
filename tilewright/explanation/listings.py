"""The text of each stage of a compilation, with the line of source that each of its lines came from."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from ..compiler.ir import Function
from ..compiler.ir.printer import numbered_lines
from ..compiler.llvm.line_table import plain_path
from .excerpts import Line, line_of

Listing = list[tuple[str, Line | None]]


def _llvm(text: str, paths: Mapping[str, str]) -> Iterator[tuple[str, Line | None]]:
    files = dict(re.findall(r'^(!\d+) = !DIFile\(filename: "([^"]*)"', text, re.M))
    scopes = dict(re.findall(r"^(!\d+) = !DILexicalBlockFile\(scope: !\d+, file: (!\d+)", text, re.M))
    found = re.findall(r"^(!\d+) = !DILocation\(line: (\d+), scope: (!\d+)", text, re.M)
    places = {node: Line(paths.get(files[scopes[scope]], ""), int(line)) for node, line, scope in found}
    for line in text.splitlines():
        instruction, _, node = line.rpartition(", !dbg ")
        yield (instruction, places[node]) if node in places else (line, None)


def _assembly(text: str, paths: Mapping[str, str]) -> Iterator[tuple[str, Line | None]]:
    declared = re.findall(r'^\s*\.file\s+(\d+) (?:"([^"]*)" )?"([^"]*)"', text, re.M)
    files = {number: paths.get(f"{folder}/{name}" if folder else name, "") for number, folder, name in declared}
    place = None
    for line in text.splitlines():
        if directive := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            place = Line(files.get(directive[1], ""), int(directive[2]))
            continue
        if re.match(r"}|\s*\.section", line):  # the code has ended
            place = None
        yield line, place


def paths_in_binaries(files: Collection[str]) -> dict[str, str]:
    """From a file's name in a line table to its real one."""
    return {plain_path(file): file for file in files}


def listings_of(
    asm: Mapping[str, str], functions: Mapping[str, Function], paths: Mapping[str, str]
) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    for stage, text in asm.items():
        if stage in functions:
            listings[stage] = [(line, line_of(at) if at else None) for line, at in numbered_lines(functions[stage])]
        elif "!DILocation" in text:
            listings[stage] = list(_llvm(text, paths))
        else:
            listings[stage] = list(_assembly(text, paths))
    return listings
