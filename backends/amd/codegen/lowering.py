"""Where AMD's lane IR differs from the common lowering: buffer accesses and the order of a dot's operands."""

from __future__ import annotations

from functools import reduce

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.types import PointerType, int1, int8, int32, int64, integer
from ....compiler.layout.mma import MmaAtom
from ....compiler.layout.shared import SharedLayout
from ..matrix.atoms import AmdHardware
from .cross_lane import CrossLane

# A buffer is a window with its argument in the middle, and so covers all of a compact storage.
_BEFORE, _WINDOW, _OUTSIDE = 2**30, 2**31 - 2, -(2**31)


class AmdLowering(CrossLane):
    def __init__(self, function: Function, hardware: AmdHardware, compact_arguments: tuple[str, ...]) -> None:
        super().__init__(function, hardware)
        self.compact = [parameter.name.partition(".")[0] in compact_arguments for parameter in function.parameters]

    def lower_barrier(self, op: Op) -> None:
        self.emit("barrier", explicit=True)

    def lower_convert(self, op: Op, values: Value) -> Value:
        result = super().lower_convert(op, values)
        if isinstance(op.result.layout, SharedLayout):
            self.emit("amd.step")  # the next iteration's loads can then have these registers
        return result

    def between_steps(self) -> None:
        self.emit("amd.step")

    def multiply(self, atom: MmaAtom, a: Value, b: Value, c: Value) -> Value:
        """The instruction takes A and B swapped: see arrangement.py."""
        return self.op(atom.op, b, a, c, atom=atom.detail)

    def _compact_root(self, op: Op) -> Value | None:
        """The argument that a tile's access goes through, if there is one, and 32 bits reach all of its tensor."""
        pointer = op.operands[0]
        roots = list(self.ownership.roots.arguments(pointer))
        if len(roots) != 1 or roots[0] < 0 or pointer.type.numel == 1 or op.attrs.get("volatile"):
            return None
        if op.operands[2].dtype.is_ptr():
            return None
        return self[self.function.body.args[roots[0]]] if self.compact[roots[0]] else None

    def _terms(self, pointer: Value, root: Value, indices: list[int]) -> tuple[list[Value], list[Value]]:
        """Scalars and vectors that add up to the bytes from `root` to some of a vector of pointers, modulo 2**32."""
        scalars: list[Value] = []
        vectors: list[Value] = []

        def add(term: Value, scale: int) -> None:
            if term.shape and (inner := term.made_by("broadcast")):
                term = inner.operands[0]
            term = self.mul(self.cast(self.take(term, indices) if term.shape else term, int32), scale)
            (vectors if term.shape else scalars).append(term)

        while (op := pointer.made_by("offset", "broadcast", "take")) and (op.name != "take" or len(op.operands) == 1):
            if op.name == "offset":
                add(op.operands[1], pointer.dtype.element_ty.itemsize)
            elif op.name == "take":
                taken = op.attrs["indices"]
                if isinstance(taken, int):
                    break
                indices = [taken[index] for index in indices]
            pointer = op.operands[0]
        if pointer is not root:
            add(self.bitcast(pointer, int64), 1)
            add(self.bitcast(root, int64), -1)
        return scalars, vectors

    def _split_mask(self, masks: Value) -> tuple[Value, Value]:
        """A scalar and a vector that both hold exactly where a load's masks do."""
        if (op := masks.made_by("take")) and len(op.operands) == 1 and op.operands[0].shape:
            uniform, rest = self._split_mask(op.operands[0])
            return uniform, self.take(rest, op.attrs["indices"])
        if op := masks.made_by("and"):
            for uniform, rest in (op.operands, op.operands[::-1]):
                if (inner := uniform.made_by("broadcast")) and not inner.operands[0].shape:
                    return inner.operands[0], rest
        if (op := masks.made_by("broadcast")) and not op.operands[0].shape:
            return op.operands[0], self.constant(True, masks.type)
        return self.constant(True, masks.dtype), masks

    def access(
        self, name: str, op: Op, pointers: Value, masks: Value, *values: Value, width: int | None = None
    ) -> Value | None:
        """A masked-off lane gets an offset outside the buffer, and the hardware leaves it out."""
        root = (
            None if name == "global.atomic" or not self.function.allows("buffer-addressing") else self._compact_root(op)
        )
        if root is None:
            return super().access(name, op, pointers, masks, *values, width=width)
        layout, (starts, indices) = self.layout_of(op.operands[0]), self.vectors(op, width)
        heads = list(layout.find(starts))
        everywhere, each = self._split_mask(masks) if name == "global.load" else (self.constant(True, int1), masks)
        scalars, vectors = self._terms(pointers, root, heads)
        offsets = reduce(self.add, vectors, self.constant(0, int32.with_shape((len(heads),))))
        offsets = self.add(offsets, reduce(self.add, scalars, self.constant(_BEFORE)))
        base = self.offset(self.bitcast(root, PointerType(int8)), -_BEFORE)
        buffer = base, self.select(everywhere, _WINDOW, 0), self.select(self.take(each, heads), offsets, _OUTSIDE)
        given, attrs = self.take(values[0], layout.find(indices)), self.access_attributes(op)
        if name == "global.store":
            self.emit("amd.buffer_store", *buffer, given, **attrs)
            return None
        loaded = self.op("amd.buffer_load", *buffer, type=given.type, **attrs)
        if not given.is_all_zero_bits:
            word = integer(min(32, given.dtype.bits * len(indices) // len(heads)))
            chosen, other = (self.op("repack", registers, to=word) for registers in (loaded, given))
            live = self.take(masks, (head for head in heads for _ in range(chosen.type.numel // len(heads))))
            loaded = self.op("repack", self.select(live, chosen, other), to=given.dtype)
        return self.in_index_order(loaded, indices)
