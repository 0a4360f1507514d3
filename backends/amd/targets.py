"""AMD's targets, and the names that stand for them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from ...compiler.ir import Target, Words
from ...compiler.ir import types as t
from ...compiler.ir.types import DType


@dataclass(frozen=True)
class Family:
    """The chips that share an instruction set."""

    name: str
    chips: tuple[str, ...]
    wave_sizes: tuple[int, ...]  # the default first
    lds_kib: int  # that one workgroup may have
    capabilities: tuple[str, ...]
    fp8: tuple[DType, ...] = ()  # what its instructions call "fp8" and "bf8"


_FNUZ, _OCP = (t.float8e4b8, t.float8e5b16), (t.float8e4nv, t.float8e5)
CDNA2 = Family("cdna2", ("gfx90a",), (64,), 64, ("mfma",))
CDNA3 = Family("cdna3", ("gfx942",), (64,), 64, ("mfma", "fp8", "tf32", "packed_atomics"), _FNUZ)
CDNA4 = Family(
    "cdna4", ("gfx950",), (64,), 160, ("mfma", "fp8", "block_scaling", "direct_to_lds", "packed_atomics"), _OCP
)
RDNA3 = Family("rdna3", tuple(f"gfx11{line}{n}" for line in (0, 5) for n in range(4)), (32, 64), 64, ("wmma",))
RDNA4 = Family("rdna4", ("gfx1200", "gfx1201"), (32, 64), 64, ("wmma", "fp8", "packed_atomics"), _OCP)
FAMILIES = {chip: family for family in (CDNA2, CDNA3, CDNA4, RDNA3, RDNA4) for chip in family.chips}
TARGET_NAMES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1100:wave64", "gfx1201", "gfx1201:wave64")
# Code that names neither feature runs with each of them on or off, so they make no difference to a target.
_FEATURES = frozenset(feature + sign for feature in ("sramecc", "xnack") for sign in "+-")


@dataclass(frozen=True)
class AmdTarget(Target):
    chip: str = ""

    @property
    def family(self) -> Family:
        return FAMILIES[self.chip]

    @property
    def is_rdna(self) -> bool:
        return self.family in (RDNA3, RDNA4)


@cache
def by_name(name: str) -> AmdTarget | None:
    chip, *suffixes = name.split(":")
    if chip not in FAMILIES:
        return None
    family, waves = FAMILIES[chip], set(suffixes) - _FEATURES
    sizes = {f"wave{size}": size for size in family.wave_sizes}
    if len(waves) > 1 or not waves <= set(sizes):
        raise ValueError(
            f"unknown target {name!r}; after {chip} may come :{' or :'.join(sizes)}, and features such as :xnack-"
        )
    size = sizes[waves.pop()] if waves else family.wave_sizes[0]
    return AmdTarget(
        chip if size == family.wave_sizes[0] else f"{chip}:wave{size}",
        "amd",
        size,
        frozenset(family.capabilities),
        native_math=frozenset({"exp2", "log2", "rsqrt"}),
        shared_memory_limit=family.lds_kib * 1024,
        tell_compact_apart=True,
        chip=chip,
        words=Words("wave", "workgroup", "WGP" if family in (RDNA3, RDNA4) else "CU"),
    )
