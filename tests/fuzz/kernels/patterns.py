"""Idioms of generated elementwise code that the compiler rewrites, each with the near misses that it must leave."""


def _period(k, size):
    """A polynomial of a table whose index wraps round, as a rotary embedding's angles do."""
    period, wrap = k.pick(32, 16, 64, 8, 4, 24), k.pick("i", "i", "(i % 128)", "(i % 96)", "(i & 63)")
    row = k.pick("0", "pid", f"(i // {size} % 3)", f"(i // {size // 2} % 3)")
    place = f"({wrap} & {period - 1})" if period != 24 and k.chance(30) else f"{wrap} % {period}"
    table = k.buffer(k.pick("float32", "float16", "int32"), -period, 3 * period).name
    mask = k.pick("", "", f", i % {2 * period} < {period}, other=1", f", i < {k.number(size + 16, 0)}, other=1")
    x = total = k.assign("v", f"tl.load({table} + {row} * {period} + {place}{mask}).to(tl.float32)")
    for _ in range(k.pick(6, 9, 2)):
        total = k.assign("v", f"tl.minimum(tl.abs({total} * {x} + {k.between(1, 3)}), 40.0)")
    return total


def _fields(k, size):
    pitch, dtype = k.pick(2, 4, 8, 4, 3, 16), k.pick("float32", "float16", "int8", "int64", "bfloat16")
    records = k.buffer(dtype, -32 * pitch, (k.grid[0] * size + 32) * pitch, written=True).name
    count, limit, total = k.pick(2, 2, 4, 3, 8), k.number(k.grid[0] * size - k.pick(0, 5, 40), 0), "0"
    first = k.pick(0, 0, 0, 2, 1) if count + 2 <= pitch else 0
    for field in k.choices.order(min(count, pitch)):
        at = f"{records} + {pitch} * i + {first + field}"
        loaded = f"tl.load({at}, i < {limit}{' - 1' * k.chance(7)}, other={int(k.chance(7))}).to(tl.float32)"
        total = k.assign("v", f"{total} * 2 + {loaded}")
        if k.chance(8):
            k.say(f"tl.store({records} + {pitch} * i + {k.between(0, pitch - 1)}, 2)")
    return total


def _exchanges(k, size):
    dtype = k.pick("int32", "int16", "int64", "uint8")
    x = k.assign("v", f"tl.load({k.buffer(dtype, -32, k.grid[0] * size + 32).name} + i)")
    for _ in range(k.pick(1, 3, 6)):
        distance = k.pick(1, 2, 8, 32, size // 2)
        shape = (size // (2 * distance), 2, distance)
        side, sides = k.assign("s", f"tl.arange(0, 2)[None, :, None].to(tl.{dtype})"), []
        for factor in (f"(1 - {side})", k.pick(side, side, side, f"({side} + 1)")):
            picked = f"tl.sum(tl.reshape({x}, {shape}) * {factor}, 1).to(tl.{dtype})"
            sides.append(k.assign("v", f"tl.reshape(tl.broadcast_to({picked}[:, None, :], {shape}), ({size},))"))
        (left, right), is_flipped = sides, f"(place // {2 * distance} % 2 == 1)"
        x = k.assign("v", f"{x} ^ tl.where(({left} > {right}) ^ {is_flipped}, {left} ^ {right}, 0)")
    return f"{x}.to(tl.float32)"


def _order(k, size):
    """Some logic on how two floats compare, where either may be NaN."""
    numbers = {"data": "listed", "values": (0.0, -0.0, 1.0, 2.0, 3.0)}
    a, b = (f"tl.load({k.buffer('float32', -32, k.grid[0] * size + 32, **numbers).name} + i)" for _ in "ab")
    a, b = (k.assign("v", f'tl.where({x} == 3, float("nan"), {x})') for x in (a, b))
    nans, other = [f"({x} != {x})" for x in (a, b)], k.pick("(i % 3 == 0)", "(i % 8 < 8)", "(i % 8 > 9)")
    tests = [*nans, other, *(f"({a} {test} {b})" for test in ("<", "<=", "==", "!=", ">", ">="))]
    holds = k.assign("m", " & ".join(nans))
    for _ in range(k.between(2, 7)):
        holds = k.assign("m", f"{holds} {k.pick('|', '|', '&', '^', '>', '==')} {k.pick('', '~')}{k.pick(*tests)}")
    return f"{holds}.to(tl.float32)"


def _ragged_row(k, size):
    """A sum over an aligned row that ends anywhere, whose mask may or may not matter before the last iteration."""
    step, shift = k.pick(size, size, size, 2 * size, size // 2), k.pick(0, 0, 0, 16)
    length = k.pick(3, 1, 2, 0) * step + k.pick(1, 7, size - 3, 17)
    row, end = k.buffer(k.pick("float32", "float16", "int8"), 0, length - 1, aligned=True).name, k.number(length)
    total = k.assign("v", f"tl.zeros(({size},), tl.float32)")
    with k.block(f"for start in range({k.pick(0, 0, 16)}, {end}, {step}):"):
        k.say(f"j = start + tl.arange({shift}, {shift + size})")
        k.say(f"{total} += tl.load({row} + j, j < {end}{f' - {size}' * k.chance(10)}, other=2).to(tl.float32)")
    return total


def patterns(k):
    size, k.has_holes = k.pick(512, 256, 1024, 128), False
    k.start((k.pick(2, 1, 3),))
    k.say(f"place = pid * {size} + tl.arange(0, {size})")
    k.say(f"i = place + {k.pick(0, 0, 0, 0, 0, 32, -32, 3)}")
    terms = [k.pick(_period, _fields, _exchanges, _order, _ragged_row)(k, size) for _ in range(k.pick(1, 1, 2))]
    total, width = k.assign("v", " + ".join(terms)), k.pick(32, 64, 16)
    # Two bands of each row, which may overlap each other or the next row.
    pitch, shift = width * k.pick(2, 2, 3, 4), k.pick(width, width, width // 2, 3 * width // 2, 2 * width)
    rows = size // width
    out = k.buffer("float32", 0, k.grid[0] * (rows + 1) * pitch, written=True).name
    k.say(f"at = (pid * {rows + 1} + tl.arange(0, {rows}))[:, None] * {pitch} + tl.arange(0, {width})[None, :]")
    k.say(f"tl.store({out} + at, tl.reshape({total}, ({rows}, {width})))")
    if k.chance(50):
        k.say(f"tl.store({out} + {shift} + at, 1 - tl.reshape({total}, ({rows}, {width})))")
