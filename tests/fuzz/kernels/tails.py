"""Loops along an aligned row whose masks and conditions hold at first and fail later, or only seem to."""

from .accesses import order_lanes
from .integers import typed


def _header(k, block, end):
    """The kernel has `start` in its body. Also gives the lines that begin and end that."""
    form, first = k.pick("positions", "positions", "positions", "tiles", "carried", "while"), k.pick(0, 0, 0, 16, block)
    step = k.pick(*[block] * 6, block // 2, 2 * block)
    if form == "positions":
        settings = f", num_stages={k.between(1, 3)}" * k.chance(25) + ", loop_unroll_factor=2" * k.chance(10)
        return f"for start in tl.range({first}, {end}, {step}{settings}):", [], []
    if form == "tiles":
        return f"for j in range(tl.cdiv({end}, {block})):", [f"start = j * {block}"], []
    k.say(f"start = {first}")
    header = f"while start < {end}:" if form == "while" else f"for _ in range(tl.cdiv({end}, {block})):"
    return header, [], [f"start += {step}"]


def _test(k, place, block, length, size):
    """Of a position. Either side may move, and may wrap at the start of the row or part of the way along it."""
    with k.choices.scope():
        limit = k.pick(size, size, k.number(k.between(0, length)), f"pid * {block} + 3", f"{size} - start")
        far = typed(k, k.pick(2**31 - length // 2, 2**31 - 1 - length, 2**31 + 3, 2**31 + length // 2), "int32")
        forms = ["{x} < {n}"] * 3 + ["{x} <= {n}", "{n} - {x} > 0", "{x} + 1 < {n}", "2 * {x} < {n}", "{x} >= {n}"]
        forms += ["{x} + {far} < {far} + {n}", "{x} + {far} < 2147483640", "{far} - {x} > 0", "{x} - {n} < {far}"]
        return f"({k.pick(*forms).format(x=place, n=f'({limit})', far=far)})"


def tails(k):
    k.start((k.pick(2, 1, 3),))
    block, dtype = k.pick(128, 256, 512, 1024, 64), k.pick("float32", "float16", "bfloat16", "int32", "int8")
    length = block * k.pick(5, 3, 6, 9, 2, 1) - k.pick(1, 3, 7, 0, 16, block - 1, k.between(0, block - 1))
    pitch, size = -(-length // 16) * 16, k.number(length)
    last = (k.grid[0] - 1) * pitch + length - 1
    x, y = k.buffer(dtype, 0, last, aligned=True).name, k.buffer(dtype, 0, last, aligned=True, written=True).name
    k.say(f"row, i, total = pid * {k.number(pitch, 0)}, tl.arange(0, {block}), tl.zeros(({block},), tl.float32)")
    header, before, after = _header(k, block, k.pick(*[size] * 6, f"{size} + {block}", f"{size} - 16"))
    with k.block(header):
        for line in (*before, "column = start + i"):
            k.say(line)
        inside = k.pick(
            *[f"column < {size}"] * 4, f"i < {size} - start", f"column + 1 < {size}", f"column <= {size} - 1"
        )
        k.say(f"x = tl.load({x} + row + column, mask={inside}, other={k.pick(0, 1)}).to(tl.float32)")
        for percent in (70, 30):
            if k.chance(percent):
                k.say(f"x = tl.where({_test(k, 'column', block, length, size)}, x, {k.pick('2.0', '-x')})")
        k.say(k.pick("total += x", "total = x - total", "total = tl.maximum(total, x)"))
        if k.chance(30):
            with k.block(f"if {_test(k, 'start', block, length, size)}:"):
                k.say(k.pick("total += 1", f"total += tl.load({x} + row).to(tl.float32)"))
        if k.chance(50):
            order_lanes(k)
            k.say(f"tl.store({y} + row + column, x.to(tl.{dtype}), mask={inside})")
        for line in after:
            k.say(line)
    k.say(f"tl.store({k.buffer('float32', 0, k.grid[0] * block - 1, written=True).name} + pid * {block} + i, total)")
