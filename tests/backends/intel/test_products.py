"""Matrix products by DPAS and 2D block copies, against PyTorch."""

import itertools
import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["bmg", pytest.param("pvc", marks=pytest.mark.slow)], indirect=True)


@tw.jit
def gemm(
    a, b, c, d, alpha, beta, M, N, K, a_m, a_k, b_k, b_n, c_m, d_m, TILE: tl.constexpr, WRAP: tl.constexpr = False
):
    m, n = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0]), tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    m, n, k = m[:, None], n[None, :], tl.arange(0, TILE[2])
    a += (m % M if WRAP else m) * a_m + k[None, :] * a_k
    b += k[:, None] * b_k + (n % N if WRAP else n) * b_n
    total = tl.zeros((TILE[0], TILE[1]), tl.int32 if a.dtype.element_ty.is_int() else tl.float32)
    for left in range(K, 0, -TILE[2]):
        x = tl.load(a, (k[None, :] < left) & (WRAP or m < M), 0)
        y = tl.load(b, (k[:, None] < left) & (WRAP or n < N), 0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
        a += TILE[2] * a_k
        b += TILE[2] * b_k
    inside = (m < M) & (n < N)
    result = alpha * total + beta * tl.load(c + m * c_m + n, inside, 0).to(tl.float32)
    tl.store(d + m * d_m + n, tl.maximum(result, 0), inside)


def matrix(device, rows, columns, dtype, transposed=False, pitch=128, skip=0):
    """Small integers, on which every type is exact, inside a frame of others that must be neither used nor changed."""
    height, width = (columns, rows) if transposed else (rows, columns)
    frame = torch.randint(0 if dtype == torch.uint8 else -2, 3, (height + 2, pitch)).to(device, dtype)
    view = frame[1:-1, skip : skip + width]
    return view.T if transposed else view


def check(a, b, c, d, tile, **options):
    (M, K), N, frame = a.shape, b.shape[1], d._base.clone()
    expected = (2 * a.cpu().double() @ b.cpu().double() - c.cpu().double()).relu()
    frame.as_strided(d.shape, d.stride(), d.storage_offset()).copy_(expected)
    grid, strides = (tw.cdiv(M, tile[0]), tw.cdiv(N, tile[1])), (*a.stride(), *b.stride(), c.stride(0), d.stride(0))
    kernel = gemm[grid](a, b, c, d, 2.0, -1.0, M, N, K, *strides, tile, **options)
    assert torch.equal(d._base, frame)
    return kernel


def block_copies(kernel):
    return set(re.findall(r"2d_block_([a-z_]+_\d+b)_", kernel.asm["spirv"]))


@pytest.mark.parametrize("c_type", [torch.int8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "dtype, depth, of_a, of_b",
    [
        (torch.int8, 32, "read_8b", "read_transform_8b"),
        (torch.float16, 16, "read_16b", "read_transform_16b"),
        (torch.float32, 8, "read_32b", "read_32b"),
    ],
    ids=["int8", "fp16", "tf32"],
)
def test_the_epilogue_has_copies_of_its_own_for_every_width(tw_target, dtype, depth, of_a, of_b, c_type):
    torch.manual_seed(0)
    shapes, types = [(37, 72), (72, 44), (37, 44), (37, 44)], [dtype, dtype, c_type, c_type]
    kernel = check(*(matrix(tw_target.device, *shape, type) for shape, type in zip(shapes, types)), (32, 32, 32))
    bits = 8 * c_type.itemsize
    of_c = "read_transform_8b" if bits == 8 else f"read_{bits}b"
    assert block_copies(kernel) == {of_a, of_b, of_c, f"write_{bits}b", "prefetch_32b"}
    assert kernel.metadata.mma_shape == (8, 16, depth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float32], ids=str)
def test_transposed_operands(tw_target, dtype):
    torch.manual_seed(0)
    a, b = matrix(tw_target.device, 40, 100, dtype, True), matrix(tw_target.device, 100, 36, dtype, True)
    c, d = (matrix(tw_target.device, 40, 36, torch.float32) for _ in "cd")
    assert "read_transpose_32b" in block_copies(check(a, b, c, d, (32, 32, 64)))


@pytest.mark.parametrize("wrap", [False, True])
def test_tiles_that_break_the_hardware_s_rules_take_the_general_path(tw_target, wrap):
    """The simulator refuses a block copy that breaks one, so a right answer means that each was noticed."""
    torch.manual_seed(0)
    # Starts at odd addresses and at odd words; odd widths and tails; rows that overlap the next line; a short pitch.
    cases = [(128, 1, 35, 67), (128, 2, 34, 66), (128, 3, 33, 65), (72, 2, 38, 70), (24, 2, 18, 22), (77, 2, 34, 66)]
    for pitch, skip, N, K in cases:
        shapes = [(19, K), (K, N), (19, N), (19, N)]
        tensors = (matrix(tw_target.device, *shape, torch.float16, pitch=pitch, skip=skip) for shape in shapes)
        check(*tensors, (16, 32, 32), WRAP=wrap, num_warps=2)


@pytest.mark.parametrize(
    "tile, warps, stages",
    [((16, 16, 16), 8, 1), ((4, 8, 16), 1, 2), ((8, 128, 64), 2, 5), ((48, 32, 16), 4, 3)],
)
def test_tiles_of_any_size(tw_target, tile, warps, stages):
    torch.manual_seed(0)
    tensors = (matrix(tw_target.device, *shape, torch.float16) for shape in [(9, 96), (96, 24), (9, 24), (9, 24)])
    check(*tensors, tile, num_warps=warps, num_stages=stages)


@pytest.mark.parametrize("tile, dtype", [((4, 8, 64), torch.float16), ((32, 32, 128), torch.int8)], ids=str)
def test_the_general_path_reads_its_operands_a_step_at_a_time(tw_target, tile, dtype):
    torch.manual_seed(0)
    shapes, types = [(9, 100), (100, 24), (9, 24), (9, 24)], [dtype, dtype, torch.float32, torch.float32]
    kernel = check(*(matrix(tw_target.device, *shape, type, skip=1) for shape, type in zip(shapes, types)), tile)
    order = "".join(name[0] for name in re.findall(r"= (shared\.load|xe\.dpas)", kernel.asm["lanes"]))
    assert re.search("(s+x){4}", order)


def test_the_three_tile_levels(tw_target):
    torch.manual_seed(0)
    shapes = [(250, 64), (64, 256), (250, 256), (250, 256)]
    kernel = check(
        *(matrix(tw_target.device, *s, torch.bfloat16, pitch=256) for s in shapes), (256, 256, 32), num_warps=32
    )
    metadata = kernel.metadata
    assert (metadata.workgroup_tile, metadata.subgroup_tile, metadata.mma_shape) == (
        (256, 256, 32),
        (32, 64, 32),
        (8, 16, 16),
    )


@tw.jit
def padded_with_ones(a, b, out, rows, K: tl.constexpr):
    m, n, k = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, K)
    x = tl.load(a + m * K + k[None, :], m < rows, 1.0)
    tl.store(out + m * 32 + n, tl.dot(x, tl.load(b + k[:, None] * 32 + n)))


def test_masked_elements_get_other_and_not_the_hardware_s_zero(tw_target):
    a, b = (torch.randint(-2, 3, shape, device=tw_target.device).half() for shape in [(5, 32), (32, 32)])
    for rows in (5, 0):
        out = torch.empty(16, 32, device=tw_target.device)
        assert "read_16b" in block_copies(padded_with_ones[(1,)](a, b, out, rows, 32))
        assert torch.equal(out, torch.cat([a[:rows], a.new_ones(16 - rows, 32)]).float() @ b.float())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32], ids=str)
def test_every_shape_of_block(tw_target, dtype):
    torch.manual_seed(0)
    for tile in itertools.product((8, 16, 32), (16, 32, 64), (32, 64)):
        shapes = [(30, 100), (100, 60), (30, 60), (30, 60)]
        a, *others = (matrix(tw_target.device, *shape, dtype) for shape in shapes)
        check(a.clamp_(-1, 1), *others, tile, num_warps=1)  # a result beyond 127 has no defined int8
