"""A small kernel for each form of loop that the scheduler covers: what it says of the loop, and the exact result."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

hopper_only = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
ROTATED = "each iteration's last dots overlap the next one's work"


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def said(compiled, topic="pipeline"):
    return [remark.text for remark in compiled.remarks if remark.topic == topic]


def small_integers(*shape, device, dtype=torch.float16):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(len(shape))).to(device, dtype)


@tw.jit
def square(x, number, ROWS: tl.constexpr = 64):
    return x + number * ROWS * 64 + tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]


@tw.jit
def term(a, b, step, ROWS: tl.constexpr):
    return tl.dot(tl.load(square(a, step, ROWS)), tl.load(square(b, step)))


@tw.jit
def sum_of_products(a, b, table, lock, out, n, FORM: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, 64), tl.float32)
    if FORM == "barrier before":
        tl.debug_barrier()
    if FORM == "while":
        step = 0
        while step < n:
            total += term(a, b, step, ROWS)
            step += 1
    elif FORM == "while in a for":
        for outer in range(2):
            step = outer
            while step * step < n * n:
                total += term(a, b, step, ROWS)
                step += 2
    elif FORM == "break":
        for step in range(9):
            if step >= n:
                break
            total += term(a, b, step, ROWS)
    elif FORM == "packed":  # only the chosen tiles are there, one after another
        left, right = square(a, 0, ROWS), square(b, 0)
        for step in range(n):
            if tl.load(table + step) == 0:
                continue
            total += tl.dot(tl.load(left), tl.load(right))
            left, right = left + ROWS * 64, right + 4096
    elif FORM == "nested":
        for outer in range(0, n, 2):
            for step in range(outer, tl.minimum(outer + 2, n)):
                total += term(a, b, step, ROWS)
    else:
        for step in tl.range(n, loop_unroll_factor=2 if FORM == "unrolled" else 1):
            if FORM == "if":
                if tl.load(table + step) != 0:
                    total += term(a, b, step, ROWS)
            elif FORM == "page table":
                total += term(a, b, tl.load(table + step), ROWS)
            elif FORM == "gate":
                total += term(a, b, step, ROWS) * tl.load(table + step)
            else:
                total += term(a, b, step, ROWS)
    if FORM == "lock after":
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
    tl.store(square(out, 0, ROWS), total)
    if FORM == "lock after" or FORM == "counter after":
        tl.debug_barrier()
        tl.atomic_add(lock, 1)


FORMS = ["while", "nested", "unrolled", "if", "page table", "gate", "barrier before", "lock after", "counter after"]
FORMS += ["while in a for", "break", "packed"]
TABLE = [2, 0, 4, 1, 0]
QUICK = {("sm_80", "if"), ("sm_80", "packed"), ("sm_90a", "if"), ("sm_90a", "lock after")}


@pytest.mark.parametrize(
    "tw_target, form",
    [
        pytest.param(target, form, marks=() if (target, form) in QUICK else pytest.mark.slow)
        for target in ("sm_80", "sm_90a", "sm_100", "sm_120", "gfx950", "bmg")
        for form in FORMS
    ],
    indirect=["tw_target"],
)
def test_a_dots_operands_are_fetched_ahead(tw_target, form):
    device = tw_target.device
    (a, b), table = small_integers(2, 5, 64, 64, device=device), torch.tensor(TABLE, dtype=torch.int32, device=device)
    products, out = a.float() @ b.float(), torch.ones(64, 64, device=device)
    weights = {"if": table != 0, "gate": table, "packed": torch.arange(5, device=device) < 3}.get(
        form, torch.ones_like(table)
    )
    terms = (products[table] if form == "page table" else products) * weights[:, None, None]
    for n in (0, 5):
        compiled = sum_of_products[(1,)](a, b, table, table.new_zeros(1), out, n, form, 64)
        assert torch.equal(out, terms[:n].sum(0))
    if tw_target.name == "bmg" and form in ("if", "break", "packed"):
        assert sum(text == "not pipelined: it is under a condition" for text in said(compiled)) == 2
        return
    expected = {"sm_80": "3 stages of shared", "gfx950": "2 stages of shared", "bmg": "into the cache"}
    assert sum(expected.get(tw_target.name, "producer warps") in text for text in said(compiled)) >= 2
    assert tw_target.name == "bmg" or not any(text.startswith("not ") for text in said(compiled))


@tw.jit
def paged_attention(q, k, table, out, n):
    queries, total = tl.load(square(q, 0)), tl.zeros((64, 64), tl.float32)
    for step in range(n):
        page = tl.load(table + step)
        scores = tl.dot(queries, tl.load(square(k, page)).T)
        total += tl.dot(scores.to(tl.float16), tl.load(square(q, page)))
    tl.store(square(out, 0), total)


@pytest.mark.parametrize("tw_target", slow("gfx942", "bmg"), indirect=True)
def test_a_page_table_goes_ahead_of_operands_that_fill_the_registers(tw_target):
    q, k = small_integers(2, 5, 64, 64, device=tw_target.device)
    table, out = torch.tensor(TABLE, dtype=torch.int32, device=q.device), torch.empty(64, 64, device=q.device)
    compiled = paged_attention[(1,)](q, k, table, out, 5)
    assert torch.equal(out, (q[0].float() @ k[table].float().mT @ q[table].float()).sum(0))
    assert len(said(compiled)) >= 3 and not any(text.startswith("not ") for text in said(compiled))


@tw.jit
def chosen_rows(x, flags, out, n, HOW: tl.constexpr):
    """Rows that are not chosen may not be there at all."""
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for step in range(n):
        flag = tl.load(flags + step)
        if HOW == "by its own sum":
            if tl.sum(total) < 1:
                total += tl.load(x + step * 128 + i)
        elif flag > 0:
            if flag > 1:
                total += tl.load(x + step * 128 + i)
            else:
                total -= tl.load(x + step * 128 + i)
            if HOW == "written":
                tl.store(x + step * 128 + 128 + i, total, step < 2)
    tl.store(out + i, total)


@pytest.mark.parametrize("tw_target", ["sm_80", *slow("sm_90a", "gfx942", "bmg")], indirect=True)
@pytest.mark.parametrize(
    "how, words",
    [("nested", "pipelined through"), ("written", "writes the same memory"), ("by its own sum", "own results")],
)
def test_a_load_under_a_condition_reads_only_where_it_holds(tw_target, how, words):
    flags, x = [2, 1, 2, 0, 0, 0], torch.arange(1.0, 385.0, device=tw_target.device).view(3, 128)
    rows, expected, out = x.clone(), torch.zeros_like(x[0]), torch.empty_like(x[0])
    for step, flag in enumerate(flags[:3]):
        expected += rows[step] * ((step == 0) if how == "by its own sum" else 2 * flag - 3)
        if how == "written" and step < 2:
            rows[step + 1] = expected
    compiled = chosen_rows[(1,)](x, torch.tensor(flags, dtype=torch.int32, device=x.device), out, 6, how)
    assert torch.equal(out, expected)
    assert sum(words in text for text in said(compiled)) >= 1 + (how != "by its own sum")


@tw.jit
def running_sums(x, out, last, n):
    """Its address passes through three variables, and the total before is carried too."""
    i = tl.arange(0, 128)
    x, out, total, before = x + i, out + i, tl.zeros((128,), tl.float32), tl.full((128,), -1, tl.float32)
    row, second, third = 0, 1, 2
    for _ in range(n):
        total, before = 2 * total + tl.load(x + row * 128), total
        tl.store(out, total)
        row, second, third = second, third, third + 1
        out += 128
    tl.store(last + i, before)


@hopper_only
def test_a_batch_of_iterations_stops_with_the_last(tw_target):
    for n in (0, 2, 4, 5, 11):
        x = small_integers(max(n, 1), 128, device=tw_target.device, dtype=torch.float32)
        out, last, totals = torch.zeros_like(x), torch.zeros_like(x[0]), [torch.full_like(x[0], -1), 0 * x[0]]
        compiled = running_sums[(1,)](x, out, last, n)
        for row in x[:n]:
            totals.append(2 * totals[-1] + row)
        assert all(map(torch.equal, out, totals[2:])) and torch.equal(last, totals[-2])
    assert said(compiled) == ["pipelined through 2 stages, in registers, 4 iterations at a time"]


@tw.jit
def attention_like(q, k, v, out, n, FORM: tl.constexpr, ROWS: tl.constexpr):
    queries, turned = tl.load(square(q, 0, ROWS)), tl.load(square(q, 1, ROWS))
    total, other = tl.zeros((ROWS, 64), tl.float32), tl.zeros((ROWS, 64), tl.float32)
    for step in range(3 if FORM == "three iterations" else n):
        keys, values = tl.load(square(k, step)).to(tl.float16), tl.load(square(v, step)).to(tl.float16)
        scores = tl.dot(queries, keys.T)
        if FORM == "two score dots" or FORM == "backward":
            scores += tl.dot(turned, values.T)
        weights = tl.clamp(scores, -1, 1).to(tl.float16)
        total = tl.dot(weights, values if FORM == "fp8 cache" else keys, total)
        if FORM == "backward":
            other = tl.dot(-weights, values, other)
    tl.store(square(out, 0, ROWS), total + other)


@hopper_only
@pytest.mark.parametrize(
    "form", ["two score dots", *slow("keys are values", "fp8 cache", "backward", "three iterations")]
)
def test_the_last_dots_run_under_the_next_iterations_work(tw_target, form):
    q, k, v = small_integers(3, 7, 64, 64, device=tw_target.device, dtype=torch.float32)
    rows = 128 if form == "backward" else 64  # two warpgroups have the registers for it, and play ping-pong
    q = q[:4].view(-1, rows, 64)
    scores = q[0] @ k.mT + (q[1] @ v.mT if form in ("two score dots", "backward") else 0)
    terms = scores.clamp(-1, 1) @ {"fp8 cache": v, "backward": k - v}.get(form, k)
    cache, out = torch.float8_e4m3fn if form == "fp8 cache" else torch.float16, torch.ones_like(q[0])
    for n in (3,) if form == "three iterations" else (0, 2, 7):
        compiled = attention_like[(1,)](q.half(), k.to(cache), v.to(cache), out, n, form, rows, num_warps=rows // 16)
        assert torch.equal(out, terms[:n].sum(0))
    assert ROTATED in said(compiled)


def test_a_slot_is_not_held_through_two_iterations_of_a_ring_with_two():
    arguments = (*[torch.float16] * 3, torch.float32, 7, "two score dots", 64)
    assert ROTATED not in said(attention_like.compile(*arguments, num_stages=2, target="sm_90a"))
