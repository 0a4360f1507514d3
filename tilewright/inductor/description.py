"""What Inductor says of a generated kernel, read from the arguments of its decorator."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler.ir import types as t
from ..runtime import JITFunction

ALIGNMENT = 16  # what Inductor promises of an argument, in bytes of an address or as a divisor of an integer

_DECISIVE = 4  # a ratio of two axes' scores
_INTEGERS = {f"{letter}{bits}": t.integer(bits, letter == "i") for letter in "iu" for bits in (8, 16, 32, 64)}
_TYPES = t.DType.by_name | _INTEGERS | {"i1": t.int1, "u1": t.int1}


class Kind(enum.Enum):
    """The decorators of `triton_heuristics`."""

    POINTWISE = "pointwise"
    LOOPED_REDUCTION = "reduction"
    PERSISTENT_REDUCTION = "persistent_reduction"  # a whole row is one tile
    COOPERATIVE_REDUCTION = "cooperative_reduction"  # several programs share a row, and meet at a barrier
    SPLIT_SCAN = "split_scan"
    FOREACH = "foreach"
    TEMPLATE = "template"
    FIXED = "fixed_config"


def AttrsDescriptor(divisible_by_16: Iterable[int], **unused: Any) -> list[tuple[int]]:
    """Inductor writes its promises as a call of this where no Triton is installed, and otherwise as a dictionary whose
    keys are these tuples."""
    return [(number,) for number in divisible_by_16]


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: t.DType  # of a pointer, its element's
    is_pointer: bool
    is_aligned: bool
    constant: int | None = None  # it is passed all the same


@dataclass(frozen=True)
class Description:
    kind: Kind
    device: torch.device
    multiprocessors: int
    arguments: tuple[Argument, ...]  # what a launch passes
    block_names: tuple[str, ...]  # the constexprs, which are ours to choose
    sizes: Mapping[str, int]  # by axis ("x", "y", "r0_"...): the size seen while compiling, up to a power of two
    is_contiguous_reduction: bool | None  # whether rows run along memory; None if loads disagree, or are unknown
    period: int | None  # the length of the innermost dimension, if several were flattened into the axis "x"
    elements_per_thread: int  # the fewest that its code allows
    given: Mapping[str, int]  # the block sizes and launch options that Inductor has settled
    options: Mapping[str, Any]
    facts: Mapping[str, Any]  # its `inductor_meta`, from which its own classes work out the grid

    @property
    def pointers(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.is_pointer]

    @property
    def updated(self) -> list[str]:
        """The pointers to memory that the kernel changes, and whose old contents matter."""
        if self.kind is Kind.TEMPLATE:
            return []
        return list(self.facts.get("mutated_arg_names", ()))

    @property
    def aliases(self) -> list[str]:
        """The pointers that may overlap. A tensor that is updated can come as both an `in_ptr` and an `out_ptr`; an
        `in_out_ptr` is the only way to its memory."""
        names = [name for name in self.updated if name.startswith(("in_ptr", "out_ptr"))]
        return names if len(names) > 1 else []

    @property
    def searches_widely(self) -> bool:
        return any(map(self.facts.get, ("max_autotune", "max_autotune_pointwise", "coordinate_descent_tuning")))

    @property
    def may_be_tuned(self) -> bool:
        """A reduction's blocks fix the order of its sum, so where results must repeat, no clock may choose them."""
        if self.kind in (Kind.POINTWISE, Kind.FOREACH):
            return self.facts.get("autotune_pointwise", True) or self.searches_widely
        repeatable = "deterministic", "are_deterministic_algorithms_enabled", "batch_invariant"
        return self.kind not in (Kind.TEMPLATE, Kind.FIXED) and not any(map(self.facts.get, repeatable))


def _arguments(function: JITFunction, meta: Mapping[str, Any]) -> tuple[Argument, ...]:
    (promises,) = meta["configs"]
    if isinstance(promises, dict):
        promises = [path for path, promised in promises.items() if ["tt.divisibility", ALIGNMENT] in promised]
    aligned = [number for (number,) in promises]
    arguments = []
    for param in function.params:
        if not param.is_constexpr:
            spelling = meta["signature"][param.name]
            dtype = t.int32 if spelling == "constexpr" else _TYPES[spelling.removeprefix("*")]
            constant = meta["constants"].get(param.name)
            arguments.append(Argument(param.name, dtype, spelling[0] == "*", param.num in aligned, constant))
    return tuple(arguments)


def _is_contiguous_reduction(hint: str, scores: Mapping[str, int]) -> bool | None:
    """An axis's score is how many bytes the kernel moves in accesses that run along it."""
    along = sum(score for axis, score in scores.items() if axis.startswith("r"))
    across = sum(scores.values()) - along
    if max(along, across) > _DECISIVE * min(along, across):
        return along > across
    return None if scores or hint == "DEFAULT" else hint == "INNER"


def describe(kind: Kind, function: JITFunction, decorator: Mapping[str, Any]) -> Description:
    meta, facts = decorator["triton_meta"], decorator["inductor_meta"]
    card, hint = meta["device"], getattr(decorator.get("reduction_hint"), "name", "DEFAULT")
    given = {name: decorator[name] for name in ("num_warps", "num_stages") if name in decorator}
    options = {
        name: meta[name] for name in ("enable_fp_fusion", "matrix_instr_nonkdim", "waves_per_eu") if name in meta
    }
    return Description(
        kind=kind,
        device=torch.device("cpu")
        if card.type == "cpu"
        else torch.device(card.type.replace("hip", "cuda"), card.index),
        multiprocessors=card.multi_processor_count,
        arguments=_arguments(function, meta),
        block_names=tuple(param.name for param in function.params if param.is_constexpr),
        sizes=decorator.get("size_hints") or {},
        is_contiguous_reduction=_is_contiguous_reduction(hint, facts.get("tiling_scores") or {}),
        period=min(map(int, re.findall(r"\bxindex (?:%|//) (\d+)", function.src)), default=None),
        elements_per_thread=decorator.get("min_elem_per_thread") or 1,
        given=given | decorator.get("config", {}),
        # Its checks of indices are assertions, which only `debug` keeps.
        options=options | {"debug": bool(facts.get("assert_indirect_indexing", True))},
        facts=facts,
    )
