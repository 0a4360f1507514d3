"""Exported launchers, compiled by a C compiler and run with no Python behind them."""

import ctypes
import math
import random
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.cpu import c_launcher as cpu_launcher
from tilewright.backends.cpu.host import this_processor
from tilewright.backends.nvidia.c_launcher import pitch_in_c
from tilewright.backends.nvidia.copies.tensor_maps import TensorMap, pitch_source
from tilewright.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
HERE = Path(__file__).parent
STRICT = "-std=c11", "-O2", "-g", "-fPIC", "-Wall", "-Wextra", "-Werror"


def objects_of(folder, *flags):
    sources = sorted((folder / "exported").glob("*.c"))
    for source in sources:
        subprocess.run(["cc", *STRICT, *flags, "-c", source, "-o", f"{source.stem}.o"], cwd=folder, check=True)
    return [f"{source.stem}.o" for source in sources]


def run_program(folder, text, *more, flags=()):
    (folder / "main.c").write_text(f"#include <stdio.h>\n{text}")
    command = [
        "cc",
        "-Iexported",
        "main.c",
        *objects_of(folder, *flags),
        *more,
        *flags,
        "-pthread",
        "-lm",
        "-o",
        "main",
    ]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([folder / "main"], check=True, capture_output=True, timeout=60).stdout


class Library:
    """An exported CPU kernel, called as C would call it."""

    def __init__(self, compiled, folder):
        header, _ = compiled.export_c(folder / "exported", "it")
        subprocess.run(["cc", "-shared", *objects_of(folder), "-Wl,-z,defs", "-pthread", "-o", "it.so"], cwd=folder)
        self.header, self.c, self.kernel = header.read_text(), ctypes.CDLL(folder / "it.so"), ctypes.c_uint64()
        declared = re.search(r"it_launch\((.*?)\)", self.header, re.S)[1].split(",")
        names = ["void_p" if "*" in each else each.split()[0].removesuffix("_t") for each in declared]
        self.c.it_launch.argtypes = [getattr(ctypes, f"c_{name}") for name in names]
        self.c.it_error.restype = ctypes.c_char_p
        self.loaded = self.c.it_load(ctypes.byref(self.kernel))

    def __call__(self, grid, *arguments, threads=2):
        numbers = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
        result = self.c.it_launch(ctypes.byref(self.kernel), threads, *(*grid, 1, 1)[:3], *numbers)
        return self.c.it_error(result).decode()


@tw.jit
def softmax(x, y, columns, stride, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + i * stride, i < columns, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * columns + i, powers / tl.sum(powers), i < columns)


@tw.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a + m[:, None] * K + (start + k)[None, :], (m[:, None] < M) & (k[None, :] < K - start), 0.0)
        right = tl.load(b + (start + k)[:, None] * N + n[None, :], (k[:, None] < K - start) & (n[None, :] < N), 0.0)
        total += tl.dot(left, right)
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


@pytest.mark.parametrize("flags", [(), ("-fopenmp",)], ids=["threads", "openmp"])
def test_a_c_program_runs_a_softmax_of_a_product_on_the_cpu(tmp_path, flags):
    f32 = torch.float32
    softmax.compile(f32, f32, 16, 1, 512, target="cpu").export_c(tmp_path / "exported")
    matmul.compile(f32, f32, f32, 16, 16, 16, 64, 64, 32, target="cpu").export_c(tmp_path / "exported")
    program = """
        #include "matmul.h"
        #include "softmax.h"
        _Alignas(16) float a[400 * 400], product[400 * 400], y[400 * 400];
        int main(void) {
            matmul_kernel first;
            softmax_kernel second;
            for (int n = 0; n < 400 * 400; n++) a[n] = (n % 23 - 11) / 16.0f;
            if (matmul_load(&first) || softmax_load(&second)) return 1;
            if (matmul_launch(&first, 3, 7, 7, 1, a, a, product, 400, 400, 400)) return 2;
            if (softmax_launch(&second, 3, 400, 1, 1, product, y, 400, 1)) return 3;
            fwrite(y, sizeof y, 1, stdout);
            return matmul_unload(&first) || softmax_unload(&second);
        }"""
    y = torch.frombuffer(bytearray(run_program(tmp_path, program, flags=flags)), dtype=f32).view(400, 400)
    a = (torch.arange(400 * 400).view(400, 400) % 23 - 11) / 16
    torch.testing.assert_close(y, (a @ a).softmax(1))


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_arguments_that_the_binary_was_not_specialised_for_are_refused(tmp_path):
    launch = Library(softmax.compile(torch.float32, torch.float32, 16, 1, 512, target="cpu"), tmp_path)
    x, y = torch.randn(64), torch.zeros(64)
    refused = {
        "x must be aligned to 16 bytes": ((1,), x[1:], y, 32, 1),
        "columns must be a multiple of 16": ((1,), x, y, 24, 1),
        "stride must be 1": ((1,), x, y, 32, 2),
        "y is written, so it must not overlap x": ((1,), y, y, 32, 1),
        "grid_y must be from 0 to 1073741824": ((1, 2**30 + 1), x, y, 32, 1),
        "grid_x must be from 0 to 1073741824": ((-1,), x, y, 32, 1),
    }
    for message, arguments in refused.items():
        assert launch(*arguments) == message and message in launch.header
    for columns in -16, 2**30, 2**32 + 16:
        assert launch((1,), x, y, columns, 1) == "columns must be from 0 to 1073741823"
    assert launch((1,), x, y, 32, 1, threads=0).startswith("threads must be")
    assert launch((0,), x, y, 32, 1) == "success" and not y.any()
    assert launch((2,), x, y, 32, 1) == "success" and torch.allclose(y, x.view(2, 32).softmax(1).flatten())
    launch.c.it_unload(ctypes.byref(launch.kernel))
    assert launch((2,), x, y, 32, 1) == "the kernel is not loaded"


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_the_variant_for_overlapping_arguments_takes_equal_pointers(tmp_path):
    x = torch.randn(32)
    launch, expected = Library(softmax.compile(x, x, 32, 1, 32), tmp_path), x.softmax(0)
    assert launch((1,), x, x, 32, 1) == "success" and torch.allclose(x, expected)


def test_a_launcher_for_the_cpu_takes_any_overlap(tmp_path):
    x = torch.randn(32)
    launch, expected = Library(softmax.compile(x.dtype, x.dtype, 32, 1, 32, target="cpu"), tmp_path), x.softmax(0)
    assert launch((1,), x, x, 32, 1) == "success" and torch.allclose(x, expected) and "overlap" not in launch.header


@tw.jit
def größe(
    register, kernel, nothing, é, pair, half: tl.float16, brain: tl.bfloat16, double: tl.float64, TEXT: tl.constexpr
):
    values = kernel, é, pair[0], pair[1].load([2]).sum(), half, brain, double
    for n in tl.static_range(7):
        tl.store(register + n, values[n])


def test_every_kind_of_argument_arrives_and_the_users_names_stay_text(tmp_path):
    out, x = torch.zeros(7, dtype=torch.float64), torch.arange(8.0)
    arguments = out, True, None, -(2**40), (0.5, TensorDescriptor.from_tensor(x, [4])), 1.0, 1.0, 1.0
    compiled = größe.compile(*arguments, TEXT='*/ #error "??/\n\\', target="cpu")
    launch = Library(compiled, tmp_path)
    assert "pair_1_base" in launch.header and compiled.export_c(tmp_path)[0].name == "gr__e.h"
    for bits in 0x3C01, 0x8003, 0xFC00, 0x7FFF, 0x7BFF, 0xFF80:
        assert launch((1,), out, False, -(2**41), 0.25, x, 8, 1, bits, bits, 1e300) == "success"
        narrow = [torch.tensor(bits).to(torch.uint16).view(dtype).item() for dtype in (torch.half, torch.bfloat16)]
        expected = torch.tensor([0, -(2**41), 0.25, 14, *narrow, 1e300], dtype=out.dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    if shutil.which("c++"):
        subprocess.run(["c++", "-fsyntax-only", "-x", "c++", tmp_path / "gr__e.h"], check=True)


@pytest.mark.skipif(not this_processor().is_x86, reason="only x86 is checked")
def test_loading_tests_each_feature_of_the_processor_as_llvm_does(tmp_path):
    features = [feature.split(":")[0] for features in cpu_launcher._CPUID.values() for feature in features.split()]
    program = ""
    for n, feature in enumerate(features):
        test = cpu_launcher._has_instructions(["linux on x86_64", feature])
        program += test.replace("has_instructions", f"has{n}").replace("reports", f"reports{n}")
    program += "int main(void) {" + "".join(f'printf("%d", has{n}());' for n in range(len(features))) + "}"
    softmax.compile(torch.float32, torch.float32, 16, 1, 512, target="cpu").export_c(tmp_path / "exported")
    assert run_program(tmp_path, program).decode() == "".join(str(int(this_processor().has(f))) for f in features)


@pytest.mark.parametrize("m, n", [(256, 512), (8192, 8192)])
def test_cudas_driver_gets_tensor_maps_and_the_persistent_grid(tmp_path, m, n):
    api = pytest.importorskip("cuda.bindings.driver")
    compiled = matmul.compile(*[torch.float16] * 3, 16, 16, 16, 128, 256, 64, target="sm_90a", num_warps=8)
    compiled.export_c(tmp_path / "exported")
    metadata = compiled.build.artifact.metadata
    assert metadata["persistent"] and len(metadata["tensor_maps"]) >= 2
    declared = re.findall(r"\.param .*?(\d+)(?: \.ptr.*?)? tw_matmul_param_\d+(?:\[(\d+)\])?", compiled.asm["ptx"])
    sizes = [int(length or int(bits) // 8) for bits, length in declared]
    numbers, grid = (0x1000, 0x2000, 0x3000, m, n, 80), (m // 128, n // 256, 1)
    program = f"""
        #include "matmul.h"
        const int argument_sizes[] = {{{", ".join(map(str, sizes))}, 0}};
        int main(void) {{
            matmul_kernel kernel;
            return matmul_load(&kernel) || matmul_launch(&kernel, (void *)0x5eed, {str(grid)[1:-1]},
                (void *)0x1000, (void *)0x2000, (void *)0x3000, {m}, {n}, 80) || matmul_unload(&kernel);
        }}"""
    expected = [struct.pack(format, number) for format, number in zip("QQQiiiiii", numbers + grid)]
    for description in (TensorMap(**fields) for fields in metadata["tensor_maps"]):
        pitch = eval(pitch_source(description.pitch), {f"a{place}": x for place, x in enumerate(numbers)})
        swizzle = getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{description.swizzle}B")
        element, promotion = api.CUtensorMapDataType, api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
        head = element.CU_TENSOR_MAP_DATA_TYPE_UINT16, 0x7000, swizzle, promotion
        expected.append(
            struct.pack("15Q8x", *head, *description.extents, *description.strides(pitch), *description.box)
        )
    assert run_program(tmp_path, program, HERE / "stand_in_cuda.c").decode().splitlines() == [
        "function tw_matmul",
        f"set {api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:d} {metadata['shared']}",
        f"launch {min(math.prod(grid), 132)} 1 1 {metadata['threads']} {metadata['shared']} 0x5eed "
        + " ".join(argument.hex() for argument in expected),
        f"attribute {api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:d} 1 0 0",
    ]


def launch_matmuls(tmp_path, cases):
    """What the stand-in driver prints for launches of the exported matmul. A case is a grid's x and y, and K."""
    launch = "matmul_launch(&kernel, NULL, {}, {}, 1, (void *)16, (void *)32, (void *)48, 16, 16, {})"
    program = f"""
        #include "matmul.h"
        const int argument_sizes[] = {{0}};
        int main(void) {{
            matmul_kernel kernel;
            return matmul_load(&kernel) || {" || ".join(launch.format(*case) for case in cases)};
        }}"""
    return run_program(tmp_path, program, HERE / "stand_in_cuda.c").decode()


def test_cudas_driver_gets_the_clusters_of_a_split_sum(tmp_path):
    api = pytest.importorskip("cuda.bindings.driver")
    compiled = matmul.compile(*[torch.float16] * 3, 16, 16, 16, 64, 64, 64, target="sm_90a", split_sums=True)
    compiled.export_c(tmp_path / "exported")
    # A program loads 256 bytes for each of K, and the stand-in has room for 120 blocks in clusters.
    shares = {(3, 5, 8192): 8, (4, 4, 8192): 7, (3, 5, 4096): 6, (3, 5, 16): 2, (6, 10, 8192): 2, (61, 1, 8192): 1}
    launches = launch_matmuls(tmp_path, shares).split("launch ")[1:]
    cluster = f"attribute {api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:d} "
    for printed, ((x, y, _), count) in zip(launches, shares.items(), strict=True):
        assert printed.startswith(f"{x * count} {y} 1 ")
        assert re.findall(f"{cluster}(.*)", printed) == [f"{count} 1 1"] * (count > 1)


@pytest.mark.slow
def test_cudas_driver_gets_two_blocks_for_each_program_that_a_pair_shares(tmp_path):
    matmul.compile(*[torch.float16] * 3, 16, 16, 16, 256, 64, 32, target="sm_100").export_c(tmp_path / "exported")
    blocks = {(1, 1): 2, (3, 5): 30, (9, 9): 132}
    printed = launch_matmuls(tmp_path, [(*grid, 16) for grid in blocks])
    assert list(map(int, re.findall(r"launch (\d+) 1 1 ", printed))) == list(blocks.values())


def test_a_pitch_is_the_same_in_c_as_in_python(tmp_path):
    chosen, numbers = random.Random(0), {"a0": -(2**31) + 48, "a1": 2**40 + 16}

    def formula(depth):
        if not depth:
            return chosen.choice([("argument", 0), ("argument", 1), -48, 2**33])
        operator = chosen.choice(["add", "sub", "mul", "shl", "shr"])
        right = chosen.randrange(40) if operator.startswith("sh") else formula(depth - 1)
        return "wrap", (operator, formula(depth - 1), right), chosen.choice([32, 64])

    formulas = [formula(depth) for depth in range(4) for _ in range(20)]
    lines = "".join(f'printf("%ld ", {pitch_in_c(each, ["int32", "int64"])});' for each in formulas)
    values = f"int32_t a0 = {numbers['a0']}; int64_t a1 = {numbers['a1']}; void *passed[] = {{&a0, &a1}};"
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "empty.c").write_text("int nothing;")
    printed = run_program(tmp_path, f"#include <stdint.h>\nint main(void) {{ {values} {lines} }}")
    assert list(map(int, printed.split())) == [eval(pitch_source(each), numbers) for each in formulas]


def test_hip_gets_the_code_object_and_the_arguments(tmp_path):
    compiled = softmax.compile(torch.float16, torch.float16, 24, 2, 512, target="gfx942")
    header, _ = compiled.export_c(tmp_path / "exported")
    assert "through x, y must lie within 1073741808 bytes" in header.read_text()
    program = f"""
        #include "softmax.h"
        extern int (*on_load)(const void *), (*on_launch)(void *, unsigned *, void *, void **);
        static int load(const void *image) {{ return !fwrite(image, {len(compiled.binary)}, 1, stdout); }}
        static int launch(void *name, unsigned *shape, void *stream, void **arguments) {{
            printf("%s %p", (char *)name, stream);
            fwrite(shape, 4, 7, stdout);
            for (int n = 0; n < 4; n++) fwrite(arguments[n], n < 2 ? 8 : 4, 1, stdout);
            return 719;
        }}
        int main(void) {{
            softmax_kernel kernel;
            on_load = load, on_launch = launch;
            return softmax_load(&kernel)
                || softmax_launch(&kernel, (void *)0x5eed, 5, 6, 7, (void *)16, (void *)32, 40, 6) != 719
                || softmax_launch(&kernel, NULL, 1 << 24, 1, 1, (void *)16, (void *)32, 40, 6) >= 0
                || softmax_unload(&kernel);
        }}"""
    printed = run_program(tmp_path, program, HERE.parents[1] / "backends/amd/stand_in_hip.c")
    launch = struct.pack("=7I2Q2i", 5, 6, 7, 256, 1, 1, compiled.metadata.shared, 16, 32, 40, 6)
    assert printed == compiled.binary + b"tw_softmax 0x5eed" + launch


@tw.jit
def talkative(x):
    tl.device_print("x", tl.load(x))


@pytest.mark.parametrize(
    "target, name, message",
    [
        ("cpu", None, "remove tl.device_print"),
        ("interpreter", None, "cannot be exported to C"),
        ("cpu", "../up", "must be an identifier"),
    ],
)
def test_what_cannot_be_exported_is_an_error(tmp_path, target, name, message):
    with pytest.raises(ValueError, match=message):
        talkative.compile(torch.float32, target=target).export_c(tmp_path, name)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available() or bool(torch.version.hip), reason="needs an NVIDIA card")
def test_a_c_program_multiplies_on_the_card(tmp_path):
    a = (torch.arange(2000 * 2000, device="cuda").view(2000, 2000) % 7 - 3).half()
    c = torch.empty(2000, 2000, device="cuda")
    compiled = matmul.compile(a, a, c, 2000, 2000, 2000, 128, 128, 64)
    assert compiled.metadata.tensor_maps or "tma" not in compiled.target.capabilities
    compiled.export_c(tmp_path / "exported")
    program = """
        #include "matmul.h"
        int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
        int cuMemAlloc_v2(void **, size_t), cuMemcpy(void *, const void *, size_t), cuCtxSynchronize(void);
        uint16_t a[2000 * 2000], halves[] = {0xc200, 0xc000, 0xbc00, 0, 0x3c00, 0x4000, 0x4200};
        float c[2000 * 2000];
        int main(void) {
            void *context, *x, *y;
            matmul_kernel kernel;
            for (int n = 0; n < 2000 * 2000; n++) a[n] = halves[n % 7];
            if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
            if (cuMemAlloc_v2(&x, sizeof a) || cuMemAlloc_v2(&y, sizeof c) || cuMemcpy(x, a, sizeof a)) return 2;
            if (matmul_load(&kernel) || matmul_launch(&kernel, NULL, 16, 16, 1, x, x, y, 2000, 2000, 2000)) return 3;
            if (cuCtxSynchronize() || cuMemcpy(c, y, sizeof c) || matmul_unload(&kernel)) return 4;
            return !fwrite(c, sizeof c, 1, stdout);
        }"""
    driver = re.search(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    printed = run_program(tmp_path, program, driver, f"-Wl,-rpath,{Path(driver).parent}")
    assert torch.equal(
        torch.frombuffer(bytearray(printed), dtype=c.dtype), (a.double() @ a.double()).float().cpu().ravel()
    )
