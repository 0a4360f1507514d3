"""Intel's targets."""

from __future__ import annotations

from ...compiler.ir import Target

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
    )
    for name in ("pvc", "bmg")
}
