"""Gives each dot its matrix instruction, and shares it out among the subgroups.

It assumes that the back end offers only atoms that are as precise as the dot asks. Its other choices affect only speed.

With an atom of 16 x 8 x 16 and four subgroups, each of which gets 32 rows (axis -2) and 32 columns (axis -1):

    kernel product(%a: fp16[64, 32], %b: fp16[32, 64], %c: fp32[64, 64]):
      %d = dot %a, %b, %c, precision='ieee'

becomes

    kernel product(%a: fp16[64, 32], %b: fp16[32, 64], %c: fp32[64, 64]):
      %d = dot %a, %b, %c, precision='ieee', mma=#mma
    #mma = compiler.layout.mma.TiledMma(atom=#atom, batch=(), workgroup_tile=(64, 64, 32), splits=((-2, 32), (-1, 32)))
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..ir import Function, Op, Value, Words, compiler_pass
from ..ir.remarks import Cause, because, reason
from ..ir.types import float32
from ..layout.hardware import Hardware
from ..layout.mma import tile_mma

_MOST_PACKED = 8  # values in one word, such as 4-bit weights; a broadcast by more spreads a scale


def computed_from(value: Value, users: Mapping[Value, Sequence[Op]]) -> Iterator[tuple[Value, Op]]:
    """Each use of `value`, and of whatever is made from it elementwise, by moving its elements, or by unpacking."""
    work, seen = [value], {value}
    while work:
        current = work.pop()
        for user in users[current]:
            yield current, user
            unpacks = user.name == "broadcast" and user.result.type.numel <= _MOST_PACKED * current.type.numel
            if user.definition.elementwise or unpacks or user.name in ("permute", "reshape", "join", "split", "hint"):
                work += [result for result in user.results if result not in seen]
                seen.update(user.results)


@compiler_pass
def tile_dots(function: Function, hardware: Hardware) -> Function:
    """Sets the attribute `mma` of each dot, in place; None stands for FMA."""
    users, dots = function.body.users(), [op for op in function.body.walk() if op.name == "dot"]
    # A result that becomes another dot's A, or is reduced by rows, stays in its subgroup if that has whole rows.
    by_rows: set[Op] = set()
    loads = [op for op in function.body.walk() if op.name == "load"] if dots else []
    loaded = {value for load in loads for value, _ in computed_from(load.result, users)}  # and from no dot
    for dot in dots:
        for value, user in computed_from(dot.result, users):
            loaded.discard(value)
            if user.name == "dot" and user.a is value or user.name == "reduce":
                by_rows |= {dot, user}
    for dot in dots:
        atom = hardware.scaled_atom(dot) if "formats" in dot.attrs else hardware.mma_atom(dot)
        atom = atom if function.allows("matrix-instructions") else None
        if atom and loaded.isdisjoint((dot.a, dot.b)) and function.allows("dot-chaining"):
            atom = hardware.chained_atom(atom)
        shape, depth = dot.result.shape, dot.a.shape[-1] * (atom.packing[0] if atom else 1)
        # An atom that reads B from shared memory is the more efficient the wider it is.
        whole_rows = dot in by_rows or atom is not None and atom.b is None
        dot.attrs["mma"] = atom and tile_mma(atom, shape, depth, hardware.team, whole_rows)
        if function.allows("matrix-instructions"):
            function.remark("dot", _in_words(dot, hardware.words), dot.location)
        else:
            function.remark("dot", because("scalar FMA", "matrix-instructions is disabled"), dot.location)
    return function


def _in_words(dot: Op, words: Words) -> str:
    if (mma := dot.attrs["mma"]) is None:
        cause = f"this target has no matrix instruction for {dot.a.type} times {dot.b.type}"
        cause += f' at the precision "{dot.attrs["precision"]}"' * (dot.a.dtype is float32)
        return reason(Cause.NO_MATRIX_INSTRUCTION, f"scalar FMA, which is slow: {cause}")
    levels = (mma.workgroup_tile, mma.subgroup_tile, mma.mma_shape)
    whole, own, atom = ("x".join(map(str, level)) for level in levels)
    issuer = words.subgroup + "group" * bool(mma.atom.c.subgroups)  # several may issue an instruction together
    return f"{mma.atom.name}; {words.workgroup} tile {whole}, {issuer} tile {own}, MMA shape {atom}"


def tile_levels(function: Function) -> dict[str, object]:
    """The atom and the three tile levels of the largest dot, for a compiled kernel's metadata."""
    tiled = [mma for op in function.body.walk() if (mma := op.attrs.get("mma"))]
    if not tiled:
        return {}
    mma = max(tiled, key=lambda mma: mma.workgroup_tile[0] * mma.workgroup_tile[1] * mma.workgroup_tile[2])
    levels = {name: list(getattr(mma, name)) for name in ("workgroup_tile", "subgroup_tile", "mma_shape")}
    return {"mma_atom": mma.atom.name, **levels}
