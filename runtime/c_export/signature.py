"""A kernel's arguments as C parameters, and the tests that they are what its binary was specialised for."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...backends.c_launchers import c_type
from ...compiler.frontend import Known
from ...compiler.ir import Parameter
from ...compiler.ir.types import DType, PointerType, Type, int1
from ...language.semantics.values import Composite
from ..build import Build

# The keywords of C and C++, the macros of their compilers and headers, and the launcher's own parameters.
_TAKEN = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
    EOF I NULL complex errno linux stderr stdin stdout unix kernel stream threads grid_x grid_y grid_z""".split()
)


class Check(NamedTuple):
    fails_if: str  # in C
    message: str


@dataclasses.dataclass(frozen=True)
class CParameter:
    name: str  # in the header
    variable: str  # in the C file, where no name of the user's could be safe
    described: Parameter | Known
    is_written: bool

    @property
    def type(self) -> Type:
        return self.described.type

    @property
    def is_integer(self) -> bool:
        return isinstance(self.type, DType) and self.type.is_int() and self.type is not int1

    @property
    def declared_type(self) -> str:
        """Integers are taken at full width, or C would cut one that does not fit before it could be refused."""
        if isinstance(self.type, PointerType):
            return "void *" if self.is_written else "const void *"
        if self.is_integer:
            return "uint64_t " if self.type.name == "uint64" else "int64_t "
        return "bool " if self.type is int1 else f"{c_type(self.type.name)} "

    def checks(self) -> Iterator[Check]:
        described, x = self.described, self.variable
        if isinstance(described, Known):
            yield Check(f"{x} != {described.value}", f"{self.name} must be {described.value}")
        elif isinstance(self.type, PointerType):
            if (divisor := described.divisor) > 1:
                yield Check(f"(uintptr_t){x} % {divisor}", f"{self.name} must be aligned to {divisor} bytes")
        elif isinstance(self.type, DType) and self.is_integer:
            least = 0 if described.non_negative else self.type.get_int_min_value()
            most = self.type.get_int_max_value() if described.largest is None else described.largest
            tests = [f"{x} < {least}ll"] * (least > -(2**63) and self.type.name != "uint64")
            tests += [f"{x} > {most}ll"] * (most not in (2**63 - 1, 2**64 - 1))
            if tests:
                yield Check(" || ".join(tests), f"{self.name} must be from {least} to {most}")
            if (divisor := described.divisor) > 1:
                yield Check(f"{x} % {divisor}", f"{self.name} must be a multiple of {divisor}")


def identifier(text: str) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    return name if re.match(r"[A-Za-z]|_[a-z]", name) else f"tw{name}"


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Parameter | Known]]:
    if isinstance(value, Parameter | Known):
        yield name, value
    elif isinstance(value, Composite):
        for field, part in vars(value).items():
            yield from _leaves(f"{name}_{field}", part)
    elif isinstance(value, tuple | list):
        for label, part in zip(getattr(value, "_fields", itertools.count()), value):
            yield from _leaves(f"{name}_{label}", part)


def c_parameters(build: Build) -> list[CParameter]:
    """All that is not a constant, with tuples and descriptors taken apart. An integer that was 1 is among them."""
    parameters: list[CParameter] = []
    taken, places = set(_TAKEN), itertools.count()
    for argument, value in build.described.items():
        for path, leaf in _leaves(argument, value):
            name = identifier(path)
            while name in taken or name.endswith("_t"):
                name += "_"
            taken.add(name)
            is_written = isinstance(leaf, Parameter) and next(places) in build.written
            parameters.append(CParameter(name, f"a{len(parameters)}", leaf, is_written))
    return parameters


def overlap_checks(build: Build, passed: list[CParameter]) -> Iterator[Check]:
    """For each pointer that is written. C does not know a tensor's extent, so only equal pointers can be told."""
    if not build.backend.needs_alias_groups:
        return
    pointers = {place: each for place, each in enumerate(passed) if isinstance(each.type, PointerType)}
    for place, pointer in pointers.items():
        group = next((group for group in build.alias_groups if place in group), (place,))
        others = [other for n, other in pointers.items() if n not in group]
        if pointer.is_written and others:
            equal = " || ".join(f"{pointer.variable} == {other.variable}" for other in others)
            names = ", ".join(other.name for other in others)
            yield Check(
                f"{pointer.variable} && ({equal})", f"{pointer.name} is written, so it must not overlap {names}"
            )
