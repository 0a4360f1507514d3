"""Loops of dots that are wired to one another at random: attention is only one of the ways."""

from dataclasses import replace

from .. import accesses
from ..expressions import product
from ..kernel import DATA_BOUND, LIMITS, Tile, cast, result, tamed
from .matrices import Axis, Matrix, axis_of, limit_work, write
from .products import scales
from .walks import treat_the_first_apart, walk

_EXACT_IN_TF32 = 2**11
_KEPT_BOUND = 60


def _within(k, x, bound):
    if x.bound > bound and k.chance(40):
        return replace(x, text=f"tl.clamp({x}, -4.0, 4.0).to(tl.{x.dtype})", bound=4)
    return tamed(x, bound)


def _operand(k, x, dtype, bound):
    return cast(_within(k, x, min(bound, LIMITS[dtype])), dtype)


def _perhaps_masked(k, x, columns, iteration):
    """The mask may be true everywhere, so that an addition meets the dot only once a late pass has removed it."""
    limits = [columns.size, columns.size, k.number(columns.block), f"{columns.size} - {iteration} % 2"]
    if not k.chance(35):
        return x
    return replace(x, text=f"tl.where({columns.line}[None, :] < {k.pick(*limits)}, {x}, 0.0)")


def _own_tile(k, dtype, rows, first, columns):
    """Pointers to a new tensor, in which each program has a tile to itself."""
    base = k.buffer(dtype, 0, rows.tiles * rows.block * columns.block - 1, written=True).name
    return k.assign("q", f"{base} + ({first} + {rows.line})[:, None] * {columns.block} + {columns.line}[None, :]")


def _exchanged(k, pointers, x, dtype):
    """What is kept in memory, where x may then take its place."""
    accesses.order_lanes(k)
    kept = Tile(k.assign("v", f"tl.load({pointers})"), x.shape, dtype, _KEPT_BOUND)
    if k.chance(85):
        accesses.order_lanes(k)
        k.say(f"tl.store({pointers}, {_operand(k, x, dtype, _KEPT_BOUND)})")
    return kept


def chain(k):
    """Every tile has a program's rows and `width` columns, so any can be a dot's left operand or its addend. The last
    dot adds to the total that the loop carries, or replaces it."""
    dtype, width = k.pick("float16", "float16", "bfloat16", "float32", "float32"), k.pick(32, 32, 64, 16)
    k.keep_regular(80)
    height = 16 * k.options["num_warps"] if k.is_regular else k.pick(64, 128, 16)
    rows, columns = axis_of(k, height, k.pick(1, 1, 2)), Axis(width, width, str(width))
    steps, shape = axis_of(k, width, k.pick(3, 4, 5, 2, 3, 4, 5, 1, 0)), (rows.block, width)
    limit_work(k, 3 * rows.block * width)
    k.start((rows.tiles,))
    first = k.assign("m", f"pid * {rows.block}")
    fixed = Matrix(k, dtype, rows, first, columns, False).load("0")
    left = Matrix(k, dtype, rows, first, steps, False)
    depth_fastest = True if k.is_regular and dtype == "float32" else None  # or tensor cores cannot read it in place
    rights = [Matrix(k, dtype, columns, "0", steps, True, depth_fastest) for _ in range(k.pick(*[2] * 6, 1, 3))]
    kept = _own_tile(k, dtype, rows, first, columns)
    accumulates = not k.chance(35)
    start = k.pick(f"tl.zeros({shape}, tl.float32)", f"{fixed}.to(tl.float32)")
    total = Tile(k.assign("acc", start), shape, "float32", 2**21 if accumulates else _EXACT_IN_TF32)
    with walk(k, steps) as at:
        treat_the_first_apart(k, total)
        previous, iteration = None, f"{at} // {width}"
        for right in rights:
            with k.choices.scope():
                is_last = right is rights[-1]
                sources = (
                    ["previous"] * 4 + ["kept"] * 2
                    if previous
                    else ["fixed"] * 3 + ["loaded"] + ["total"] * 2 * (not accumulates)
                )
                source = k.pick(*sources, "total", "loaded")
                a = {"previous": previous, "fixed": fixed, "total": total}.get(source)
                a = a or (_exchanged(k, kept, previous, dtype) if source == "kept" else left.load(at))
                a = _operand(k, a, dtype, _EXACT_IN_TF32 if not is_last else 1024 if accumulates else 4)
                b, bound = right.load(at), a.bound * DATA_BOUND * width
                stored = "kept" if previous and not accumulates else None
                addend = k.pick(None, None, None, stored, stored, previous, previous, previous or total)
                if addend == "kept":
                    addend = _exchanged(k, _own_tile(k, "float32", rows, first, columns), previous, "float32")
                if is_last and accumulates:
                    carried = k.pick(total.text, total.text, f"(-{total})")
                    alone = _perhaps_masked(k, Tile(product(k, a, b), shape, "float32", bound), columns, iteration)
                    k.say(f"{total} = " + k.pick(product(k, a, b, carried), f"{carried} + {alone}"))
                    continue
                addend = addend and _within(k, addend, 1024 if is_last else 2**20)
                x = result(product(k, a, b, addend), shape, "float32", bound + (addend.bound if addend else 0))
                x = _perhaps_masked(k, x, columns, iteration) if k.chance(30) else x
                previous = replace(x, text=k.assign("v", x))
                if is_last:
                    k.say(f"{total} = {previous}")
        if k.chance(20):
            write(k, k.pick(previous or total, total), rows, first, columns, "0", iteration)
        for matrix in (left, *rights):
            matrix.advance()
    write(k, total, rows, first, columns, "0")


def nested(k):
    """A loop that loads operands and scales around an inner loop, as in a fused MLP or a chunked recurrence."""
    dtype, width = k.pick("float16", "float16", "bfloat16", "float32"), k.pick(32, 32, 64, 16)
    k.keep_regular(60)
    rows, columns = axis_of(k, k.height(k.pick(64, 64, 128, 16)), k.pick(1, 1, 2)), Axis(width, width, str(width))
    outer, inner = axis_of(k, width, k.pick(3, 2, 4, 5, 1)), axis_of(k, width, k.pick(2, 2, 3, 1, 0))
    limit_work(k, 3 * rows.block * width)
    k.start((rows.tiles,))
    first, shape = k.assign("m", f"pid * {rows.block}"), (rows.block, width)
    left, right = Matrix(k, dtype, rows, first, outer, False), Matrix(k, dtype, columns, "0", outer, True)
    total = Tile(k.assign("acc", f"tl.zeros({shape}, tl.float32)"), shape, "float32", 2**21)
    with walk(k, outer, unroll=k.pick(1, 1, 2, 2, 3)) as at:
        treat_the_first_apart(k, total)
        x, weights = left.load(at), k.chance(50) and right.load(at)
        factor = k.assign("v", scales(k, "float32", rows, columns, outer, at))
        if k.chance(20):
            x = _operand(k, _exchanged(k, _own_tile(k, dtype, rows, first, columns), total, dtype), dtype, 4)
        lengths = k.buffer("int32", 0, outer.tiles - 1, values=(0, inner.length)).name
        ends = inner.size, inner.size, f"tl.load({lengths} + {at} // {width})", f"tl.minimum({inner.size}, {at})"
        end, inside = k.assign("n", k.pick(*ends)), k.pick("both", "both", "one", "one", "no dot")
        a, b = Matrix(k, dtype, rows, first, inner, False), Matrix(k, dtype, outer, at, inner, True)
        part = Tile(
            k.assign("acc", k.pick(f"tl.zeros({shape}, tl.float32)", f"{x}.to(tl.float32)")), shape, "float32", 2**14
        )
        with walk(k, inner, end) as position:
            y = x if inside == "one" else a.load(position)
            k.say(f"{part} += {y if inside == 'no dot' else product(k, y, b.load(position))}")
            a.advance()
            b.advance()
        weights, hidden = weights or right.load(at), _operand(k, part, dtype, 4)
        terms = product(k, hidden, weights), f"{part} * {factor}", f"{product(k, x, weights)} * {factor} - {part}"
        k.say(f"{total} += {k.pick(*terms)}")
        left.advance()
        right.advance()
    write(k, total, rows, first, columns, "0")


def powers(k):
    """Dots of earlier dots' results, on either side and perhaps transposed, as in the inverse of a triangular block."""
    dtype, shape = k.pick("float32", "float32", "float16", "bfloat16"), (k.pick(16, 32, 64),) * 2
    k.keep_regular(60)
    k.start((k.pick(1, 2),))
    tiles = [accesses.load(k, shape, dtype) for _ in range(2)]
    for _ in range(k.pick(2, 3, 4)):
        with k.choices.scope():
            a, b = (_operand(k, k.pick(tiles[-1], tiles[-1], *tiles), dtype, 100) for _ in range(2))
            a, b = (replace(x, text=f"tl.trans({x})") if k.chance(20) else x for x in (a, b))
            addend = cast(tiles[-1], "float32") if k.chance(30) else None
            bound = a.bound * b.bound * shape[0] + (addend.bound if addend else 0)
            tiles.append(k.let(result(product(k, a, b, addend), shape, "float32", bound)))
    for x in tiles[-k.pick(1, 2) :]:
        accesses.store(k, x)
