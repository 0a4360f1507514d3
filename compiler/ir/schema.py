"""What an operation takes: its operands and regions by name, and its attributes with their types.

    takes("pointer mask other", cache=optional(("ca", "cg")), volatile=optional(bool))

One operand's name may start with `*`, and then stands for any number of them. An attribute's kind is a Python type (a
union or a `tuple[T, ...]` too), a tuple of the strings that it may be, or `InstanceOf` a class from a higher layer.

An operand is a value in registers, unless it lists the places that it may be in (`PlacedType` in types.py):

    takes("a:registers|shared b:registers|shared c:registers|future")
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import GenericAlias, UnionType
from typing import Any, NamedTuple

Integers = tuple[int, ...]


@dataclass(frozen=True)
class InstanceOf:
    """One of some classes that the IR cannot import, by their names."""

    names: str

    def __repr__(self) -> str:
        return " or ".join(self.names.split())


class Attribute(NamedTuple):
    kind: Any
    required: bool = True


def optional(kind: Any) -> Attribute:
    return Attribute(kind, required=False)


def _is_of_kind(value: Any, kind: Any) -> bool:
    if isinstance(kind, type):
        return isinstance(value, kind) and not (kind is int and isinstance(value, bool))
    if isinstance(kind, GenericAlias):
        (item, _), is_tuple = kind.__args__, isinstance(value, tuple)
        return is_tuple and (set(map(type, value)) <= {item} or all(_is_of_kind(each, item) for each in value))
    if isinstance(kind, UnionType):
        return type(value) in kind.__args__ or any(_is_of_kind(value, choice) for choice in kind.__args__)
    if isinstance(kind, InstanceOf):
        return any(base.__name__ in kind.names.split() for base in type(value).__mro__)
    return value in kind


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    return "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(name, list(names), n=1))


class Schema:
    def __init__(self, operands: list[str], regions: list[str], attributes: dict[str, Attribute]) -> None:
        self.places = [(operand.partition(":")[2] or "registers").split("|") for operand in operands]
        operands = [operand.partition(":")[0] for operand in operands]
        self.operands, self.regions, self.attributes = operands, regions, attributes
        self.required = frozenset(name for name, attribute in attributes.items() if attribute.required)
        self.positions: dict[str, int] = {}  # those after a `*` count from the end
        self.is_variadic = False
        for position, name in enumerate(operands):
            if name.startswith("*"):
                self.is_variadic = True
            else:
                self.positions[name] = position - len(operands) * self.is_variadic

    def each_operand(self, count: int) -> list[tuple[str, list[str]]]:
        """The name and the places of each of so many operands."""
        repeats, named = count - len(self.positions), zip(self.operands, self.places)
        return [(name, places) for name, places in named for _ in range(repeats if name.startswith("*") else 1)]

    def problem(self, operands: int, regions: int, attrs: Mapping[str, object]) -> str | None:
        """In words, the first way in which an operation does not fit."""
        if operands != len(self.positions) and not (self.is_variadic and operands > len(self.positions)):
            return f"takes the operands ({', '.join(self.operands)})"
        if regions != len(self.regions) and self.regions[:1] != ["*"]:
            return f"takes the regions ({', '.join(self.regions)})"
        for name, value in attrs.items():
            if name not in self.attributes:
                return f"has no attribute `{name}` in its `define`{did_you_mean(name, self.attributes)}"
            kind = self.attributes[name].kind
            if not _is_of_kind(value, kind):
                return f"`{name}` must be {kind.__name__ if isinstance(kind, type) else kind}, not {value!r}"
        if not self.required <= attrs.keys():
            return f"needs the attribute `{min(self.required - attrs.keys())}`"
        return None


def takes(operands: str = "", regions: str = "", /, **attributes: Any) -> Schema:
    """`regions` is "*" for any number of them."""
    declared = {name: kind if isinstance(kind, Attribute) else Attribute(kind) for name, kind in attributes.items()}
    return Schema(operands.split(), regions.split(), declared)
