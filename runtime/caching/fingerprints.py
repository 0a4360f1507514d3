"""Hashes that mean the same in every process: of the compiler, and of a traced kernel."""

from __future__ import annotations

import hashlib
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np

from ...compiler.ir import Block, Function, Location, Value


class Place(NamedTuple):
    """Where a function's source is."""

    file: str
    first_line: int
    last_line: int


def without_paths(places: Sequence[Place]) -> list[tuple[int, int]]:
    """For a key that is the same in any folder: each file's number, and the line."""
    files: dict[str, int] = {}
    return [(files.setdefault(place.file, len(files)), place.first_line) for place in places]


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _hash_own_code() -> str:
    total = hashlib.sha256(llvmlite.__version__.encode())
    # In a checkout these four are beside the package's own folder, which may have no links to them.
    parts, above = ("backends", "compiler", "language", "runtime"), Path(__file__).parents[2]
    own = sys.modules[__name__.partition(".")[0]].__path__[0]
    for root in own, *(str(above / part) for part in parts):
        for folder, children, names in os.walk(root):
            children[:] = sorted(set(children) - {"__pycache__", *(parts if folder == own else ())})
            for name in sorted(names):
                if name.endswith(".py"):
                    with open(os.path.join(folder, name), "rb", buffering=0) as file:
                        total.update(name.encode() + b"\0" + file.read())
    return total.hexdigest()


# Taken at import, so that it describes the code that is running even if the files are replaced afterwards.
OWN_CODE = _hash_own_code()


def exact(value: Any) -> Any:
    """`repr` drops a NaN's bits and the middle of a long array."""
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tobytes()
    return [exact(item) for item in value] if isinstance(value, tuple | list) else value


def function_digest(function: Function) -> tuple[str, tuple[Place, ...]]:
    """Covers everything that a back end can see, so no edit of a callee or a global can go unnoticed; except where
    each function is, which is returned beside it. Lines of the language's own library shape nothing, and are left out.
    """
    lines: dict[tuple[str, str], list[int]] = {}  # by file and function, as they are met
    numbers: dict[Value, int] = {}
    places: dict[int, int] = {}
    record: list[Any] = [function.name, function.parameters]

    def place(at: Location | None) -> int:
        if at is not None and at.in_library and at.caller:
            return place(at.caller)
        if at is not None and id(at) not in places:
            own = lines.setdefault((at.file, at.function), [])
            own.append(at.line)
            number = list(lines).index((at.file, at.function))
            record.append((number, at.line - own[0], at.column, at.end_column, at.function, place(at.caller)))
            places[id(at)] = len(record)
        return places.get(id(at), 0)

    def define(values: list[Value]) -> list[str]:
        for value in values:
            numbers[value] = len(numbers)
        return [value.type.name for value in values]

    def visit(block: Block) -> None:
        record.append(define(block.args))
        for op in block.ops:
            operands, attrs = [numbers[v] for v in op.operands], {k: exact(v) for k, v in op.attrs.items()}
            record.append((op.name, operands, attrs, place(op.location), len(op.regions), define(op.results)))
            for region in op.regions:
                visit(region)
        record.append(("yield", [numbers[value] for value in block.yields]))

    visit(function.body)
    text = digest(place(function.location), record)
    return text, tuple(Place(file, min(own), max(own)) for (file, _), own in lines.items())
