"""NVIDIA's targets."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...compiler.ir import Target, Words, planned

AMPERE = 80  # the architecture that brought cp.async, bf16, tf32, and conversions of two floats at once
WARP = 32
WARPGROUP = 4  # warps that issue a wgmma together
CONSUMERS, PRODUCERS, MMA_WARP = planned.CONSUMERS, planned.PRODUCERS, 2  # partitions; only tcgen05 needs the last
SECTOR = 32  # bytes that the caches move as one
NARROWEST_ASYNC_COPY = 4  # bytes, of cp.async
# The PTX ISA manual, "Swizzling Modes": the widest has rows of 128 bytes, and each repeats after 8 rows. TMA and wgmma
# go by the address, so a tile starts where the pattern does.
WIDEST_SWIZZLE, SWIZZLE_ROWS = 128, 8
TILE_ALIGNMENT = SWIZZLE_ROWS * WIDEST_SWIZZLE


@dataclass(frozen=True)
class NvidiaTarget(Target):
    words: Words = field(default=Words("warp", "block", "SM"), repr=False)
    architecture: int = 0  # the compute capability, times ten
    ptx_version: int = 0  # the highest that a kernel declares, and all that inline assembly may use
    is_family: bool = False  # whether it uses instructions that only the chips of its major version have

    @property
    def ptx_target(self) -> str:
        """With an "f", the driver compiles the PTX for any chip of the family."""
        return self.name + "f" * self.is_family

    @property
    def cubin_target(self) -> str:
        """A cubin serves only one chip anyway, and CUDA 12.8 knows no families."""
        return self.name + "a" * self.is_family

    @property
    def has_multicast(self) -> bool:
        return self.architecture == 90


def _target(name: str, shared_kib: int, ptx_version: int, *capabilities: str) -> NvidiaTarget:
    architecture = int(name[3:].rstrip("a"))
    return NvidiaTarget(
        name,
        "nvidia",
        WARP,
        frozenset({"mma", *["tf32"] * (architecture >= AMPERE), *capabilities}),
        native_math=frozenset({"exp2", "log2", "rsqrt", "sin", "cos", "tanh"}),
        narrow_arithmetic=frozenset({"fp16", "bf16"} if architecture >= 90 else {"fp16"}),
        default_dot_precision="tf32" if architecture >= AMPERE else "ieee",
        shared_memory_limit=shared_kib * 1024,
        imprecise_fp8_sums=architecture in (89, 90),
        splits_sums=architecture == 90,
        architecture=architecture,
        ptx_version=ptx_version,
        is_family=architecture >= 100,
    )


# Shared memory per block is from the CUDA C++ Programming Guide, "Technical Specifications per Compute Capability".
TARGETS = {
    target.name: target
    for target in (
        _target("sm_75", 64, 80),
        _target("sm_80", 163, 80),
        _target("sm_86", 99, 80),
        _target("sm_89", 99, 84, "fp8"),
        _target("sm_90a", 227, 84, "fp8", "wgmma", "tma"),
        _target("sm_100", 227, 88, "fp8", "tcgen05", "tma", "block_scaling"),
        _target("sm_120", 99, 88, "fp8", "tma", "block_scaling"),
    )
}


def runs_on(target: NvidiaTarget, architecture: int) -> bool:
    """A newer card compiles older PTX, except that with an "a" in its name, and that of another family."""
    if target.name.endswith("a"):
        return architecture == target.architecture
    is_related = architecture // 10 == target.architecture // 10
    return architecture >= target.architecture and (is_related or not target.is_family)


def for_architecture(architecture: int) -> NvidiaTarget:
    suitable = [target for target in TARGETS.values() if runs_on(target, architecture)]
    if not suitable:
        raise ValueError(f"this GPU is sm_{architecture}, and Tilewright needs sm_75 (Turing) or newer")
    return suitable[-1]
