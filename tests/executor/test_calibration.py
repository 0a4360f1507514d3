"""The executor gives right answers for Triton's PTX, which is known to work on chips that we do not have."""

import struct

import pytest
import torch

from tilewright.backends.nvidia.simulation.warps import TiledMap
from tilewright.compiler.evaluate.memory import Buffer, Memory

from .machine import Executable, Shape

pytestmark = pytest.mark.slow

_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float64: "fp64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def type_of(argument):
    if isinstance(argument, tuple):  # a tensor and its box
        return f"tensordesc<{_NAMES[argument[0].dtype]}{argument[1]}>"
    return "i32" if isinstance(argument, int) else f"*{_NAMES[argument.dtype]}"


def _parameters(argument, maps):
    if not isinstance(argument, tuple):
        return [struct.pack("q", argument if isinstance(argument, int) else argument.data_ptr())]
    tensor, wanted = argument[0], next(maps)
    size, box = tensor.element_size(), wanted["block_size"][::-1]
    strides = [stride * size for stride in tensor.stride()[-2::-1]]
    map = TiledMap(tensor.data_ptr(), size, tensor.shape[::-1], strides, box, 16 << wanted["swizzle"])
    return [map, *(struct.pack("q", number) for number in (*tensor.shape, *tensor.stride()))]


@pytest.fixture
def run(compile_by_triton):
    """Compiles a kernel of triton_kernels.py, executes it, and returns the names of its instructions."""

    def run(kernel, architecture, programs, arguments, warps=4, **constants):
        types, options = list(map(type_of, arguments)), {"num_warps": warps, "num_stages": 3}
        compiled = compile_by_triton(kernel, architecture, types, constants, options)
        maps, executable = iter(compiled["maps"]), Executable(compiled["code"], strict=False)
        parameters = [each for argument in arguments for each in _parameters(argument, maps)]
        tensors = [each[0] if isinstance(each, tuple) else each for each in arguments if not isinstance(each, int)]
        memory = Memory(Buffer("tensor", tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
        shape = Shape((programs, 1, 1), compiled["threads"], compiled["shared"])
        executable.launch(shape, [*parameters, bytes(8), bytes(8)], memory)  # it needs no scratch memory
        return " ".join({instruction.name for instruction in executable.kernel.instructions})

    return run


def whole_numbers(*shape, dtype):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize(
    "architecture, dtype, total, tile, major, warps, instruction",
    [
        (90, torch.float16, torch.float32, (64, 64, 64), "kn", 4, "wgmma"),
        (90, torch.bfloat16, torch.float32, (128, 32, 32), "mk", 8, "wgmma"),
        (90, torch.float8_e4m3fn, torch.float32, (64, 32, 64), "kk", 4, "wgmma"),
        (100, torch.float16, torch.float32, (64, 64, 64), "kn", 4, "16x32bx2"),
        (100, torch.bfloat16, torch.float32, (128, 128, 32), "mn", 8, "kind::f16"),
        (100, torch.float16, torch.float16, (128, 32, 16), "kk", 4, "pack::16b"),
        (100, torch.float32, torch.float32, (128, 32, 32), "kk", 4, "kind::tf32"),
        (100, torch.float8_e5m2, torch.float32, (128, 64, 64), "kn", 4, "kind::f8f6f4"),
        (100, torch.int8, torch.int32, (128, 32, 64), "kk", 4, "kind::i8"),
        (120, torch.float16, torch.float32, (64, 32, 32), "kn", 4, "m16n8k16"),
        (120, torch.float8_e4m3fn, torch.float32, (64, 32, 64), "kk", 4, "m16n8k32"),
    ],
)
def test_a_product_by_pointers(run, architecture, dtype, total, tile, major, warps, instruction):
    m, n, k = tile[0] + 16, tile[1], 4 * tile[2] + 16
    a, b, c = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype), torch.zeros(m, n, dtype=total)
    stored = (a.T if major[0] == "m" else a).contiguous(), (b if major[1] == "n" else b.T).contiguous()
    sizes = dict(zip(("BM", "BN", "BK"), tile))
    assert instruction in run("by_pointers", architecture, 2, [*stored, c, m, n, k], warps, MAJOR=major, **sizes)
    assert torch.equal(c.double(), a.double() @ b.double())


@pytest.mark.parametrize("architecture, specialised", [(90, False), (100, False), (100, True), (120, False)])
def test_a_product_by_descriptors(run, architecture, specialised):
    a, b = whole_numbers(200, 304, dtype=torch.float16), whole_numbers(304, 64, dtype=torch.float16)
    c = torch.zeros(200, 64, dtype=torch.float16)
    arguments = [(a, [128, 64]), (b, [64, 64]), (c, [128, 64]), 304]
    names = run("by_descriptors", architecture, 2, arguments, SPECIALISE=specialised)
    assert "cp.async.bulk.tensor" in names and ("setmaxnreg" in names) == specialised
    assert torch.equal(c.double(), a.double() @ b.double())


@pytest.mark.parametrize("architecture, rows", [(90, 64), (100, 64), (100, 128), (120, 64)])
def test_attention(run, architecture, rows):
    torch.manual_seed(0)
    q, k, v = (torch.randn(length, 64, dtype=torch.float16) for length in (rows, 256, 256))
    out = torch.zeros(rows, 64)
    run("attention", architecture, 1, [q, k, v, out, 256], BM=rows, BN=64, D=64)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(out, wanted, atol=1e-3, rtol=0)


def scaled_matrix(format, block, packed, seed):
    """128 × 512: its bytes, its scales, and the numbers that they stand for."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(16, (128, 512), generator=generator)
    if format == "e2m1":
        data = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    else:
        data = _FP4[codes].to(torch.float8_e4m3fn if format == "e4m3" else torch.float8_e5m2)
    exponents = torch.randint(-2, 3, (128, 512 // block), generator=generator)
    scales = (exponents + 127).to(torch.uint8) if block == 32 else (2.0**exponents).to(torch.float8_e4m3fn)
    if packed:
        scales = scales.view(4, 32, -1, 4).permute(2, 1, 0, 3).reshape(1, 1, -1, 2, 256), [1, 1, 1, 2, 256]
    return data, scales, _FP4[codes] * 2.0 ** exponents.repeat_interleave(block, 1)


@pytest.mark.parametrize(
    "architecture, formats, block, packed, instruction",
    [
        (100, ("e4m3", "e5m2"), 32, False, "kind::mxf8f6f4"),
        (100, ("e4m3", "e2m1"), 32, False, "kind::mxf8f6f4"),
        (100, ("e2m1", "e2m1"), 32, True, "tcgen05.cp"),
        (100, ("e2m1", "e2m1"), 16, False, "kind::mxf4nvf4"),
        (120, ("e4m3", "e4m3"), 32, False, "kind::mxf8f6f4"),
        (120, ("e2m1", "e2m1"), 32, False, "scale_vec::2X"),
        (120, ("e2m1", "e2m1"), 16, False, "scale_vec::4X"),
    ],
)
def test_a_scaled_product(run, architecture, formats, block, packed, instruction):
    (*a, left), (*b, right) = (scaled_matrix(format, block, packed, seed) for seed, format in enumerate(formats))
    c, constants = torch.zeros(128, 128), {"K": 512, "A": formats[0], "B": formats[1], "BLOCK": block, "PACKED": packed}
    assert instruction in run("scaled", architecture, 1, [*a, *b, c], **constants)
    assert torch.equal(c.double(), left @ right.T)
