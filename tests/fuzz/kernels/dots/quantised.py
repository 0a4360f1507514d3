"""Products whose operands are decoded on the way: packed integers with their groups' scales, and `dot_scaled`."""

from ..kernel import Tile, itemsize
from .matrices import Axis, Matrix, axis_of, limit_work, write
from .walks import walk

_FORMATS = {"e4m3": "float8e4nv", "e5m2": "float8e5", "e2m1": "uint8", "bf16": "bfloat16"}
_SCALED_TOGETHER = 32
_NEAR_ONE = (126, 128)  # as e8m0: a half to 2


def _start(k, heights, widths):
    """The axes of the result, each with the start of a program's tile."""
    k.keep_regular(60)
    rows, columns = axis_of(k, k.height(k.pick(*heights)), k.pick(1, 2)), axis_of(k, k.pick(*widths), k.pick(1, 2))
    limit_work(k, 2 * rows.block * columns.block)
    k.start((rows.tiles, columns.tiles))
    k.say(f"acc = tl.zeros({(rows.block, columns.block)}, tl.float32)")
    starts = [k.assign("m", f"tl.program_id({n}) * {axis.block}") for n, axis in enumerate((rows, columns))]
    return rows, starts[0], columns, starts[1]


def _table(k, dtype, values, depth, columns, runs, line=None):
    """Loads the tile at `d` and `n` of a matrix in which each element serves runs of those. With a `line`, only the row
    that serves that position."""
    height, width = (-(-axis.length // run) for axis, run in zip((depth, columns), runs))
    by_columns, multiple = k.chance(25), 1 if k.leans("pitches", 5) else 16
    pitch = -(-(height if by_columns else width) // multiple) * multiple
    down, across = (1, pitch) if by_columns else (pitch, 1)
    base = k.buffer(dtype, 0, (height - 1) * down + (width - 1) * across, values=values).name
    masks = [f"(d < {depth.size})"] * (not line and (depth.ragged or k.chance(20)))
    masks += [f"(n < {columns.size})"] * (columns.ragged or k.chance(20))
    deep, wide = (k.number(run, 0) if run > 8 and k.chance(50) else run for run in runs)  # a word's are constants
    offsets = f"{line or 'd'} // {deep} * {k.number(down, 0)} + n // {wide} * {k.number(across, 0)}"
    masked = f", mask={' & '.join(masks)}, other=0" if masks else ""
    return k.assign("v", f"tl.load({base} + {offsets}{masked})")


def _digits(k, depth, columns):
    """A tile of small integers, and how many bits they have."""
    bits, word = k.pick((4, "int32"), (4, "int32"), (4, "uint8"), (8, "int8"), (8, "int32"), (2, "int32"), (4, "int8"))
    size = 8 * itemsize(word)
    values, count = (0, 255) if word == "uint8" else (-(2 ** (size - 1)), 2 ** (size - 1) - 1), size // bits
    index = k.pick("d", "d", "n")
    words = _table(k, word, values, depth, columns, (count, 1) if index == "d" else (1, count))
    if count == 1:
        return words, bits
    place = f"{index} % {count} * {bits}"
    signed = f"{words}.to(tl.int32) << ({32 - bits} - {place}) >> {32 - bits}"
    return k.assign("v", signed if k.chance(20) else f"{words} >> ({place}) & {2**bits - 1}"), bits


def packed_weights(k):
    """A scaled weight may round, but only once and to a whole number, so that the sums are still exact."""
    dtype, group = k.pick("float16", "bfloat16"), k.pick(128, 64, 32, 16)
    rows, row_start, columns, column_start = _start(k, (16, 64, 64, 128), (64, 128, 32))
    depth = axis_of(k, k.pick(64, 32, 128), k.pick(2, 3, 4, 1))
    a = Matrix(k, dtype, rows, row_start, depth, False)
    k.say(f"n = ({column_start} + {columns.line})[None, :]")
    with walk(k, depth) as at:
        k.say(f"d = ({at} + {depth.line})[:, None]")
        x, (digits, bits) = a.load(at), _digits(k, depth, columns)
        line = at if k.chance(70) and group % depth.block == 0 else None
        zero = k.pick(2 ** (bits - 1) - 1, 0, "loaded")
        zero = _table(k, "int32", (0, 2**bits - 1), depth, columns, (group, 1), line) if zero == "loaded" else zero
        scales = _table(k, dtype, (-2, 2), depth, columns, (group, k.pick(1, 1, 1, 16, 128, 128, 48)), line)
        whole = k.assign("v", f"{digits} - {zero}")
        ways = [
            f"tl.dot({x}, {whole}.to(tl.{dtype}) * {scales})",
            f"tl.dot({x}, ({whole}.to(tl.float32) * {scales}.to(tl.float32)).to(tl.{dtype}))",
            *[f"tl.dot({x}, {whole}.to(tl.{dtype})) * {scales}.to(tl.float32)"] * 2 * bool(line),
        ]
        k.say(f"acc += {k.pick(*ways)}")
        a.advance()
    write(k, Tile("acc", (rows.block, columns.block), "float32", 2**21), rows, row_start, columns, column_start)


def microscaled(k):
    """Its terms are multiples of a sixteenth, and few enough to add exactly."""
    formats = k.pick(*[(a, b) for a in _FORMATS for b in _FORMATS if b != "bf16"], ("e2m1", "e2m1"), ("e4m3", "e4m3"))
    rows, row_start, columns, column_start = _start(k, (128, 128, 64, 32, 16), (128, 64, 32))
    block, tiles = k.pick(128, 128, 64, 128 if "bf16" in formats else 256), k.pick(2, 1, 3)
    depth, groups = Axis(block, block * tiles, k.number(block * tiles)), block // _SCALED_TOGETHER
    sides = []
    for format, axis, start in zip(formats, (rows, columns), (row_start, column_start)):
        packed = 2 if format == "e2m1" else 1
        walked = Axis(block // packed, depth.length // packed, f"({depth.size} // {packed})")
        values, fastest = (0, 255) if packed > 1 else None, True if k.chance(80) else None
        matrix = Matrix(k, _FORMATS[format], axis, start, walked, bool(sides), fastest, values)
        scales = k.buffer("uint8", 0, axis.tiles * axis.block * tiles * groups - 1, values=_NEAR_ONE).name
        scales = f"{scales} + ({start} + {axis.line})[:, None] * {tiles * groups} + tl.arange(0, {groups})[None, :]"
        sides.append((matrix, packed, format, None if format == "bf16" or k.chance(8) else k.assign("q", scales)))
    with walk(k, depth) as at:
        operands = []
        for matrix, packed, format, scales in sides:
            loaded = scales and f"tl.load({scales} + {at} // {_SCALED_TOGETHER})"
            operands.append(f'{matrix.load(f"({at} // {packed})")}, {loaded}, "{format}"')
            matrix.advance()
        operands = ", ".join(operands)
        k.say(k.pick(f"acc = tl.dot_scaled({operands}, acc)", f"acc += tl.dot_scaled({operands})"))
    write(k, Tile("acc", (rows.block, columns.block), "float32", 2**17), rows, row_start, columns, column_start)
