"""The code for processors other than this one."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import cpu
from tilewright.backends.cpu import pipeline
from tilewright.backends.cpu.host import Processor, this_processor
from tilewright.language.extra import libdevice


@tw.jit
def everything(a, b, out, n):
    i = tl.arange(0, 64)
    at, inside = i[:, None] * n + i[None, :], (i[:, None] < n) & (i[None, :] < n)
    x, y = tl.load(a + at, mask=inside), tl.load(b + at, mask=inside)
    scores = tl.dot(x, tl.trans(y).to(x.dtype))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(out + at, tl.cumsum(weights, 1) / tl.sum(weights, 1)[:, None], mask=inside)


def arguments():
    a, b = torch.randint(-2, 3, (2, 50, 50)) / 4
    return a.half(), b.bfloat16(), torch.empty(50, 50, dtype=torch.bfloat16), 50


@pytest.fixture
def pretend(monkeypatch):
    def kernel_for(processor):
        monkeypatch.setattr(cpu, "this_processor", lambda: processor)
        if processor.triple != this_processor().triple:  # llvmlite assembles only for the host
            monkeypatch.setattr(pipeline, "assemble", lambda assembly, machine: assembly.encode())
        return tw.jit(everything.fn)

    return kernel_for


@pytest.mark.parametrize(
    ("processor", "product"),
    [
        (Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"), r"vfmadd\w+ps.*ymm"),
        (
            Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f,+avx512bw,+f16c"),
            r"vfmadd\w+ps.*zmm2\d",
        ),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v2\d\.4s"),
        (Processor("arm64-apple-darwin", "apple-m1", "+neon"), r"fmla\.4s\s+v2\d"),
    ],
    ids=["AVX2", "AVX-512", "NEON", "NEON on macOS"],
)
def test_each_vector_unit_is_used_to_the_full(pretend, processor, product):
    compiled = pretend(processor).compile(*arguments(), target="cpu")
    assert re.search(product, compiled.asm["assembly"])
    assert not re.search(r"__(trunc|extend|gnu)\w*[hb]f?", compiled.asm["assembly"])


class Wider(Processor):
    vector_bytes, vector_registers = 64, 32


@pytest.mark.parametrize("kind", ["baseline", "wider"])
def test_other_vector_widths_give_the_right_answer(pretend, kind):
    host = this_processor()
    baseline = replace(host, name="x86-64" if host.is_x86 else "generic", features="")
    a, b, out, n = arguments()
    pretend(baseline if kind == "baseline" else Wider(host.triple, host.name, host.features))[(1,)](a, b, out, n)
    scores = torch.nn.functional.pad(a.float() @ b.float().T, (0, 14))
    torch.testing.assert_close(out, scores.softmax(1).cumsum(1)[:, :n].bfloat16())


def test_the_cache_tells_processors_apart(pretend):
    host = this_processor()
    native = pretend(host).compile(*arguments(), target="cpu")
    other = pretend(Processor("aarch64-unknown-linux-gnu", "generic", "")).compile(*arguments(), target="cpu")
    assert native.binary != other.binary


@tw.jit
def first_only(x, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i).to(tl.int16), mask=i < 1)


def test_a_narrowing_store_of_one_lane_keeps_its_mask_under_avx512(monkeypatch):
    """Without the mask, LLVM writes all 32 bits, over the next element."""
    processor = Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f,+avx512bw")
    monkeypatch.setattr(cpu, "this_processor", lambda: processor)
    monkeypatch.setattr(pipeline, "assemble", lambda assembly, machine: assembly.encode())
    compiled = first_only.compile(torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int16), target="cpu")
    assert re.search(r"(vpmovdw|vmovdqu16)\s+%\w+, \(%\w+\) \{%k\d\}", compiled.asm["assembly"])


@tw.jit
def divide_rows(x, divisors, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at) / tl.load(divisors + tl.program_id(0)))


def test_division_by_multiplication_rounds_correctly(monkeypatch):
    host = this_processor()
    monkeypatch.setattr(cpu, "this_processor", lambda: Wider(host.triple, host.name, host.features))
    x, divisors = (torch.randint(1 << 23, 1 << 24, (6000, size)) / -(2.0**23) for size in (256, 1))
    divisors[:500, 0] = 2 - torch.arange(1, 501) / 2.0**23  # whose reciprocals are the hardest to round
    x[3000:] *= 2.0 ** torch.randint(-140, 128, (3000, 1))
    divisors[3000:] *= -(2.0 ** torch.randint(-60, 60, (3000, 1)))
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, 3e38])
    x[1000:1007, 77], divisors[2000:2007, 0] = special, special
    out, expected = torch.empty_like(x), x / divisors
    tw.jit(divide_rows.fn)[(len(x),)](x, divisors, out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(out[expected == 0].signbit(), expected[expected == 0].signbit())


@tw.jit
def in_turn(a, b, out, turn):
    """It needs scratch, an arena and threads, and converts and rounds in ways that could take a library."""
    while tl.atomic_add(turn, 0) != tl.program_id(0):
        pass
    i = tl.arange(0, 8192)
    x = tl.cumsum(tl.load(a + i).to(tl.float32), 0)
    quotient = x.to(tl.uint64) // tl.load(turn).to(tl.uint64)
    tl.store(out + i, tl.fma(tl.floor(x), x % 3, libdevice.rint(tl.sqrt(x))) + quotient)


@tw.jit
def product(a, b, out, n):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, n, 64):
        x = tl.load(a + (tl.program_id(0) * 64 + i[:, None]) * n + k + i[None, :]).to(tl.float32)
        total += tl.dot(x, tl.load(b + (k + i[:, None]) * n + i[None, :]).to(tl.float32))
    tl.store(out + (tl.program_id(0) * 64 + i[:, None]) * n + i[None, :], total)


@pytest.mark.skipif(not shutil.which("llvm-mc-19"), reason="needs LLVM's tools")
@pytest.mark.parametrize(
    ("processor", "system"),
    [
        (
            Processor("arm64-apple-darwin", "apple-m1", ""),
            "aligned_alloc free pthread_create pthread_detach pthread_join usleep",
        ),
        (
            Processor("x86_64-pc-windows-msvc-elf", "haswell", "+avx,+avx2,+fma,+f16c"),
            "_aligned_malloc _aligned_free CreateThread CloseHandle WaitForSingleObject SwitchToThread Sleep __chkstk",
        ),
    ],
    ids=["macOS", "Windows"],
)
def test_objects_need_only_what_their_system_has(pretend, tmp_path, processor, system):
    """`system` is in macOS's libSystem, or in Windows' kernel32 and C runtime."""
    pretend(processor)
    a, b, out, n = arguments()
    undefined = set()
    for kernel, last in (everything, n), (product, n), (in_turn, torch.int32):
        text = tw.jit(kernel.fn).compile(a, b, out, last, target="cpu").asm["assembly"]
        assembler = ["llvm-mc-19", f"-triple={processor.triple}", f"-mcpu={processor.name}", "-filetype=obj"]
        subprocess.run([*assembler, "-o", tmp_path / "kernel.o"], input=text.encode(), check=True)
        undefined.update(subprocess.check_output(["llvm-nm-19", "-uj", tmp_path / "kernel.o"], text=True).split())
    names = {name.removeprefix("_" if processor.is_arm else "") for name in undefined}
    assert "tilewright_arenas" in names
    assert {name for name in names if not name.startswith(("Py", "tilewright_"))} == set(system.split())
