"""The launcher, through the real hip-python, against a stand-in for the HIP runtime.

hip-python keeps the first runtime that it opens, so each test runs in a process of its own.
"""

import ctypes
import multiprocessing
import re
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry
from tilewright.backends.amd import BACKEND
from tilewright.backends.amd.log import FAILURE, FIRST_RECORD, USED
from tilewright.backends.interface import MissingDriver
from tilewright.compiler.ir import ExecutionError

pytest.importorskip("hip")
pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="PyTorch has loaded the real runtime")
STREAM = 0x5EED0


def apart(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "lib" / "libamdhip64.so"
    path.parent.mkdir()
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", Path(__file__).with_name("stand_in_hip.c"), "-o", path], check=True)
    return path


class Runtime:
    """Loads the stand-in as PyTorch would load its own, from a folder in which hip-python does not look."""

    def __init__(self, library, compiled, during_launch=lambda arguments: 0):
        self.library, self.images, self.launches = ctypes.CDLL(library), [], []
        self.device = ctypes.c_int.in_dll(self.library, "device")
        torch.set_num_threads(1)
        torch.cuda.current_stream = lambda index: SimpleNamespace(cuda_stream=STREAM + index)
        fields = re.findall(r"\.size: +(\d+)\n +\.value_kind: +(\w+)", compiled.asm["amdgcn"])
        sizes = [int(size) for size, kind in fields if not kind.startswith("hidden")]

        def load(image):
            self.images.append((self.device.value, ctypes.string_at(image, len(compiled.binary))))
            return 0

        def launch(function, shape, stream, pointers):
            arguments = [ctypes.string_at(pointers[n], size) for n, size in enumerate(sizes)]
            self.launches.append((self.device.value, ctypes.string_at(function), shape[:7], stream, arguments))
            return during_launch(arguments)

        word, pointer = ctypes.c_void_p, ctypes.POINTER
        self.callbacks = {
            "on_load": ctypes.CFUNCTYPE(ctypes.c_int, word)(load),
            "on_launch": ctypes.CFUNCTYPE(ctypes.c_int, word, pointer(ctypes.c_uint), word, pointer(word))(launch),
        }
        for name, callback in self.callbacks.items():
            word.in_dll(self.library, name).value = ctypes.cast(callback, word).value


@tw.jit
def every_kind(flag, out, byte: tl.int8, half: tl.float16, small, large, single, double: tl.float64):
    total = tl.sum(tl.load(out + tl.arange(0, 128)))
    tl.store(out, total + flag + byte + half + small + large + single + double + tl.num_programs(1))


def launch_every_kind(library, compiled):
    statuses = [0, 719]
    runtime = Runtime(library, compiled, lambda arguments: statuses.pop(0))
    launch = BACKEND.load(compiled.build.artifact, compiled.build.target, torch.device("cuda", 1))
    numbers = True, 0x7F00_0000_1000, -3, 1.5, -7, 2**40, 0.25, 1e300
    launch(5, 6, 7, *numbers)
    expected = [struct.pack(format, number) for format, number in zip("?Qbeiqfd", numbers)]
    assert runtime.images == [(1, compiled.binary)] and runtime.device.value == 0
    assert runtime.launches == [(1, b"tw_every_kind", [5, 6, 7, 128, 1, 1, 2 * 8], STREAM + 1, expected)]
    with pytest.raises(RuntimeError, match="hipErrorLaunchFailure"):
        launch(1, 1, 1, *numbers)
    with pytest.raises(ValueError, match="the limit is 33554431"):
        launch(2**25, 1, 1, *numbers)


def test_arguments_arrive_as_the_code_objects_metadata_describes_them(library):
    compiled = every_kind.compile(True, torch.float64, 2, 2.0, 2, 2**40, 2.0, 2.0, target="gfx942", num_warps=2)
    assert re.search(r"\.max_flat_workgroup_size: +128", compiled.asm["amdgcn"])
    apart(launch_every_kind, library, compiled)


@tw.jit(debug=True)
def talkative(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.device_print("value", values)
    tl.device_assert(values >= 0, "a value is negative")


def launch_talkative(library, compiled):
    def write_log(arguments):
        log = (ctypes.c_int64 * 32).from_address(int.from_bytes(arguments[1], "little"))
        log[USED], log[FIRST_RECORD : FIRST_RECORD + 6] = 6, [1, 3, 0, 0, 2, 2**32 - 5]
        log[FAILURE : FAILURE + 5] = [1, 2, 3, 0, 0]
        return 0

    runtime = Runtime(library, compiled, write_log)
    launch = BACKEND.load(compiled.build.artifact, compiled.build.target, torch.device("cpu"))
    with pytest.raises(ExecutionError, match=r"(?s)program \(3, 0, 0\): a value is negative.*tl.device_assert"):
        launch(4, 1, 1, 0x1000)
    assert len(runtime.launches) == 1


def test_the_log_is_printed_and_a_failed_assertion_raised(library, capfd):
    apart(launch_talkative, library, talkative.compile(torch.int32, target="gfx1100"))
    assert capfd.readouterr().out == "pid (3, 0, 0) idx (2) value -5\n"


def load_without_rocm(compiled):
    with pytest.raises(MissingDriver, match="install ROCm"):
        BACKEND.load(compiled.build.artifact, compiled.build.target, torch.device("cuda", 0))


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="ROCm is installed")
def test_without_rocm_the_error_says_what_to_install():
    apart(load_without_rocm, talkative.compile(torch.int32, target="gfx1100"))


def test_the_target_is_read_from_the_device(monkeypatch):
    chips = ["gfx942:sramecc+:xnack-", "gfx1151", "gfx1030"]
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: SimpleNamespace(gcnArchName=chips[d.index]))
    first, second, third = (torch.device("cuda", index) for index in range(3))
    assert [BACKEND.device_target(device).name for device in (first, second)] == ["gfx942", "gfx1151"]
    assert BACKEND.runs_on(registry.by_name("gfx1151:wave64")[1], second)
    assert not BACKEND.runs_on(registry.by_name("gfx1100")[1], second)
    with pytest.raises(ValueError, match="this GPU is gfx1030"):
        BACKEND.device_target(third)
