"""Tells when two accesses to global memory need no barrier between them to keep their order."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import Block, Function, Op, Value
from ..ir.effects import ACCESSES
from ..ir.planned import ROW_ACCESSES
from ..ir.types import Shape
from .alias import UNKNOWN, AliasAnalysis, Roots, may_alias
from .index import AffineReader, IndexAnalysis
from .index.addresses import ValueNumbering, modulo, span_if_distinct, terms_of
from .sources import sources

_WRITES = ("store", "row.store", "atomic", "atomic_cas")
_FROM_OPERANDS_ALONE = ("broadcast", "reshape", "convert", "constant", "arange")


class _Band(NamedTuple):
    """A tile's addresses are within `width` bytes from `base + start`, but for multiples of `pitch`."""

    base: Hashable
    start: int
    width: int
    pitch: int  # 0 for a single row
    depth: int  # as a footprint's

    def misses(self, other: _Band) -> bool:
        """As the two halves of some rows do."""
        if self.base != other.base:
            return False
        pitch = math.gcd(self.pitch, other.pitch, 1 << 32)  # a power of two, so it holds even where offsets wrap
        return self.width <= (other.start - self.start) % pitch <= pitch - other.width


@dataclass(frozen=True)
class Footprint:
    """What an access touches, and with which threads."""

    kind: str  # "read", "write", or "add" for atomic additions whose order nobody sees
    roots: Roots
    # Two accesses with one `owners` give each address to the same thread. None promises nothing.
    owners: Hashable = None
    depth: int = 0  # how many loops, from the outermost, can change what `owners` stands for
    band: _Band | None = None

    def conflicts_with(self, other: Footprint) -> bool:
        if self.kind == other.kind != "write" or not may_alias(self.roots, other.roots):
            return False
        if self.band and other.band and self.band.misses(other.band):
            return False
        return self.owners is None or self.owners != other.owners

    def after_iteration(self, depth: int) -> Footprint:
        band = self.band if self.band and self.band.depth < depth else None
        return replace(self, owners=self.owners if self.depth < depth else None, band=band)

    def __repr__(self) -> str:
        return f"{self.kind}{sorted(self.roots)}"


class _Addresses(NamedTuple):
    name: Hashable  # two tiles with one name have each address that they share at the same element
    inputs: list[Value]  # what the name stands for changes only with these


class OwnershipAnalysis:
    """For block IR with layouts. One thread owns an address in two accesses if they have one layout and the same
    addresses, and no address occurs twice in the tile."""

    def __init__(self, function: Function) -> None:
        self.roots, self.users = AliasAnalysis(function), function.body.users()
        self.facts = IndexAnalysis(function, lazily=True)
        self.tells_owners = function.allows("barrier-elision")
        self.reader = AffineReader(ValueNumbering(), self.facts)
        self.depth: dict[Value, int] = {}
        self._measure(function.body, 0)

    def _measure(self, block: Block, depth: int) -> None:
        self.depth.update(dict.fromkeys(block.args, depth))
        for op in block.ops:
            invariant = op.definition.elementwise or op.name in _FROM_OPERANDS_ALONE
            own = max((self.depth[value] for value in op.operands), default=0) if invariant else depth
            self.depth.update(dict.fromkeys(op.results, own))
            for region in op.regions:
                self._measure(region, depth + (op.is_loop))

    def _depth_of(self, values: list[Value]) -> int:
        """Also for the scalars that the reader has built."""
        for op in sources(values, lambda op: op.results[0] not in self.depth):
            self.depth[op.result] = max((self.depth[value] for value in op.operands), default=0)
        return max((self.depth[value] for value in values), default=0)

    def _strided(self, origin: Value, strides: tuple[int, ...], shape: Shape) -> _Addresses | None:
        span = span_if_distinct(strides, shape)
        if span is None:
            return None
        # Moving a tile by a multiple of a period that it fits in leaves each address with the same element, or none.
        period = (1 << (span - 1).bit_length()) * origin.dtype.element_ty.itemsize
        terms = modulo(terms_of(origin), period, self.facts)
        return _Addresses((strides, frozenset(terms.items())), [term for term in terms if term])

    def _addresses(self, op: Op) -> _Addresses | None:
        """None unless they all differ."""
        if op.name in ROW_ACCESSES:
            values, origin, _, shift = op.operands
            row = self._strided(origin, (1,), values.shape)
            return row if not row or shift.constant == 0 else _Addresses((row.name, shift), [*row.inputs, shift])
        pointer = op.operands[0]
        form = self.reader.form(pointer)
        if form and not form.conditions and all(stride.constant is not None for stride in form.strides):
            return self._strided(form.origin, tuple(stride.constant for stride in form.strides), pointer.shape)
        contiguous = any(axis.contiguity == pointer.type.numel for axis in self.facts.strict[pointer].axes)
        return _Addresses(pointer, [pointer]) if contiguous else None

    def _band(self, op: Op) -> _Band | None:
        form = self.reader.form(op.operands[0]) if op.name in ACCESSES else None
        if not form or form.conditions or any(stride.constant is None for stride in form.strides):
            return None
        itemsize, terms = op.pointer.dtype.element_ty.itemsize, terms_of(form.origin)
        steps = [(stride.constant, size) for stride, size in zip(form.strides, op.pointer.shape) if size > 1]
        width = 1 + sum(size - 1 for step, size in steps if step == 1)
        pitch, start = math.gcd(*(step for step, _ in steps if step != 1)), terms.pop(None, 0)
        depth = self._depth_of([term for term in terms if term])
        return _Band(frozenset(terms.items()), start, width * itemsize, pitch * itemsize, depth)

    def footprint(self, op: Op) -> Footprint:
        is_row, observed = op.name in ROW_ACCESSES, any(self.users[result] for result in op.results)
        tile, pointer = op.operands[0], op.operands[is_row]
        roots, kind = self.roots[pointer], "write" if op.name in _WRITES else "read"
        if op.attrs.get("order", "relaxed") != "relaxed" and (observed or tile.type.numel == 1):
            # A lock or a flag speaks for the whole program, so all before it must be done, and nothing after begun.
            return Footprint("write", frozenset({UNKNOWN}))
        if op.attrs.get("kind") == "add" and not observed:
            kind = "add"
        if not tile.shape:
            return Footprint(kind, roots, None if kind == "read" else "the first thread")
        has_no_owner = kind == "read" and (tile.layout.copies or not may_alias(roots, self.roots.written))
        addresses = (
            None
            if op.name not in (*ACCESSES, *ROW_ACCESSES) or has_no_owner or not self.tells_owners
            else self._addresses(op)
        )
        if addresses is None:
            return Footprint(kind, roots)
        owners = tile.layout, pointer.dtype, addresses.name
        return Footprint(kind, roots, owners, self._depth_of(addresses.inputs), self._band(op))
