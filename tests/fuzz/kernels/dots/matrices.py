"""Matrices that a loop walks in tiles, in the many spellings that pipelines must recognise or refuse."""

from dataclasses import dataclass

from .. import accesses, integers
from ..kernel import DATA_BOUND, Index, Tile, cast, is_float, itemsize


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


def axis_of(k, block, tiles, from_memory=3):
    with k.choices.scope():
        short = k.pick(0, 0, 0, 16, 16, 8, 1, k.between(0, block - 1)) % block
        short = short // 16 * 16 if k.is_tidy else short
        short = k.pick(1, 3, block - 1, 2, 6, 12) % block if k.leans("pitches", 0) else short
        length = 1 if k.leans("strides", 3) and k.chance(40) and tiles < 100 else max(block * tiles - short, 0)
        return Axis(block, length, k.number(length, from_memory))


def block_size(k, *sizes):
    return k.pick(*sizes, *([] if k.portable else [k.pick(48, 80, 96)]))


def is_small(k):
    """Whether there are few enough programs for each to have a buffer of its own."""
    return k.indices[0].high < 100


class Matrix:
    """A tensor with a `fixed` axis, on which a program has one tile from `start`, and a `walked` one. If `batched`,
    each program has a matrix of its own."""

    def __init__(self, k, dtype, fixed, start, walked, walked_first, walked_fastest=None, values=None, batched=None):
        self.values = values or (-DATA_BOUND, DATA_BOUND)
        self.k, self.dtype, self.fixed, self.start, self.walked = k, dtype, fixed, start, walked
        with k.choices.scope():
            self.style = k.pick(*["advanced"] * 5, *["recomputed"] * 3, "block pointer", "descriptor")
            self.transposed = k.chance(20)  # loaded the other way round, then turned
            if self.style == "descriptor" and walked_fastest is not None:  # its last axis must be the fastest
                self.transposed = walked_first == walked_fastest
            self.walked_first = walked_first != self.transposed
            self.edge = k.pick("masked", "masked", "masked", "wrapped", "wrapped", "gathered", "none")
            self.edge = "wrapped" if k.leans("order", 0) else "masked" if k.leans("overlap", 0) else self.edge
            self.other = max(k.pick(0, 0, 0, 0, 0, 0, 1, -2), self.values[0]) * (not k.is_regular)
            self.checks_walk = not k.chance(50) or walked.ragged
            self.is_hashed = k.leans("masks", 3) and k.chance(50)  # its mask also has scrambled integers in it
            self._lay_out(walked_fastest, batched)
            self._prepare()

    def _ordered(self, fixed, walked):
        return (walked, fixed) if self.walked_first else (fixed, walked)

    def _lay_out(self, asked_fastest, asked_batched):
        k, described = self.k, self.style == "descriptor"
        walked_fastest = k.chance(50)
        multiple, spacing = k.pick(16, 16, 16, 16, 16, 8, 4, 1), k.pick(*[1] * 24, 2)
        if described or k.is_tidy:
            multiple, spacing = 16, 1
        if described or k.is_tidy and k.chance(60):
            walked_fastest = not self.walked_first
        walked_fastest = walked_fastest if asked_fastest is None else asked_fastest
        inner = max((self.walked if walked_fastest else self.fixed).length, 1) * spacing
        pitch = -(-inner // multiple) * multiple + k.pick(0, 0, 0, 16)
        if k.leans("pitches", 3) and not described:
            pitch = inner + k.pick(0, 0, 0, 1, 2)
        if k.focus == "sectors":  # rows that start on 16 bytes, but not all on 32
            pitch = -(-pitch // 32) * 32 + 16 // itemsize(self.dtype)
        pitch *= k.pick(*[1] * 24, *(1, 1) if described or k.is_regular else (-1, 0))
        if k.chance(70) and (self.fixed if walked_fastest else self.walked).length == 1:
            pitch = abs(integers.far_stride(k))
        steps = (pitch, spacing) if walked_fastest else (spacing, pitch)
        ends = [step * max(axis.length - 1, 0) for step, axis in zip(steps, (self.fixed, self.walked))]
        batches, batch = k.indices[0].high + 1, -(-sum(map(abs, ends)) // 16) * 16 + 16
        low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        batched = k.chance(25) and is_small(k)
        batched, self.span = batched if asked_batched is None else asked_batched, (low, high)
        high += batch * (batches - 1) * batched
        self.buffer = k.buffer(self.dtype, low, high, aligned=described, values=self.values)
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
        reordered = k.pick(integers.shuffled, integers.looked_up, integers.looked_up)
        line = (
            reordered(k, fixed.block)
            if k.chance(20 if k.focus == "order" else 10 if k.is_regular else 4)
            else fixed.line
        )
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
        return Tile(name, shape[::-1] if self.transposed else shape, self.dtype, max(map(abs, self.values)))

    @property
    def is_private(self):
        """Whether all its elements lie apart, and a program reads only those of its own tile."""
        return 0 not in self.steps and self.edge in ("masked", "none")

    def advance(self):
        if self.style == "advanced":
            self.k.say(f"{self.handle} += {self.walked.block} * {self.strides[1]}")
        if self.style == "block pointer":
            self.k.say(f"{self.handle} = tl.advance({self.handle}, {self._ordered(0, self.walked.block)})")


def write(k, x, rows, row_start, columns, column_start, iteration=None):
    """Store a program's tile of the result. With an `iteration`, each stores to the same place, not always as much."""
    with k.choices.scope():
        how = "store" if iteration else k.pick(*["store"] * 6, "add", "atomic")
        dtype = k.pick("float32", "float16", "float16", "bfloat16", "int32") if how == "store" else x.dtype
        if is_float(x.dtype) and is_float(dtype) and k.chance(80):  # it may round, as nothing computes with it
            x = Tile(f"{x}.to(tl.{dtype})", x.shape, dtype, 0)
        x, by_columns, multiple = cast(x, dtype), k.chance(15), k.pick(16, 16, 16, 8, 1)
        multiple = 1 if k.leans("pitches", 0) else 16 if k.is_regular else multiple
        inner, outer = (rows, columns) if by_columns else (columns, rows)
        pitch = -(-inner.length // multiple) * multiple
        base = k.buffer(dtype, 0, pitch * (outer.length - 1) + inner.length - 1, written=True).name
        down, across = (
            integers.shuffled(k, axis.block) if k.leans("order", 4) else axis.line for axis in (rows, columns)
        )
        i, j = k.assign("i", f"({row_start} + {down})[:, None]"), k.assign("i", f"({column_start} + {across})[None, :]")
        pointers = f"{base} + {j if by_columns else i} * {k.number(pitch, 0)} + {i if by_columns else j}"
        checked, width = not k.chance(40) or rows.ragged or columns.ragged, columns.size
        if iteration and k.chance(70):
            checked, width = True, f"{width} - ({iteration} + {k.pick(0, 1)}) % 2 * {k.pick(1, 1, 3, 16)}"
        mask = f", mask=({i} < {rows.size}) & ({j} < {width})" * checked
        if k.leans("masks", 3) and k.chance(40) and checked:
            mask += " & " + integers.mask(k, x.shape, (rows.position(row_start), columns.position(column_start)))
        if how == "add":
            x = k.assign("v", f"{x} + tl.load({pointers}{mask})")
        if how == "add" or iteration:
            accesses.order_lanes(k)
        k.say(f"tl.{'atomic_add' if how == 'atomic' else 'store'}({pointers}, {x}{mask})")


def limit_work(k, elements):
    """Give a large accumulator enough lanes."""
    while elements > 4096 * k.options["num_warps"]:
        k.options["num_warps"] *= 2
