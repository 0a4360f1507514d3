"""tcgen05: first the instruction by itself, with operands that ordinary stores place, and then the kernels around it.
Small integers make every product exact."""

import itertools
import re
from typing import NamedTuple

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import attention, matmul
from tests.backends.nvidia.test_wgmma import DTYPES, MODES, covering
from tests.executor.plugin import executing
from tilewright.backends.nvidia.matrix import atoms

pytestmark = pytest.mark.parametrize("tw_target", ["sm_100"], indirect=True)
KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "e4m3": "f8f6f4", "e5m2": "f8f6f4"}


def integers(*shape, bound=2):
    return torch.randint(-bound, bound + 1, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def said_of_dots(compiled):
    return " ".join(remark.text for remark in compiled.remarks if remark.topic == "dot")


def starts_dots_early(compiled):
    return any("first dots start early" in remark.text for remark in compiled.remarks)


class Case(NamedTuple):
    dtype: str
    computed: str  # the operand that the consumers hand over, if any
    a_order: str  # "n" has K contiguous, and "t" M
    b_order: str  # "t" has K contiguous, and "n" N
    swizzle: int
    m: int
    n: int
    warps: int

    def __str__(self):
        return "-".join(map(str, self))


CHOICES = KINDS, ("neither", "a", "b"), "nt", "nt", MODES, (64, 128, 256), (16, 64, 256), (4, 8, 16)
CASES = [case for case in map(Case._make, itertools.product(*CHOICES)) if case.m * case.n <= 128 * 256]
QUICK = [Case("bf16", "neither", "t", "n", 128, 128, 64, 4), Case("e4m3", "a", "n", "t", 64, 64, 16, 8)]


def product_kernel():
    """A new function each time, since the caches do not know what a test has patched."""

    @tw.jit
    def product(a, b, c, am, ak, bk, bn, steps, HOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
        m, n, total = tl.arange(0, M), tl.arange(0, N), tl.zeros((M, N), tl.float32)
        for step in range(steps):
            k = step * K + tl.arange(0, K)
            left = tl.load(a + m[:, None] * am + k[None, :] * ak)
            right = tl.load(b + k[:, None] * bk + n[None, :] * bn)
            if HOW == "a":
                left = (left.to(tl.float32) * 2).to(left.dtype)
            if HOW == "b":
                right = (right.to(tl.float32) * 2).to(right.dtype)
            total = tl.dot(left, right, total)
        tl.store(c + m[:, None] * N + n[None, :], total)

    return product


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(c, marks=pytest.mark.slow) for c in covering(CASES))], ids=str)
def test_the_instruction_by_itself(tw_target, case, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(atoms.NvidiaHardware, "widest_swizzle", case.swizzle)
    dtype, m, n = DTYPES[case.dtype], case.m, case.n
    k = max(64, case.swizzle) // dtype.itemsize
    a, b = integers(m, 2 * k), integers(2 * k, n)

    def placed(matrix, order):
        return (matrix if order == "n" else matrix.T.contiguous().T).to(dtype).to(tw_target.device)

    left, right, c = placed(a, case.a_order), placed(b, case.b_order), torch.zeros(m, n, device=tw_target.device)
    options = {"num_warps": case.warps, "num_stages": 2, "disable": ("tma", "asynchronous-copies")}
    strides = *left.stride(), *right.stride()
    compiled = product_kernel()[(1,)](left, right, c, *strides, 2, case.computed, m, n, k, **options)
    assert torch.equal(c.cpu(), a @ b * (1 if case.computed == "neither" else 2))

    assert "cp.async" not in compiled.asm["ptx"]
    ((kind, bracket),) = set(re.findall(r"tcgen05\.mma\S*kind::(\w+) \S+, (\[?)", compiled.asm["ptx"]))
    # Only 16-bit operands are read with M or N contiguous. Others pass through the consumers, and A then stays in
    # tensor memory.
    is_handed_over = case.computed == "a" or case.a_order == "t" and dtype.itemsize != 2
    assert (kind, bool(bracket)) == (KINDS[case.dtype], is_handed_over)


def multiply(device, m, n, k, tile, dtype=torch.float16, **options):
    a, b = integers(m, k), integers(n, k)
    c = torch.full((m, n), 7, dtype=torch.int32 if dtype is torch.int8 else torch.float32, device=device)
    operands = (matrix.to(dtype).to(device) for matrix in (a, b))
    compiled = matmul[tw.cdiv(m, tile[0]), tw.cdiv(n, tile[1])](*operands, c, m, n, k, *tile, **options)
    assert torch.equal(c.cpu().float(), a @ b.T)
    return compiled


def test_a_matmul_loads_multiplies_and_stores_in_different_warps(tw_target):
    """Each program has three tiles, so both accumulators are used, and one again."""
    compiled = multiply(tw_target.device, 370, 64, 80, (128, 32, 32))
    assert "subgroups=(4, 1, 1)" in compiled.asm["layouts"] and compiled.metadata.persistent
    assert re.findall(r"tcgen05\.alloc.*, (\d+);", compiled.asm["ptx"]) == ["64"]
    assert "mma.sync" not in compiled.asm["ptx"] and "ldmatrix" not in compiled.asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("tile", [(128, 64, 16), (128, 256, 16)], ids=str)
def test_no_more_programs_fit_a_multiprocessor_than_its_tensor_memory_holds(tw_target, tile):
    compiled = multiply(tw_target.device, 128, 256, 32, tile, num_stages=2)
    (columns,) = re.findall(r"tcgen05\.alloc.*, (\d+);", compiled.asm["ptx"])
    assert 228 * 1024 // (compiled.metadata.shared + 1024) * int(columns) <= 512


@pytest.mark.slow
def test_tensor_memory_is_not_held_while_the_kernel_before_is_waited_for(tw_target):
    ptx = multiply(tw_target.device, 128, 64, 32, (128, 32, 32)).asm["ptx"]
    assert ptx.index("griddepcontrol.wait") < ptx.index("tcgen05.alloc")


@pytest.mark.slow
def test_a_loop_that_never_runs_gives_zeros(tw_target):
    assert "tcgen05.mma" in multiply(tw_target.device, 128, 64, 0, (64, 32, 32)).asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile, options, reason",
    [
        ((128, 32, 32), {"disable": "tensor-memory"}, "tensor-memory is disabled"),
        ((128, 32, 32), {"num_stages": 1}, "num_stages=1"),
        ((32, 32, 32), {}, "at least 64x16"),
        ((64, 32, 32), {"num_warps": 2}, "4 warps"),
        ((128, 32, 32), {"dtype": torch.int8}, "fp16, bf16, tf32 or fp8"),
    ],
    ids=str,
)
def test_what_tcgen05_cannot_do_takes_the_older_path_and_says_why(tw_target, tile, options, reason):
    compiled = multiply(tw_target.device, 130, 48, 80, tile, **options)
    ptx = compiled.asm["ptx"]
    assert "mma.sync" in ptx and "tcgen05" not in ptx and "mbarrier" not in ptx
    assert re.search(f"not tcgen05: .*{reason}", said_of_dots(compiled))


@tw.jit
def unusual(a, b, out, steps, HOW: tl.constexpr, N: tl.constexpr):
    m, n, k = tl.arange(0, 128), tl.arange(0, N), tl.arange(0, 16)
    first, second = tl.zeros((128, N), tl.float32), tl.full((128, N), 1, tl.float32)
    for step in range(steps):
        x = tl.load(a + step * 16 + m[:, None] * 512 + k[None, :])
        y = tl.load(b + step * 16 + n[None, :] * 512 + k[:, None])
        if HOW == "accumulators change places":
            first, second = tl.dot(x, y, second), tl.dot(x, y + 1, first)
        elif HOW == "old total read after the new one starts":
            product = tl.dot(x, y)
            second += first
            first = product
        elif HOW == "one C for two dots":
            first, second = tl.dot(x, y, first), tl.dot(x + 1, y, first)
        elif HOW == "chain of two":
            first = tl.dot(x, y, tl.dot(x, y, first))
        elif HOW == "stops on a result":
            if tl.max(first) < 30:
                first = tl.dot(x, y, first)
        else:
            first, second = tl.dot(x, y, first), tl.dot(x, y, second)
            first += tl.dot(x, y) * 2
    tl.store(out + m[:, None] * N + n[None, :], first + 1000 * second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how, n, obstacle",
    [
        ("accumulators change places", 32, None),
        ("old total read after the new one starts", 32, None),
        ("one C for two dots", 32, None),
        ("chain of two", 32, None),
        ("three at once", 32, None),
        ("three at once", 256, "do not fit"),
        ("stops on a result", 32, "depends on what the kernel computes"),
    ],
)
def test_accumulators_that_are_used_in_unusual_ways(tw_target, how, n, obstacle):
    a, b = integers(128, 512).half(), integers(256, 512).half()
    for steps in (0, 3):
        expected, out = torch.empty(128, n), torch.empty(128, n, device=tw_target.device)
        with tw.target("interpreter"):
            unusual[(1,)](a, b, expected, steps, how, n)
        compiled = unusual[(1,)](a.to(out.device), b.to(out.device), out, steps, how, n, num_warps=8)
        assert torch.equal(out.cpu(), expected)
    assert obstacle in said_of_dots(compiled) if obstacle else "tcgen05.mma" in compiled.asm["ptx"]


def attend(device, keys, tile, head, **options):
    q, k, v = (torch.randn(n, head, generator=torch.Generator().manual_seed(n)).half() for n in (140, keys, keys))
    out, causal = torch.ones(140, head, dtype=torch.half, device=device), options.pop("causal", False)
    tensors = (tensor.to(device) for tensor in (q, k, v))
    compiled = attention[tw.cdiv(140, tile[0]),](*tensors, out, 0.125, 140, keys, *tile, head, causal, **options)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=causal, scale=0.125 * 0.6931471805599453
    )
    torch.testing.assert_close(out.cpu().float(), wanted, atol=3e-3, rtol=0)
    return compiled


@pytest.mark.parametrize(
    "keys, tile, head, options",
    [
        (70, (128, 32), 32, {}),
        pytest.param(0, (128, 32), 32, {}, marks=pytest.mark.slow),
        pytest.param(20, (128, 32), 32, {}, marks=pytest.mark.slow),
        pytest.param(140, (64, 64), 64, {"causal": True}, marks=pytest.mark.slow),
        pytest.param(300, (128, 128), 128, {"num_warps": 8}, marks=pytest.mark.slow),
        pytest.param(200, (256, 64), 64, {"num_warps": 8}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_attention_keeps_its_probabilities_and_its_output_in_tensor_memory(tw_target, keys, tile, head, options):
    compiled = attend(tw_target.device, keys, tile, head, **options)
    assert re.search(r"tcgen05\.mma\S* \[\S+\], \[", compiled.asm["ptx"]) and "mma.sync" not in compiled.asm["ptx"]
    assert not compiled.n_spills and starts_dots_early(compiled)


@tw.jit
def two_dots(x, out, steps, HOW: tl.constexpr):
    m, k = tl.arange(0, 128), tl.arange(0, 32)
    rows, square = m[:, None] * 32 + k[None, :], k[:, None] * 32 + k[None, :]
    queries, total = tl.load(x + rows), tl.zeros((128, 32), tl.float32)
    for step in range(steps):
        keys = tl.load(x + step * 64 + square)
        weights = tl.dot(queries, keys) % 3
        values = keys if HOW == "one tile for both" else tl.load(x + step * 96 + square)
        if HOW == "results feed back":
            queries = weights.to(tl.float16)
        total = tl.dot(weights.to(tl.float16), values, total)
        if HOW == "an inner loop":
            for inner in range(3):
                total = tl.dot(queries, tl.load(x + inner * 32 + square), total)
    tl.store(out + rows, total)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "one tile for both", "results feed back", "an inner loop"])
def test_dots_start_early_only_if_they_need_nothing_of_the_iteration_before(tw_target, how):
    x = integers(128, 32).half()
    for steps in (0, 5):
        expected, out = torch.empty(128, 32), torch.empty(128, 32, device=tw_target.device)
        with tw.target("interpreter"):
            two_dots[(1,)](x, expected, steps, how)
        compiled = two_dots[(3,)](x.to(out.device), out, steps, how, num_stages=2)
        assert torch.equal(out.cpu(), expected)
    assert "tcgen05.mma" in compiled.asm["ptx"] and starts_dots_early(compiled) == (how == "plain")


@pytest.mark.slow
def test_the_ptx_itself_is_right(tw_target):
    with executing() as launched:
        multiply(tw_target.device, 370, 64, 80, (128, 32, 32))
        attend(tw_target.device, 140, (64, 64), 64, causal=True)
    assert tw_target.device.type == "cuda" or len(launched) == 2
