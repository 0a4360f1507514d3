"""Integers that wrap, narrow and hash, for masks, stored values and indices. Nothing bounds them but their type."""

from .kernel import LIMITS, Index, Tile, along

_TYPES = ("int32", "int32", "int64", "int64", "uint32", "uint32", "int16", "int8", "uint8", "uint16")
_MULTIPLIERS = (0x9E3779B97F4A7C15, 0x85EBCA6BC2B2AE35, 0x61C8864680B583EB, 0x27D4EB2F165667C5)
# The sources and the steps of a line: those that would make a straight line but for wrapping, those that would make
# no negative number but for wrapping and narrowing, and all.
_THEMES = {
    "straight": ("counted counted distributed", "add add multiply multiply multiply subtract shift widen"),
    "signs": ("counted loaded loaded", "field field field add multiply square shift abs clamp cast"),
    "any": (
        "counted counted loaded distributed shuffled",
        "add multiply multiply cast cast cast field subtract square shift mix mix abs divide clamp",
    ),
}


def _bits(dtype):
    return int(dtype.split("int")[1])


def range_of(dtype):
    return 0 if dtype[0] == "u" else -LIMITS[dtype], LIMITS[dtype] - 1


def wrapped(value, dtype):
    low, _ = range_of(dtype)
    return (value - low) % 2 ** _bits(dtype) + low


def _scalar(k, value, dtype):
    """A literal, an argument or a loaded scalar that leaves a tile of `dtype` its type."""
    text = k.number(wrapped(value, dtype))
    is_literal = text.strip("(-)").isdigit()
    return text if is_literal or dtype == "int32" else f"tl.cast({text}, tl.{dtype})"


def typed(k, value, dtype):
    """A scalar of just this type."""
    return f"tl.cast({k.number(wrapped(value, dtype))}, tl.{dtype})"


def _multiplier(k, dtype, size):
    """One that scatters, or one with which a few tiles' worth of indices reach the end of the type."""
    scattering = k.pick(*_MULTIPLIERS) >> 64 - _bits(dtype) | 1
    reaching = max(LIMITS[dtype] // size // k.pick(2, 4, 1, 8), 2)
    return k.pick(scattering, scattering, reaching, reaching, -reaching, 3)


def shuffled(k, size):
    """Each of 0 to `size - 1` once, in an order that only changes of shape make."""
    line, rows = f"tl.arange(0, {size})", k.pick(*[n for n in range(2, size) if size % n == 0] or [1])
    folded = f"tl.reshape({line}, ({rows}, {size // rows}))"
    turned = k.pick(f"tl.trans({folded})", f"tl.trans({folded})", f"tl.flip({folded}, 0)" if rows > 1 else folded)
    return f"tl.reshape({turned}, ({size},))"


def looked_up(k, size):
    """Each of 0 to `size - 1` once, by operations for which threads must exchange what they hold."""
    line, copies = f"tl.arange(0, {size})", k.pick(16, 32, 8, 1)
    places = f"{size - 1} - {line} + {line} % {copies} * {size}"
    gathered = f"tl.gather(tl.arange(0, {size * copies}) % {size}, {places}, 0)"
    return k.pick(gathered, gathered, gathered, f"(tl.cumsum({line} * 0 + 1, 0) - 1)")


def _source(k, size, start, kind):
    """A text and its type: positions from `start`, in some spelling, or what memory holds there."""
    line = f"tl.arange(0, {size})"
    if kind == "loaded":
        dtype = k.pick(*["int64"] * 6, *_TYPES)
        keys = k.buffer(dtype, start.low, start.high + size - 1, values=range_of(dtype), data="edges")
        return f"tl.load({keys.name} + ({start} + {line}))", dtype
    if kind == "distributed":  # the two parts wrap by themselves, each in its own type
        dtype, value = k.pick("int64", "int64", "int32"), _multiplier(k, "int32", size)
        factor = _scalar(k, value, "int32") if k.chance(40) else f"({wrapped(value, 'int32')})"
        return f"tl.cast({start}, tl.{dtype}) * {factor} + {line} * {factor}", dtype
    return f"{start} + {shuffled(k, size) if kind == 'shuffled' else line}", "int32"


def _step(k, x, dtype, size, kind):
    bits, (low, high) = _bits(dtype), range_of(dtype)
    if kind in ("add", "subtract"):
        near = k.pick(high, high, high // 2, low + 2 * size) - k.pick(k.between(0, 2 * size), size - 1, 15, 31)
        return (f"{x} + {_scalar(k, near, dtype)}" if kind == "add" else f"{_scalar(k, near, dtype)} - {x}"), dtype
    if kind == "multiply":
        return f"{x} * {_scalar(k, _multiplier(k, dtype, size), dtype)}", dtype
    if kind == "field" and bits > 8:
        width = k.pick(bits // 2, bits // 2, bits // 2, 8)
        moved, to = k.pick(x, x, f"({x} >> {bits - width})"), k.pick("int", "int", "int", "uint") + str(width)
        return f"({moved} & {2**width - 1}).to(tl.{to})", to
    if kind in ("cast", "field", "widen"):
        to = "int64" if kind == "widen" else k.pick(*_TYPES)
        return f"{x}.to(tl.{to})", to
    if kind == "divide":
        return f"{x} {k.pick('//', '%')} {_scalar(k, k.pick(16, 3, 7, 64, high), dtype)}", dtype
    if kind == "clamp":
        limit = _scalar(k, k.pick(0, size // 2, high // 2), dtype)
        return f"tl.{k.pick('maximum', 'minimum')}({x}, {limit}).to(tl.{dtype})", dtype
    by = k.between(1, bits - 1)
    texts = {"square": f"{x} * {x}", "shift": f"{x} << {by}", "mix": f"{x} ^ ({x} >> {by})", "abs": f"tl.abs({x})"}
    return texts[kind], dtype


def scrambled(k, size, start=None, theme=None):
    """A line of any integers, which differs with the scalar `start`."""
    with k.choices.scope():
        sources, steps = _THEMES[theme or k.pick(*_THEMES)]
        by = k.pick(*k.indices[::-1])
        start = start or Index(f"{by} * {size}", by.low * size, by.high * size)
        with k.choices.scope():
            text, dtype = _source(k, size, start, k.pick(*sources.split()))
        for percent in (85, 35, 15, 10):
            with k.choices.scope():
                if k.chance(percent):
                    text, dtype = _step(k, k.assign("h", text), dtype, size, k.pick(*steps.split()))
        return Tile(k.assign("h", text), (size,), dtype, LIMITS[dtype])


def predicate(k, size, start=None):
    """A line of bools: scrambled integers against a threshold."""
    with k.choices.scope():
        theme = k.pick(*_THEMES)
        x = scrambled(k, size, start, theme)
        low, high = range_of(x.dtype)
        if k.chance(80 if theme == "signs" else 15):
            return k.assign("m", f"{x} >= {k.pick(0, 0, 0, 0, 1) if low else 3}")
        threshold = k.pick(0, high // 2, high // 2, size // 2, low // 2, high - size // 4, high, low + size // 2)
        return k.assign("m", f"{x} {k.pick('<', '<', '<', '<=', '>=', '>', '!=')} {_scalar(k, threshold, x.dtype)}")


def mask(k, shape, starts=None):
    """A mask that broadcasts to `shape`. `starts` has the position of the tile along each axis."""
    with k.choices.scope():
        rank, starts = len(shape), starts or [None] * len(shape)
        axis = k.pick(rank - 1, *range(rank))
        if rank > 1 and k.chance(20):
            rows, columns = (along(scrambled(k, shape[n], starts[n]).text, n, rank) for n in (rank - 2, rank - 1))
            return k.assign("m", k.pick(f"{rows} >= {columns}", f"{columns} < {rows}", f"{rows} + {columns} >= 1"))
        return along(predicate(k, shape[axis], starts[axis]), axis, rank)


def permutation(k, size):
    """A line of indices that all differ."""
    line, is_power = f"tl.arange(0, {size})", size & size - 1 == 0
    kind = k.pick("shuffled", *["multiplied", "flipped"] * is_power, *["narrowed"] * 2 * (size <= 256))
    if kind == "multiplied":
        seed, odd = k.number(2**31 - k.between(1, size + 16)), _scalar(k, k.pick(1, *_MULTIPLIERS), "int32")
        return Index(f"(({seed} + {line}) * {odd} & {size - 1})", 0, size - 1)
    if kind == "flipped":
        return Index(f"({line} ^ {k.number(k.pick(1, size // 2, size - 1) % size)})", 0, size - 1)
    if kind == "narrowed":
        dtype = k.pick("int8", "uint8")
        first = k.number(LIMITS[dtype] - k.pick(size // 2, 16, 1, size))
        return Index(f"({first} + {line}).to(tl.{dtype})", *range_of(dtype), narrow=True)
    return Index(shuffled(k, size), 0, size - 1)


def in_range(k, size):
    """A line of scrambled integers, brought back to where they can be indices."""
    x, count = scrambled(k, size), k.pick(16, 64, 32, 4)
    kind, narrow = k.pick("&", "%", "%", "clamp", "byte"), x.dtype not in ("int32", "int64")
    if kind == "byte":
        dtype = k.pick("int8", "uint8")
        return Index(f"{x}.to(tl.{dtype})", *range_of(dtype), narrow=True)
    if kind == "&":
        return Index(f"({x} & {count - 1})", 0, count - 1, narrow)
    if kind == "%":
        count += k.pick(0, 0, 3)
        return Index(f"({x} % {_scalar(k, count, x.dtype)})", 0 if x.dtype[0] == "u" else 1 - count, count - 1, narrow)
    return Index(f"tl.minimum(tl.maximum({x}, 0), {count})", 0, count, narrow)


def narrowed_far(k, size):
    """An int32 line that wraps as it is narrowed, which is no overflow. Only a mask makes indices of it."""
    dtype = k.pick("int64", "int64", "uint32")
    step, first = k.pick((2**30, 0), (2**30, 0), (2**28, 2), (2**30 + 1, 0), (1, 2**32 - size // 2))
    line = f"tl.arange(0, {size}).to(tl.{dtype}) * {step} + tl.cast({k.number(first)}, tl.{dtype})"
    return Index(f"({line}).to(tl.int32)", *range_of("int32"))


def far_stride(k):
    """For an axis on which only index 0 is live."""
    return k.pick(2**41, 2**41, 2**31, 2**30, 2**31 - 16, 2**32 + 16, 2**39, -(2**41))


def moved_back(k, base, offsets, high):
    """`base + offsets` by way of a pointer that is far away. No offset up to `high` overflows."""
    dtype = k.pick("int64", "int64", "int32", "uint32")
    middle = k.pick(2**31, 2**31, *[2**32, 2**41, -(2**31)] * (dtype == "int64")) - max(high, 0) // 32 * 16
    distance = k.number((2**31 - 1 - max(high, 0)) // 16 * 16 if dtype == "int32" else middle)
    offsets = f"({offsets})" if dtype == "int32" else f"tl.cast({offsets}, tl.{dtype})"
    return f"({base} - tl.cast({distance}, tl.int64)) + (tl.cast({distance}, tl.{dtype}) + {offsets})"
