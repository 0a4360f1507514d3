"""Asks the cost model how long a launch would take, without making it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch

from ...compiler.cost.prediction import Prediction
from ...compiler.cost.sampling import Allocation
from .. import targets
from ..wrappers import named_tensors
from .arguments import passed
from .options import checked_grid
from .splitting import split_if_possible, split_rule

if TYPE_CHECKING:
    from ..jit import JITFunction

_LARGEST_TABLE = 1 << 24  # bytes; a larger tensor of integers is taken to be data, on which no time depends


def _allocation(tensor: torch.Tensor, reads_integers: bool) -> Allocation:
    storage = tensor.untyped_storage()
    is_table = reads_integers and not tensor.dtype.is_floating_point and storage.nbytes() <= _LARGEST_TABLE
    contents = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy() if is_table else None
    return Allocation(storage.data_ptr(), storage.nbytes(), contents)


def predict(
    kernel: JITFunction,
    grid: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str | None = None,
    figures: Mapping[str, float] | None = None,
    reads_integers: bool = True,
) -> Prediction | None:
    """For `kernel[grid](*args, **kwargs)`, from cold caches. None if the grid is empty, or the target's rates have not
    been measured. `figures` replace those of the `Chip`; without them, the tensors' own card gives what it can.
    Lengths and tables are read from the tensors, unless these are blank and `reads_integers` says so."""
    compiled, (arguments, _) = kernel._prepare(args, kwargs, target), kernel.bind(args, kwargs)
    backend, tensors = compiled.build.backend, named_tensors(arguments)
    grid = checked_grid(grid(dict(arguments)) if callable(grid) else grid, backend.grid_limits(compiled.target))
    if not all(grid):
        return None
    values, kinds = kernel._read(arguments)
    numbers = [reduce(operator.getitem, path, value) for value, kind in zip(values, kinds) for path, _ in passed(kind)]
    device = targets.common_device(tensors)
    if (rule := split_rule(compiled, device)) and rule.holds(grid, numbers):
        compiled = split_if_possible(compiled, grid)
    by_storage = {tensor.untyped_storage().data_ptr(): tensor for _, tensor in tensors}
    allocations = [_allocation(tensor, reads_integers) for tensor in by_storage.values()]
    build, figures = compiled.build, backend.figures_of(device) if figures is None else figures
    return backend.predict(
        build.function, build.target, build.options, build.artifact, grid, numbers, allocations, figures
    )
