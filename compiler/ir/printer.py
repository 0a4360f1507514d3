"""IR as text, for people and for tests. compiler/parser.py reads it back, with everything but locations and remarks.

    kernel fill(%out: pointer<fp32> {divisor=16}) {stage='lanes'}:
      %1: int32 = shared.base buffer=#0{buffer(64 bytes at 0)}
    #0 = compiler.ir.lanes.Buffer(size=64, offset=0)

An attribute that is an object, or is long, is defined once after the body. The braces at each use only summarise it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from .core import Block, Function, Op, Stage, Value
from .errors import Location
from .types import Type

PACKAGE = __name__.rsplit(".", 3)[0]
_LONGEST_ATTRIBUTE = 100  # characters
_LITERALS = frozenset({bool, int, float, str, type(None)})

Line = tuple[str, Location | None]


def _literals_in(value: Any) -> str:
    """What is left of an attribute without its objects."""
    if type(value) is tuple:
        return f"({', '.join(map(_literals_in, value))})"
    return repr(value) if type(value) in _LITERALS else ""


def _settings(record: Any, *left_out: str) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    """The fields of a dataclass that do not have their default values."""
    for field in dataclasses.fields(record):
        if field.init and field.name not in left_out and (value := getattr(record, field.name)) != field.default:
            yield field, value


class _Attributes:
    """Spells attributes, and gathers the definitions that they refer to."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._by_key: dict[Hashable, str] = {}
        self._by_identity: dict[tuple[int, bool], str] = {}  # the function keeps every one of these objects alive

    def _named(self, definition: str, key: Hashable) -> str:
        if key not in self._by_key:
            self._by_key[key] = f"#{len(self.definitions)}"
            self.definitions.append(f"{self._by_key[key]} = {definition}")
        return self._by_key[key]

    def _object(self, value: Any) -> str:
        kind = type(value)
        if not kind.__module__.startswith(f"{PACKAGE}."):
            return self._named("opaque", ("object", id(value)))
        if dataclasses.is_dataclass(value):
            fields = [f"{field.name}={self._field(field, item)}" for field, item in _settings(value)]
        elif hasattr(kind, "_fields"):
            fields = [f"{name}={self.spell(item)}" for name, item in zip(kind._fields, value)]
        else:
            return self._named("opaque", ("object", id(value)))
        text = f"{kind.__module__.removeprefix(f'{PACKAGE}.')}.{kind.__name__}({', '.join(fields)})"
        return self._named(text, ("object", id(value)) if kind.__eq__ is object.__eq__ else text)

    def _field(self, field: dataclasses.Field[Any], value: Any) -> str:
        # All that matters of a field that is declared `Hashable` is which others it equals.
        return self._named("opaque", ("equal to", value)) if field.type == "Hashable" else self.spell(value)

    def spell(self, value: Any, summarised: bool = False) -> str:
        kind = type(value)
        if kind in _LITERALS or isinstance(value, Type):
            return repr(value)
        if kind is tuple:
            if _LITERALS.issuperset(map(type, value)):
                return repr(value)
            return f"({', '.join(self.spell(item, summarised) for item in value)}{',' * (len(value) == 1)})"
        if kind is frozenset:  # spelling an object numbers it, so that must not happen in the order of their hashes
            return f"{{{', '.join(sorted(map(self.spell, sorted(value, key=_literals_in))))}}}"
        if (key := (id(value), summarised)) not in self._by_identity:
            self._by_identity[key] = self._object(value) + (_summary(repr(value)) if summarised else "")
        return self._by_identity[key]

    def on_one_line(self, value: Any) -> str:
        text = self.spell(value, summarised=True)
        return text if len(text) <= _LONGEST_ATTRIBUTE or "#" in text else self._named(text, text) + _summary(text)


def _summary(text: str) -> str:
    text = text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "..."
    return "{" + text.replace("}", ")").replace("{", "(").replace("\n", " ") + "}"


class _Printer:
    def __init__(self, function: Function) -> None:
        self.function, self.attributes = function, _Attributes()
        self.names: dict[Value, str] = {}
        self.numbers = itertools.count(len(function.parameters))
        self.layouts: dict[int, str] = {}  # by identity, since most tiles share a few

    def declare(self, value: Value, name: object = None) -> str:
        self.names[value] = f"%{next(self.numbers) if name is None else name}"
        if value.layout is None:
            return f"{self.names[value]}: {value.type.name}"
        if id(value.layout) not in self.layouts:
            self.layouts[id(value.layout)] = repr(value.layout)
        return f"{self.names[value]}: {value.type.name} in {self.layouts[id(value.layout)]}"

    def use(self, values: Iterable[Value]) -> list[str]:
        return [self.names.get(value, "%undefined") for value in values]

    def in_braces(self, settings: dict[str, Any]) -> str:
        listed = ", ".join(f"{name}={self.attributes.spell(value)}" for name, value in settings.items())
        return f" {{{listed}}}" if listed else ""

    def header(self) -> str:
        function, parameters = self.function, []
        for value, parameter in zip(function.body.args, function.parameters):
            promises = {field.name: item for field, item in _settings(parameter, "name", "type")}
            parameters.append(self.declare(value, parameter.name) + self.in_braces(promises))
        left_out = "name", "parameters", "body", "location", "remarks"
        settings = {field.name: item for field, item in _settings(function, *left_out)}
        if function.stage is not Stage.BLOCK:
            settings["stage"] = function.stage.value
        return f"kernel {function.name}({', '.join(parameters)}){self.in_braces(settings)}:"

    def operation(self, op: Op) -> str:
        arguments = self.use(op.operands)
        for name, value in op.attrs.items():
            if name not in ("type", "types"):  # the results show these
                arguments.append(f"{name}={self.attributes.on_one_line(value)}")
        results = f"{', '.join(map(self.declare, op.results))} = " if op.results else ""
        return f"{results}{op.name} {', '.join(arguments)}".rstrip()

    def lines(self, block: Block, indent: str) -> Iterator[Line]:
        for op in block.ops:
            yield indent + self.operation(op), op.location
            for region in op.regions:
                yield f"{indent}  region({', '.join(map(self.declare, region.args))}):", op.location
                yield from self.lines(region, indent + "    ")
                yield f"{indent}    yield {', '.join(self.use(region.yields))}".rstrip(), op.location


def numbered_lines(function: Function) -> Iterator[Line]:
    """Each line of a function's text, with the source that it came from."""
    printer = _Printer(function)
    yield printer.header(), function.location
    yield from printer.lines(function.body, "  ")
    yield from ((definition, None) for definition in printer.attributes.definitions)


def to_text(function: Function) -> str:
    return "".join(f"{line}\n" for line, _ in numbered_lines(function))
