"""Kernels shaped like matrix products and attention."""

from contextlib import contextmanager

from .. import accesses, integers, statements
from ..expressions import dot_dtype, product
from ..kernel import DATA_BOUND, LIMITS, Tile, cast, tamed
from .matrices import Axis, Matrix, axis_of, block_size, is_small, limit_work, write
from .walks import first_iteration, treat_the_first_apart, walk


def _scrambled_mask(k, shape, starts, walked):
    """For a dot's result. It may have a plain bound beside it, which most tiles lie within."""
    with k.choices.scope():
        bound = f" & ({starts[1]} + tl.arange(0, {shape[1]})[None, :] < {walked.size} + {shape[1] // 2})"
        return integers.mask(k, shape, starts) + k.pick("", bound)


def _overwrite(k, x, matrix, columns):
    """Store a program's tile of the result over the rows that it came from, through another argument."""
    with k.choices.scope():
        i, j = k.assign("i", f"({matrix.start} + {matrix.fixed.line})[:, None]"), f"{columns.line}[None, :]"
        base, (down, across) = k.twin(matrix.buffer).name + matrix.batch, matrix.strides
        mask = f"({i} < {matrix.fixed.size}) & ({j} < {matrix.walked.size})"
        x = f"{x}.to(tl.{matrix.dtype})" if "16" in matrix.dtype else cast(x, matrix.dtype)
        accesses.order_lanes(k)
        k.say(f"tl.store({base} + {i} * {down} + {j} * {across}, {x}, mask={mask})")


@contextmanager
def _tiles_along(k, axis, matrices, end=None):
    """A loop that gives the position of each tile. Its loads may all be under an `if`, which may be all that keeps
    them inside their tensors."""
    guard = k.pick(*[None] * 8, "some", "some", "inside")
    end = end or axis.size
    with walk(k, axis, end, beyond=2 * (guard == "inside")) as at:
        if guard:
            some = statements.some_iterations(k, f"({at} // {axis.block})", axis.tiles)
            with k.block(f"if {some if guard == 'some' else f'{at} < {end}'}:"):
                yield at
        else:
            yield at
        for matrix in matrices:
            matrix.advance()


def scales(k, dtype, rows, columns, depth, at):
    """Up to 2 in size, for one iteration's product: computed, or loaded for each row, each column or the whole tile."""
    kind, iteration = k.pick("computed", "rows", "rows", "columns", "tile"), f"{at} // {depth.block}"
    if kind == "computed":
        return f"({rows.line} % 2 + {at} % 2)[:, None]"
    line, spread = {"rows": (rows, "[:, None]"), "columns": (columns, "[None, :]"), "tile": (None, "")}[kind]
    count = line.block if line else 1
    table = k.buffer(dtype, 0, count * depth.tiles - 1, values=(-2, 2)).name
    return f"tl.load({table} + {iteration} * {count}{f' + {line.line}' if line else ''}){spread}"


def _matmul_tile(k, dtype, rows, row_start, columns, column_start, depth, depth_fastest):
    stored, terms = k.pick(*[dtype] * 9, "int8"), depth.block * depth.tiles
    extras = ["scaled", "scaled", "summed", "guarded", "stored", "rewritten", "negated", *["break"] * (not k.portable)]
    extra = "masked" if k.leans("masks", 5) else k.pick(*[None] * 12, *extras)
    shape, total = (rows.block, columns.block), "int32" if dtype == "int8" else "float32"
    size, bound = DATA_BOUND, 48 * terms + 2
    if k.chance(25) and dtype == "float16" and (narrow := terms * (5 if extra == "masked" else 2) + 2) < 2000:
        total, size, bound = "float16", 1, narrow
    a = Matrix(k, dtype, rows, row_start, depth, False, depth_fastest, (-size, size))
    rights = [
        Matrix(k, stored, columns, column_start, depth, True, depth_fastest, (-size, size))
        for _ in range(k.pick(*[1] * 7, 2))
    ]
    accs = [
        k.assign("acc", k.pick(*[f"tl.zeros({shape}, tl.{total})"] * 7, f"tl.full({shape}, 2, tl.{total})"))
        for _ in rights
    ]
    sums = extra == "summed" and k.assign("s", f"tl.zeros(({rows.block},), tl.float32)")
    with _tiles_along(k, depth, [a, *rights]) as at:
        x = a.load(at)
        treat_the_first_apart(k, Tile(accs[0], shape, total, bound))
        if extra == "summed":
            k.say(f"{sums} += tl.sum({x}.to(tl.float32), 1)")
        if extra == "negated" and "float8" not in dtype:
            x = Tile(f"(1 - {x})", x.shape, dtype, size + 1)
        if extra == "break":
            with k.block(f"if {at} > pid * {depth.block}:"):
                k.say("break")
        for acc, b in zip(accs, rights):
            y, fused = cast(b.load(at), dtype), not k.chance(40)
            alone = product(k, x, y, total=total)
            line = f"{acc} = {product(k, x, y, acc, total)}" if fused else f"{acc} += {alone}"
            if extra == "scaled":
                line = f"{acc} += {alone} * {scales(k, total, rows, columns, depth, at)}"
            if extra == "masked":
                whole, start = k.assign("v", alone), depth.position(at)
                starts = k.pick(rows.position(row_start), start), start
                masks = [_scrambled_mask(k, shape, starts, depth) for _ in range(k.pick(1, 4, 4))]
                line = f"{acc} += " + " + ".join(f"tl.where({mask}, {whole}, {k.pick(0, 0, 1)})" for mask in masks)
            if extra == "guarded":
                with k.block(f"if {at} != {depth.block}:"):
                    k.say(line)
            elif "first" in k.habits and k.chance(30):
                with k.block(f"if {first_iteration(k)}:"):
                    k.say(f"{acc} = {alone}")
                with k.block("else:"):
                    k.say(line)
            else:
                k.say(line)
        so_far = Tile(accs[0], shape, total, bound)
        if extra == "stored" and is_small(k):
            accesses.store(k, so_far)
        if extra == "rewritten":
            write(k, so_far, rows, row_start, columns, column_start, f"{at} // {depth.block}")
    if total == "float16" and (len(accs) > 1 or k.chance(30)):
        accs, total = [f"{acc}.to(tl.float32)" for acc in accs], "float32"
    c = Tile(f"({' - '.join(accs)})", shape, total, len(accs) * bound)
    if sums:
        k.let(Tile(sums, shape[:1], "float32", DATA_BOUND * depth.block * depth.tiles))
    if k.chance(25):
        bias, line = k.buffer(total, 0, columns.length - 1).name, f"{column_start} + {columns.line}"
        loaded = f"tl.load({bias} + {line}, mask={line} < {columns.size}, other=0)"
        c = Tile(f"tl.maximum({c} + {loaded}[None, :], 0)", shape, total, c.bound + DATA_BOUND)
    if k.leans("overlap", 5) and columns.tiles == 1 and a.is_private:
        _overwrite(k, c, a, columns)
    else:
        write(k, c, rows, row_start, columns, column_start)
    if (k.chance(20) and k.fits(shape) or sums) and is_small(k):
        k.tiles += [c] * k.fits(shape)
        k.unused.discard(c)
        statements.body(k, 2)


def _any_axes(k, dtype, tall):
    rows = axis_of(k, k.height(block_size(k, 64, 64, 64, 128, 128, 16, 32)), k.pick(1, 1, 2, 3) + 280 * tall)
    columns = axis_of(k, block_size(k, 64, 64, 32, 128, 128, 16, 256 if rows.block <= 128 else 64), k.pick(1, 1, 2))
    blocks = (32, 32, 64, 64, 128 if dtype != "float32" else 32, 32 if "8" in dtype else 16)
    trips = 1 if k.leans("overlap", 0) else k.pick(2, 2, 3, 4, 5, 6, 1, 0)
    return rows, columns, axis_of(k, block_size(k, *blocks), trips, from_memory=15)


def _large_axes(k):
    """As a tuned product has them: aligned tiles that take a whole multiprocessor, or two."""
    k.focus = k.pick(None, "sectors")
    height, width = k.pick((128, 128), (128, 256), (256, 128), (256, 64))
    rows, columns = axis_of(k, k.height(height), k.pick(1, 2, 3), 0), axis_of(k, width, k.pick(1, 1, 2), 0)
    return rows, columns, axis_of(k, k.pick(64, 64, 32), k.pick(2, 3, 5), 0)


def matmul(k, tall=False, large=False):
    """If `tall`, it has more programs than a GPU runs at once, which only a real one has the speed to check."""
    k.keep_regular(100 if large else 20)
    dtype = k.pick("float16", "float16", "bfloat16", "float8e4nv") if large else dot_dtype(k)
    rows, columns, depth = _large_axes(k) if large else _any_axes(k, dtype, tall)
    depth_fastest = True if large and k.chance(70) else None
    if "float8" in dtype and depth.length > 256:  # the hardware sums fp8 products in fewer bits than fp32 has
        depth = Axis(depth.block, 256, "256")
    limit_work(k, rows.block * columns.block)
    k.sizes, count = (rows.block, columns.block, 16), rows.tiles * columns.tiles
    grid = k.pick("flat", "flat", "square", "flat" if tall else "persistent")
    k.start({"flat": (count,), "square": (rows.tiles, columns.tiles), "persistent": (k.pick(1, 2),)}[grid])

    def tile(number):
        across = f"tl.cdiv({columns.size}, {columns.block})"
        row, column = (
            ("tl.program_id(0)", "tl.program_id(1)")
            if grid == "square"
            else (f"{number} // {across}", f"{number} % {across}")
        )
        if k.leans("order", 5) and k.chance(60):  # as when tiles come from a table: nothing is known of their signs
            row, column = (f"({place} + {k.number(0, 100)})" for place in (row, column))
        row, column = k.assign("m", f"{row} * {rows.block}"), k.assign("m", f"{column} * {columns.block}")
        _matmul_tile(k, dtype, rows, row, columns, column, depth, depth_fastest)

    if grid != "persistent":
        return tile("pid")
    with k.block(f"for tile in range(pid, {k.number(count)}, tl.num_programs(0)):", count):
        tile("tile")


def attention(k):
    """Two chained products with a running maximum. A sign stands in for the exponential that rescales."""
    k.keep_regular(40)
    dtype = k.pick("float16", "float16", "float16", "bfloat16", "bfloat16", "float32")
    queries = axis_of(k, k.height(block_size(k, 64, 64, 128, 128, 16, 32)), k.pick(1, 2, 3))
    keys = axis_of(k, block_size(k, 64, 64, 32, 128, 16), k.pick(2, 3, 4, 5, 1, 0), from_memory=20)
    head = axis_of(k, block_size(k, 64, 64, 32, 128 if dtype != "float32" else 32, 16), 1, from_memory=0)
    limit_work(k, queries.block * (keys.block + head.block))
    k.sizes = (queries.block, head.block, 16)
    k.start((queries.tiles,))
    first = k.assign("m", f"pid * {queries.block}")
    q = Matrix(k, dtype, queries, first, head, walked_first=False).load("0")
    if k.chance(35):  # as when queries are scaled first, which leaves them in registers
        q = Tile(k.assign("v", f"-{q}"), q.shape, dtype, DATA_BOUND)
    cache = "int8" if k.chance(20) else dtype
    key_matrix, value_matrix = Matrix(k, cache, head, "0", keys, False), Matrix(k, cache, head, "0", keys, True)
    shape, rescaled, causal, backward = (queries.block, head.block), k.chance(70), k.chance(50), k.chance(20)
    k.say(f"acc = tl.zeros({shape}, tl.float32)")
    k.say(f"top, total = tl.full({shape[:1]}, -9999, tl.float32), tl.zeros({shape[:1]}, tl.float32)")
    end = f"tl.minimum({keys.size}, {first} + {queries.block})" if causal else None
    with _tiles_along(k, keys, [key_matrix, value_matrix], end) as at:
        key_tile = cast(key_matrix.load(at), dtype)
        scores = k.assign("v", product(k, q, key_tile))
        treat_the_first_apart(k, Tile("acc", shape, "float32", 2**21))
        values = k.chance(50) and value_matrix.load(at)
        if k.chance(15):
            values = Tile(f"tl.trans({key_tile})", key_tile.shape[::-1], dtype, key_tile.bound)
        if causal:
            seen = f"{first} + {queries.line}[:, None] >= {at} + {keys.line}[None, :]"
            only_on_the_diagonal = f"if {at} + {keys.block} > {first}: " * k.chance(25)
            k.say(f"{only_on_the_diagonal}{scores} = tl.where({seen}, {scores}, -9)")
        if k.leans("masks", 10):
            kept = _scrambled_mask(k, (queries.block, keys.block), (queries.position(first), keys.position(at)), keys)
            k.say(k.pick(f"{scores} = tl.where({kept}, {scores}, -9)", f"{scores} += tl.where({kept}, 0.0, -9.0)"))
        if rescaled:
            k.say(f"new_top = tl.maximum(top, tl.max({scores}, 1))")
            k.say(f"{scores}, sign, top = {scores} - new_top[:, None], tl.where(new_top > top, -1.0, 1.0), new_top")
        weights = k.assign("v", tamed(Tile(scores, (), "float32", LIMITS["float32"]), 4))
        if rescaled:
            k.say(f"total, acc = total * sign + tl.sum({weights}, 1), acc * sign[:, None]")
        weights = Tile(f"{weights}.to(tl.{dtype})", (), dtype, 4)
        values = cast(values or value_matrix.load(at), dtype)
        if k.chance(25):
            signs = k.pick(f"({at} // {keys.block} % 2 * 2 - 1)", f"({head.line} % 2 * 2 - 1)[None, :]")
            k.say(f"acc += {product(k, weights, values)} * {signs}")
        else:
            k.say(f"acc = {product(k, weights, values, 'acc')}")
        if backward:
            turned = Tile(f"tl.trans({weights})", (), dtype, 4)
            accesses.store(k, Tile(product(k, turned, q), (keys.block, head.block), "float32", 12 * 128))
    bound = 16 * keys.block * max(keys.tiles, 1)
    write(k, Tile("(acc + total[:, None])", shape, "float32", bound), queries, first, head, "0")
    accesses.store(k, Tile("top", shape[:1], "float32", 9999))
