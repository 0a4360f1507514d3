"""Kernels shaped like matrix products and attention, in the many spellings that pipelines must recognise or refuse."""

from dataclasses import dataclass

from . import accesses, integers, statements
from .expressions import dot_dtype, product
from .kernel import DATA_BOUND, LIMITS, Index, Tile, cast, is_float, tamed


@dataclass(frozen=True)
class Axis:
    """A length that is walked in tiles."""

    block: int
    length: int
    size: str  # how the kernel knows the length

    @property
    def tiles(self):
        return -(-self.length // self.block)

    @property
    def ragged(self):
        return self.length % self.block != 0

    @property
    def line(self):
        return f"tl.arange(0, {self.block})"

    def position(self, text):
        return Index(f"({text})", 0, self.block * max(self.tiles - 1, 0))


def _axis(k, block, tiles, from_memory=3):
    with k.choices.scope():
        short = k.pick(0, 0, 0, 16, 16, 8, 1, k.between(0, block - 1)) % block
        short = short // 16 * 16 if k.is_tidy else short
        length = 1 if k.leans("strides", 3) and k.chance(40) and tiles < 100 else max(block * tiles - short, 0)
        return Axis(block, length, k.number(length, from_memory))


def _block(k, *sizes):
    return k.pick(*sizes, *([] if k.portable else [k.pick(48, 80, 96)]))


def _is_small(k):
    """Whether there are few enough programs for each to have a buffer of its own."""
    return k.indices[0].high < 100


class Matrix:
    """A tensor with a `fixed` axis, on which a program has one tile from `start`, and a `walked` one."""

    def __init__(self, k, dtype, fixed, start, walked, walked_first):
        self.k, self.dtype, self.fixed, self.start, self.walked = k, dtype, fixed, start, walked
        with k.choices.scope():
            self.style = k.pick(*["advanced"] * 5, *["recomputed"] * 3, "block pointer", "descriptor")
            self.transposed = k.chance(20)  # loaded the other way round, then turned
            self.walked_first = walked_first != self.transposed
            self.edge = k.pick("masked", "masked", "masked", "wrapped", "wrapped", "gathered", "none")
            self.edge = "wrapped" if k.leans("order", 0) else "masked" if k.leans("overlap", 0) else self.edge
            self.other = k.pick(0, 0, 0, 0, 0, 0, 1, -2)
            self.checks_walk = not k.chance(50) or walked.ragged
            self.is_hashed = k.leans("masks", 3) and k.chance(50)  # its mask also has scrambled integers in it
            self._lay_out()
            self._prepare()

    def _ordered(self, fixed, walked):
        return (walked, fixed) if self.walked_first else (fixed, walked)

    def _lay_out(self):
        k, described = self.k, self.style == "descriptor"
        walked_fastest = k.chance(50)
        multiple, spacing = k.pick(16, 16, 16, 16, 16, 8, 4, 1), k.pick(*[1] * 24, 2)
        if described or k.is_tidy:
            multiple, spacing = 16, 1
        if described or k.is_tidy and k.chance(60):
            walked_fastest = not self.walked_first
        inner = max((self.walked if walked_fastest else self.fixed).length, 1) * spacing
        pitch = -(-inner // multiple) * multiple + k.pick(0, 0, 0, 16)
        pitch *= k.pick(*[1] * 24, 1 if described else -1, 1 if described else 0)
        if k.chance(70) and (self.fixed if walked_fastest else self.walked).length == 1:
            pitch = abs(integers.far_stride(k))
        steps = (pitch, spacing) if walked_fastest else (spacing, pitch)
        ends = [step * max(axis.length - 1, 0) for step, axis in zip(steps, (self.fixed, self.walked))]
        batches, batch = k.indices[0].high + 1, -(-sum(map(abs, ends)) // 16) * 16 + 16
        low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        batched = k.chance(25) and _is_small(k)
        self.buffer = k.buffer(self.dtype, low, high + batch * (batches - 1) * batched, aligned=described)
        self.batch = f" + pid * {k.number(batch, 0)}" if batched else ""
        self.base, self.steps = self.buffer.name + self.batch, steps
        self.strides = ["1" if step == 1 else k.number(step, 0) for step in steps]

    def _prepare(self):
        k, fixed, walked = self.k, self.fixed, self.walked
        if self.style in ("block pointer", "descriptor"):
            facts = [(fixed.size, walked.size), self.strides, (self.start, 0), (fixed.block, walked.block)]
            shape, strides, offsets, block = ("[{}, {}]".format(*self._ordered(*pair)) for pair in facts)
            made = f"tl.make_block_ptr({self.base}, {shape}, {strides}, {offsets}, {block}, (1, 0))"
            if self.style == "descriptor":
                made = f"tl.make_tensor_descriptor({self.base}, {shape}, {strides}, {block})"
            self.handle = k.assign("q", made)
            return
        self.across, self.down = self._ordered("[:, None]", "[None, :]")
        line = integers.shuffled(k, fixed.block) if k.chance(4) else fixed.line
        rows = k.assign("i", f"{self.start} + {line}")
        masked = self.edge in ("masked", "gathered") or self.edge == "none" and fixed.ragged
        self.masks = [f"({rows}{self.across} < {fixed.size})"] * masked
        if self.edge == "wrapped":
            rows = k.assign("i", f"{rows} % {fixed.size}")
        if self.edge == "gathered":
            table = k.buffer("int32", 0, fixed.length - 1, values=(0, fixed.length - 1)).name
            rows = k.assign("i", f"tl.load({table} + {rows}, mask={rows} < {fixed.size}, other=0)")
        if k.chance(15):
            rows = f"{rows}.to(tl.int64)"
        self.handle = f"{self.base} + {rows}{self.across} * {self.strides[0]}"
        if k.leans("strides", 3):
            offsets = f"{rows}{self.across} * {self.strides[0]}"
            self.handle = integers.moved_back(k, self.base, offsets, self.steps[0] * max(fixed.length - 1, 0))
        if self.style == "advanced":
            self.handle = k.assign("q", f"{self.handle} + {walked.line}{self.down} * {self.strides[1]}")

    def load(self, at):
        """The tile at `at` along the walked axis. Each call must be one block further on, starting from 0."""
        k, walked = self.k, self.walked
        with k.choices.scope():
            if self.style == "descriptor":
                text = "{}.load([{}, {}])".format(self.handle, *self._ordered(self.start, at))
            elif self.style == "block pointer":
                text = f'tl.load({self.handle}, boundary_check=(0, 1), padding_option="zero")'
            else:
                line = f"{walked.line}{self.down}"
                inside = k.pick(f"({line} < {walked.size} - {at})", f"({at} + {line} < {walked.size})")
                masks, pointers = self.masks + [inside] * self.checks_walk, self.handle
                if self.is_hashed:
                    starts = self._ordered(self.fixed.position(self.start), walked.position(at))
                    masks.append(integers.mask(k, self._ordered(self.fixed.block, walked.block), starts))
                if self.style == "recomputed":
                    pointers += f" + ({at} + {line}) * {self.strides[1]}"
                other = float(self.other) if is_float(self.dtype) else self.other
                text = f"tl.load({pointers}{', mask=' + ' & '.join(masks) + f', other={other}' if masks else ''})"
            name = k.assign("v", f"tl.trans({text})" if self.transposed else text)
        shape = self._ordered(self.fixed.block, walked.block)
        return Tile(name, shape[::-1] if self.transposed else shape, self.dtype, DATA_BOUND)

    @property
    def is_private(self):
        """Whether all its elements lie apart, and a program reads only those of its own tile."""
        return 0 not in self.steps and self.edge in ("masked", "none")

    def advance(self):
        if self.style == "advanced":
            self.k.say(f"{self.handle} += {self.walked.block} * {self.strides[1]}")
        if self.style == "block pointer":
            self.k.say(f"{self.handle} = tl.advance({self.handle}, {self._ordered(0, self.walked.block)})")


def _walk(k, axis, end=None):
    """The header of a loop over an axis, and the position of the current tile."""
    with k.choices.scope():
        counter, end, stages = k.name("j"), end or axis.size, k.pick(None, None, None, 1, 2, 3, 4)
        loop = f"tl.range({{}}, num_stages={stages})" if stages else "range({})"
        if axis.tiles == 1 and k.chance(60):
            return f"for {counter} in range(1):", f"{counter} * {axis.block}"
        if k.chance(50):
            return f"for {counter} in {loop.format(f'0, {end}, {axis.block}')}:", counter
        return f"for {counter} in {loop.format(f'tl.cdiv({end}, {axis.block})')}:", f"{counter} * {axis.block}"


def _scrambled_mask(k, shape, starts, walked):
    """For a dot's result. It may have a plain bound beside it, which most tiles lie within."""
    with k.choices.scope():
        bound = f" & ({starts[1]} + tl.arange(0, {shape[1]})[None, :] < {walked.size} + {shape[1] // 2})"
        return integers.mask(k, shape, starts) + k.pick("", bound)


def _write(k, x, rows, row_start, columns, column_start):
    """Store a program's tile of the result."""
    with k.choices.scope():
        how = k.pick(*["store"] * 6, "add", "atomic")
        dtype = k.pick("float32", "float16", "float16", "bfloat16", "int32") if how == "store" else x.dtype
        if is_float(x.dtype) and is_float(dtype) and k.chance(80):  # it may round, as nothing computes with it
            x = Tile(f"{x}.to(tl.{dtype})", x.shape, dtype, 0)
        x, by_columns, multiple = cast(x, dtype), k.chance(15), k.pick(16, 16, 16, 8, 1)
        inner, outer = (rows, columns) if by_columns else (columns, rows)
        pitch = -(-inner.length // multiple) * multiple
        base = k.buffer(dtype, 0, pitch * (outer.length - 1) + inner.length - 1, written=True).name
        down, across = (
            integers.shuffled(k, axis.block) if k.leans("order", 4) else axis.line for axis in (rows, columns)
        )
        i, j = k.assign("i", f"({row_start} + {down})[:, None]"), k.assign("i", f"({column_start} + {across})[None, :]")
        pointers = f"{base} + {j if by_columns else i} * {k.number(pitch, 0)} + {i if by_columns else j}"
        checked = not k.chance(40) or rows.ragged or columns.ragged
        mask = f", mask=({i} < {rows.size}) & ({j} < {columns.size})" * checked
        if k.leans("masks", 3) and k.chance(40) and checked:
            mask += " & " + integers.mask(k, x.shape, (rows.position(row_start), columns.position(column_start)))
        if how == "add":
            x = k.assign("v", f"{x} + tl.load({pointers}{mask})")
            accesses.order_lanes(k)
        k.say(f"tl.{'atomic_add' if how == 'atomic' else 'store'}({pointers}, {x}{mask})")


def _overwrite(k, x, matrix, columns):
    """Store a program's tile of the result over the rows that it came from, through another argument."""
    with k.choices.scope():
        i, j = k.assign("i", f"({matrix.start} + {matrix.fixed.line})[:, None]"), f"{columns.line}[None, :]"
        base, (down, across) = k.twin(matrix.buffer).name + matrix.batch, matrix.strides
        mask = f"({i} < {matrix.fixed.size}) & ({j} < {matrix.walked.size})"
        x = f"{x}.to(tl.{matrix.dtype})" if "16" in matrix.dtype else cast(x, matrix.dtype)
        accesses.order_lanes(k)
        k.say(f"tl.store({base} + {i} * {down} + {j} * {across}, {x}, mask={mask})")


def _limit_work(k, elements):
    """Give a large accumulator enough lanes."""
    while elements > 4096 * k.options["num_warps"]:
        k.options["num_warps"] *= 2


def _matmul_tile(k, dtype, rows, row_start, columns, column_start, depth):
    stored = k.pick(*[dtype] * 9, "int8")
    a = Matrix(k, dtype, rows, row_start, depth, walked_first=False)
    rights = [Matrix(k, stored, columns, column_start, depth, True) for _ in range(k.pick(*[1] * 7, 2))]
    shape, total = (rows.block, columns.block), "int32" if dtype == "int8" else "float32"
    accs = [
        k.assign("acc", k.pick(*[f"tl.zeros({shape}, tl.{total})"] * 7, f"tl.full({shape}, 2, tl.{total})"))
        for _ in rights
    ]
    extras = ["scaled", "summed", "guarded", "stored", "negated", *["break"] * (not k.portable)]
    extra = "masked" if k.leans("masks", 5) else k.pick(*[None] * 12, *extras)
    sums = extra == "summed" and k.assign("s", f"tl.zeros(({rows.block},), tl.float32)")
    header, at = _walk(k, depth)
    with k.block(header, depth.tiles):
        x = a.load(at)
        if extra == "summed":
            k.say(f"{sums} += tl.sum({x}.to(tl.float32), 1)")
        if extra == "negated" and "float8" not in dtype:
            x = Tile(f"(1 - {x})", x.shape, dtype, 4)
        if extra == "break":
            with k.block(f"if {at} > pid * {depth.block}:"):
                k.say("break")
        for acc, b in zip(accs, rights):
            y, fused = cast(b.load(at), dtype), not k.chance(40)
            line = f"{acc} = {product(k, x, y, acc)}" if fused else f"{acc} += {product(k, x, y)}"
            if extra == "scaled":
                line = f"{acc} += {product(k, x, y)} * ({rows.line} % 2 + {at} % 2)[:, None]"
            if extra == "masked":
                whole, start = k.assign("v", product(k, x, y)), depth.position(at)
                starts = k.pick(rows.position(row_start), start), start
                masks = [_scrambled_mask(k, shape, starts, depth) for _ in range(k.pick(1, 4, 4))]
                line = f"{acc} += " + " + ".join(f"tl.where({mask}, {whole}, {k.pick(0, 0, 1)})" for mask in masks)
            if extra == "guarded":
                with k.block(f"if {at} != {depth.block}:"):
                    k.say(line)
            else:
                k.say(line)
        if extra == "stored" and _is_small(k):
            accesses.store(k, Tile(accs[0], shape, total, 24 * depth.block * depth.tiles + 2))
        for matrix in (a, *rights):
            matrix.advance()
    c = Tile(f"({' - '.join(accs)})", shape, total, len(accs) * 48 * depth.block * depth.tiles + 4)
    if sums:
        k.let(Tile(sums, shape[:1], "float32", DATA_BOUND * depth.block * depth.tiles))
    if k.chance(25):
        bias, line = k.buffer(total, 0, columns.length - 1).name, f"{column_start} + {columns.line}"
        loaded = f"tl.load({bias} + {line}, mask={line} < {columns.size}, other=0)"
        c = Tile(f"tl.maximum({c} + {loaded}[None, :], 0)", shape, total, c.bound + DATA_BOUND)
    if k.leans("overlap", 5) and columns.tiles == 1 and a.is_private:
        _overwrite(k, c, a, columns)
    else:
        _write(k, c, rows, row_start, columns, column_start)
    if (k.chance(20) and k.fits(shape) or sums) and _is_small(k):
        k.tiles += [c] * k.fits(shape)
        k.unused.discard(c)
        statements.body(k, 2)


def matmul(k, tall=False):
    """If `tall`, it has more programs than a GPU runs at once, which only a real one has the speed to check."""
    dtype = dot_dtype(k)
    rows = _axis(k, _block(k, 64, 64, 64, 128, 128, 16, 32), k.pick(1, 1, 2, 3) + 280 * tall)
    columns = _axis(k, _block(k, 64, 64, 32, 128, 128, 16, 256 if rows.block <= 128 else 64), k.pick(1, 1, 2))
    blocks = (32, 32, 64, 64, 128 if dtype != "float32" else 32, 32 if "8" in dtype else 16)
    trips = 1 if k.leans("overlap", 0) else k.pick(2, 2, 3, 4, 5, 6, 1, 0)
    depth = _axis(k, _block(k, *blocks), trips, from_memory=15)
    if "float8" in dtype and depth.length > 256:  # the hardware sums fp8 products in fewer bits than fp32 has
        depth = Axis(depth.block, 256, "256")
    _limit_work(k, rows.block * columns.block)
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
        row, column = k.assign("m", f"{row} * {rows.block}"), k.assign("m", f"{column} * {columns.block}")
        _matmul_tile(k, dtype, rows, row, columns, column, depth)

    if grid != "persistent":
        return tile("pid")
    with k.block(f"for tile in range(pid, {k.number(count)}, tl.num_programs(0)):", count):
        tile("tile")


def attention(k):
    """Two chained products with a running maximum. A sign stands in for the exponential that rescales."""
    dtype = k.pick("float16", "float16", "float16", "bfloat16", "bfloat16", "float32")
    queries = _axis(k, _block(k, 64, 64, 128, 128, 16, 32), k.pick(1, 2, 3))
    keys = _axis(k, _block(k, 64, 64, 32, 128, 16), k.pick(2, 3, 4, 5, 1, 0), from_memory=20)
    head = _axis(k, _block(k, 64, 64, 32, 128 if dtype != "float32" else 32, 16), 1, from_memory=0)
    _limit_work(k, queries.block * (keys.block + head.block))
    k.sizes = (queries.block, head.block, 16)
    k.start((queries.tiles,))
    first = k.assign("m", f"pid * {queries.block}")
    q = Matrix(k, dtype, queries, first, head, walked_first=False).load("0")
    if k.chance(35):  # as when queries are scaled first, which leaves them in registers
        q = Tile(k.assign("v", f"-{q}"), q.shape, dtype, DATA_BOUND)
    key_matrix, value_matrix = Matrix(k, dtype, head, "0", keys, False), Matrix(k, dtype, head, "0", keys, True)
    shape, rescaled, causal, backward = (queries.block, head.block), k.chance(70), k.chance(50), k.chance(20)
    k.say(f"acc = tl.zeros({shape}, tl.float32)")
    k.say(f"top, total = tl.full({shape[:1]}, -9999, tl.float32), tl.zeros({shape[:1]}, tl.float32)")
    header, at = _walk(k, keys, f"tl.minimum({keys.size}, {first} + {queries.block})" if causal else None)
    with k.block(header, keys.tiles):
        scores = k.assign("v", product(k, q, key_matrix.load(at)))
        values = k.chance(50) and value_matrix.load(at)
        if causal:
            k.say(
                f"{scores} = tl.where({first} + {queries.line}[:, None] >= {at} + {keys.line}[None, :], {scores}, -9)"
            )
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
        k.say(f"acc = {product(k, weights, values or value_matrix.load(at), 'acc')}")
        if backward:
            turned = Tile(f"tl.trans({weights})", (), dtype, 4)
            accesses.store(k, Tile(product(k, turned, q), (keys.block, head.block), "float32", 12 * 128))
        key_matrix.advance()
        value_matrix.advance()
    bound = 16 * keys.block * max(keys.tiles, 1)
    _write(k, Tile("(acc + total[:, None])", shape, "float32", bound), queries, first, head, "0")
    accesses.store(k, Tile("top", shape[:1], "float32", 9999))
