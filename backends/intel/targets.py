"""Intel's targets, and which of them a GPU takes."""

from __future__ import annotations

from typing import Any

from ...compiler.ir import Target, Words

WORDS = Words("sub-group", "work-group", "Xe core")
SUBGROUP = 16  # the only size at which DPAS and the 2D block copies are defined on these GPUs

# Ponte Vecchio and Battlemage differ in nothing that shows in SPIR-V: the driver compiles it for the device.
# Local memory per work-group is from the oneAPI GPU Optimization Guide, "Intel Xe GPU Architecture".
TARGETS = {
    name: Target(
        name,
        "intel",
        SUBGROUP,
        frozenset({"dpas", "tf32", "block2d"}),
        native_math=frozenset({"exp2", "log2", "rsqrt"}),
        default_dot_precision="tf32",
        shared_memory_limit=128 * 1024,
        words=WORDS,
    )
    for name in ("pvc", "bmg")
}

# PCI device ids, from Linux's include/drm/intel/pciids.h. 0x0BD4, the Max 1550VG, is left to say what it has.
_PONTE_VECCHIO = {0x0B69, 0x0B6E, 0x0BD0, *range(0x0BD5, 0x0BDC), 0x0BE0, 0x0BE1, 0x0BE5}
_BATTLEMAGE = {0xE202, 0xE209, 0xE20B, 0xE20C, 0xE20D, 0xE210, 0xE211, 0xE212, 0xE215, 0xE216, *range(0xE220, 0xE224)}
_LUNAR_LAKE = {0x6420, 0x64A0, 0x64B0}
_PANTHER_LAKE = {*range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0}
_XE_HPC, _XE2 = (12, 60), (20, 0)  # graphics IP versions


def _ip_version(card: Any) -> tuple[int, int]:
    """SYCL's `architecture` has an Intel GPU's major version in bits 30 to 39 and its minor one in bits 22 to 29.
    Higher bits mark other vendors, and devices that the runtime does not know."""
    architecture = getattr(card, "architecture", 0)
    return (architecture >> 30, architecture >> 22 & 0xFF) if 0 < architecture < 1 << 40 else (0, 0)


def for_card(card: Any) -> Target | None:
    """From PyTorch's properties of a device. Its feature flags come last: without libocloc they all read False."""
    device_id, version = getattr(card, "device_id", None), _ip_version(card)
    if device_id in _PONTE_VECCHIO or version == _XE_HPC:
        return TARGETS["pvc"]
    if device_id in _BATTLEMAGE | _LUNAR_LAKE | _PANTHER_LAKE or version >= _XE2:
        return TARGETS["bmg"]
    has_dpas = getattr(card, "has_subgroup_matrix_multiply_accumulate", True)
    if card.has_subgroup_2d_block_io and has_dpas and min(card.sub_group_sizes) == SUBGROUP:
        return TARGETS["pvc" if "Max" in card.name else "bmg"]
    return None
