"""PTX to a cubin, in this process, by the ptxas inside NVRTC, which PyTorch's CUDA wheels bring along.

nvJitLink takes PTX more directly, but compiles it as relocatable code, in which ptxas ignores `setmaxnreg`.
"""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from ..ptx_versions import newest_version_in
from ..targets import NvidiaTarget

# NVRTC reads only C++, and drops assembly outside functions; so the assembly closes one function and opens another.
_CARRIER = 'extern "C" __global__ void before() {{ asm volatile("}}\\n{}\\n.func after() {{"); }}'
_NEEDS_OCTAL = re.compile(r"[^\t\n !#->@-\[\]-~]")  # quotes, backslashes, the `?` of trigraphs, and the unprintable


class Rejected(Exception):
    """ptxas found a mistake, and the message is what it said."""

    @property
    def registers_needed(self) -> int | None:
        """If the mistake is a limit on registers that one instruction alone is over."""
        found = re.search(r"Insufficient registers.*register target of (\d+)", str(self))
        return int(found[1]) if found else None


class Assembled(NamedTuple):
    binary: bytes
    log: str = ""

    def figures(self, symbol: str) -> dict[str, int]:
        """Registers and spills per thread, if they are known before the driver loads the kernel."""
        found = re.search(
            rf"properties for {symbol}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", self.log, re.S
        )
        return {"n_regs": int(found[2]), "n_spills": int(found[1]) // 4} if found else {}

    def warnings(self) -> list[str]:
        return [line.split(":", 1)[-1].strip() for line in self.log.splitlines() if "Performance Loss" in line]


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return nvrtc


def _declared_version(ptx: str) -> int:
    major, minor = re.findall(r"^\.version (\d+)\.(\d)", ptx, re.M)[0]
    return int(major + minor)


def assemble(ptx: str, target: NvidiaTarget) -> Assembled:
    """Without an NVRTC that knows the chip and the kernel's instructions, the binary is the PTX itself, which the
    driver compiles when it loads it."""
    nvrtc, for_the_driver = _nvrtc(), Assembled(ptx.encode() + b"\0")
    if nvrtc is None or target.architecture not in nvrtc.nvrtcGetSupportedArchs()[1]:
        return for_the_driver
    release = nvrtc.nvrtcVersion()[1:]
    body = re.sub(r"^\.(version|target|address_size) .*$", "", ptx, count=3, flags=re.M)
    literal = _NEEDS_OCTAL.sub(lambda byte: f"\\{ord(byte[0]):03o}", body.encode().decode("latin-1"))
    literal = literal.replace("\n", "\\n")
    program = nvrtc.nvrtcCreateProgram(_CARRIER.format(literal).encode(), b"kernel", 0, [], [])[1]
    options = [f"-arch={target.cubin_target}".encode(), b"-Xptxas=-v", b"-Xptxas=-lineinfo"]
    options += [b"--minimal"] if release >= (12, 4) else []
    options += [b"--no-cache"] if release >= (12, 9) else []

    def output(name: str) -> bytes:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").decode(errors="replace").rstrip("\0\n")
        if failed and _declared_version(ptx) > newest_version_in(*release):
            return for_the_driver
        if failed:
            raise Rejected(log)
        return Assembled(output("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
