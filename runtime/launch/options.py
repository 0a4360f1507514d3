"""Checks what a launch says besides the kernel's arguments: its options and its grid."""

from __future__ import annotations

import dataclasses
import difflib
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...compiler import optimisations
from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir import Options
from ...language.semantics.values import is_power_of_two, unwrap

MAX_WARPS = 64
MAX_STAGES = 64
MOST_PROGRAMS = 2**63 - 1  # in a whole grid
_FROM_THE_ARGUMENTS = ("compact_arguments", "large_grid", "has_pinned_argument")
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options) if field.name not in _FROM_THE_ARGUMENTS)
# Tuning knobs of Triton's back ends, which change no result.
IGNORED_OPTIONS = frozenset(
    "num_ctas cluster_dims ptx_version extern_libs "
    "sanitize_overflow num_buffers_warp_spec num_consumer_groups "
    "reg_dec_producer reg_inc_consumer kpack schedule_hint instruction_sched_variant allow_flush_denorm "
    "grf_mode threads_per_warp warp_size num_threads sched4reg clc min_shared_mem wgp_cu_mode "
    "fpsan_homomorphic_casts".split()
)
# These may change a result, so each is accepted only with a value in which its pattern finds nothing.
_REFUSED = {
    "ir_override": (r".", "Tilewright runs only what it has compiled from the kernel's source"),
    "instrumentation_mode": (r".", "look for faults with tw.checking() or a simulated target"),
    "ptx_options": (r"fmad|ftz|prec-|fast.math", "use enable_fp_fusion, enable_reflect_ftz, tl.div_rn or tl.sqrt_rn"),
    "llvm_fn_attrs": (r"denormal|fp-math|ieee|dx10-clamp", "every kernel is compiled with one model of floats"),
}
_LARGEST = {"num_warps": MAX_WARPS, "num_stages": MAX_STAGES}


def is_option(name: str) -> bool:
    return name in OPTION_NAMES or name in IGNORED_OPTIONS or name in _REFUSED


def _is_on(variable: str, default: bool) -> bool:
    value = os.environ.get(variable)
    return value.lower() in ("1", "true", "on", "yes", "y") if value else default


def fuses_by_default() -> bool:
    return _is_on("TRITON_DEFAULT_FP_FUSION", True)


def never_fuses() -> bool:
    return _is_on("TRITON_FORCE_DISABLE_FP_FUSION", False)


def is_debugging() -> bool:
    return "1" in (os.environ.get("TILEWRIGHT_DEBUG"), os.environ.get("TRITON_DEBUG"))


def _checked(name: str, value: Any) -> Any:
    if name == "disable":
        return optimisations.parse_names(value, "the launch option `disable`")
    if isinstance(getattr(Options, name), bool):
        if value not in (False, True):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    value, largest = operator.index(value), _LARGEST.get(name, 1024)
    if name == "num_warps" and not (is_power_of_two(value) and value <= largest):
        raise ValueError(f"num_warps must be a power of 2 from 1 to {largest}, not {value}")
    if not 0 <= value <= largest:
        raise ValueError(f"{name} must be from 0 to {largest}, not {value}")
    return max(value, 1) if name == "num_stages" else value


def parse_options(kernel: str, given: Mapping[str, Any], parameters: Iterable[str]) -> Options:
    for name in given:
        if not is_option(name):
            close = difflib.get_close_matches(name, [*parameters, *OPTION_NAMES], n=1)
            advice = f"did you mean `{close[0]}`?" if close else f"the options are {', '.join(OPTION_NAMES)}"
            raise TypeError(f"{kernel} has no parameter or launch option `{name}`; {advice}")
        if name in _REFUSED and given[name] and re.search(_REFUSED[name][0], str(given[name])):
            raise ValueError(f"the option {name}={given[name]!r} cannot be honoured: {_REFUSED[name][1]}")
    values = {name: unwrap(value) for name, value in given.items() if name in OPTION_NAMES}
    if values.get("disable") is None:
        values["disable"] = optimisations.parse_names(
            os.environ.get(optimisations.VARIABLE, ""), optimisations.VARIABLE
        )
    if never_fuses() or values.get("enable_fp_fusion") is None and not fuses_by_default():
        values["enable_fp_fusion"] = False
    if is_debugging():
        values["debug"] = True
    return Options(**{name: _checked(name, value) for name, value in values.items() if value is not None})


def checked_grid(grid: Any, limits: Grid) -> Grid:
    if not isinstance(grid, tuple | list):
        raise TypeError(f"a grid must be a tuple such as (n,), or a function that returns one, not {grid!r}")
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"a grid has 1 to 3 axes, but {grid} has {len(grid)}")
    try:
        x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    except TypeError:
        raise TypeError(f"a grid's sizes must be integers, but it is {grid}: divide with tw.cdiv or //") from None
    if min(x, y, z) < 0:
        raise ValueError(f"a grid's sizes cannot be negative, but it is {grid}")
    for axis, (size, limit) in enumerate(zip((x, y, z), limits)):
        if size > limit and x and y and z:
            raise ValueError(
                f"axis {axis} of the grid {grid} is over this target's limit of {limit}: "
                "give each program more work, or spread the programs over another axis"
            )
    if x * y * z > MOST_PROGRAMS:
        raise ValueError(f"the grid {grid} has {x * y * z} programs, and a launch can number only {MOST_PROGRAMS}")
    return x, y, z
