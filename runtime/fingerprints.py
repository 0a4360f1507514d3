"""Hashes that mean the same in every process: of the compiler, of a traced kernel, and of a kernel's source."""

from __future__ import annotations

import enum
import hashlib
import os
import struct
import types
from collections.abc import Iterator
from typing import Any

import llvmlite
import numpy as np
import torch

from ..compiler.frontend import Dependency
from ..compiler.ir import Block, Function, Location, Value
from ..compiler.ir.types import Type
from ..language.source import SourceFunction
from ..language.values import constexpr

PACKAGE = __name__.rsplit(".", 2)[0]


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _hash_own_code() -> str:
    total, root = hashlib.sha256(llvmlite.__version__.encode()), os.path.dirname(os.path.dirname(__file__))
    for top in ("backends", "compiler", "language", "runtime"):
        for folder, children, names in os.walk(os.path.join(root, top)):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith(".py"):
                    with open(os.path.join(folder, name), "rb", buffering=0) as file:
                        total.update(name.encode() + b"\0" + file.read())
    return total.hexdigest()


# Taken at import, so that it describes the code that is running even if the files are replaced afterwards.
OWN_CODE = _hash_own_code()


def _exact(value: Any) -> Any:
    """`repr` drops a NaN's bits and the middle of a long array."""
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tobytes()
    return [_exact(item) for item in value] if isinstance(value, tuple | list) else value


def function_digest(function: Function) -> str:
    """Covers everything that a back end can see, so no edit of a callee or a global can go unnoticed."""
    numbers: dict[Value, int] = {}
    places: dict[int, int] = {}
    record: list[Any] = [function.name, function.parameters]

    def place(at: Location | None) -> int:
        if at is not None and id(at) not in places:
            record.append((at.file, at.line, at.column, at.end_column, at.function, at.in_library, place(at.caller)))
            places[id(at)] = len(record)
        return places.get(id(at), 0)

    def define(values: list[Value]) -> list[str]:
        for value in values:
            numbers[value] = len(numbers)
        return [value.type.name for value in values]

    def visit(block: Block) -> None:
        record.append(define(block.args))
        for op in block.ops:
            operands, attrs = [numbers[v] for v in op.operands], {k: _exact(v) for k, v in op.attrs.items()}
            record.append((op.name, operands, attrs, place(op.location), len(op.regions), define(op.results)))
            for region in op.regions:
                visit(region)
        record.append(("yield", [numbers[value] for value in block.yields]))

    visit(function.body)
    return digest(place(function.location), record)


def user_function(value: Any) -> types.FunctionType | None:
    """The Python function in a `@jit` or `constexpr_function`, or a plain one; None for Tilewright's own."""
    if isinstance(value, SourceFunction | types.FunctionType):
        fn = getattr(value, "fn", value)
        if isinstance(fn, types.FunctionType) and not (fn.__module__ or "").startswith(f"{PACKAGE}."):
            return fn
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def captured_by(fn: types.FunctionType) -> Iterator[Dependency]:
    """The globals and closure variables that a function's text mentions."""
    for name in dict.fromkeys(_names(fn.__code__)):
        if name in fn.__globals__:
            yield Dependency(fn.__globals__, name, fn.__globals__[name])
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        if cell != types.CellType():
            yield Dependency(cell, name, cell.cell_contents)


def stable_text(value: Any, seen: set[Any] | None = None) -> str:
    """A constant or a function in words that hold no address. An object of any other class gives only that class."""
    seen = set() if seen is None else seen
    if isinstance(value, constexpr):
        return stable_text(value.value, seen)
    if isinstance(value, tuple | list):
        return f"({', '.join(stable_text(item, seen) for item in value)})"
    if value is None or isinstance(
        value, int | float | str | enum.Enum | np.generic | Type | torch.dtype | torch.device
    ):
        return repr(value)
    if (fn := user_function(value)) and fn not in seen:
        seen.add(fn)
        text = (
            value.src
            if isinstance(value, SourceFunction)
            else (fn.__code__.co_code, stable_text(fn.__code__.co_consts))
        )
        return digest(text, [(found.name, stable_text(found.value, seen)) for found in captured_by(fn)])
    return getattr(value, "__qualname__", type(value).__qualname__)
