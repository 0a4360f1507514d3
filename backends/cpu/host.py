"""What the processor offers: its vector width and registers, and its name for LLVM."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from ...compiler.llvm.toolchain import binding

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def converts_fp16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def divides_slowly(self) -> bool:
        """Whether dividing a vector takes longer than a dozen other instructions."""
        return self.vector_bytes == 64

    def masks_slowly(self, access: str, itemsize: int) -> bool:
        """Whether a masked "load" or "store" costs more than a branch. AVX has them for 32 bits and more, but AMD's
        processors store through microcode."""
        return not self.has("avx512bw") and not (self.has("avx") and access == "load" and itemsize >= 4)


@cache
def this_processor() -> Processor:
    llvm = binding()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system, and the processor's name then implies them
        features = ""
    triple = llvm.get_process_triple()
    if "windows" in triple:  # its conventions in an ELF file, for windows_linker.py
        triple += "-elf"
    return Processor(triple, llvm.get_host_cpu_name(), features)
