"""Writes the Python function that launches one variant of a generated kernel.

Inductor fixes the types of the arguments and says which of them overlap, so there is no key to build or look up.
The function only checks what the binary assumes of their values, and at any doubt takes `@jit`'s general path.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..compiler.evaluate.evaluator import Grid
from ..runtime.hooks import HOOKS
from ..runtime.launch.arguments import LARGEST_SMALL
from ..runtime.launch.generated import TARGET_KEY, generate
from ..runtime.launch.overlap import bytes_spanned
from ..runtime.launch.traces import callee_source
from ..runtime.pytorch import internals
from .description import ALIGNMENT, Description, Kind

current_setting = generate("current_setting", [f"def $function(): return {TARGET_KEY}"], {})


def grid_statements(facts: Mapping[str, Any], blocks: Mapping[str, Any]) -> list[str]:
    """They leave the grid in `$x`, `$y` and `$z`."""
    grid = getattr(internals.grid_types, facts["grid_type"])(inductor_meta=facts)
    grid.generate(dict(blocks))
    return [*grid.prefix, f"$x = {grid.x_grid}; $y = {grid.y_grid}; $z = {grid.z_grid}"]


def _any_bits(names: Sequence[str], test: str) -> list[str]:
    return [f"({' | '.join(names)}) {test}"] if names else []


def _doubts(description: Description, limits: Grid) -> list[str]:
    """Each is true if the binary does not suit the launch. They mirror `kernel._parameter`."""
    pointers = description.pointers
    integers = [a.name for a in description.arguments if not a.is_pointer and a.dtype.is_int() and a.constant is None]
    doubts = _any_bits([f"${pointer.name}" for pointer in pointers if pointer.is_aligned], f"& {ALIGNMENT - 1}")
    doubts += _any_bits(integers, f">> {LARGEST_SMALL.bit_length()}")
    doubts += [f"not 0 < ${axis} <= {limit}" for axis, limit in zip("xyz", limits)]
    if description.kind is Kind.TEMPLATE:  # which does not say what its epilogue updates in place
        inputs, outputs = ([p.name for p in pointers if p.name.startswith(start)] for start in ("in_ptr", "out_ptr"))
        doubts += [f"${read} == ${written}" for read, written in itertools.product(inputs, outputs)]
    return doubts


def make_launcher(
    name: str,
    description: Description,
    blocks: Mapping[str, int],
    limits: Grid,
    launch: Callable[..., None],
    takes_tensors: bool,
    general: Callable[..., None],
) -> Callable[..., None]:
    """`launcher(kernel, *arguments, stream)`. The stream that Inductor passes is the current one, which `launch` finds.

    It calls `launch(x, y, z, *numbers)`, or else `general(grid, *arguments)`, or `kernel.dispatch` for a new target.
    """
    names = [argument.name for argument in description.arguments]
    parameters = ", ".join([*names, *description.facts.get("extra_launcher_args", ())])
    numbers = [f"${a.name}" if a.is_pointer else a.name for a in description.arguments if a.constant is None]
    tensors = f", tensors=[{', '.join(f'({p.name!r}, {p.name})' for p in description.pointers)}]" * takes_tensors
    lines = [
        f"def $function($kernel, {parameters}, stream=None, benchmark_run=False):",
        f" if ({TARGET_KEY}) != $setting: return $kernel.dispatch({parameters})",
        *(f" {statement}" for statement in grid_statements(description.facts, blocks)),
        *(f" ${pointer.name} = {pointer.name}.data_ptr()" for pointer in description.pointers),
        f" if $hooks or {' or '.join(_doubts(description, limits))}: return $general(($x, $y, $z), {', '.join(names)})",
        f" {callee_source('$launch', '$kernel.name')}($x, $y, $z, {', '.join(numbers)}{tensors})",
    ]
    return generate(name, lines, {"setting": current_setting(), "hooks": HOOKS, "launch": launch, "general": general})


def _span(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((bytes_spanned(tensor) // tensor.element_size(),), (1,))


def on_aligned_copies(launcher: Callable[..., None], description: Description) -> Callable[..., None]:
    """For a simulator. Weights that are mapped from a file can lie at any address, which they never do on a GPU."""

    def launch(kernel: Any, *arguments: Any, stream: Any = None, benchmark_run: bool = False) -> None:
        given, updates = list(arguments), []
        copies: dict[tuple[int, int], torch.Tensor] = {}  # a tensor that is passed twice gets one
        for place, (argument, value) in enumerate(zip(description.arguments, arguments)):
            if argument.is_pointer and value.data_ptr() % value.element_size():
                original = _span(value)
                copy = copies.setdefault((original.data_ptr(), original.nbytes), original.clone())
                given[place] = copy.as_strided(value.shape, value.stride())
                if "out_ptr" in argument.name:
                    updates.append((original, copy))
        launcher(kernel, *given)
        for original, copy in updates:
            original.copy_(copy)

    return launch
