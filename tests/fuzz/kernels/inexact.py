"""Kernels whose sums round: running totals, softmax, attention and products. See also references.py."""

from math import inf, nan

from . import references


def _length(k, block, tiles):
    """The length of a walked axis. It is an argument, so that no mask on it is known while compiling."""
    length = block * tiles - k.pick(0, 0, 16, 1, block // 2) % block
    return length, k.argument(length)


def _matrix(k, dtype, rows, columns, **contents):
    return k.buffer(dtype, 0, rows * columns - 1, aligned=not k.chance(15), **contents).name


def running_total(k):
    """Sums over the trips of a loop: plain, scaled by a gate in each trip, or under a running maximum."""
    kind, exp = k.pick("gated", "gated", "softmax", "softmax", "plain"), k.pick("exp", "exp2")
    rows, block, trips = k.pick(1, 1, 4, 16), k.pick(64, 256, 32, 128, 8), k.pick(2, 3, 4, 1)
    k.start((k.pick(1, 2, 4),))
    count, (length, size) = rows * k.grid[0], _length(k, block, trips)
    scale = k.pick(1.0, 1.0, 30.0, 1e10, 1e30, 1e-30, 3e38 if kind == "softmax" else 1.0)
    values = (k.pick(-scale, 0.0), scale)
    x = _matrix(k, "float32", count, length, values=values, data=k.pick("real", "real", "real with holes"))
    listed = k.pick((0.0, -1.0, 0.5), (0.0, 200.0, -1.0), (0.0, -200.0, 60.0), (0.0, 0.0, 1.0, inf, -inf, nan))
    gates = kind == "gated" and _matrix(k, "float32", count, trips, values=listed, data="listed")
    first, top = k.pick(0.0, 5.0), k.pick(-inf, -1e30)
    shape, across, down = ((rows,), "[:, None]", "[None, :]") if rows > 1 else ((), "", "")
    k.say(f"row = pid * {rows} + tl.arange(0, {rows})" if shape else "row = pid")
    k.say(f'total, top = tl.full({shape}, {first}, tl.float32), tl.full({shape}, float("{top}"), tl.float32)')
    with k.block(f"for j in range(tl.cdiv({size}, {block})):"):
        k.say(f"column = (j * {block} + tl.arange(0, {block})){down}")
        other = '-float("inf")' if kind == "softmax" else "0.0"
        k.say(f"x = tl.load({x} + row{across} * {size} + column, mask=column < {size}, other={other})")
        if kind == "softmax":
            k.say(f"new_top = tl.maximum(top, tl.max(x, {len(shape)}))")
            k.say(f"total = total * tl.{exp}(top - new_top) + tl.sum(tl.{exp}(x - new_top{across}), {len(shape)})")
            k.say("top = new_top")
        else:
            gate = f" * tl.{exp}(tl.load({gates} + row * {trips} + j))" if gates else ""
            k.say(f"total = total{gate} + tl.sum(x, {len(shape)})")
    out = _matrix(k, "float32", count, 1, written=True)
    k.say(f"tl.store({out} + row, total)")
    if kind == "softmax":
        k.references[out] = references.OnlineSoftmax(x, (count, length), block, exp, first, top)
    else:
        k.references[out] = references.GatedSum(x, (count, length), block, exp, first, gates)


def softmax_attention(k):
    dtype, exp = k.pick("float16", "float16", "bfloat16"), k.pick("exp2", "exp2", "exp")
    rows, block, head = k.pick(64, 64, 128, 16), k.pick(64, 64, 32), k.pick(32, 64, 16)
    k.start((k.pick(1, 1, 2),))
    count, (length, size) = rows * k.grid[0], _length(k, block, k.pick(2, 3, 1))
    masking, causal = k.pick("chosen", "chosen", "added", None if length % block == 0 else "chosen"), k.chance(35)
    # With no mask between them, Triton fuses the scaling and the subtraction, and huge scores give NaN.
    huge = (3.0003e8, 1.7e10, 3.0003e4, 7.7e6, -3.3e9, 1.1e20) if masking or not k.portable else ()
    scale = k.pick(0.125, 1.3, -0.3, 1e-30, 0.0, *huge)
    contents = {"values": (-2, 2), "data": k.pick("whole", "real")}
    q, keys = _matrix(k, dtype, count, head, **contents), _matrix(k, dtype, length, head, **contents)
    values = _matrix(k, dtype, length, head, values=(-2, 2), data="real")
    factor, top = k.argument(scale) if k.chance(70) else scale, k.pick('-float("inf")', "-1e30")
    k.say(f"row, d = pid * {rows} + tl.arange(0, {rows}), tl.arange(0, {head})")
    k.say(f"q = tl.load({q} + row[:, None] * {head} + d[None, :])")
    k.say(f"top, total = tl.full(({rows},), {top}, tl.float32), tl.zeros(({rows},), tl.float32)")
    k.say(f"acc = tl.zeros(({rows}, {head}), tl.float32)")
    with k.block(f"for j in range(0, {size}, {block}):"):
        k.say(f"column = j + tl.arange(0, {block})")
        tile = f"column[:, None] * {head} + d[None, :], mask=column[:, None] < {size}, other=0.0"
        k.say(f"x = tl.dot(q, tl.trans(tl.load({keys} + {tile}))) * {factor}")
        seen = f"(column[None, :] < {size})" + " & (column[None, :] <= row[:, None])" * causal
        if masking == "added":
            k.say(f'x += tl.where({seen}, 0.0, -float("inf"))')
        elif masking or causal:
            k.say(f'x = tl.where({seen}, x, -float("inf"))')
        k.say("new_top = tl.maximum(top, tl.max(x, 1))")
        k.say(f"p, decay = tl.{exp}(x - new_top[:, None]), tl.{exp}(top - new_top)")
        k.say("total, top = total * decay + tl.sum(p, 1), new_top")
        k.say(f"acc = acc * decay[:, None] + tl.dot(p.to(tl.{dtype}), tl.load({values} + {tile}))")
    out = _matrix(k, "float32", count, head, written=True)
    k.say(f"tl.store({out} + row[:, None] * {head} + d[None, :], acc / total[:, None])")
    k.references[out] = references.Attention(q, keys, values, (count, length, head), scale, exp, causal, dtype)


def long_product(k):
    """Terms of one sign, mostly, so that an accumulator which drops bits drifts."""
    dtype = k.pick("float8e4nv", "float8e4nv", "float8e4nv", "float8e5", "float16", "bfloat16")
    rows, columns, block = k.pick(64, 64, 128, 16), k.pick(16, 32, 64), k.pick(128, 64, 128, 32)
    k.start((1,))
    depth, size = _length(k, block, k.pick(32, 16, 48))
    scale = k.pick(1.0, 1.0, *{"bfloat16": (1e15, 1e-15), "float16": (3e4, 1e-3)}.get(dtype, (400.0,)))
    contents = {"values": (k.pick(0.0, 0.0, 0.0, -scale), scale), "data": k.pick(*["real"] * 3, "real with holes")}
    a, b = _matrix(k, dtype, rows, depth, **contents), _matrix(k, dtype, columns, depth, **contents)
    is_added, imprecise = not k.chance(45), k.pick(None, None, 32, block, 0) if "8" in dtype else None
    k.say(f"i, j, d = tl.arange(0, {rows})[:, None], tl.arange(0, {columns})[None, :], tl.arange(0, {block})")
    k.say(f"acc = tl.zeros(({rows}, {columns}), tl.float32)")
    with k.block(f"for at in range(0, {size}, {block}):"):
        k.say(f"a = tl.load({a} + i * {size} + (at + d)[None, :], mask=(at + d)[None, :] < {size}, other=0.0)")
        k.say(f"b = tl.load({b} + j * {size} + (at + d)[:, None], mask=(at + d)[:, None] < {size}, other=0.0)")
        limit = "" if imprecise is None else f", max_num_imprecise_acc={imprecise}"
        k.say(f"acc += tl.dot(a, b{limit})" if is_added else f"acc = tl.dot(a, b, acc{limit})")
    out = _matrix(k, "float32", rows, columns, written=True)
    k.say(f"tl.store({out} + i * {columns} + j, acc)")
    run = (block if is_added else depth) if imprecise is None else max(imprecise, 32)
    k.references[out] = references.Product(a, b, (rows, columns, depth), run if "8" in dtype else 0)


def split_product(k):
    """fp32 operands at each `input_precision`. The sum is short, so that its rounding hides no lost piece."""
    precision = k.pick("tf32x3", "tf32x3", "tf32x3", "bf16x3", "bf16x6", "tf32", "ieee")
    rows, columns, block = k.pick(64, 16, 32), k.pick(16, 32), k.pick(16, 32)
    k.start((1,))
    depth, size = _length(k, block, k.pick(2, 1, 3))
    scales = k.pick((1.0, 1.0), (1.0, 1.0), (1e15, 1e15), (1e-12, 1e-12), (3.4028e38, 1e-5), (1e-20, 3.4028e38))
    a, b = (
        _matrix(k, "float32", count, depth, values=(k.pick(-1, 0, 0.999) * scale, scale), data=data)
        for count, scale, data in zip((rows, columns), scales, ("real with holes", k.pick("real", "real with holes")))
    )
    k.say(f"i, j, d = tl.arange(0, {rows})[:, None], tl.arange(0, {columns})[None, :], tl.arange(0, {block})")
    k.say(f"acc = tl.zeros(({rows}, {columns}), tl.float32)")
    with k.block(f"for at in range(0, {size}, {block}):"):
        k.say(f"a = tl.load({a} + i * {size} + (at + d)[None, :], mask=(at + d)[None, :] < {size}, other=0.0)")
        k.say(f"b = tl.load({b} + j * {size} + (at + d)[:, None], mask=(at + d)[:, None] < {size}, other=0.0)")
        k.say(k.pick("acc += tl.dot(a, b, {})", "acc = tl.dot(a, b, acc, {})").format(f'input_precision="{precision}"'))
    out = _matrix(k, "float32", rows, columns, written=True)
    k.say(f"tl.store({out} + i * {columns} + j, acc)")
    k.references[out] = references.Product(a, b, (rows, columns, depth), 0, precision)


# The sizes of the two scales. Most pairs overflow or underflow in one order of multiplying and not in another.
_SCALES = (
    *[(1.0, 1.0), (1e-3, 1e-2)] * 5,
    *((1e37, 1e-30), (1e-30, 1e37), (1e-42, 1e30), (1e30, 1e-42), (1e20, 1e20), (1e18, 1e18), (1e-22, 1e-22)),
    *((1e-24, 1e-23), (0.0, 1e37), (1e37, 0.0)),
)
# Each spelling, and the factor that it multiplies last.
_RESCALINGS = (
    *[("acc += part * r * c", "c")] * 4,
    *(("acc += part * c * r", "r"), ("acc += part * (r * c)", "part"), ("acc = r * part * c + acc", "c")),
    *(("acc = acc + c * (r * part)", "c"), ("acc -= part * r * c", "c"), ("acc = tl.fma(part * r, c, acc)", "c")),
)


def rescaled_product(k):
    """Each block of a product has a scale for its row, and one for its column or its whole tile. The dots are exact."""
    k.keep_regular(70)
    dtype, stored = k.pick("float8e4nv", "float8e4nv", "int8", "float16"), k.pick(*["float32"] * 5, "bfloat16")
    height, width, block = k.pick(64, 64, 128, 32, 16), k.pick(64, 32, 128), k.pick(64, 128, 32)
    if k.chance(8):  # the sum and a dot's result do not both fit the registers
        height, width, k.options["num_warps"] = 256, 128, 8
    k.options.update({"num_stages": 5} if k.chance(40) and height < 256 else {})
    k.start((k.pick(1, 1, 2) if height < 256 else 1,))
    rows, trips = height * k.grid[0] - k.pick(0, 0, 0, 3), k.pick(3, 2, 4, 1, *[5, 7, 9] * (height <= 64))
    depth, size = _length(k, block, trips) if k.chance(20) else (block * trips, k.argument(block * trips))
    a, b = (_matrix(k, dtype, count, depth, values=(-3, 3), data="whole") for count in (rows, width))
    spread = k.pick("columns", "scalar", "scalar", "grouped", "grouped")
    group = {"columns": 1, "scalar": width, "grouped": k.pick(128, 128, width, 16)}[spread]
    r, c = (
        _matrix(k, stored, count, trips, values=(k.pick(0.25, 0.25, -1) * scale, scale), data="real" + outliers)
        for count, scale in zip((rows, -(-width // group)), k.pick(*_SCALES))
        for outliers in [" with outliers" * k.chance(30)]
    )
    (line, last), edge = k.pick(*_RESCALINGS), k.pick("masked", "wrapped") if rows % height else None
    count = k.argument(rows)
    k.say(f"row, j, d = pid * {height} + tl.arange(0, {height}), tl.arange(0, {width}), tl.arange(0, {block})")
    k.say(f"i = row % {count}" if edge == "wrapped" else "i = row")
    k.say(f"acc = tl.zeros(({height}, {width}), tl.float32)")
    with k.block(f"for t in range(tl.cdiv({size}, {block})):"):
        k.say(f"at = t * {block} + d")
        live, inside = (
            [f"(i[:, None] < {count})"] * (edge == "masked"),
            [f"(at[None, :] < {size})"] * bool(depth % block),
        )
        masked = f", mask={' & '.join(live + inside)}, other=0.0" * bool(live + inside)
        k.say(f"a = tl.load({a} + i[:, None] * {size} + at[None, :]{masked})")
        masked = f", mask=at[:, None] < {size}, other=0.0" * bool(inside)
        k.say(f"b = tl.load({b} + j[None, :] * {size} + at[:, None]{masked})")
        masked = f", mask=i < {count}, other=0.0" * bool(live)
        k.say(f"r = tl.load({r} + i * {k.number(trips, 0)} + t{masked}).to(tl.float32)[:, None]")
        shared = f"tl.load({c} + j // {k.number(group, 0)} * {trips} + t)[None, :]"
        k.say(f"c = {f'tl.load({c} + t)' if spread == 'scalar' else shared}.to(tl.float32)")
        k.say("part = tl.dot(a, b)" + ".to(tl.float32)" * k.chance(50))
        k.say(line)
    out = _matrix(k, "float32", rows, width, written=True)
    k.say(f"tl.store({out} + row[:, None] * {width} + j[None, :], acc, mask=row[:, None] < {count})")
    sizes, sign = (rows, width, depth), -1 if "-=" in line else 1
    k.references[out] = references.RescaledProduct(a, b, r, c, sizes, block, group, last, sign)
