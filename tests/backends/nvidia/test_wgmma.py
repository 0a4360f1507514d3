"""wgmma by itself: ordinary stores place its operands, and small integers make every product exact."""

import itertools
import random
import re
from typing import NamedTuple

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.nvidia.matrix import atoms
from tilewright.backends.nvidia.matrix.descriptors import derive_descriptor
from tilewright.compiler.ir import types as t
from tilewright.compiler.layout.shared import SharedLayout, swizzled

on_hopper = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "s8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
MODES = {16: 0, 128: 1, 64: 2, 32: 3}  # a descriptor's top two bits, by the swizzle's bytes; 16 is none


class Case(NamedTuple):
    dtype: str
    a_from: str
    a_order: str  # "n" has K contiguous, and "t" M
    b_order: str  # "t" has K contiguous, and "n" N
    swizzle: int
    n: int
    tiling: str  # how the right-hand side is cut

    def __str__(self):
        return "-".join(map(str, self))


# The warps, and the widest instruction allowed.
TILINGS = {"whole": (4, 256), "two_warpgroups": (8, 256), "tiles_of_32": (4, 32), "tiles_of_8": (4, 8)}
CASES = [
    Case(*choice)
    for choice in itertools.product(DTYPES, ("shared", "registers"), "nt", "nt", MODES, (8, 16, 64, 256), TILINGS)
    if choice[-1] == "whole" or choice[-2] > (32 if choice[-1] == "tiles_of_32" else 8)
]


def covering(cases):
    """A few cases among which every two choices meet."""
    cases, chosen = random.Random(0).sample(cases, 400), []
    missing = {pair for case in cases for pair in itertools.combinations(enumerate(case), 2)}
    while missing:
        chosen.append(max(cases, key=lambda case: len(missing & {*itertools.combinations(enumerate(case), 2)})))
        missing -= {*itertools.combinations(enumerate(chosen[-1]), 2)}
    return chosen


def product_kernel():
    """A new function each time, since the caches do not know what a test has patched."""

    @tw.jit
    def product(a, b, eye, c, am, ak, bk, bn, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
        m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
        left = tl.load(a + m[:, None] * am + k[None, :] * ak)
        right = tl.load(b + k[:, None] * bk + n[None, :] * bn)
        if eye is not None:  # one dot's result reaches the next in registers
            left = tl.dot(left, tl.load(eye + k[:, None] + k[None, :] * K)).to(left.dtype)
        tl.store(c + m[:, None] * N + n[None, :], tl.dot(left, right))

    return product


def check(case, device, monkeypatch, tmp_path):
    dtype, (warps, widest) = DTYPES[case.dtype], TILINGS[case.tiling]
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(atoms.NvidiaHardware, "widest_swizzle", case.swizzle)
    monkeypatch.setattr(atoms, "WIDEST_WGMMA", widest)
    # Two warpgroups divide the right-hand side, unless each needs whole rows to keep A in its registers.
    m, n = 16 * warps if case.a_from == "registers" else 64, case.n
    k = min(128, max(64, 2 * case.swizzle) // dtype.itemsize)
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-4, 5, (m, k), generator=generator), torch.randint(-4, 5, (k, n), generator=generator)

    def placed(matrix, order):
        matrix = matrix if order == "n" else matrix.T.contiguous().T
        return matrix.float().to(dtype).to(device)

    left, right = placed(a, case.a_order), placed(b, case.b_order)
    eye = placed(torch.eye(k), "n") if case.a_from == "registers" else None
    c = torch.zeros(m, n, dtype=torch.int32 if dtype is torch.int8 else torch.float32, device=device)
    arguments = left, right, eye, c, *left.stride(), *right.stride(), m, n, k
    compiled = product_kernel()[(1,)](*arguments, num_warps=warps, disable="direct-copies")
    assert torch.equal(c.cpu().long(), a @ b)

    ptx, width = compiled.asm["ptx"], min(widest, max(8, n * m // (16 * warps)))
    assert "cp.async" not in ptx
    last = re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)k\d+\.\w+\.(\w+)\.\w+\s+\{[^}]*\},\s*(\{?)", ptx)[-1]
    assert last == (str(width), case.dtype, "{" if case.a_from == "registers" else "")
    # Only 16-bit operands are read with N contiguous, and then a row is no longer than N.
    transposed = dtype.itemsize == 2 and case.b_order == "n"
    line = [line for line in compiled.asm["lanes"].splitlines() if "b_high" in line][-1]
    high = int(re.search(r"b_high\W+(\d+)", line)[1])
    assert re.search(r"transposed\W+\w+, (\w+)", line)[1] == str(transposed)
    assert high >> 30 == MODES[min(case.swizzle, 2 * n) if transposed else case.swizzle]


@on_hopper
@pytest.mark.parametrize("case", covering(CASES), ids=str)
def test_every_pair_of_choices(tw_target, case, monkeypatch, tmp_path):
    check(case, tw_target.device, monkeypatch, tmp_path)


@on_hopper
def test_a_register_cap_that_one_instruction_does_not_fit_is_dropped(tw_target, monkeypatch, tmp_path):
    check(Case("s8", "shared", "t", "n", 32, 256, "two_warpgroups"), tw_target.device, monkeypatch, tmp_path)


@pytest.mark.slow
@on_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_combination(tw_target, case, monkeypatch, tmp_path):
    check(case, tw_target.device, monkeypatch, tmp_path)


@pytest.mark.parametrize("tiling, lengths", [("whole", [4]), ("tiles_of_32", [1] * 8)])
def test_instructions_that_add_to_one_tile_in_turn_are_one_statement(tiling, lengths, monkeypatch, tmp_path):
    """Its results must not share registers with its inputs, which later instructions still read."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(atoms, "WIDEST_WGMMA", TILINGS[tiling][1])
    half = torch.float16
    compiled = product_kernel().compile(half, half, None, torch.float32, 64, 1, 1, 64, 64, 64, 64, target="sm_90a")
    statements = [line for line in compiled.asm["llir"].splitlines() if "wgmma.mma_async" in line]
    assert [line.count("wgmma.mma_async") for line in statements] == lengths
    assert ["=f" not in line for line in statements] == [length > 1 for length in lengths]


def canonical(shape, operand, itemsize, swizzle, k_major, leading, stride):
    """The PTX manual's canonical layouts ("Strides", under "Shared Memory Matrix Layout"), with offsets in bytes."""

    def address(mn, k):
        if k_major:
            linear = mn % 8 * swizzle + mn // 8 * stride + k * itemsize % swizzle + k * itemsize // swizzle * leading
        else:
            along_mn, along_k = (stride, leading) if swizzle == 16 else (leading, stride)
            linear = mn * itemsize % swizzle + mn * itemsize // swizzle * along_mn + k % 8 * swizzle + k // 8 * along_k
        return linear ^ (linear >> 3 & swizzle - 16)

    places = [divmod(1 << bit, shape[1]) for bit in range((shape[0] * shape[1]).bit_length() - 1)]
    return SharedLayout(shape, tuple(address(*(p if operand == "a" else p[::-1])) // itemsize for p in places))


@pytest.mark.parametrize(
    "dtype, swizzle, k_major, leading, stride",
    [
        *[(dtype, 16, True, 128, 256) for dtype in (t.bfloat16, t.float32, t.int8)],
        (t.float16, 16, True, 2048, 128),
        *[(dtype, s, True, 0, 8 * s) for dtype in (t.bfloat16, t.float32, t.float8e4nv) for s in (32, 64, 128)],
        (t.float16, 128, True, 0, 4096),
        (t.bfloat16, 16, False, 2048, 128),
        (t.bfloat16, 16, False, 128, 256),
        (t.bfloat16, 32, False, 256, 2048),
        (t.bfloat16, 32, False, 512, 256),
        (t.bfloat16, 64, False, 512, 2048),
        (t.bfloat16, 128, False, 1024, 2048),
        (t.bfloat16, 128, False, 2048, 1024),
    ],
    ids=str,
)
@pytest.mark.parametrize("operand", "ab")
def test_descriptors_of_the_canonical_layouts(operand, dtype, swizzle, k_major, leading, stride):
    atom = atoms.wgmma(dtype, dtype, t.int32 if dtype is t.int8 else t.float32, 128)
    m, n, k = atom.shape
    layout = canonical((m, k) if operand == "a" else (k, n), operand, dtype.itemsize, swizzle, k_major, leading, stride)
    if (operand, swizzle, k_major) == ("a", 128, False):
        leading = 0  # one row holds all of M, so the hardware never takes this step
    descriptor = derive_descriptor(layout, atom, operand)
    assert descriptor.bits == leading // 16 << 16 | stride // 16 << 32 | MODES[swizzle] << 62
    assert descriptor.transposed != k_major


def test_a_step_along_k_moves_the_start_by_32_bytes_and_then_by_a_panel():
    descriptor = derive_descriptor(swizzled((64, 128), 2, 1), atoms.wgmma(t.float16, t.float16, t.float32, 8), "a")
    assert [16 * descriptor.start(k) for k in range(0, 128, 16)] == [0, 32, 64, 96, 8192, 8224, 8256, 8288]


def offsets(*values):
    return SharedLayout((64, 1 << len(values) - 6), values)


REFUSED = {
    "rows of 128 bytes without their swizzle": (t.float16, offsets(*(1 << n for n in range(12)))),
    "rows of 256 bytes": (t.float16, swizzled((64, 128), 2, 1, 256)),
    "rows of 8 bytes": (t.float16, offsets(1, 2, 256, 512, 4, 8, 16, 32, 64, 128)),
    "elements out of order": (t.float16, offsets(1, 4, 2, 512, 8, 16, 32, 64, 128, 256)),
    "core matrices spaced unevenly": (t.float16, offsets(1, 2, 4, 512, 8, 16, 32, 128, 64, 256)),
    "a swizzle outside one instruction": (t.float16, offsets(1, 2, 4, 512, 1024 ^ 8, 8, 16, 32, 64, 128, 256)),
    "transposed bytes": (t.int8, swizzled((64, 32), 1, 0)),
    "transposed tf32": (t.float32, swizzled((64, 8), 4, 0)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_layouts_that_the_tensor_cores_cannot_read_are_refused(name):
    dtype, layout = REFUSED[name]
    assert (
        derive_descriptor(layout, atoms.wgmma(dtype, dtype, t.int32 if dtype is t.int8 else t.float32, 8), "a") is None
    )
