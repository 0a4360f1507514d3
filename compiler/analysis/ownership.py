"""Tells when two accesses to global memory need no barrier between them to keep their order."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

from ..ir import Block, Function, Op, Value
from ..ir.planned import ROW_ACCESSES
from ..ir.types import int64
from .axes import AxisAnalysis
from .roots import UNKNOWN, RootAnalysis, Roots, may_share
from .sources import terms_of

_FROM_OPERANDS_ALONE = ("broadcast", "reshape", "convert", "constant", "arange")


@dataclass(frozen=True)
class Footprint:
    """What an access touches, and with which threads."""

    kind: str  # "read", "write", or "add" for atomic additions whose order nobody sees
    roots: Roots
    # Two accesses with one `owners` give each address to the same thread. None promises nothing.
    owners: Hashable = None
    depth: int = 0  # how many loops, from the outermost, can change what `owners` stands for

    def conflicts_with(self, other: Footprint) -> bool:
        if self.kind == other.kind != "write" or not may_share(self.roots, other.roots):
            return False
        return self.owners is None or self.owners != other.owners

    def after_trip(self, depth: int) -> Footprint:
        return replace(self, owners=None) if self.depth >= depth else self

    def __repr__(self) -> str:
        return f"{self.kind}{sorted(self.roots)}"


class OwnershipAnalysis:
    """For block IR with layouts."""

    def __init__(self, function: Function) -> None:
        self.roots, self.axes, self.users = RootAnalysis(function), AxisAnalysis(function), function.body.users()
        self.depth: dict[Value, int] = {}
        self.tells_owners = function.allows("barrier-elision")
        self._measure(function.body, 0)

    def _measure(self, block: Block, depth: int) -> None:
        self.depth.update(dict.fromkeys(block.args, depth))
        for op in block.ops:
            invariant = op.definition.elementwise or op.name in _FROM_OPERANDS_ALONE
            own = max((self.depth[value] for value in op.operands), default=0) if invariant else depth
            self.depth.update(dict.fromkeys(op.results, own))
            for region in op.regions:
                self._measure(region, depth + (op.name in ("for", "while")))

    def _owned(self, kind: str, pointer: Value, tile: Value, contiguous: bool) -> Footprint:
        terms = terms_of(pointer, partial(self._addends, period=tile.type.numel if contiguous else None))
        if kind == "read" and tile.layout.copies or not self.tells_owners:
            return Footprint(kind, self.roots[pointer])
        owners = (tile.layout, pointer.type, frozenset(terms.items()))
        return Footprint(kind, self.roots[pointer], owners, max(self.depth[term] for term in terms))

    def footprint(self, op: Op) -> Footprint:
        if op.name in ROW_ACCESSES:
            own = self._owned("read" if op.name == "row.load" else "write", op.operands[1], op.operands[0], True)
            return replace(own, depth=max(own.depth, self.depth[op.operands[3]]))
        pointer, observed = op.operands[0], any(self.users[result] for result in op.results)
        roots, kind = self.roots[pointer], "read" if op.name in ("load", "ring.fill") else "write"
        if op.attrs.get("order", "relaxed") != "relaxed" and (observed or pointer.type.numel == 1):
            # A lock or a flag speaks for the whole program, so all before it must be done, and nothing after begun.
            return Footprint("write", frozenset({UNKNOWN}))
        if op.attrs.get("kind") == "add" and not observed:
            kind = "add"
        if not pointer.shape:
            return Footprint(kind, roots, None if kind == "read" else "the first thread")
        if op.name == "ring.fill":
            return Footprint(kind, roots)
        contiguous = any(axis.contiguity == pointer.type.numel for axis in self.axes[pointer].axes)
        return self._owned(kind, pointer, pointer, contiguous)

    def _addends(self, value: Value, period: int | None) -> list[Value] | None:
        """Splits an address, leaving out what moves a contiguous tile by whole tiles of `period`."""
        op = value.op
        if op and (op.name in ("offset", "add", "hint") or op.name == "broadcast" and not op.operands[0].shape):
            return op.operands
        if op and op.name == "cast" and op.operands[0].dtype.is_int_signed() and op.result.dtype is int64:
            return op.operands
        uniform = (not value.shape or value.constant is not None) and value.dtype.is_int()
        return [] if period and uniform and self.axes[value].common_divisor >= period else None
