"""Tiles that loops carry share and reuse buffers; none may be overwritten while it is still needed."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def step(a, b, KIND: tl.constexpr):
    if KIND == "swap":
        return b, a
    elif KIND == "fibonacci":
        return a + b, a
    elif KIND == "mixed":
        return a + b, a - b
    elif KIND == "transposed":
        return a + tl.trans(a), tl.trans(b)
    elif KIND == "flipped":
        return a - tl.flip(a, 1) * 2, b + tl.flip(a, 0)
    elif KIND == "product":
        return tl.dot(a, b, a), b
    elif KIND == "accumulated":
        return tl.dot(b, b, a), b + a
    elif KIND == "twice":
        c = a * 2 + b
        return c, c
    else:
        return a - tl.max(a, 1)[:, None], b + tl.sum(a, 0)[None, :]


STEPS = {
    "swap": lambda a, b: (b, a),
    "fibonacci": lambda a, b: (a + b, a),
    "mixed": lambda a, b: (a + b, a - b),
    "transposed": lambda a, b: (a + a.T, b.T),
    "flipped": lambda a, b: (a - a.flip(1) * 2, b + a.flip(0)),
    "product": lambda a, b: (a @ b + a, b),
    "accumulated": lambda a, b: (b @ b + a, b + a),
    "twice": lambda a, b: (a * 2 + b, a * 2 + b),
    "reduced": lambda a, b: (a - a.amax(1, keepdim=True), b + a.sum(0)),
}


@tw.jit
def iterate(x, iterations, KIND: tl.constexpr):
    at = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(at), tl.load(at + 1024)
    first = a
    for _ in range(iterations):
        a, b = step(a, b, KIND)
    tl.store(at, a + first)
    tl.store(at + 1024, b)


@pytest.mark.parametrize("kind", STEPS)
def test_carried_tiles(kind):
    x = torch.randint(-1, 2, (2, 32, 32)).float()
    a, b = start = x.clone()
    for _ in range(3):
        a, b = STEPS[kind](a, b)
    iterate[(1,)](x, 3, kind)
    assert torch.equal(x, torch.stack([a + start[0], b]))


@tw.jit
def long_chain(x):
    at = x + tl.arange(0, 64)
    value = tl.load(at)
    for n in tl.static_range(700):
        value = value * 3 + n
        at = at + 1
    tl.store(at - 700, value)


def test_a_chain_longer_than_pythons_stack():
    x = torch.arange(64, dtype=torch.int32)
    expected = x.clone()
    for n in range(700):
        expected = expected * 3 + n
    long_chain[(1,)](x)
    assert torch.equal(x, expected)


@tw.jit
def totals(x, out, n, BLOCK: tl.constexpr):
    total, peak, kept = (
        tl.full((2, BLOCK), 1, tl.int32),
        tl.full((2, BLOCK), -50, tl.int32),
        tl.zeros((2, BLOCK), tl.int32),
    )
    rows, mismatched, running = tl.arange(0, 2), kept, kept
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)[None, :]
        part = tl.load(x + rows[:, None] * n + j, mask=j < n, other=0)
        total, peak, mismatched = total + part, tl.maximum(part - 99, peak), mismatched + part
        kept += part
        running += kept
    tl.store(out + rows, tl.sum(total, 1))
    tl.store(out + 2 + rows, tl.max(peak, 1))
    tl.store(out + 4 + rows, tl.max(mismatched, 1))
    tl.store(out + 6 + rows, tl.sum(kept, 1) + tl.sum(running, 1))


@pytest.mark.parametrize("n", [0, 592])
def test_accumulators_that_are_only_reduced(n):
    x, out = torch.randint(-60, 60, (2, n), dtype=torch.int32), torch.empty(4, 2, dtype=torch.int32)
    totals[(1,)](x if n else out, out, n, 128)
    parts = torch.nn.functional.pad(x, (0, -n % 128)).view(2, tw.cdiv(n, 128), 128)
    peak = (x.amax(1) - 99).clamp(min=-50) if n else torch.tensor([-50, -50])
    expected = [x.sum(1) + 128, peak, parts.sum(1).amax(1), x.sum(1) + parts.cumsum(1).sum((1, 2))]
    assert out.tolist() == torch.stack(expected).tolist()


@tw.jit
def masked_totals(x, out, n):
    total, peak = tl.full((128,), 0.5, tl.float32), tl.full((128,), -50.0, tl.float32)
    for start in range(0, n, 128):
        j = start + tl.arange(0, 128)
        part = tl.load(x + j)
        total = tl.where(j < n, total + part, total)
        peak = tl.where(j % 200 < 100, tl.maximum(part, peak), peak)
    tl.store(out, tl.sum(total))
    tl.store(out + 1, tl.max(peak))


def test_accumulators_under_a_mask():
    x, out = torch.randperm(384).float(), torch.empty(2)
    masked_totals[(1,)](x, out, 300)
    assert out.tolist() == [x[:300].sum() + 64, x[torch.arange(384) % 200 < 100].max()]


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_accumulators_keep_what_is_not_finite_only_where_it_is_live(special):
    out, live = torch.empty(2), torch.arange(384) % 200 < 100
    for place in (slice(5, 6), slice(150, 151), slice(350, 351), slice(None)):
        x = torch.randperm(384).float()
        x[place] = special
        masked_totals[(1,)](x, out, 300)
        peak = x[live].nan_to_num(-50, torch.inf, -50).max()
        torch.testing.assert_close(out, torch.stack([x[:300].sum() + 64, peak]), rtol=0, atol=0, equal_nan=True)


@tw.jit
def best(x, out, K: tl.constexpr):
    i = tl.arange(0, 1024)
    values = tl.load(x + tl.program_id(0) * 1024 + i)
    for k in tl.static_range(K):
        at = tl.argmax(values, 0)
        tl.store(out + tl.program_id(0) * K + k, at)
        values = tl.where(i == at, -1e30, values)


def test_an_unrolled_chain_of_reductions_prefetches_in_few_of_its_loops():
    x, out = torch.randn(3, 1024), torch.zeros(3, 12, dtype=torch.int64)
    best[(3,)](x, out, 12)
    assert torch.equal(out, x.topk(12).indices)
    longer, shorter = (best.compile(x, out, k, target="cpu").asm["llvm"].count("@llvm.prefetch") for k in (12, 6))
    assert longer == shorter > 0


@tw.jit(do_not_specialize=["n"])
def many_loops(x, out, n):
    i = tl.arange(0, 64)
    total, peak = tl.zeros((64,), tl.int32), 0
    for _ in range(2):
        for k in tl.static_range(33):
            for _ in range(n):
                total += tl.load(x + i) * k
                x += 1
            peak = tl.maximum(peak, tl.max(total))
    tl.store(out + i, total - peak)


def test_a_long_kernel_is_cut_into_functions_that_hand_on_its_values():
    x, out = torch.randint(-99, 99, (262,), dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    many_loops[(1,)](x, out, 3)
    totals = (x.unfold(0, 64, 1)[:198].view(66, 3, 64).sum(1) * (torch.arange(66) % 33)[:, None]).cumsum(0)
    assert torch.equal(out.long(), totals[-1] - totals.max().clamp(min=0))
    assert many_loops.compile(x, out, 3, target="cpu").asm["llvm"].count("call void @tw_many_loops.part") > 1
