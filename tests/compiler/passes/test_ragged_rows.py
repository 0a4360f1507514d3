"""Rows that start and end anywhere move in vectors, and touch nothing outside themselves."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

GUARD = 99


@tw.jit
def weighted_rows(x, weight, out, sums, lengths, x_pitch, out_pitch, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        part = tl.load(x + row * x_pitch + j, mask=j < length, other=1).to(tl.float32)
        total += part * (j % 5)
        tl.store(out + row * out_pitch + j, part * tl.load(weight + j, mask=j < length), mask=j < length)
    tl.store(sums + row, tl.sum(total))


@pytest.mark.parametrize(
    "source, result, x_pitch, out_pitch",
    [
        (torch.bfloat16, torch.bfloat16, 1101, 1103),
        (torch.float16, torch.float32, 1101, 1104),
        (torch.int8, torch.float16, 1104, 1101),
    ],
)
def test_every_misalignment_and_length(tw_target, source, result, x_pitch, out_pitch):
    block, lengths = 512, [0, 1, 3, 8, 9, 505, 511, 512, 513, 519, 1024, 1100]
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-3, 4, (len(lengths), x_pitch), generator=generator).to(source)
    weight = torch.randint(-3, 4, (max(lengths),), generator=generator).to(source)
    out, sums = torch.full((len(lengths), out_pitch), GUARD).to(result), torch.zeros(len(lengths))
    expected, expected_sums = out.clone(), []
    for row, length in enumerate(lengths):
        expected[row, :length] = x[row, :length].float() * weight[:length].float()
        padded = torch.cat([x[row, :length].float(), torch.ones(-length % block)])
        expected_sums.append((padded * (torch.arange(len(padded)) % 5)).sum().item())
    tensors = [t.to(tw_target.device) for t in (x, weight, out, sums, torch.tensor(lengths, dtype=torch.int32))]
    weighted_rows[(len(lengths),)](
        *tensors, x_pitch, out_pitch, block, num_warps=1 if tw_target.subgroup_size > 16 else 2
    )
    assert torch.equal(tensors[2].cpu(), expected)
    assert tensors[3].tolist() == expected_sums


@tw.jit
def running_totals(x, out, pitch, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * pitch + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    tl.store(out + at, tl.cumsum(tl.load(x + at, mask=inside)), mask=inside)


def test_a_kernel_that_sees_the_order_is_not_rotated(tw_target):
    x = torch.arange(3 * 777, dtype=torch.int32, device=tw_target.device).reshape(3, 777) % 7
    out = torch.zeros_like(x)
    running_totals[(3,)](x, out, 777, 777, 1024)
    assert torch.equal(out, x.cumsum(1).int())


def test_odd_rows_compile_to_16_byte_accesses():
    types = [torch.bfloat16] * 3 + [torch.float32, torch.int32]
    ptx = weighted_rows.compile(*types, 12345, 12345, 4096, target="sm_90a").asm["ptx"]
    assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx


@tw.jit
def sum_of_rows(x, out, pitch, n, ROWS: tl.constexpr):
    i, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for row in tl.static_range(ROWS):
        total += tl.load(x + row * pitch + i, mask=i < n)
    tl.store(out + i, total, mask=i < n)


def test_a_kernel_with_very_many_rows_stays_small():
    compiled = sum_of_rows.compile(torch.float32, torch.float32, 777, 777, 25, target="sm_90a")
    assert "row.load" not in compiled.asm["layouts"]
    assert any("more than 24" in remark.text for remark in compiled.remarks)


@tw.jit
def as_inductor_writes_it(x, out, peaks, rows, n, BLOCK: tl.constexpr):
    row, within = tl.program_id(0) + tl.arange(0, 1)[:, None], tl.arange(0, BLOCK)[None, :]
    highest = tl.full([1, BLOCK], -99, tl.int32)
    for start in range(0, n, BLOCK):
        is_live = (start + within < n) & (row < rows)
        highest = tl.maximum(highest, tl.load(x + row * n + start + within, is_live, -99))
    peak = tl.sum(tl.max(highest, 1)[:, None], 0)[None, :]
    tl.store(peaks + row, peak, row < rows)
    for start in range(0, n, BLOCK):
        is_live = (start + within < n) & (row < rows)
        tl.store(out + row * n + start + within, tl.load(x + row * n + start + within, is_live) - peak, is_live)


def test_axes_of_size_one_do_not_hide_a_row(tw_target):
    x = torch.randint(-90, 900, (4, 1101), generator=torch.Generator().manual_seed(0)).to(tw_target.device, torch.int16)
    out, peaks = torch.full_like(x, GUARD), torch.full((4,), GUARD, dtype=torch.int32, device=x.device)
    as_inductor_writes_it[(4,)](x, out, peaks, 3, 1101, 1024)
    assert torch.equal(out[:3], x[:3] - x[:3].amax(1, True)) and (out[3] == GUARD).all()
    assert peaks.tolist() == [*x[:3].amax(1).tolist(), GUARD]
    assert "row.store" in as_inductor_writes_it.compile(x, out, peaks, 3, 1101, 1024, target="sm_80").asm["layouts"]
