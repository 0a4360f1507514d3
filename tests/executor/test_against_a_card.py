"""The executor and a real card give the same results for the same PTX. These tests need an NVIDIA card."""

import itertools

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import attention, matmul
from tests.backends.nvidia.test_split_sums import product
from tests.fuzz.compare import judge, run
from tests.fuzz.generate import generate
from tilewright.backends.nvidia import BACKEND

from .plugin import executing

needs_a_card = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(torch.version.hip), reason="it needs an NVIDIA card"
)
pytestmark = [needs_a_card, pytest.mark.slow]


def own_target():
    return BACKEND.device_target(torch.device("cuda")).name


def on_both(launch, *tensors):
    """The last tensor after a launch on the card, and after one in the executor."""
    launch(*(copies := [tensor.cuda() for tensor in tensors]))
    with tw.target(own_target()), executing() as launched:
        launch(*tensors)
    assert launched
    return copies[-1].cpu(), tensors[-1]


# Each makes x from a, b and c. A NaN's bits are not modelled, so a float result is compared as a float.
_ON_BITS = (
    *(f"{name} x, a, b;" for name in "shl.b32 shr.s32 shr.u32 mul.hi.s32 mul.hi.u32 min.relu.s32 max.u32".split()),
    *(f"{name} x, a, b, c;" for name in "prmt.b32 prmt.b32.f4e shf.l.wrap.b32 shf.r.clamp.b32 mad.lo.s32".split()),
    *(f"and.b32 y, b, 63; and.b32 x, c, 63; bfe.{type} x, a, y, x;" for type in ("s32", "u32")),
    *(f"{name} x, a;" for name in "popc.b32 clz.b32 brev.b32 abs.s32 cvt.rzi.s32.f32 cvt.rni.u32.f32".split()),
    *(f"setp.{test}.f32 p, a, b; selp.b32 x, 1, 0, p;" for test in "lt ne neu geu nan".split()),
    *(f"shfl.sync.{mode}.b32 x, a, b, 0x1807, -1;" for mode in "idx bfly down".split()),
    "shfl.sync.up.b32 x, a, b, 0, -1;",
    "and.b32 y, c, 63; bfi.b32 x, a, b, y, 9;",
    "lop3.b32 x, a, b, c, 0x6A;",
    "setp.gt.s32 p, a, b; vote.sync.ballot.b32 x, p, -1;",
    "max.f32 y, a, -70000.0; cvt.rn.bf16x2.f32 x, y, 0f3F808000;",
    "max.f32 y, a, -70000.0; cvt.rn.f16x2.f32 x, 0f3F801000, y;",
)
_ON_FLOATS = (
    *(f"{name}.f32 x, a, b;" for name in "add.rn mul.rn div.rn min max max.NaN copysign".split()),
    *(f"{name} x, a;" for name in "sqrt.rn.f32 cvt.rn.f32.s32 cvt.rn.f32.u32 cvt.rmi.f32.f32 cvt.sat.f32.f32".split()),
    "fma.rn.f32 x, a, b, c;",
    "cvt.rz.f16.f32 h, a; cvt.f32.f16 x, h;",
    "add.rn.f16x2 y, a, b; cvt.u16.u32 h, y; cvt.f32.f16 x, h;",
)
_EDGES = [0, 1, 5, 31, 32, 33, 0x8765, 0x3F800000, 0x3FC00000, 0x4F000000, 0x7F800000, 0x7FC00000, -(2**31), -1, -7]


@tw.jit
def each_text(a, b, c, out, TEXTS: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    inputs = [tl.load(a + at), tl.load(b + at), tl.load(c + at)]
    for n in tl.static_range(len(TEXTS)):
        x = tl.inline_asm_elementwise(TEXTS[n], "=r,r,r,r", inputs, tl.int32, is_pure=False, pack=1)
        tl.store(out + n * 4096 + at, x)


def test_instructions_on_edges_and_random_bits():
    head = "{ .reg .b32 a, b, c, x, y; .reg .b16 h; .reg .pred p; mov.b32 a, $1; mov.b32 b, $2; mov.b32 c, $3;"
    texts = tuple(f"{head} {text} mov.b32 $0, x; }}" for text in _ON_BITS + _ON_FLOATS)
    inputs = torch.randint(-(2**31), 2**31, (3, 4096), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    inputs[:, : len(_EDGES) ** 3] = torch.tensor(list(itertools.product(_EDGES, repeat=3))).T
    out = torch.zeros(len(texts), 4096, dtype=torch.int32)
    card, executor = on_both(lambda *tensors: each_text[32,](*tensors, texts), *inputs, out)
    differs, floats = card != executor, slice(len(_ON_BITS), None)
    differs[floats] &= ~(card.view(torch.float32).isnan() & executor.view(torch.float32).isnan())[floats]
    examples = {
        text: [hex(x % 2**32) for x in (*inputs[:, at].tolist(), card[n, at].item(), executor[n, at].item())]
        for n, text in enumerate(_ON_BITS + _ON_FLOATS)
        for at in differs[n].nonzero()[:1, 0]
    }
    assert not examples, f"a, b, c, the card's x and the executor's: {examples}"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8], ids=str)
def test_a_product(dtype):
    """Only how the tensor cores round their sums differs."""
    torch.manual_seed(0)
    a, b = ((4 * torch.randn(rows, 208)).to(dtype) for rows in (200, 128))
    c = torch.zeros(200, 128, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    card, executor = on_both(lambda *tensors: matmul[2, 2](*tensors, 200, 128, 208, 128, 64, 32), a, b, c)
    torch.testing.assert_close(executor, card, rtol=0, atol=2e-6 * card.abs().max().item())


def test_a_split_sum():
    torch.manual_seed(0)
    a, b, bias = (torch.randint(-3, 4, shape).half() for shape in ((64, 1024), (1024, 64), (64,)))
    c = torch.zeros(64, 64)
    assert torch.equal(*on_both(lambda *tensors: product[1, 1](*tensors, 1024, 64, 64, split_sums=True), a, b, bias, c))


def test_attention():
    torch.manual_seed(0)
    q, k, v, out = torch.randn(4, 200, 64).half()
    card, executor = on_both(lambda *tensors: attention[2,](*tensors, 0.2, 200, 200, 128, 64, 64, True), q, k, v, out)
    torch.testing.assert_close(executor, card, rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["general", "matmul", "attention", "stream"])
def test_a_random_kernel(kind, seed):
    case, _ = generate(seed, kind=kind)
    with executing() as launched:
        verdict = judge(case, own_target(), run(case, "cuda"))
    assert verdict.kind == "agrees" and launched, f"{verdict.detail}\n{case}"
