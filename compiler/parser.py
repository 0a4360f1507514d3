"""Reads the text that ir/printer.py writes, so that a pass can be tested on a few lines of IR.

    kernel double(%x: pointer<fp32>, %live: int1, %other: fp32):
      %value = load %x, %live, %other         ; a comment
      %twice = add %value, %value
      store %x, %live, %twice

By hand, values may have any names, and a result's type may be left out unless the operation takes it from there, as
`constant` does. A back end's operations are known once its `ops` is imported. This module lies above `ir/` because it
builds layouts.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .ir import Block, Function, InvalidIR, Op, Parameter, Stage, Value, declared_types
from .ir.core import Definition, definition_of
from .ir.printer import PACKAGE
from .ir.types import DType, PointerType, Shape, Type, future, placed
from .layout.bits import stride
from .layout.registers import Layout
from .layout.shared import SharedLayout
from .layout.tensor_memory import TensorLayout

_T = TypeVar("_T")
_NAME = r"%[^\s,:;]+"
_NUMBER = r"-?(?:inf|nan|\d+(?:\.\d*)?(?:e[-+]?\d+)?)\b"
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_END = r";.*|$"  # of a line, with its comment
_WORDS = {"True": True, "False": False, "None": None}


class _Declaration(NamedTuple):
    name: str
    type: Type | None
    layout: Layout | SharedLayout | TensorLayout | None


class _Line:
    """One line, read from left to right."""

    def __init__(self, number: int, text: str) -> None:
        self.number, self.text = number, text
        self.indent = self.position = len(text) - len(text.lstrip())

    def accept(self, pattern: str) -> str | None:
        match = re.compile(rf"\s*({pattern})").match(self.text, self.position)
        if match:
            self.position = match.end()
        return match[1] if match else None

    def sees(self, pattern: str) -> bool:
        return self.accept(f"(?={pattern})") is not None

    def expect(self, pattern: str, what: str) -> str:
        if (found := self.accept(pattern)) is None:
            raise InvalidIR(f"expected {what} at column {self.position + 1}")
        return found

    def items(self, read: Callable[[], _T], closing: str) -> list[_T]:
        """With commas between them, and up to a bracket or the line's end."""
        items = []
        while self.accept(closing) is None:
            items.append(read())
            if not self.sees(closing):
                self.expect(",", "a comma")
        return items

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (InvalidIR, ValueError, TypeError) as error:
            raise InvalidIR(f"line {self.number}: {error}\n    {self.text.strip()}") from None


def _type(line: _Line) -> Type:
    if place := line.accept("(?:future|shared|tensor)<"):
        tile = _type(line)
        line.expect(">", "`>`")
        return future(tile) if place == "future<" else placed(tile, place[:-1])
    if line.accept("pointer<"):
        scalar: Type = PointerType(_type(line))
        line.expect(">", "`>`")
    else:
        scalar = DType(line.expect(r"\w+", "a type"))
    if not line.accept(r"\["):
        return scalar
    return scalar.with_shape(tuple(line.items(lambda: int(line.expect(r"\d+", "a size")), r"\]")))


def _layout(line: _Line, shape: Shape) -> Layout | SharedLayout | TensorLayout:
    """The inverse of each layout's `repr`."""

    def bit(step: str) -> int:
        steps = [] if step == "-" else step.split(",")
        return sum(int(distance) * stride(shape, axis) for axis, distance in enumerate(steps))

    if text := line.accept(r"<tensor[\d ]*\|[\d ]*>"):
        lanes, offsets = (tuple(map(int, re.findall(r"\d+", part))) for part in text.split("|"))
        return TensorLayout(shape, lanes, offsets)
    text = line.expect(r"<shared[\d ]*>|<lanes[-\d, ]*\| subgroups[-\d, ]*>", "a layout")[1:-1]
    if text.startswith("shared"):
        return SharedLayout(shape, tuple(map(int, text.split()[1:])))
    lanes, subgroups = (tuple(map(bit, part.split()[1:])) for part in text.split("|"))
    return Layout(shape, lanes, subgroups)


def _declaration(line: _Line, needs_type: bool = False) -> _Declaration:
    name = line.expect(_NAME, "a value's name")
    if not needs_type and not line.sees(":"):
        return _Declaration(name, None, None)
    line.expect(":", "a colon and a type")
    type = _type(line)
    return _Declaration(name, type, _layout(line, type.shape) if line.accept(r"in\b") else None)


def _record_class(path: str) -> Any:
    """Text can name only the package's own dataclasses and named tuples."""
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)
    except (ImportError, AttributeError):
        found = None
    if not isinstance(found, type) or not (dataclasses.is_dataclass(found) or hasattr(found, "_fields")):
        raise InvalidIR(f"`{path}` is not a kind of attribute")
    return found


def _stated_types(definition: Definition, results: list[_Declaration]) -> dict[str, Any]:
    """The attribute `type` or `types`, which the printer leaves to the results."""
    if definition.infer is not declared_types or not results:
        return {}
    types = tuple(result.type for result in results)
    if None in types:
        raise InvalidIR(f"the results of `{definition.name}` need their types")
    is_plural = "types" in definition.schema.attributes if definition.schema else len(types) > 1
    return {"types": types} if is_plural else {"type": types[0]}


class _Parser:
    def __init__(self, text: str) -> None:
        self.values: dict[str, Value] = {}
        self.objects: dict[str, Any] = {}
        self.lines: list[_Line] = []  # those not yet read, last first
        for number, content in enumerate(textwrap.dedent(text).split("\n"), 1):
            line = _Line(number, content)
            if line.sees("#"):
                self.define_object(line)
            elif not line.sees(_END):
                self.lines.append(line)
        self.lines.reverse()

    def define_object(self, line: _Line) -> None:
        with line.blamed():
            name = line.expect(r"#\w+", "a name")
            line.expect("=", "`=`")
            self.objects[name] = object() if line.accept(r"opaque\b") else self.attribute(line)
            line.expect(_END, "the end of the line")

    def attribute(self, line: _Line) -> Any:
        if number := line.accept(_NUMBER):
            return int(number) if number.lstrip("-").isdigit() else float(number)
        if word := line.accept(r"(?:True|False|None)\b"):
            return _WORDS[word]
        if string := line.accept(_STRING):
            return ast.literal_eval(string)
        if line.accept(r"\("):
            return tuple(line.items(lambda: self.attribute(line), r"\)"))
        if line.accept(r"\{"):
            return frozenset(line.items(lambda: self.attribute(line), r"\}"))
        if name := line.accept(r"#\w+"):
            if name not in self.objects:
                raise InvalidIR(f"{name} is not defined")
            line.accept(r"\{[^}]*\}")  # its summary
            return self.objects[name]
        if path := line.accept(r"\w+(?:\.\w+)+\("):
            return _record_class(path[:-1])(**self.settings(line, r"\)"))
        return _type(line)

    def settings(self, line: _Line, closing: str) -> dict[str, Any]:
        def setting() -> tuple[str, Any]:
            return line.expect(r"\w+=", "an attribute's name and `=`")[:-1], self.attribute(line)

        return dict(line.items(setting, closing))

    def in_braces(self, line: _Line) -> dict[str, Any]:
        return self.settings(line, r"\}") if line.accept(r"\{") else {}

    def use(self, line: _Line) -> Value:
        name = line.expect(_NAME, "a value")
        if name not in self.values:
            raise InvalidIR(f"{name} is not defined")
        return self.values[name]

    def argument(self, line: _Line) -> tuple[str, Value]:
        name, type, layout = _declaration(line, needs_type=True)
        assert type
        self.values[name] = Value(type, layout=layout)
        return name, self.values[name]

    def next_inside(self, outer: _Line) -> _Line | None:
        return self.lines.pop() if self.lines and self.lines[-1].indent > outer.indent else None

    def function(self) -> Function:
        header, body = self.lines.pop() if self.lines else _Line(1, ""), Block()

        def parameter() -> Parameter:
            name, value = self.argument(header)
            body.args.append(value)
            return Parameter(name[1:], value.type, **self.in_braces(header))

        with header.blamed():
            name = header.expect(r"kernel [^(]+\(", "`kernel name(`").removeprefix("kernel ")[:-1]
            parameters, settings = header.items(parameter, r"\)"), self.in_braces(header)
            header.expect(rf":\s*(?:{_END})", "a colon at the end of the line")
            stage = Stage(settings.pop("stage", "block"))
            function = Function(name, parameters, body, stage=stage, **settings)
        self.fill(body, header)
        if self.lines:
            with self.lines[-1].blamed():
                raise InvalidIR("this line is outside the kernel")
        return function

    def fill(self, block: Block, header: _Line) -> None:
        while line := self.next_inside(header):
            if line.accept(r"yield\b"):
                with line.blamed():
                    block.yields = line.items(partial(self.use, line), _END)
            else:
                block.ops.append(self.operation(line))

    def region(self, header: _Line) -> Block:
        with header.blamed():
            header.expect(r"region\(", "`region(`")
            block = Block(header.items(lambda: self.argument(header)[1], r"\):"))
            header.expect(_END, "the end of the line")
        self.fill(block, header)
        return block

    def operation(self, line: _Line) -> Op:
        with line.blamed():
            results = line.items(lambda: _declaration(line), "=") if line.sees("%") else []
            definition, operands = definition_of(line.expect(r"[\w.]+", "an operation")), []
            while line.sees("%"):
                operands.append(self.use(line))
                line.accept(",")
            attrs = self.settings(line, _END) | _stated_types(definition, results)
        regions = []
        while header := self.next_inside(line):
            regions.append(self.region(header))
        with line.blamed():
            if definition.schema and (problem := definition.schema.problem(len(operands), len(regions), attrs)):
                raise InvalidIR(f"`{definition.name}` {problem}")
            op = Op(definition.name, operands, attrs, regions)
            self.bind(results, op)
        return op

    def bind(self, results: list[_Declaration], op: Op) -> None:
        types = [value.type for value in op.results]
        if len(results) != len(types) or any(result.type not in (None, type) for result, type in zip(results, types)):
            raise InvalidIR(f"`{op.name}` gives ({', '.join(map(str, types))}) here")
        for result, value in zip(results, op.results):
            self.values[result.name], value.layout = value, result.layout


def parse(text: str) -> Function:
    """Raises InvalidIR, with the line, for text that spells no function. It does not `verify` what it builds."""
    return _Parser(text).function()
