"""What ptxas makes of our code, and the errors that a user can meet. None of it needs a GPU."""

import re
import sys

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import attention, matmul
from tilewright.backends.interface import MissingDriver
from tilewright.backends.nvidia import BACKEND, driver, targets
from tilewright.backends.nvidia.ptxas import assembler

needs_ptxas = pytest.mark.skipif(assembler._nvrtc() is None, reason="needs NVRTC: pip install 'tilewright[nvidia]'")
BF16 = torch.bfloat16
RESULTS = {
    **dict.fromkeys((torch.float16, BF16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    **{torch.int8: torch.int32, torch.float64: torch.float64},
}
PTX_NAMES = dict(zip(RESULTS, ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "f64")))


def assert_clean(compiled):
    assert compiled.binary.startswith(b"\x7fELF") and compiled.n_regs > 1
    assert compiled.n_spills == 0
    assert not [remark.text for remark in compiled.remarks if remark.topic == "ptxas"]


@needs_ptxas
def test_a_large_matmul_neither_spills_nor_is_serialised():
    compiled = matmul.compile(BF16, BF16, BF16, 4096, 4096, 4096, 128, 256, 64, target="sm_90a", num_warps=8)
    assert_clean(compiled)
    for instruction in "m64n256k16", "setmaxnreg.inc", "setmaxnreg.dec", "stmatrix", "cp.async.bulk.tensor":
        assert instruction in compiled.asm["ptx"]
    assert re.search(r"wgmma\.wait_group\S* 1", compiled.asm["ptx"])


@needs_ptxas
@pytest.mark.parametrize("head, causal", [(128, True), (64, False)])
def test_attention_neither_spills_nor_is_serialised(head, causal):
    assert_clean(attention.compile(*[BF16] * 4, 0.1, 4096, 4096, 128, 128, head, causal, target="sm_90a", num_warps=8))


@needs_ptxas
@pytest.mark.parametrize(
    "target, dtype",
    [
        pytest.param(target, dtype, marks=[] if (n - m) % 6 == 3 else [pytest.mark.slow])
        for m, target in enumerate(targets.TARGETS)
        for n, dtype in enumerate(RESULTS)
        if target != "sm_75"  # see test_turing.py
    ],
    ids=str,
)
def test_every_target_assembles_a_matmul_on_its_tensor_cores(target, dtype):
    compiled = matmul.compile(dtype, dtype, RESULTS[dtype], 256, 256, 256, 64, 32, 32, target=target)
    assert_clean(compiled)
    widened = dtype.is_floating_point and dtype.itemsize == 1 and target in ("sm_80", "sm_86")
    if target == "sm_100" and dtype.is_floating_point and dtype is not torch.float64:
        kind = {1: "f8f6f4", 2: "f16", 4: "tf32"}[dtype.itemsize]
        assert re.search(rf"tcgen05\.mma\S*\.kind::{kind}\b", compiled.asm["ptx"])
        return
    family = "wgmma.mma_async" if target == "sm_90a" and dtype is not torch.float64 else "mma.sync"
    assert re.search(rf"{family}\S*\.{'f16' if widened else PTX_NAMES[dtype]}\b", compiled.asm["ptx"])


@pytest.mark.parametrize("tw_target", ["sm_80"], indirect=True)
def test_ampere_feeds_its_tensor_cores_by_cp_async_and_ldmatrix(tw_target):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, (n, 176), generator=generator).to(tw_target.device, BF16) for n in (70, 48))
    c = torch.zeros(70, 48, device=tw_target.device)
    ptx = matmul[(2, 1)](a, b, c, 70, 48, 176, 64, 64, 32).asm["ptx"]
    assert torch.equal(c.double(), a.double() @ b.double().T)
    assert re.search(r"cp\.async\.cg\.shared\.global.*\b16\b", ptx) and "ldmatrix" in ptx and "ld.global" not in ptx


@tw.jit
def copy(x, y, n):
    i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(y + i, tl.load(x + i, i < n), i < n)


@pytest.mark.parametrize("dtype", [torch.int8, BF16, torch.float64], ids=str)
def test_a_copy_moves_16_bytes_at_a_time(dtype):
    ptx = copy.compile(dtype, dtype, 4096, target="sm_80").asm["ptx"]
    accesses = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    assert [int(count or 1) * int(bits) for count, bits in accesses] == [128] * 2 * dtype.itemsize


@pytest.mark.parametrize("target", ["sm_86", "sm_90a"])
def test_too_much_shared_memory_is_refused(target):
    with pytest.raises(tw.OutOfResources, match="shared memory.*num_stages") as caught:
        matmul.compile(BF16, BF16, BF16, 4096, 4096, 4096, 128, 128, 512, target=target, num_warps=8, num_stages=6)
    assert caught.value.required > caught.value.limit == targets.TARGETS[target].shared_memory_limit


def test_a_missing_driver_package_names_the_remedy(monkeypatch):
    compiled = copy.compile(BF16, BF16, 4096, target="sm_80")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(driver, "_api", driver._api.__wrapped__)
    with pytest.raises(MissingDriver, match=r"pip install 'tilewright\[nvidia\]'"):
        driver.load(compiled.build.artifact, torch.device("cuda", 0), native=True)


def test_each_card_gets_the_newest_target_that_it_runs():
    chosen = {card: targets.for_architecture(card).name for card in (75, 80, 87, 89, 90, 103, 110, 121)}
    assert chosen == {
        75: "sm_75",
        80: "sm_80",
        87: "sm_86",
        89: "sm_89",
        90: "sm_90a",
        103: "sm_100",
        110: "sm_89",
        121: "sm_120",
    }
    assert not targets.runs_on(BACKEND.target("sm_90a"), 100) and not targets.runs_on(BACKEND.target("sm_120"), 130)
    with pytest.raises(ValueError, match="sm_70.*sm_75"):
        targets.for_architecture(70)


@tw.jit
def with_assembly(x, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr):
    pointers = x + tl.arange(0, 128)
    tl.store(pointers, tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tl.load(pointers)], tl.int32, True, 1))


@needs_ptxas
@pytest.mark.parametrize(
    "text, constraints",
    [
        ("frobnicate.b32 $0, $1;", "=r,r"),
        ("mov.b32 $0, $1", "=r,r"),
        ("mov.b32 $0, $7;", "=r,r"),
        ("mov.b32 $0, $x;", "=r,r"),
        ("mov.b32 $0, ${1:z};", "=r,r"),
        ("mov.b32 $0, ${1;", "=r,r"),
        ("mov.b32 $0, $1; $", "=r,r"),
        ('mov.b32 $0, "\\é;', "=r,r"),
        *[
            ("mov.b32 $0, $1;", wrong)
            for wrong in ("", "=r", "r,r", "=r,r,r", "=z,r", "=r,5", "=r,n", "=r,{r1}", "=l,l")
        ],
    ],
)
def test_bad_inline_assembly_is_a_compilation_error_at_its_line(text, constraints):
    with pytest.raises(tw.CompilationError, match="inline_asm_elementwise"):
        with_assembly.compile(torch.int32, text, constraints, target="sm_90a")


@needs_ptxas
def test_quotes_in_good_assembly_stay_text():
    assert_clean(with_assembly.compile(torch.int32, 'brev.b32 $0, $1; // "}\\ ??/', "=r,r", target="sm_90a"))


@tw.jit
def scattered(a, b, c, lengths, K):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, tl.load(lengths), 64):
        offsets = i[:, None] * K + start + i[None, :]
        total += tl.dot(tl.load(a + offsets), tl.load(b + offsets).T)
    tl.atomic_add(c + tl.load(lengths + i)[:, None] * 64 + i[None, :], total)


def test_a_loop_that_may_not_run_leaves_its_dots_asynchronous():
    pytest.importorskip("cuda.bindings.nvrtc")
    compiled = scattered.compile(torch.float16, torch.float16, torch.float32, torch.int32, 4096, target="sm_90a")
    assert "wait_group.sync.aligned 1" in compiled.asm["ptx"]
    assert [remark.text for remark in compiled.remarks if remark.topic == "ptxas"] == []
