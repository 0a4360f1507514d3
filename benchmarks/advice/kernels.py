"""The kernels. Where the advice is about a launch or a tensor, one kernel is both the slow and the mended one."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def scale_a_column(x, scales, out, width, ROWS: tl.constexpr):
    column = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    values = tl.load(x + rows * width + column)
    tl.store(out + rows * width + column, values * tl.load(scales + column))


@tw.jit
def scale_columns(x, scales, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    values = tl.load(x + rows * width + columns)
    tl.store(out + rows * width + columns, values * tl.load(scales + columns))


@tw.jit
def normalise(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + columns, mask=columns < width, other=0.0)
    length = tl.sqrt(tl.sum(row * row))
    tl.store(out + tl.program_id(0) * width + columns, row / length, mask=columns < width)


@tw.jit
def double(x, out, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


@tw.jit
def ancestor(parents, out, steps):
    node = tl.program_id(0)
    for _ in range(steps):
        node = tl.load(parents + node)
    tl.store(out + tl.program_id(0), node)


@tw.jit
def ancestors(parents, out, steps, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    nodes = first
    for _ in range(steps):
        nodes = tl.load(parents + nodes)
    tl.store(out + first, nodes)


@tw.jit
def matmul(a, b, c, N, K, a_row, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr):
    """`b` is N by K."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m * a_row + k[None, :])
        right = tl.load(b + n * K + k[:, None])
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(c + m * N + n, total)


@tw.jit
def digit_sums(x, out, base, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    number, total = tl.load(x + i), tl.zeros((BLOCK,), tl.int64)
    for _ in range(16):
        total += number % base
        number = number // base
    tl.store(out + i, total)


@tw.jit
def digit_sums_in_a_constant_base(x, out, base: tl.constexpr, BLOCK: tl.constexpr):
    digit_sums(x, out, base, BLOCK)


@tw.jit
def softplus(x, out, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wide = tl.load(x + i).to(DTYPE)
    tl.store(out + i, tl.log(1 + tl.exp(wide)))


@tw.jit
def add_each(x, total, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * BLOCK + i)
    tl.atomic_add(total + i * 0, values)


@tw.jit
def add_their_sum(x, total, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(total, tl.sum(values))
