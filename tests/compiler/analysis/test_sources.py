"""Addresses and masks that come from long chains, or from chains that use each step twice, compile and are right."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.analysis.index import AffineReader, IndexAnalysis
from tilewright.compiler.analysis.index.addresses import terms_of
from tilewright.compiler.analysis.sources import inputs_first
from tilewright.compiler.ir import Builder, Function, Location, Value
from tilewright.compiler.ir import types as t


def test_a_node_comes_once_and_after_its_inputs():
    assert inputs_first([5000], lambda n: [n - 1, n - 2, n - 1] if n > 1 else [0] * n) == list(range(5001))


def test_terms_are_counted_without_being_listed():
    b, x, y = Builder(), Value(t.int64), Value(t.int64)
    total = b.add(x, y)
    for _ in range(60):
        total = b.add(total, total)
    assert terms_of(b.sub(b.add(total, y), 3)) == {x: 2**60, y: 2**60 + 1, None: -3}


@tw.jit
def hashed_row(x, out, n, STEPS: tl.constexpr):
    row, far, i = tl.program_id(0) + n, tl.program_id(1) * n, tl.arange(0, 1024)
    for _ in tl.static_range(STEPS):
        row ^= row >> 3
        far += far
    tl.store(out + (row & 3) * n + far + i, tl.load(x + (row & 3) * n + 1 + i, mask=i < n), mask=i < n)


def test_a_row_that_a_hash_picks(tw_target):
    x, row = torch.arange(4 * 1001 + 1.0, device=tw_target.device), 1001
    for _ in range(41):
        row ^= row >> 3
    out, expected = (x.new_zeros(4, 1001) for _ in range(2))
    hashed_row[(1,)](x, out, 1001, 41)
    expected[row & 3] = x[1:].view(4, 1001)[row & 3]
    assert torch.equal(out, expected)


@tw.jit
def unrolled_addressing(a, b, c, n, zero, iterations, ADDITIONS: tl.constexpr, STEPS: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, 16)
    rows, live, depths = i, i < n, k
    for _ in tl.static_range(ADDITIONS):
        rows += zero
    for step in tl.static_range(STEPS):
        live = (live & (i < n + step)) & (live & (i < n + zero + step))
    acc = tl.zeros((64, 16), tl.float32)
    for iteration in range(iterations):
        x = tl.load(a + rows[:, None] * 32 + depths[None, :], mask=live[:, None], other=0.0)
        acc = tl.dot(x, tl.load(b + depths[:, None] * 16 + k[None, :]), acc)
        for step in tl.static_range(STEPS):
            if step == iteration:
                depths += 16
    tl.store(c + i[:, None] * 16 + k[None, :], acc)


def test_a_dot_whose_addressing_is_unrolled(tw_target):
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, shape, device=tw_target.device).half() for shape in ((64, 32), (32, 16)))
    c, expected = torch.empty(64, 16, device=tw_target.device), a.float() @ b.float()
    unrolled_addressing[(1,)](a, b, c, 50, 0, 2, 400, 32)
    expected[50:] = 0
    assert torch.equal(c, expected)


@pytest.mark.parametrize(
    "index_type, recast, shape, cause",
    [
        (t.uint32, False, (8, 8), "computed in uint32"),
        (t.int16, False, (8, 8), "computed in int16"),
        (t.int32, True, (8, 8), "recast"),
        (t.int32, False, (4, 16), "because of `tl.reshape(x, 4, 16)`"),
    ],
    ids=str,
)
def test_a_tile_that_is_not_affine_is_told_why(index_type, recast, shape, cause, tmp_path):
    (source := tmp_path / "kernel.py").write_text("tl.reshape(x, 4, 16)\n")
    b = Builder()
    b.location = Location(str(source), 1, 0, 20)
    indices = b.cast(b.add(b.mul(b.indices((8, 8), 0), 100), b.indices((8, 8), 1)), index_type)
    pointers = b.offset(Value(t.PointerType(t.int1)), b.reshape(indices, shape))
    pointers = b.bitcast(pointers, t.PointerType(t.int8)) if recast else pointers
    reader = AffineReader(b, IndexAnalysis(Function("addresses", [], b.block)))
    assert cause in reader.matrix(pointers, b.constant(True, t.int1.with_shape(shape)))
