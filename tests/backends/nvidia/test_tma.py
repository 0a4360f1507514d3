"""TMA by itself. Tiles pass through a product with the identity, so what comes out is what the copy brought in."""

import linecache

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import with_producers

pytestmark = with_producers
T = tl.constexpr(64)  # a tile's side
UNTOUCHED = -777.0


def integers(*shape, device, dtype=torch.bfloat16, bound=100):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-bound, bound + 1, shape, generator=generator).float().to(dtype).to(device)


def crossed(first, second):
    """Two choices, each with rows and with columns contiguous. Half of the pairs are left to --slow."""
    rarer = [(first, "columns"), (second, "rows")]
    return [(first, "rows"), (second, "columns"), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in rarer)]


def verdicts(compiled, word):
    """What the compiler says of TMA on the lines that have this word."""
    remarks = [(r.text, r.location.user) for r in compiled.remarks if r.topic == "tma"]
    return [text for text, at in remarks if word in linecache.getline(at.file, at.line)]


def assert_uses_tma(compiled, word):
    said = verdicts(compiled, word)
    assert said and all(text.startswith("TMA") for text in said), compiled.remarks
    space = "cluster" if compiled.target.has_multicast else "cta"
    direction = "global.shared::cta" if "store" in word else f"shared::{space}.global"
    assert f"cp.async.bulk.tensor.4d.{direction}" in compiled.asm["ptx"]


def assert_refused(compiled, word, reason):
    said = verdicts(compiled, word)
    assert said and all(text.startswith("not") and reason in text for text in said), compiled.remarks


@tw.jit
def identity(dtype: tl.constexpr):
    return (tl.arange(0, T)[:, None] == tl.arange(0, T)[None, :]).to(tl.float32).to(dtype)


@tw.jit(do_not_specialize=["rows", "columns", "iterations", "first_row", "first_column"])
def copy_tiles(
    x, origin, table, out, down, across, rows, columns, first_row, first_column, iterations, HOW: tl.constexpr
):
    """out[p, t] is the tile at (first_row + 64p, first_column + 64t), fetched as HOW spells it."""
    p, i = tl.program_id(0), tl.arange(0, T)
    x += origin
    top, eye = first_row + p * T, identity(x.dtype.element_ty)
    r, other = top + i, 3.0 if HOW == "other" else 0.0
    if HOW == "length":
        rows, columns = tl.load(table), tl.load(table + 1)
    elif HOW == "table":
        x = tl.load(table + p).to(x.dtype)
    elif HOW == "pitch":
        down = tl.load(table)
    elif HOW == "gathered":
        r = tl.load(table + r)
    elif HOW == "early":
        if top >= rows:
            return
    advanced = x + r[:, None] * down + (first_column + i)[None, :] * across
    if HOW == "block":
        block = tl.make_block_ptr(x, (rows, columns), (down, across), (top, first_column), (T, T), (1, 0))
    elif HOW == "descriptor":
        descriptor = tl.make_tensor_descriptor(x, (rows, columns), (down, across), (T, T))
    for t in range(iterations):
        c = first_column + t * T + i
        pointers, mask = x + r[:, None] * down + c[None, :] * across, (r < rows)[:, None] & (c < columns)[None, :]
        if HOW == "advanced":
            pointers, mask = advanced, (r[:, None] < rows) & (i[None, :] < columns - first_column - t * T)
            advanced += T * across
        elif HOW == "wrapped_rows":
            pointers, mask = x + (r % rows)[:, None] * down + c[None, :] * across, c[None, :] < columns
        elif HOW == "wrapped_columns":
            pointers, mask = x + r[:, None] * down + (c % columns)[None, :] * across, r[:, None] < rows
        elif HOW == "two_sided":
            mask &= (r[:, None] >= 0) & (c[None, :] >= 0)
        elif HOW == "checkered":
            mask &= (r[:, None] + c[None, :]) % 2 == 0
        if HOW == "block":
            fetched = tl.load(block, boundary_check=(0, 1), padding_option="zero")
            block = tl.advance(block, (0, T))
        elif HOW == "descriptor":
            fetched = descriptor.load((top, first_column + t * T))
        else:
            fetched = tl.load(pointers, mask, other)
        tl.store(out + ((p * iterations + t) * T + i[:, None]) * T + i[None, :], tl.dot(fetched, eye))


def check_copy(how, x, bounds, first=(0, 0), tiles=(2, 3), strides=None, table=None, **options):
    """Compares with the same addresses worked out by PyTorch. `x` may be a view, with valid memory before it."""
    strides, (programs, iterations) = strides or x.stride(), tiles
    out = torch.full((programs, max(iterations, 1), 64, 64), UNTOUCHED, device=x.device)
    table = None if table is None else torch.as_tensor(table).to(x.device)
    memory = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    aligned, skipped = divmod(x.storage_offset(), 16)
    compiled = copy_tiles[(programs,)](
        memory[skipped:], 16 * aligned, table, out, *strides, *bounds, *first, iterations, how, **options
    )
    r, c = first[0] + torch.arange(64 * programs)[:, None], first[1] + torch.arange(64 * max(iterations, 0))[None, :]
    r = table.cpu()[r] if how == "gathered" else r.fmod(bounds[0]) if how == "wrapped_rows" else r
    c = c.fmod(bounds[1]) if how == "wrapped_columns" else c
    rows, columns = table.tolist() if how == "length" else bounds
    mask = (r < rows) & (c < columns)
    if how in ("two_sided", "block", "descriptor"):
        mask &= (r >= 0) & (c >= 0)
    elif how == "checkered":
        mask &= (r + c) % 2 == 0
    index = x.storage_offset() + r * strides[0] + c * strides[1]
    if how == "table":
        index += ((table.cpu() - x.data_ptr()) // x.itemsize).repeat_interleave(64)[:, None]
    expected = torch.where(mask, memory.float().cpu()[index * mask], 3.0 if how == "other" else 0.0)
    if how == "early":
        expected[-(-rows // 64) * 64 :] = UNTOUCHED
    if iterations > 0:
        assert torch.equal(out.cpu().transpose(1, 2).reshape(expected.shape), expected), (bounds, first)
    else:
        assert (out == UNTOUCHED).all()
    return compiled


@pytest.fixture
def matrix(tw_target):
    """A view with a margin on every side, so that a copy which strays finds numbers there rather than a fault."""
    return integers(512, 512, device=tw_target.device)[192:, 192:]


@pytest.mark.parametrize("how", ["masked", "advanced", "block", "descriptor", "other", "two_sided"])
def test_each_spelling_uses_tma_and_keeps_to_its_bounds(matrix, how):
    for bounds in (128, 192), (100, 136), (65, 131), (1, 8), (0, 0):
        compiled = check_copy(how, matrix, bounds)
    for first in (-64, -64), (-5, -8), (7, 3):
        check_copy(how, matrix, (100, 136), first)
    assert_uses_tma(compiled, "fetched =")


@pytest.mark.parametrize("how, order", crossed("wrapped_rows", "wrapped_columns"))
def test_wrapped_indices_take_the_sign_of_the_dividend(matrix, how, order):
    for bounds, first in [((128, 192), (0, 0)), ((100, 136), (0, 0)), ((24, 40), (8, 8)), ((128, 128), (-128, -128))]:
        compiled = check_copy(how, matrix if order == "rows" else matrix.T, bounds, first)
    check_copy(how, matrix if order == "rows" else matrix.T, (96, 80), (-104, -88))
    assert_uses_tma(compiled, "fetched =")


@pytest.mark.parametrize("dtype, order", crossed(torch.float32, torch.float8_e4m3fn), ids=str)
def test_other_sizes_of_element(tw_target, dtype, order):
    x = integers(208, 208, device=tw_target.device, dtype=dtype, bound=15)
    for bounds in (112, 144), (101, 133):
        compiled = check_copy("masked", x if order == "rows" else x.T, bounds)
    assert_uses_tma(compiled, "fetched =")


def test_lengths_from_memory(matrix):
    for lengths in (128, 192), (70, 72), (3, 5), (-4, 64), (64, -(2**31)), (2**31 - 1, 2**31 - 1):
        compiled = check_copy("length", matrix, (0, 0), table=torch.tensor(lengths, dtype=torch.int32))
    assert_uses_tma(compiled, "fetched =")


def test_a_pointer_from_a_table_might_read_what_its_loop_stores(matrix):
    table = [matrix.data_ptr() + 2 * offset for offset in (-4096, 3, 8)]
    assert_refused(check_copy("table", matrix, (170, 72), tiles=(3, 2), table=table), "fetched =", "writes")


def test_zero_iterations_and_an_early_return(matrix):
    for iterations in 0, -3, 1, 2:
        check_copy("masked", matrix, (100, 72), tiles=(3, iterations))
        compiled = check_copy("early", matrix, (100, 72), tiles=(5, iterations))
    assert_uses_tma(compiled, "fetched =")


def test_a_misaligned_view_is_tested_at_run_time(matrix):
    for shift, first in (1, 0), (1, 7), (4, 0):
        compiled = check_copy("masked", matrix[:, shift:], (100, 136 + first), (0, first))
    assert all("at run time" in text for text in verdicts(compiled, "fetched ="))


@pytest.mark.parametrize("pitch", [0, 16])
def test_rows_that_coincide_or_overlap(matrix, pitch):
    assert_uses_tma(check_copy("masked", matrix, (100, 136), strides=(pitch, 1)), "fetched =")


@pytest.mark.parametrize(
    "how, strides, table, reason",
    [
        ("masked", (-512, 1), None, "negative"),
        ("masked", (512, -1), None, "stride of 1"),
        ("masked", (512, 0), None, "stride of 1"),
        ("masked", (512, 2), None, "stride of 1"),
        ("masked", (202, 1), None, "multiple of 16 bytes"),
        ("masked", (203, 1), None, "multiple of 16 bytes"),
        ("pitch", (512, 1), [512], "not known at launch"),
        ("gathered", (512, 1), [n * 37 % 128 for n in range(128)], "gathered rows"),
        ("checkered", (512, 1), None, "mask"),
    ],
    ids=lambda value: "table" if isinstance(value, list) else str(value),
)
def test_a_tile_that_does_not_qualify_says_why_and_is_still_right(matrix, how, strides, table, reason):
    compiled = check_copy(how, matrix, (100, 136), strides=strides, table=table)
    assert_refused(compiled, "fetched =", reason)
    # Producers take whatever cp.async can move. What may be misaligned even for that is loaded by all the warps.
    loaders = "all warps" if strides in ((512, -1), (203, 1)) or how == "pitch" else "producer"
    assert any(remark.topic == "pipeline" and loaders in remark.text for remark in compiled.remarks)


def test_one_stage_turns_tma_off(matrix):
    assert "cp.async.bulk" not in check_copy("masked", matrix, (100, 136), num_stages=1).asm["ptx"]


@tw.jit(do_not_specialize=["rows", "columns"])
def sum_tiles(
    x, out, rows, columns, iterations, x_batch, x_head, x_iteration, x_row, out_batch, out_head, down, across
):
    """out[b, h] is the sum of x[b, h, t] over t. `x` may be a table of the batches' addresses."""
    head, batch, i = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.arange(0, T)
    r = (tl.program_id(0) * T + i).to(tl.int64)
    if out is None:
        out = x
    x = tl.load(x + batch).to(tl.pointer_type(tl.bfloat16)) if x.dtype.element_ty == tl.int64 else x + batch * x_batch
    x += head * x_head
    mask, total = (r[:, None] < rows) & (i[None, :] < columns), tl.zeros((T, T), tl.float32)
    for t in range(iterations):
        fetched = tl.load(x + t * x_iteration + r[:, None] * x_row + i[None, :], mask, 0.0)
        total = tl.dot(fetched, identity(tl.bfloat16), total)
    tl.store(out + batch * out_batch + head * out_head + r[:, None] * down + i[None, :] * across, total, mask)


def check_sum(x, out):
    batches, heads, iterations, rows, columns = x.shape
    expected = x.float().sum(2).to(out.dtype)
    compiled = sum_tiles[(tw.cdiv(rows, 64), heads, batches)](
        x, out, rows, columns, iterations, *x.stride()[:4], *out.stride()
    )
    assert torch.equal(out, expected)
    return compiled


@pytest.mark.parametrize("dtype, order", crossed(torch.bfloat16, torch.float32), ids=str)
def test_stores_leave_their_neighbours_untouched(tw_target, dtype, order):
    x = integers(1, 2, 2, 128, 64, device=tw_target.device)
    for rows, columns, corner in (128, 64, 16), (72, 40, 16), (67, 33, 16), (8, 8, 16), (72, 40, 3):
        frame = torch.full((1, 2, 160, 160), UNTOUCHED, dtype=dtype, device=tw_target.device)
        out = (frame if order == "rows" else frame.mT)[..., corner : corner + rows, corner : corner + columns]
        assert_uses_tma(check_sum(x[..., :rows, :columns], out), "tl.store")
        out.fill_(UNTOUCHED)
        assert (frame == frame.new_tensor(UNTOUCHED)).all()


def test_a_persistent_grid_of_three_axes_with_batch_and_head_offsets(tw_target):
    batches = 3 if tw_target.simulated else 301  # more programs than fit at once
    x = integers(batches, 5, 2, 72, 64, device=tw_target.device)
    compiled = check_sum(x, torch.zeros_like(x[:, :, 0]))
    assert compiled.metadata.persistent
    assert_uses_tma(compiled, "fetched =")


def test_an_output_that_is_also_the_input(tw_target):
    x = integers(2 if tw_target.simulated else 500, 2, 3, 72, 64, device=tw_target.device)
    for iteration in 0, 2:
        assert_uses_tma(check_sum(x, x[:, :, iteration]), "fetched =")


def test_a_result_written_through_the_argument_that_the_loop_read(tw_target):
    x = integers(2 if tw_target.simulated else 500, 2, 3, 72, 64, device=tw_target.device)
    expected = x.float().sum(2).bfloat16()
    compiled = sum_tiles[(2, 2, len(x))](x, None, 72, 64, 3, *x.stride()[:4], *x[:, :, 0].stride())
    assert torch.equal(x[:, :, 0], expected)
    assert_uses_tma(compiled, "fetched =")


def test_pointers_from_a_table_aligned_or_not(tw_target):
    memory, size = integers(3 * 2 * 72 * 64, device=tw_target.device), 2 * 72 * 64
    batches = [memory[start : start + size].view(2, 72, 64) for start in (size, 3, 8)]
    table, out = torch.tensor([x.data_ptr() for x in batches], device=memory.device), memory.new_zeros(3, 1, 72, 64)
    compiled = sum_tiles[(2, 1, 3)](table, out, 72, 64, 2, 0, 0, 72 * 64, 64, *out.stride())
    assert torch.equal(out[:, 0], torch.stack(batches).sum(1))
    assert_uses_tma(compiled, "fetched =")


def test_tensors_past_two_to_the_31_elements(tw_target):
    if tw_target.simulated:
        pytest.skip("needs 18 GB on a Hopper GPU")
    memory = torch.empty(2**33 + 2**28, dtype=torch.bfloat16, device=tw_target.device)
    for strides in (2**32 + 2**20, 0, 64, 512, 1), (4096, 0, 64, 2**26, 1):
        x = memory.as_strided((3, 1, 2, 130, 64), strides)
        x.copy_(integers(*x.shape, device=tw_target.device))
        compiled = check_sum(x, memory.as_strided((3, 1, 130, 64), (*strides[:2], *strides[3:]), 256))
        assert_uses_tma(compiled, "fetched =")
        assert_uses_tma(compiled, "tl.store")


@tw.jit
def doubling_chain(x, iterations):
    i = tl.arange(0, T)
    pointers = x + i[:, None] * T + i[None, :]
    for t in range(iterations):
        fetched = tl.load(pointers + t * T * T)
        tl.store(pointers + (t + 1) * T * T, 2 * tl.dot(fetched, identity(tl.bfloat16)))


def test_a_load_of_what_the_last_iteration_stored_is_not_fetched_early(tw_target):
    x = integers(5, 64, 64, device=tw_target.device)
    expected = torch.stack([x[0] * 2**n for n in range(5)])
    compiled = doubling_chain[(1,)](x, 4)
    assert torch.equal(x, expected)
    assert_refused(compiled, "fetched =", "writes the same memory first")


@tw.jit
def relay(x, earlier, sums, flags, iterations):
    """Each program waits for the one before it, and adds its own tiles to that one's sum."""
    p, i = tl.atomic_add(flags, 1, sem="relaxed"), tl.arange(0, T)
    tile, total = i[:, None] * T + i[None, :], tl.zeros((T, T), tl.float32)
    while tl.atomic_add(flags + 1, 0, sem="acquire") < p:
        pass
    for t in range(iterations):
        total = tl.dot(tl.load(x + (p * iterations + t) * T * T + tile), identity(tl.bfloat16), total)
        total = tl.dot(tl.load(earlier + p * T * T + tile, t == 0, 0.0), identity(tl.bfloat16), total)
    tl.store(sums + p * T * T + tile, total)
    tl.debug_barrier()
    tl.atomic_add(flags + 1, 1, sem="release")


def test_programs_that_wait_on_each_other(tw_target):
    programs = 5 if tw_target.simulated else 700
    x = integers(programs, 2, 64, 64, device=tw_target.device, bound=1)
    x[1::2, 0] = -x[: programs - 1 : 2].sum(1)  # which keeps the sums exact
    x[1::2, 1] = 0
    sums, flags = x.new_zeros(programs + 1, 64, 64), torch.zeros(2, dtype=torch.int32, device=tw_target.device)
    compiled = relay[(programs,)](x, sums, sums[1:], flags, 2)
    assert torch.equal(sums[1:].float(), x.float().sum(1).cumsum(0))
    assert not compiled.metadata.persistent


@tw.jit
def matmul(a, b, c, M, N, K, am, ak, bk, bn, cm, BM: tl.constexpr, BN: tl.constexpr):
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, T)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, T):
        depth = start + k
        left = tl.load(a + m[:, None] * am + depth[None, :] * ak, (m[:, None] < M) & (depth[None, :] < K), 0.0)
        right = tl.load(b + depth[:, None] * bk + n[None, :] * bn, (depth[:, None] < K) & (n[None, :] < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m[:, None] * cm + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


@pytest.mark.parametrize(
    "orders", ["nt", *(pytest.param(orders, marks=pytest.mark.slow) for orders in ("nn", "tn", "tt"))]
)
@pytest.mark.tw_requires("wgmma")
def test_clusters_share_tiles_whose_rows_start_inside_a_sector(tw_target, orders):
    shapes = [(72, 200), (200, 200), (328, 72)] + ([] if tw_target.simulated else [(3080, 3336), (4104, 2056)])
    for m, n in shapes:
        a, b = (integers(*shape, device=tw_target.device, bound=4) for shape in ((m, 200), (200, n)))
        a, b = (x if order == "n" else x.T.contiguous().T for x, order in zip((a, b), orders))
        c, grid = torch.full((m + 1, n + 8), UNTOUCHED, device=tw_target.device), (tw.cdiv(m, 128), tw.cdiv(n, 256))
        expected = c.clone()
        expected[:m, :n] = a.double() @ b.double()
        compiled = matmul[grid](a, b, c, m, n, 200, *a.stride(), *b.stride(), n + 8, 128, 256, num_warps=8)
        assert torch.equal(c, expected), (m, n)
        is_shared = orders == "nt"  # in the other orders a tile is wider than it is tall, and pairing would not pay
        assert compiled.metadata.cluster == 1 + is_shared and ("multicast::cluster" in compiled.asm["ptx"]) == is_shared


@pytest.mark.tw_requires("wgmma")
def test_the_unreal_program_that_fills_a_pair_asserts_nothing(tw_target):
    @tw.jit
    def marks_itself(a, b, c, marks, K):
        m, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 256), tl.arange(0, T)
        total, mark = tl.zeros((128, 256), tl.float32), marks + tl.program_id(0)
        for start in range(0, K, T):
            live = (start + k < K)[None, :]
            left = tl.load(a + m[:, None] * K + start + k, live, 0.0)
            total = tl.dot(left, tl.load(b + n[:, None] * K + start + k, live, 0.0).T, total)
        tl.store(c + m[:, None] * 256 + n, total)
        tl.device_assert(tl.load(mark) == 0, "marked twice")
        tl.store(mark, 1)
        tl.debug_barrier()
        tl.device_assert(tl.load(mark) == 1, "not marked")

    a, c = torch.ones(256, 200, device=tw_target.device).half(), torch.zeros(128, 256, device=tw_target.device)
    marks = torch.zeros(1, dtype=torch.int32, device=tw_target.device)
    compiled = marks_itself[(1,)](a, a, c, marks, 200, num_warps=8, debug=True)
    assert compiled.metadata.cluster == 2 and marks.item() == 1 and (c == 200).all()


@pytest.mark.tw_requires("wgmma")
def test_programs_are_not_paired_if_one_overwrites_an_index_that_it_loads_through(tw_target):
    @tw.jit
    def takes_its_ticket(a, b, c, tickets, K):
        m, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 256), tl.arange(0, T)
        total, ticket = tl.zeros((128, 256), tl.float32), tickets + tl.program_id(0)
        for start in range(0, K, T):
            live = (start + k < K)[None, :]
            left = tl.load(a + m[:, None] * K + start + k, live, 0.0)
            total = tl.dot(left, tl.load(b + n[:, None] * K + start + k, live, 0.0).T, total)
        tl.store(c + m[:, None] * 256 + n, total + tl.load(a + tl.load(ticket)))
        tl.store(ticket, 1 << 30)

    a, c = torch.ones(256, 200, device=tw_target.device).half(), torch.zeros(128, 256, device=tw_target.device)
    compiled = takes_its_ticket[(1,)](a, a, c, torch.zeros(1, dtype=torch.int32, device=a.device), 200, num_warps=8)
    assert compiled.metadata.cluster == 1 and (c == 201).all()


@tw.jit
def accumulate_in_memory(x, before, after, iterations):
    tile = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    for t in range(iterations):
        so_far, fetched = tl.load(before + tile), tl.load(x + t * T * T + tile)
        tl.store(after + tile, so_far + tl.dot(fetched, identity(tl.bfloat16)))


def test_a_store_lands_before_the_next_iteration_reads_it_through_another_argument(tw_target):
    x, total = integers(3, 64, 64, device=tw_target.device), torch.zeros(64, 64, device=tw_target.device)
    compiled = accumulate_in_memory[(1,)](x, total, total, 3)
    assert torch.equal(total, x.float().sum(0))
    assert_refused(compiled, "tl.store", "must stay in order with it")


@tw.jit
def overwrite(x, out, iterations):
    """Rows of 64 columns go by TMA, and those of 63 by the threads."""
    tile = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    for t in range(iterations):
        product = tl.dot(tl.load(x + t * T * T + tile), identity(tl.bfloat16))
        tl.store(out + tile, product, tl.arange(0, T)[None, :] < T - t % 2)


def test_the_last_store_to_a_place_wins_whichever_way_each_goes(tw_target):
    x, out = integers(4, 64, 64, device=tw_target.device), torch.zeros(64, 64, device=tw_target.device)
    assert_uses_tma(overwrite[(1,)](x, out, 4), "tl.store")
    assert torch.equal(out, torch.cat([x[3, :, :63], x[2, :, 63:]], 1).float())
