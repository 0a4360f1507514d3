"""A driver gets from this release exactly what the stored bundle's binaries were built to take.

The simulator runs from the source, so only these tests notice a change to a launcher that would break old binaries.
"""

import ctypes
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tilewright.backends.amd import driver as amd
from tilewright.backends.nvidia import driver as nvidia
from tilewright.runtime.bundles import file_format

MULTIPROCESSORS, STREAM, MAP_BASE = 132, 0x5EED, 0x7000
PRODUCT = "QQiiqQi", (0x1000, 0x2000, 128, 64, 80, 0x3000, 96)  # a; b's base, shape and pitch; c; K
APPLY = "QQif", (0x1000, 0x2000, 100, 3.0)


def stored(kernel, target):
    binaries = file_format.read(Path(__file__).with_name("version_1.bundle")).binaries
    return next(each.artifact for each in binaries if (each.identity.kernel, each.identity.target) == (kernel, target))


def read_arguments(address, formats):
    pointers = (ctypes.c_void_p * len(formats)).from_address(address)
    return [struct.unpack(f, ctypes.string_at(at, struct.calcsize(f)))[0] for f, at in zip(formats, pointers)]


class StandInCuda:
    """cuda-bindings' own types, and functions that succeed."""

    ANSWERS = {"cuModuleGetGlobal": MAP_BASE, "cuDeviceGetAttribute": MULTIPROCESSORS}

    def __init__(self, real):
        self.real, self.maps = real, []

    def __getattr__(self, name):
        is_function = name.startswith("cu") and name[2].isupper()
        return (lambda *_: (0, self.ANSWERS.get(name, 1))) if is_function else getattr(self.real, name)

    def cuTensorMapEncodeTiled(self, element, rank, base, extents, strides, box, steps, interleave, swizzle, *_):
        sizes = [[int(number) for number in each] for each in (extents, strides, box)]
        self.maps.append((element.name.split("_")[-1], base, *sizes, swizzle.name.split("_")[-1]))
        content = ctypes.create_string_buffer(bytes([len(self.maps)]), 128)
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(content))


@pytest.fixture
def launch_on_cuda(monkeypatch):
    api = StandInCuda(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(nvidia, "_api", lambda: api)
    monkeypatch.setattr(nvidia, "_call", nvidia.checked(lambda: api))
    monkeypatch.setattr(nvidia, "_context", lambda index: 1)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)

    def launch(kernel, grid, arguments, formats):
        seen = SimpleNamespace(maps=api.maps)

        def launch_kernel(config, function, pointers, extra):
            *seen.shape, seen.stream, _, seen.attributes = struct.unpack_from("7I4xQQI", config)
            seen.arguments = read_arguments(ctypes.addressof(pointers), formats)

        monkeypatch.setattr(nvidia, "_launch_kernel", lambda: launch_kernel)
        nvidia.load(stored(kernel, "sm_90a"), torch.device("cuda", 0), native=True)(*grid, *arguments)
        return seen

    return launch


def test_cuda_gets_a_plain_kernels_own_grid_and_arguments(launch_on_cuda):
    formats, arguments = APPLY
    seen = launch_on_cuda("apply", (5000, 6, 7), arguments, formats)
    assert (seen.shape, seen.stream, seen.attributes) == ([5000, 6, 7, 64, 1, 1, 0], STREAM, 0)
    assert seen.arguments == list(arguments)


@pytest.mark.parametrize("programs", [2, 1000])
def test_cuda_gets_the_persistent_grid_and_the_tensor_maps(launch_on_cuda, programs):
    formats, arguments = PRODUCT
    seen = launch_on_cuda("product", (programs, 1, 1), arguments, formats + "iiiBBB")
    assert (seen.shape, seen.attributes) == ([min(programs, MULTIPROCESSORS), 1, 1, 256, 1, 1, 65632], 0)
    assert seen.arguments == [*arguments, programs, 1, 1, 1, 2, 3]
    assert seen.maps == [
        (element, MAP_BASE, [*box, 2**30, 2**30], [pitch, 16, 2**34], [*box, 1, 1], swizzle)
        for element, box, pitch, swizzle in [
            ("UINT32", (32, 16), 64 * 4, "128B"),  # c
            ("UINT16", (32, 64), 96 * 2, "64B"),  # a
            ("UINT16", (64, 32), 80 * 2, "128B"),  # b
        ]
    ]


@pytest.mark.parametrize(("kernel", "formats", "arguments"), [("apply", *APPLY), ("product", *PRODUCT)])
def test_a_prepared_launch_gives_cuda_what_a_plain_one_does(launch_on_cuda, monkeypatch, kernel, formats, arguments):
    seen, streams, added = [], [STREAM], "iiiBBB" * (kernel == "product")

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
    def launch_kernel(config, function, pointers, extra):
        seen.append((ctypes.string_at(config, 56), function, read_arguments(pointers, formats + added), extra))
        return 0

    bare = ctypes.cast(launch_kernel, ctypes.CFUNCTYPE(ctypes.c_int))
    bare.argtypes = None
    monkeypatch.setattr(nvidia, "_launch_kernel", lambda: bare)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: streams[-1])
    launch = nvidia.load(stored(kernel, "sm_90a"), torch.device("cuda", 0), native=True)
    prepared = launch.prepare((700, 2, 1), [None if f == "Q" else x for f, x in zip(formats, arguments)])
    for shift in 0, 1 << 40:
        moved = [x + shift * (f == "Q") for f, x in zip(formats, arguments)]
        streams.append(STREAM + shift)
        launch(700, 2, 1, *moved)
        prepared(*(x for f, x in zip(formats, moved) if f == "Q"))
    assert seen[0] == seen[1] != seen[2] == seen[3]


def test_hip_gets_the_grid_and_the_arguments(monkeypatch):
    formats, arguments = PRODUCT
    seen = []

    def call(index, name, *given):
        if name == "hipModuleLaunchKernel":
            seen.extend([*given[1:9], read_arguments(given[9], formats)])

    monkeypatch.setattr(amd, "_api", SimpleNamespace)
    monkeypatch.setattr(amd, "_on_device", call)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=STREAM))
    amd.load(stored("product", "gfx942"), torch.device("cuda", 0))(5, 6, 7, *arguments)
    assert seen == [5, 6, 7, 256, 1, 1, 8192, STREAM, list(arguments)]
