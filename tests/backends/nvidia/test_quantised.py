"""Weights that are unpacked by bit tricks, and products that are scaled block by block, against PyTorch."""

import runpy

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)

# Text that means the same in a kernel and in PyTorch, where `t` is the module. Some fit bf16 or fp16 only just, some
# only just not, and some wrap or make a -0.
LOW, ZERO, WIDE = "(x >> 3 & 15)", "(y & 15)", ".to(t.float32)"
FORMULAS = f"""
    {LOW} - 8; 8 - {LOW}; {LOW} + {ZERO}; {LOW} - {ZERO}; ({LOW} - 8) - ({ZERO} + 3); x & 0x55; x & 127; x & 255
    x & 1023; x & 2047; (x & 127) + 129; (x & 127) + 130; (x & 127) - 128; (x & 127) - 129; (x & 127) + (y & 127) + 3
    (x & 1023) - 1025; x << 28 >> 28; x >> 24; x >> 23; x.to(t.int8); x.to(t.int8) - y.to(t.int8); x.to(t.uint8)
    x.to(t.uint8) >> 4; {LOW}.to(t.uint8) - {ZERO}.to(t.uint8); ({LOW} - 8).to(t.uint8).to(t.int32); x.to(t.int16) & 7
    ({LOW} + 120).to(t.int8); x.to(t.int64) & 7; (x >> 24) + 200 - (y >> 24); {LOW}{WIDE} - 7.5; {LOW}{WIDE} * -1.0
    {LOW}{WIDE} - {ZERO}{WIDE}; (x & 511){WIDE} * s{WIDE}; x.to(t.int8){WIDE} * s{WIDE}; s{WIDE} * ({LOW}{WIDE} - 8)
    ({LOW}{WIDE} - {ZERO}{WIDE}) * s{WIDE}; ({LOW} - 8){WIDE} * (s{WIDE} * 1.001)
"""
FORMULAS = [text.strip() for line in FORMULAS.strip().splitlines() for text in line.split(";")]
KERNEL = """
import tilewright as tw
import tilewright.language as t

@tw.jit
def unpack(xs, ys, scales, out):
    i = t.arange(0, 2048)
    x, y, s = t.load(xs + i), t.load(ys + i), t.load(scales + i)
"""


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_bit_tricks_change_no_bit(tw_target, dtype, tmp_path):
    stores = [f"    t.store(out + {2048 * n} + i, ({text}).to(s.dtype))\n" for n, text in enumerate(FORMULAS)]
    (tmp_path / "kernel.py").write_text(KERNEL + "".join(stores))
    generator = torch.Generator().manual_seed(0)
    x, y, bits = torch.randint(-(2**31), 2**31, (3, 2048), generator=generator).int()
    x, s = x & -2048 | torch.arange(2048).int(), bits.short().view(dtype)  # with subnormals and NaN
    s[:64], s[64:128], s[128:192] = torch.inf, -0.0, torch.finfo(dtype).max
    out = torch.empty(len(FORMULAS), 2048, dtype=dtype, device=tw_target.device)
    kernel = runpy.run_path(str(tmp_path / "kernel.py"))["unpack"]
    compiled = kernel[(1,)](*(each.to(out.device) for each in (x, y, s)), out, num_warps=16)
    for text, found in zip(FORMULAS, out.cpu()):
        wanted = eval(text, {"x": x, "y": y, "s": s, "t": torch}).to(dtype)
        assert ((found.view(torch.int16) == wanted.view(torch.int16)) | found.isnan() & wanted.isnan()).all(), text
    assert sum("bit tricks" in remark.text for remark in compiled.remarks) >= 20


@tw.jit
def int4_product(a, words, scales, c, K, M: tl.constexpr):
    m, n = tl.arange(0, M), tl.arange(0, 64)
    total = tl.zeros((M, 64), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        digits = tl.load(words + k[:, None] // 8 * 64 + n[None, :]) >> (k[:, None] % 8 * 4) & 15
        scale = tl.load(scales + start // 64 * 64 + n)[None, :]
        weights = ((digits.to(tl.float32) - 8) * scale.to(tl.float32)).to(tl.bfloat16)
        total = tl.dot(tl.load(a + m[:, None] * K + k[None, :]), weights, total)
    tl.store(c + m[:, None] * 64 + n[None, :], total)


@pytest.mark.parametrize("rows", [16, 64])
def test_packed_weights_reach_the_dot_with_no_conversion_or_regrouping(tw_target, rows):
    torch.manual_seed(0)
    a, scales = torch.randint(-3, 4, (rows, 192)).bfloat16(), torch.randint(-3, 4, (3, 64)).bfloat16()
    words, c = torch.randint(-(2**31), 2**31, (24, 64)).int(), torch.empty(rows, 64, device=tw_target.device)
    ptx = int4_product[(1,)](*(each.to(c.device) for each in (a, words, scales)), c, 192, rows).asm["ptx"]
    digits = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).view(192, 64)
    assert torch.equal(c.cpu(), a.float() @ ((digits - 8) * scales.float().repeat_interleave(64, 0)))
    assert "cvt.rn" not in ptx and ptx.count("prmt") <= ptx.count("lop3") + 4


@tw.jit(do_not_specialize=["K"])
def packed_product(a, words, c, K, along_k, along_n, PLACE: tl.constexpr, MASK: tl.constexpr, FIRST: tl.constexpr):
    """PLACE is what to xor a weight's place in its word with, and what to add to that."""
    m, n, per_word = tl.arange(0, 16), tl.arange(0, 64), words.dtype.element_ty.primitive_bitwidth // 4
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        places = ((k + FIRST) % per_word ^ PLACE[0]) + PLACE[1]
        packed = tl.load(words + k[:, None] // per_word * along_k + n[None, :] * along_n)
        weights = (packed >> places[:, None] * 4 & MASK).to(tl.float16)
        total = tl.dot(tl.load(a + m[:, None] * 320 + k[None, :]), weights, total)
    tl.store(c + m[:, None] * 64 + n[None, :], total)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "is_k_major", "place", "mask", "first", "is_by_bytes"),
    [
        (torch.int32, False, (0, 0), 15, 0, True),
        slow(torch.int32, False, (1, 0), 15, 0, False),  # the high nibble comes first
        slow(torch.int32, True, (0, 0), 15, 0, True),
        slow(torch.int32, False, (6, 0), 7, 0, True),  # the bytes are in reverse
        slow(torch.int16, True, (0, 0), 15, 0, True),
        slow(torch.int8, True, (0, 0), 15, 0, True),
        slow(torch.uint8, False, (0, 0), 15, 0, True),
        slow(torch.int32, False, (0, 0), 31, 0, False),  # a digit reaches into the next byte
        slow(torch.int32, False, (0, 0), 15, 1, False),  # so does a pair
        slow(torch.int16, False, (0, 2), 15, 0, False),  # the last pair is the sign
    ],
)
def test_two_weights_are_unpacked_together_only_if_they_share_a_byte(
    tw_target, dtype, is_k_major, place, mask, first, is_by_bytes
):
    torch.manual_seed(0)
    per_word, k = 2 * dtype.itemsize, torch.arange(320)
    a, words = torch.randint(-3, 4, (16, 320)).half(), torch.randint(-(2**31), 2**31, (320 // per_word, 64)).to(dtype)
    words = words.T.contiguous().T if is_k_major else words
    weights = words.int()[k // per_word] >> (((k + first) % per_word ^ place[0]) + place[1])[:, None] * 4 & mask
    for depth in (0, 64, 256, 320):
        c = torch.empty(16, 64, device=tw_target.device)
        compiled = packed_product[(1,)](
            a.to(c.device), words.to(c.device), c, depth, *words.stride(), place, mask, first
        )
        assert torch.equal(c.cpu(), a[:, :depth].float() @ weights[:depth].float())
    assert any("a byte at a time" in remark.text for remark in compiled.remarks) == is_by_bytes
    if dtype is torch.int32 and not is_k_major:  # so the odd depths met the iteration that follows the pairs
        assert any("two iterations' dots" in remark.text for remark in compiled.remarks)


@tw.jit
def digits_of_one_word(word, out, limit):
    k = tl.arange(0, 256)
    k = tl.max_contiguous(tl.multiple_of(tl.where(k < limit, k, 0), 256), 256)
    tl.store(out + tl.arange(0, 256), (tl.load(word) >> k % 8 * 4 & 15).to(tl.float16))


def test_an_index_that_falls_back_under_a_hint_keeps_its_place_in_the_word(tw_target):
    word, out = torch.tensor([0x76543210], dtype=torch.int32), torch.empty(256).half().to(tw_target.device)
    compiled = digits_of_one_word[(1,)](word.to(out.device), out, 101, disable="program-packing")
    assert out.tolist() == [k % 8 if k < 101 else 0 for k in range(256)]
    assert any("bit tricks" in remark.text for remark in compiled.remarks)


@tw.jit
def digits_by_narrow_places(word, out):
    i = tl.arange(0, 256)
    tl.store(out + i, (tl.load(word) >> (i % 64).to(tl.int8) % 8 * 4 & 15).to(tl.float16))


def test_a_place_in_the_word_may_have_a_type_that_cannot_count_the_tile(tw_target):
    word, out = torch.tensor([0x76543210], dtype=torch.int32), torch.empty(256).half().to(tw_target.device)
    compiled = digits_by_narrow_places[(1,)](word.to(out.device), out, disable="program-packing")
    assert out.tolist() == [k % 8 for k in range(256)]
    assert any("bit tricks" in remark.text for remark in compiled.remarks)


@tw.jit
def block_scaled(a, b, row_scales, column_scales, c, steps, ALTERNATING: tl.constexpr):
    i = tl.arange(0, 64)
    total, tile = tl.zeros((64, 64), tl.float32), i[:, None] * 64 + i[None, :]
    for step in range(steps):
        product = tl.dot(tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile).T)
        product *= tl.load(row_scales + step * 64 + i)[:, None]
        total = (-total if ALTERNATING else total) + product * tl.load(column_scales + step * 64 + i)[None, :]
    tl.store(c + tile, total)


@pytest.mark.parametrize(("alternating", "warps"), [(False, 4), (True, 4), (True, 8)])
def test_each_product_meets_its_own_scales_in_order(tw_target, alternating, warps):
    torch.manual_seed(0)
    (a, b), (rows, columns) = torch.randint(-2, 3, (2, 9, 64, 64)).float(), torch.randint(1, 9, (2, 9, 64)).float()
    terms = a @ b.mT * rows[:, :, None] * columns[:, None, :]
    inputs = [
        each.to(tw_target.device) for each in (a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), rows, columns)
    ]
    for steps in (0, 2, 3, 9):
        c = torch.empty(64, 64, device=tw_target.device)
        compiled = block_scaled[(1,)](*inputs, c, steps, alternating, num_warps=warps)
        assert ("ping_pong" in compiled.asm["lanes"]) == (warps == 8)
        signs = (-1.0 if alternating else 1.0) ** torch.arange(steps).flip(0)
        assert torch.equal(c.cpu(), (terms[:steps] * signs[:, None, None]).sum(0))


@tw.jit
def scaled_by_groups(a, b, scales, c, steps, first, N, group, live, WRITES: tl.constexpr):
    i = tl.arange(0, 64)
    n, tile = (first + i) % N, i[:, None] * 64 + i[None, :]
    total, of_columns = tl.zeros((64, 64), tl.float32), scales + 64 + n // group
    for step in range(steps):
        scale = tl.load(of_columns + step * 256, i < live, other=3.0)
        if WRITES:
            tl.store(scales + 64 + step * 256 + i, 0.0)
        total += tl.dot(tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile).T) * scale[None, :]
    tl.store(c + tile, total)


@pytest.mark.parametrize("writes", [False, True])
def test_one_scale_stands_for_a_tile_only_where_all_are_that_one(tw_target, writes):
    torch.manual_seed(0)
    (a, b), scales, i = torch.randint(-2, 3, (2, 3, 64, 64)).half(), torch.randperm(768).float(), torch.arange(64)
    # One group; two; a tile that wraps round into its own group, or into another; negative indices; and masks.
    tiles = [(128, 512, 64), (32, 512, 64), (64, 96, 128), (128, 160, 64), (-32, 512, 48), (0, 512, 16)]
    for (first, size, group), live in [*((tile, 64) for tile in tiles), (tiles[0], 48), (tiles[0], 0)]:
        c = torch.empty(64, 64, device=tw_target.device)
        inputs = [each.to(c.device, copy=True) for each in (a, b, scales)]
        compiled = scaled_by_groups[(1,)](*inputs, c, 3, first, size, group, live, writes)
        chosen = scales.view(3, 256)[:, 64 + (first + i).fmod(size).div(group, rounding_mode="trunc")]
        assert torch.equal(c.cpu(), (a.float() @ b.float().mT * chosen.where(i < live, 3.0)[:, None]).sum(0))
        assert any("as one number" in remark.text for remark in compiled.remarks) != writes
