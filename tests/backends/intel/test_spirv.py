"""The binaries, against Khronos's validator; and LLVM's writer, which must never end the process."""

import shutil
import subprocess

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.intel.codegen import spirv
from tilewright.compiler.ir import InvalidIR

from .test_products import gemm

needs_validator = pytest.mark.skipif(not shutil.which("spirv-val"), reason="spirv-val (spirv-tools) is not installed")


def validate(binary):
    outcome = subprocess.run(["spirv-val", "-"], input=binary, capture_output=True)
    assert outcome.returncode == 0, outcome.stderr.decode()


@tw.jit
def medley(x, halves, words, flag, scale: tl.bfloat16, n):
    index = tl.arange(0, 128)
    value, word = tl.load(x + index, index < n, 1.0), tl.load(words + index)
    value = tl.cumsum(tl.exp(value) * scale, 0) + tl.max(tl.sqrt_rn(value)) + tl.histogram(word.to(tl.int32), 128)
    while tl.atomic_cas(words, tl.cast(0, tl.int64), tl.cast(1, tl.int64)) == 1:
        value += tl.atomic_add(halves + index, value, (word > 0) == flag)
    tl.device_print('100% "so"', word, value)
    tl.device_assert(value != 3, "three")
    tl.atomic_add(x + index, value.to(tl.float8e4nv).to(tl.float64) + tl.umulhi(word, word))


@needs_validator
@pytest.mark.parametrize("target, narrow", [("pvc", torch.float16), ("bmg", torch.bfloat16)], ids=str)
def test_the_language_s_operations_are_valid(target, narrow):
    kernel = medley.compile(torch.float32, narrow, torch.int64, True, 2.0, 77, target=target, debug=True)
    validate(kernel.binary)
    assert "SubgroupSize 16" in kernel.asm["spirv"]
    assert "correctly-rounded" in kernel.metadata.build_options


@tw.jit
def adds_a_product_either_way(x, out, flag):
    i = tl.arange(0, 512)
    total = tl.load(out + i)
    if flag > 0:
        total += tl.load(x + i) * 3
    else:
        total += tl.load(x + i) * tl.load(x + 512 + i)
    tl.store(out + i, total)


def test_arms_that_end_alike_are_not_kept_apart_by_assembly():
    for flag, expected in ((2, 7), (-2, 5)):
        out = torch.ones(512)
        with tw.target("bmg"):
            kernel = adds_a_product_either_way[(1,)](torch.full((1024,), 2.0), out, flag)
        assert kernel.binary and " asm " not in kernel.asm["llir"] and (out == expected).all()


@needs_validator
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_products_are_valid(dtype):
    sizes, strides = (64, 64, 64), (64, 1, 64, 1, 64, 64)
    kernel = gemm.compile(*[dtype] * 4, 2.0, -1.0, *sizes, *strides, (16, 32, 32), target="pvc")
    validate(kernel.binary)
    assert "matrix_mad" in kernel.asm["spirv"]


@tw.jit
def multiply_add(x):
    tl.store(x, tl.load(x) - tl.load(x + 1) * tl.load(x + 2))


@pytest.mark.parametrize("fuse", [True, False])
def test_only_the_compiler_fuses(fuse):
    listing = multiply_add.compile(torch.float32, target="bmg", enable_fp_fusion=fuse).asm["spirv"]
    assert "ContractionOff" in listing
    assert (" fma " in listing) == fuse


def test_a_module_is_written_the_same_whatever_came_before_it():
    texts = [multiply_add.compile(dtype, target="bmg").asm["llir"] for dtype in (torch.float32, torch.int8)]
    assert len({spirv.translate(text) for text in texts * 5}) == 2


def test_ir_that_llvm_cannot_write_is_an_exception():
    text = """define spir_kernel void @wide(ptr addrspace(1) %p, i128 %x) {
      %y = mul i128 %x, %x
      store i128 %y, ptr addrspace(1) %p
      ret void
    }"""
    with pytest.raises(InvalidIR, match="SPIR-V writer failed"):
        spirv.translate(text)


@tw.jit
def assembled(x):
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


def test_inline_assembly_is_refused_at_its_line():
    with pytest.raises(tw.CompilationError, match=r"(?s)assembly.*inline_asm_elementwise"):
        assembled.compile(torch.int32, target="bmg")
