"""Rounds every tile size up to a power of two, so that no later stage meets another size.

The elements that this adds may hold anything, since no arithmetic traps. Each operation that would let them out (to
memory, or into a real element) gets a rule here.

    kernel total(%out: pointer<int32>, %live: int1):
      %row = arange size=5
      %sum = reduce %row, axis=0
        region(%x: int32, %y: int32):
          %both = add %x, %y
          yield %both
      store %out, %live, %sum

becomes

    kernel total(%out: pointer<int32>, %live: int1):
      %row = arange size=8
      %index = arange size=8
      %five: int32[8] = constant value=5
      %real = lt %index, %five
      %identity: int32[8] = constant value=0
      %filled = select %real, %row, %identity
      %sum = reduce %filled, axis=0
        region(%x: int32, %y: int32):
          %both = add %x, %y
          yield %both
      store %out, %live, %sum
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...language.semantics.values import is_power_of_two, next_power_of_2
from ..ir import Block, CompilationError, Function, Op, Rewriter, Value, compiler_pass
from ..ir.effects import ACCESSES
from ..ir.types import Shape, Type, int1


def _padded(shape: Shape) -> Shape:
    return tuple(map(next_power_of_2, shape))


def _padded_type(type: Type) -> Type:
    return type.with_shape(_padded(type.shape))


def _ragged(op: Op) -> bool:
    return not all(is_power_of_two(size) for value in (*op.operands, *op.results) for size in value.shape)


_PADDED_ATTRIBUTES: dict[str, Any] = {
    **{"shape": _padded, "size": next_power_of_2, "bins": next_power_of_2, "type": _padded_type},
    "types": lambda types: tuple(map(_padded_type, types)),
}


def _identity(combiner: Block) -> Any:
    """The element that changes nothing, if the combiner is one operator on its two arguments."""
    if len(combiner.yields) != 1 or (op := combiner.yields[0].op) is None or set(op.operands) != set(combiner.args):
        return None
    dtype = op.result.dtype
    if dtype.is_floating():
        # A NaN loses to every number, and unlike an infinity leaves a row of NaNs as it is.
        return None if dtype.is_fp8() else {"add": 0.0, "mul": 1.0, "min": math.nan, "max": math.nan}.get(op.name)
    if op.name in ("min", "max"):
        return dtype.get_int_max_value() if op.name == "min" else dtype.get_int_min_value()
    return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1}.get(op.name)


def _is_zero_in_padding(value: Value) -> bool:
    """Whether a value will hold zeros there anyway, so that a load can feed a `dot` with nothing between."""
    while op := value.made_by("permute", "cast"):
        value = op.source
    return (value.op.other if value.op and value.made_by("load") else value).constant == 0


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts a reshape into the smallest runs of axes that hold the same elements before and after."""
    before, after = ([size for size in shape if size > 1] for shape in (old, new))
    while before:
        left, right = [before.pop(0)], [after.pop(0)]
        while math.prod(left) != math.prod(right):
            shorter, supply = (left, before) if math.prod(left) < math.prod(right) else (right, after)
            shorter.append(supply.pop(0))
        yield tuple(left), tuple(right)


class _Padder(Rewriter):
    def copy_region(self, block: Block) -> Block:
        return self.region([_padded_type(arg.type) for arg in block.args], lambda *args: self.inline(block, args))

    def visit(self, op: Op) -> Sequence[Value]:
        if not _ragged(op):
            return self.copy(op)
        rule = getattr(self, "pad_access" if op.name in ACCESSES else f"pad_{op.name}", self.rebuild)
        return rule(op, *self.mapped(op.operands))

    def rebuild(self, op: Op, *operands: Value, **changes: Any) -> Sequence[Value]:
        attrs = {name: _PADDED_ATTRIBUTES[name](old) for name, old in op.attrs.items() if name in _PADDED_ATTRIBUTES}
        regions = [self.copy_region(region) for region in op.regions]
        return self.emit(op.name, *operands, regions=regions, **op.attrs | attrs | changes).results

    def real(self, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        """Which elements were in a tile of `shape`, judging by `axes` (all, by default)."""
        padded, bounds = _padded(shape), []
        for axis in range(len(shape)) if axes is None else axes:
            if shape[axis] != padded[axis]:
                line = tuple(size if other == axis else 1 for other, size in enumerate(padded))
                bounds.append(self.broadcast(self.lt(self.indices(line, axis), shape[axis]), padded))
        return functools.reduce(self.and_, bounds) if bounds else self.constant(True, int1.with_shape(padded))

    def filled(self, old: Value, axis: int, fill: Any) -> Value:
        if is_power_of_two(old.shape[axis]) or fill == 0 and _is_zero_in_padding(old):
            return self[old]
        return self.select(self.real(old.shape, [axis]), self[old], fill)

    def pad_access(self, op: Op, pointer: Value, mask: Value, *values: Value) -> Sequence[Value]:
        return self.rebuild(op, pointer, self.and_(mask, self.real(op.pointer.shape)), *values)

    def pad_assert(self, op: Op, holds: Value) -> Sequence[Value]:
        return self.rebuild(op, self.or_(holds, self.logical_not(self.real(op.condition.shape))))

    def pad_print(self, op: Op, *values: Value) -> Sequence[Value]:
        return self.rebuild(op, *values, extent=op.operands[0].shape)

    def pad_histogram(self, op: Op, values: Value) -> Sequence[Value]:
        return self.rebuild(op, self.select(self.real(op.source.shape), values, -1))

    def pad_dot(self, op: Op, a: Value, b: Value, c: Value) -> Sequence[Value]:
        # Both sides, because 0 * NaN is NaN.
        rank = len(c.shape)
        return self.rebuild(op, self.filled(op.a, rank - 1, 0), self.filled(op.b, rank - 2, 0), c)

    def pad_hint(self, op: Op, value: Value) -> Sequence[Value]:
        """A promise survives for the runs that lie wholly inside the real elements."""
        pairs = zip(op.attrs["values"], op.result.shape)
        values = tuple(given if is_power_of_two(size) else math.gcd(given, size & -size) for given, size in pairs)
        return self.rebuild(op, value, values=values)

    def pad_inline_asm(self, op: Op, *operands: Value) -> Sequence[Value]:
        shape = op.results[0].shape
        if op.attrs["volatile"]:
            message = f"assembly with side effects needs sizes that are powers of two, but the shape is {list(shape)}"
            raise CompilationError(message, op.location)
        if any(value.dtype.bits == 64 and not value.dtype.is_floating() for value in operands):
            # It may read memory, so the padding repeats real elements.
            for axis, size in enumerate(shape):
                if not is_power_of_two(size):
                    index = self.min(self.indices(_padded(shape), axis), size - 1)
                    operands = tuple(self.op("gather", value, index, axis=axis) for value in operands)
        return self.rebuild(op, *operands)

    def pad_gather(self, op: Op, source: Value, index: Value) -> Sequence[Value]:
        """Taking the first elements of an axis moves nothing, when both lengths pad to the same size."""
        axis, line = op.attrs["axis"], op.operand("index")
        if spread := line.made_by("broadcast"):
            line = spread.source
        along_axis = bool(line.shape) and line.shape[axis] == line.type.numel == op.result.shape[axis]
        if reshaped := line.made_by("reshape"):
            line = reshaped.source
        if along_axis and line.made_by("arange") and source.shape == index.shape:
            return [source]
        return self.rebuild(op, source, index)

    def pad_reshape(self, op: Op, value: Value) -> Sequence[Value]:
        groups = list(_groups(op.source.shape, op.result.shape))
        sizes = [math.prod(_padded(old)) for old, _ in groups]
        for axis, (old, new) in enumerate(groups):
            # Padding on the outermost axis of a group only trails its real elements; anywhere else it lies among them.
            if not all(map(is_power_of_two, old[1:] + new[1:])):
                value = self.reshape(value, tuple(sizes))
                sizes[axis] = math.prod(_padded(new))
                line = self.reshape(self._sources(old, new), tuple(s if n == axis else 1 for n, s in enumerate(sizes)))
                value = self.op("gather", value, self.broadcast(line, tuple(sizes)), axis=axis)
        return [self.reshape(value, _padded(op.result.shape))]

    def _sources(self, old: Shape, new: Shape) -> Value:
        """For each element of padded `new`, flattened, its place in padded `old`."""
        position = self.op("arange", size=math.prod(_padded(new)))
        return self._renumbered(self._renumbered(position, _padded(new), new), old, _padded(old))

    def _renumbered(self, number: Value, within: Shape, into: Shape) -> Value:
        """The row-major number in `into` of the coordinates that have `number` in `within`."""
        digits = (self.rem(self.quot(number, math.prod(within[n + 1 :])), size) for n, size in enumerate(within))
        return functools.reduce(self.add, (self.mul(d, math.prod(into[n + 1 :])) for n, d in enumerate(digits)))

    def pad_scan(self, op: Op, *tiles: Value) -> Sequence[Value]:
        # Going forward, the padding comes after everything real.
        return self.pad_reduce(op, *tiles) if op.attrs["reverse"] else self.rebuild(op, *tiles)

    def pad_reduce(self, op: Op, *tiles: Value) -> Sequence[Value]:
        combiner, axis, shape = op.combiner, op.attrs["axis"], op.source.shape
        if is_power_of_two(shape[axis]):
            return self.rebuild(op, *tiles)
        if (identity := _identity(combiner)) is not None:
            return self.rebuild(op, self.filled(op.source, axis, identity))

        def skipping_padding(*args: Value) -> list[Value]:
            (*earlier, earlier_real), (*later, later_real) = args[: len(tiles) + 1], args[len(tiles) + 1 :]
            combined = self.inline(combiner, [*earlier, *later])
            chosen = (
                self.select(earlier_real, self.select(later_real, both, first), second)
                for both, first, second in zip(combined, earlier, later)
            )
            return [*chosen, self.or_(earlier_real, later_real)]

        region = self.region([*(tile.dtype for tile in tiles), int1] * 2, skipping_padding)
        return self.emit(op.name, *tiles, self.real(shape, [axis]), regions=[region], **op.attrs).results[:-1]


@compiler_pass
def pad_to_powers_of_two(function: Function) -> Function:
    """The function itself, if all of its sizes are powers of two already."""
    sizes = {size for op in function.body.walk() for result in op.results for size in result.shape}
    return function if all(map(is_power_of_two, sizes)) else _Padder(function).run()
