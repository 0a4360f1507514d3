"""PTX to a cubin, in this process, through nvJitLink."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from .targets import NvidiaTarget


class Rejected(Exception):
    """ptxas found a mistake, and the message is what it said."""


@dataclass(frozen=True)
class Assembled:
    binary: bytes
    log: str = ""

    def figures(self) -> dict[str, int]:
        """Registers and spills per thread, if they are known before the driver loads the kernel."""
        registers, spills = (
            re.search(r"[Uu]sed (\d+) registers", self.log),
            re.search(r"(\d+) bytes spill stores", self.log),
        )
        return {"n_regs": int(registers[1]), "n_spills": int(spills[1]) // 4} if registers and spills else {}

    def warnings(self) -> list[str]:
        return [line.split(":", 1)[-1].strip() for line in self.log.splitlines() if "Performance Loss" in line]


@cache
def _linker() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except (ImportError, RuntimeError):
        return None
    return nvjitlink


def version() -> str:
    return str(_linker().version()) if _linker() else "none"


def assemble(ptx: str, target: NvidiaTarget) -> Assembled:
    """Without nvJitLink the binary is the PTX itself, which the driver compiles when it loads it."""
    linker, source = _linker(), ptx.encode() + b"\0"
    if linker is None:
        return Assembled(source)
    options = [f"-arch={target.name}", "-Xptxas=-v", "-verbose", "-no-cache"]
    handle = linker.create(len(options), options)

    def output(name: str) -> bytes:
        buffer = bytearray(getattr(linker, f"get_{name}_size")(handle))
        getattr(linker, f"get_{name}")(handle, buffer)
        return bytes(buffer)

    try:
        linker.add_data(handle, linker.InputType.PTX, source, len(source), "kernel")
        linker.complete(handle)
        return Assembled(output("linked_cubin"), output("info_log").decode(errors="replace").rstrip("\0"))
    except linker.nvJitLinkError:
        raise Rejected(output("error_log").decode(errors="replace").rstrip("\0\n")) from None
    finally:
        linker.destroy(handle)
