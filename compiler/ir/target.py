"""What a kernel is compiled for, and with which options. Back ends subclass `Target` to add their own facts."""

from __future__ import annotations

from dataclasses import dataclass, field

# The most that the storage of a compact tensor holds. From this far before it, an int32 reaches every byte.
COMPACT_BYTES = 2**30 - 16


@dataclass(frozen=True)
class Words:
    """What a vendor calls the parts of its GPUs. Whatever a kernel's author reads uses these."""

    subgroup: str = "subgroup"
    workgroup: str = "workgroup"
    multiprocessor: str = "multiprocessor"


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str
    subgroup_size: int = 1
    capabilities: frozenset[str] = frozenset()
    # The fp32 primitives (exp2, log2, rsqrt, sin, cos, tanh) that are instructions here; the library supplies the rest.
    native_math: frozenset[str] = frozenset()
    narrow_arithmetic: frozenset[str] = frozenset()  # the 16-bit floats that it adds and multiplies without widening
    default_dot_precision: str = "ieee"
    shared_memory_limit: int = 0
    tell_compact_apart: bool = False  # whether code is specialised on which arguments are compact
    imprecise_fp8_sums: bool = False  # whether its matrix unit adds fp8 products in fewer bits than fp32 has
    splits_sums: bool = False  # whether it knows `Options.split_sums`
    words: Words = field(default=Words(), repr=False)


@dataclass(frozen=True)
class Options:
    """Launch options that change the code. A target ignores those that mean nothing to it."""

    num_warps: int = 4
    num_stages: int | None = None  # None leaves the depth of software pipelining to the back end
    enable_fp_fusion: bool = True
    maxnreg: int | None = None
    debug: bool = False
    matrix_instr_nonkdim: int = 0
    waves_per_eu: int = 0
    compact_arguments: tuple[str, ...] = ()  # the runtime's to set, not the user's: see `Target.tell_compact_apart`
    large_grid: bool = False  # likewise: whether the grid is past what analysis/index/grid.py would assume
    has_pinned_argument: bool = False  # likewise, and on the same targets: whether a tensor is in pinned host memory
    disable: tuple[str, ...] = ()  # names from compiler/optimisations.py, in its order
    enable_reflect_ftz: bool = True  # whether libdevice's `exp2` and `rsqrt` may flush subnormals to zero
    launch_pdl: bool = True  # whether the kernel may start while the one before it is ending
    launch_cooperative_grid: bool = False  # whether all of its programs must run at once
    split_sums: bool = False  # a launch sets it where few programs each take a long sum
