"""A kernel declares the lowest version of PTX that it needs, and an NVRTC that is too old leaves it to the driver."""

import re
import shutil
import subprocess

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import matmul
from tests.backends.nvidia.test_code import needs_ptxas
from tilewright.backends.nvidia.ptxas import assembler
from tilewright.backends.nvidia.targets import TARGETS

F16, F32, FP8 = torch.float16, torch.float32, torch.float8_e4m3fn
VERSIONS = [63, 64, 65, *range(70, 79), *range(80, 89)]


@tw.jit
def feature(x, y, KIND: tl.constexpr):
    i = tl.arange(0, 1024)
    value = tl.load(x + i, eviction_policy="evict_last" if KIND == "eviction" else "")
    if KIND == "atomic":
        tl.atomic_add(y + i, value)
    elif KIND == "assembly":
        tl.store(y + i, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.float32, True, 1))
    else:
        tl.store(y + i, value)


def product(dtype):
    return matmul, (dtype, dtype, F32, 256, 256, 256, 64, 32, 32)


def declared(ptx):
    return int("".join(re.search(r"\.version (\d)\.(\d)", ptx).groups()))


@pytest.mark.parametrize(
    "target, kernel, arguments, version",
    [
        ("sm_75", feature, (F32, torch.bfloat16, "copy"), 63),
        ("sm_75", *product(F16), 65),
        ("sm_75", feature, (F32, F32, "eviction"), 74),
        ("sm_80", feature, (F32, torch.bfloat16, "copy"), 70),
        ("sm_80", *product(F16), 75),
        ("sm_89", feature, (F32, F32, "atomic"), 78),
        ("sm_89", feature, (F32, FP8, "copy"), 81),
        ("sm_89", *product(FP8), 84),
        ("sm_90a", *product(F16), 80),
        ("sm_90a", feature, (F32, F32, "atomic"), 81),
    ],
)
def test_ptxas_takes_the_declared_version_and_no_lower_one(tmp_path, target, kernel, arguments, version):
    ptx = kernel.compile(*arguments, target=target).asm["ptx"]
    assert declared(ptx) == version
    if not shutil.which("ptxas"):  # NVRTC declares a version of its own
        pytest.skip("needs the CUDA toolkit's ptxas")

    def is_taken(version):
        (tmp_path / "k.ptx").write_text(re.sub(r"\.version \S+", f".version {version / 10}", ptx))
        return not subprocess.run(["ptxas", "-O0", f"-arch={target}", "k.ptx"], cwd=tmp_path).returncode

    assert is_taken(version) and not is_taken(max([62, *(lower for lower in VERSIONS if lower < version)]))


def test_inline_assembly_may_use_all_that_the_target_promises():
    assert declared(feature.compile(F32, F32, "assembly", target="sm_90a").asm["ptx"]) == 84


@needs_ptxas
def test_an_nvrtc_that_lacks_the_chip_leaves_the_ptx_to_the_driver(monkeypatch):
    new, old = (feature.compile(F32, F32, "copy", target=name).asm["ptx"] for name in ("sm_120", "sm_80"))
    monkeypatch.setattr(assembler._nvrtc(), "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 90]))
    assert assembler.assemble(new, TARGETS["sm_120"]).binary == new.encode() + b"\0"
    assert assembler.assemble(old, TARGETS["sm_80"]).binary.startswith(b"\x7fELF")


@needs_ptxas
def test_only_ptx_that_is_newer_than_nvrtc_is_spared_its_errors(monkeypatch):
    ptx = feature.compile(F32, F32, "assembly", target="sm_89").asm["ptx"].replace("mov.b32", "later.b32")
    with pytest.raises(assembler.Rejected, match="later"):
        assembler.assemble(ptx, TARGETS["sm_89"])
    monkeypatch.setattr(assembler._nvrtc(), "nvrtcVersion", lambda: (0, 12, 1))
    assert assembler.assemble(ptx, TARGETS["sm_89"]).binary == ptx.encode() + b"\0"
