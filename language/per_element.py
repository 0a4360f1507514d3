"""Code that is written for one element and runs on every element of a tile: scalar functions and assembly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..compiler.ir import Block, Builder, CompilationError, Op, Value
from ..compiler.ir import types as t
from .indexing import interleave
from .operators import anywhere
from .semantics.promotion import broadcast_together, to_tensor
from .semantics.scalar_code import trace_on_scalars
from .semantics.tracing import tracer
from .semantics.values import is_power_of_two, known, known_dtype, known_int, sequence, tensor
from .tiles import full, reshape


class _Spreader:
    """Replays scalar IR on tiles. Branches become selects, and a loop runs until its last element has finished."""

    def __init__(self, builder: Builder, shape: t.Shape, what: str) -> None:
        self.b, self.shape, self.what = builder, shape, what
        self.tiles: dict[Value, Value] = {}

    def _tile(self, value: Value) -> Value:
        return self.tiles[value] if value in self.tiles else self.b.broadcast(value, self.shape)

    def run(self, block: Block, args: Sequence[Value], active: Value) -> list[Value]:
        self.tiles.update(zip(block.args, args))
        for op in block.ops:
            if any(value.shape for value in (*op.operands, *op.results)):
                raise CompilationError(f"{self.what} computes on scalars only", op.location)
            outer, self.b.location = self.b.location, op.location
            self.tiles.update(zip(op.results, self._spread(op, [*map(self._tile, op.operands)], active)))
            self.b.location = outer
        return [*map(self._tile, block.yields)]

    def _spread(self, op: Op, operands: list[Value], active: Value) -> Sequence[Value]:
        b = self.b
        if not op.operands and op.name in ("constant", "program_id", "num_programs"):
            return [b.broadcast(b.op(op.name, **op.attrs), self.shape)]
        if op.definition.elementwise:
            return [b.op(op.name, *operands, **op.attrs)]
        if op.name in ("hint", "bounded"):
            return operands
        if op.name == "load":
            return [b.op("load", operands[0], b.and_(operands[1], active), operands[2], **op.attrs)]
        if op.name == "assert":
            return b.emit("assert", b.or_(operands[0], b.logical_not(active)), **op.attrs).results
        if op.name == "inline_asm" and not op.attrs["volatile"]:
            types = tuple(type.with_shape(self.shape) for type in op.attrs["types"])
            attrs = op.attrs | {"types": types}
            return b.emit(op.name, *operands, **attrs).results
        if op.name == "if":
            sides = zip(op.regions, (operands[0], b.logical_not(operands[0])))
            then, otherwise = (self.run(region, (), b.and_(active, taken)) for region, taken in sides)
            return [b.select(operands[0], *pair) for pair in zip(then, otherwise)]
        if op.name == "while":
            test, body = op.regions
            return self._loop(operands, active, lambda *a: self.run(test, *a)[0], lambda *a: self.run(body, *a))
        if op.name == "for":
            iterations, *initial = operands
            return self._loop(
                [b.constant(0, iterations.type), *initial],
                active,
                lambda state, _: b.lt(state[0], iterations),
                lambda state, running: [b.add(state[0], 1), *self.run(op.regions[0], state, running)],
            )[1:]
        raise CompilationError(f"{self.what} cannot use `{op.name}`", op.location)

    def _loop(self, initial: list[Value], active: Value, test: Callable[..., Any], step: Callable[..., Any]) -> Any:
        b = self.b

        def any_running(running: Value, *state: Value) -> list[Value]:
            return [anywhere(running)]

        def iteration(running: Value, *state: Value) -> list[Value]:
            after = [b.select(running, new, old) for new, old in zip(step(state, running), state)]
            return [b.and_(running, test(after, running)), *after]

        carried = [b.and_(active, test(initial, active)), *initial]
        regions = [b.region([value.type for value in carried], build) for build in (any_running, iteration)]
        return b.emit("while", *carried, regions=regions).results[1:]


def spread(region: Block, tiles: list[tensor], active: tensor, what: str = "a combining function") -> list[tensor]:
    """Apply a function of scalars to the elements that are `active`. The others load nothing, and give some value."""
    spreader = _Spreader(tracer(), active.shape, what)
    return [tensor(result) for result in spreader.run(region, [tile.handle for tile in tiles], active.handle)]


def _woven(tiles: list[tensor]) -> tensor:
    return tiles[0] if len(tiles) == 1 else interleave(_woven(tiles[0::2]), _woven(tiles[1::2]))


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> Any:
    """Apply a function of scalars, which may branch and loop, to each element. It takes `pack` elements at a time."""
    if not args:
        raise TypeError("map_elementwise needs a tile to map over")
    tiles, pack = broadcast_together(*map(to_tensor, args)), known_int(pack, "pack")
    shape = tiles[0].shape
    if not is_power_of_two(pack) or tiles[0].numel % pack:
        raise ValueError(f"pack must be a power of two that divides the {tiles[0].numel} elements, not {pack}")
    if pack > 1:
        tiles = [reshape(tile, tile.numel)[first::pack] for tile in tiles for first in range(pack)]
    region, gave_tuple = trace_on_scalars(scalar_fn, [tile.dtype for tile in tiles], "the mapped function")
    values = spread(region, tiles, full(tiles[0].shape, True, t.int1), "a function under map_elementwise")
    if not values or len(values) % pack:
        raise TypeError(f"the mapped function must return {pack} value(s) for each result, not {len(values)} in all")
    results = [reshape(_woven(values[n : n + pack]), shape) for n in range(0, len(values), pack)]
    return tuple(results) if gave_tuple and (pack == 1 or len(results) > 1) else results[0]


def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int, _semantic: None = None
) -> Any:
    """Run assembly on `pack` elements at a time. `dtype` is the result's, or a tuple for several results."""
    asm, constraints, pack = known(asm, "asm"), known(constraints, "constraints"), known_int(pack, "pack")
    if not isinstance(asm, str) or not isinstance(constraints, str):
        raise TypeError("asm and constraints must be strings")
    operands = broadcast_together(*map(to_tensor, sequence(args))) if sequence(args) else []
    types = tuple(known_dtype(each).with_shape(operands[0].shape if operands else ()) for each in sequence(dtype))
    if not types or pack < 1:
        raise ValueError("inline assembly needs at least one result, and a pack of at least 1")
    handles, volatile = [operand.handle for operand in operands], not known(is_pure, "is_pure")
    op = tracer().emit(
        "inline_asm", *handles, text=asm, constraints=constraints, pack=pack, types=types, volatile=volatile
    )
    results = tuple(map(tensor, op.results))
    return results if isinstance(known(dtype, "dtype"), tuple | list) else results[0]


def extern_elementwise(*args: Any, **kwargs: Any) -> NoReturn:
    """Refused, since no library of bitcode is ever linked. Libraries name it in code that they may never run."""
    raise NotImplementedError(
        "extern_elementwise is not supported, because kernels link no external library: "
        "use tl.extra.libdevice, write the function with @tw.jit, or use tl.inline_asm_elementwise"
    )
