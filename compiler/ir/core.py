"""The structure that both dialects share: SSA values, operations with regions, and functions."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, cast

from .errors import InvalidIR, Location
from .remarks import Remark
from .schema import Schema, did_you_mean
from .types import Shape, Type


class Effect(enum.Enum):
    NONE = enum.auto()  # may be moved, merged and removed
    READ = enum.auto()  # may be removed when unused, but keeps its place
    WRITE = enum.auto()  # stays
    REGIONS = enum.auto()  # whatever the operations inside it do


class Stage(enum.Enum):
    """How far a function has come. stages.py says what is legal in each."""

    BLOCK = "block"  # as the front end traced it
    PREPARED = "prepared"  # padded to powers of two
    SCHEDULED = "scheduled"  # each dot has its instruction, and loads may run ahead through rings
    LAYOUTS = "layouts"  # each tile has its layout
    LANES = "lanes"  # what one thread does


@dataclass(frozen=True)
class Definition:
    """One kind of operation: its typing, its schema, its NumPy meaning and its folding."""

    name: str
    # Returns the result types, or raises InvalidIR.
    infer: Callable[[Op], Sequence[Type]]
    schema: Schema | None = None  # without one, its operands have no names and its attributes go unchecked
    # (op, *arrays) -> an array, or a tuple of them. None where the meaning needs a machine: see compiler/evaluate.
    evaluate: Callable[..., Any] | None = None
    # (builder, op) -> a simpler value, or None.
    fold: Callable[..., Value | None] | None = None
    effect: Effect = Effect.NONE
    elementwise: bool = False


DEFINITIONS: dict[str, Definition] = {}


def define(name: str, infer: Callable[[Op], Sequence[Type]], schema: Schema | None = None, **rest: Any) -> None:
    DEFINITIONS[name] = Definition(name, infer, schema, **rest)


def definition_of(name: str) -> Definition:
    if name not in DEFINITIONS:
        raise InvalidIR(f"there is no operation `{name}`{did_you_mean(name, DEFINITIONS)}")
    return DEFINITIONS[name]


def declared_types(op: Op) -> Sequence[Type]:
    """Typing for an operation that states its results in the attribute `type` or `types`, or has none."""
    return [op.attrs["type"]] if "type" in op.attrs else op.attrs.get("types", ())


def broken(op: Op, rule: str) -> InvalidIR:
    return InvalidIR(f"{op.name}({', '.join(str(value.type) for value in op.operands)}): {rule}")


def require(condition: object, op: Op, rule: str) -> None:
    if not condition:
        raise broken(op, rule)


class Value:
    """The result of an operation, or (with `op` None) an argument of a block."""

    __slots__ = ("layout", "op", "type")

    def __init__(self, type: Type, op: Op | None = None, layout: Any = None) -> None:
        self.type, self.op, self.layout = type, op, layout

    # These are asked for so often that the frame of a Python function would show in the time to compile.
    shape = cast(Shape, property(attrgetter("type.shape")))
    dtype = cast(Any, property(attrgetter("type.scalar")))

    @property
    def constant(self) -> Any:
        """The Python number that every element equals, or None if this is not a constant."""
        return self.op.attrs["value"] if self.op is not None and self.op.name == "constant" else None

    @property
    def is_all_zero_bits(self) -> bool:
        """Whether it is a constant that hardware which fills with zeros can supply. -0.0 is not."""
        return self.constant == 0 and math.copysign(1, self.constant) > 0

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op is not None and self.op.name in names else None

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'argument'}: {self.type}>"


class _NamedOperand:
    """`op.pointer` is the operand that the operation's schema calls `pointer`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op, owner: type) -> Value:
        return op.operand(self.name) if op else self  # type: ignore[return-value]


class _NamedRegion:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op, owner: type) -> Block:
        return op.region(self.name) if op else self  # type: ignore[return-value]


class Op:
    __slots__ = ("attrs", "definition", "location", "name", "operands", "regions", "results")

    # The names that many schemas use. `operand` and `region` take any name.
    pointer, mask, value, other = _NamedOperand(), _NamedOperand(), _NamedOperand(), _NamedOperand()
    source, tile, condition, iterations = _NamedOperand(), _NamedOperand(), _NamedOperand(), _NamedOperand()
    a, b, c = _NamedOperand(), _NamedOperand(), _NamedOperand()
    left, right = _NamedOperand(), _NamedOperand()
    body, test, combiner = _NamedRegion(), _NamedRegion(), _NamedRegion()
    then, otherwise = _NamedRegion(), _NamedRegion()

    def __init__(
        self,
        name: str,
        operands: Iterable[Value],
        attrs: dict[str, Any],
        regions: Iterable[Block] = (),
        location: Location | None = None,
    ) -> None:
        self.name, self.definition = name, DEFINITIONS.get(name) or definition_of(name)
        self.operands, self.attrs, self.regions, self.location = list(operands), attrs, tuple(regions), location
        self.results = [Value(type, self) for type in self.definition.infer(self)]

    def operand(self, name: str) -> Value:
        schema = self.definition.schema
        if schema is None or name not in schema.positions:
            raise InvalidIR(f"`{self.name}` has no operand `{name}`")
        return self.operands[schema.positions[name]]

    def region(self, name: str) -> Block:
        schema = self.definition.schema
        if schema is None or name not in schema.regions:
            raise InvalidIR(f"`{self.name}` has no region `{name}`")
        return self.regions[schema.regions.index(name)]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def is_loop(self) -> bool:
        return self.name in ("for", "while")

    @property
    def effect(self) -> Effect:
        """What this operation does to memory, its regions included."""
        effect = self.definition.effect
        if effect is not Effect.REGIONS:
            return Effect.WRITE if self.attrs.get("volatile") else effect
        inside = {op.effect for region in self.regions for op in region.ops}
        return next((effect for effect in (Effect.WRITE, Effect.READ) if effect in inside), Effect.NONE)

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            yield from region.walk()

    def uses(self) -> list[Value]:
        """Its operands, and the values that its regions use or yield."""
        inside = (value for region in self.regions for op in region.ops for value in op.uses())
        return [*self.operands, *(value for region in self.regions for value in region.yields), *inside]

    def __repr__(self) -> str:
        return f"<op {self.name}>"


@dataclass(eq=False)
class Block:
    """A region: it takes `args`, runs `ops` in order, and has one exit, which hands back `yields`."""

    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation inside, each before those in its own regions."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def blocks(self) -> list[Block]:
        """This one, and then every region inside it."""
        return [self, *(region for op in self.walk() for region in op.regions)]

    def defined(self) -> set[Value]:
        values = set(self.args)
        for op in self.walk():
            values.update(op.results, *(region.args for region in op.regions))
        return values

    def users(self) -> defaultdict[Value, list[Op]]:
        """The operations that use each value. A region's yields count as uses by the operation that owns it."""
        users = defaultdict(list)
        for op in self.walk():
            for value in op.operands:
                users[value].append(op)
            for region in op.regions:
                for value in region.yields:
                    users[value].append(op)
        return users


@dataclass(frozen=True)
class Parameter:
    """A run-time argument of a kernel, with what its specialisation promises."""

    name: str
    type: Type
    divisor: int = 1  # of an integer's value, or of a pointer's address in bytes
    non_negative: bool = False
    largest: int | None = None  # of a non-negative integer, if less than its type allows
    alias_group: int | None = None  # pointers with one number here may overlap; see analysis/alias.py


@dataclass(eq=False)
class Function:
    """A kernel with every call inlined. `body.args` are the values of `parameters`."""

    name: str
    parameters: list[Parameter]
    body: Block
    location: Location | None = None
    remarks: list[Remark] = field(default_factory=list)
    disabled: frozenset[str] = frozenset()  # names from compiler/optimisations.py
    most_programs: int = 2**31 - 1  # along each axis of the grid; the launch sees to it (analysis/index/grid.py)
    stage: Stage = Stage.BLOCK

    def allows(self, optimisation: str) -> bool:
        return optimisation not in self.disabled

    def forked(self) -> Function:
        """The same body with its own list of remarks, for work that should leave none on this one."""
        return replace(self, remarks=list(self.remarks))

    def remark(self, topic: str, text: str, location: Location | None) -> None:
        remark = Remark.saying(topic, text, location)
        if remark not in self.remarks:
            self.remarks.append(remark)
