"""Asks the cost model how long a launch would take, without making it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...compiler.cost import prediction as cost
from ...compiler.cost.sampling import Allocation
from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir.numbers import Array
from .. import targets
from ..wrappers import named_tensors
from .arguments import received
from .compiled import CompiledKernel
from .options import checked_grid
from .splitting import split_if_possible, split_rule

if TYPE_CHECKING:
    from ..jit import JITFunction

_LARGEST_TABLE = 1 << 24  # bytes; a larger tensor of integers is taken to be data, on which no time depends
_FAR_APART = 1 << 40  # bytes


def _contents(tensor: torch.Tensor, reads_integers: bool) -> Array | None:
    storage = tensor.untyped_storage()
    is_table = reads_integers and not tensor.dtype.is_floating_point and storage.nbytes() <= _LARGEST_TABLE
    return torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy() if is_table and storage.nbytes() else None


def on_a_card(
    numbers: Sequence[Any], arguments: Mapping[str, Any], reads_integers: bool
) -> tuple[list[Any], list[Allocation]]:
    """The numbers, and the memory that they point into. A card's allocations start on a line of its cache, and the
    host's need not, so those are moved. Their alignment within a vector stays, since the code depends on it."""
    by_storage = {tensor.untyped_storage().data_ptr(): tensor for _, tensor in named_tensors(arguments)}
    moved, allocations = list(numbers), []
    for count, (address, tensor) in enumerate(by_storage.items(), 1):
        size, start = tensor.untyped_storage().nbytes(), count * _FAR_APART + address % 16 if tensor.is_cpu else address
        allocations.append(Allocation(start, size, _contents(tensor, reads_integers)))
        for place, number in enumerate(numbers):
            if isinstance(number, int) and 0 <= number - address < size:
                moved[place] = number - address + start
    return moved, allocations


def numbers_of(kernel: JITFunction, arguments: Mapping[str, Any]) -> list[Any]:
    """What the binary receives."""
    return received(*kernel._read(arguments))


def variant_for(compiled: CompiledKernel, grid: Grid, numbers: Sequence[Any], device: torch.device) -> CompiledKernel:
    rule = split_rule(compiled, device)
    return split_if_possible(compiled, grid) if rule and rule.holds(grid, numbers) else compiled


def predict(
    kernel: JITFunction,
    grid: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str | None = None,
    figures: Mapping[str, float] | None = None,
    reads_integers: bool = True,
) -> cost.Prediction | None:
    """For `kernel[grid](*args, **kwargs)`, from cold caches. None if the grid is empty, or the target's rates have not
    been measured. `figures` replace those of the `Chip`; without them, the tensors' own card gives what it can.
    Lengths and tables are read from the tensors, unless these are blank and `reads_integers` says so."""
    compiled, (arguments, _) = kernel._prepare(args, kwargs, target), kernel.bind(args, kwargs)
    backend, tensors = compiled.build.backend, named_tensors(arguments)
    grid = checked_grid(grid(dict(arguments)) if callable(grid) else grid, backend.grid_limits(compiled.target))
    if not all(grid):
        return None
    numbers, device = numbers_of(kernel, arguments), targets.common_device(tensors)
    build = variant_for(compiled, grid, numbers, device).build
    stages = build.stages()
    if not (stages.model and stages.timed_on):
        return None
    figures = backend.figures_of(device) if figures is None else figures
    subject = cost.Subject(grid, *on_a_card(numbers, arguments, reads_integers), build.artifact.metadata, figures)
    return cost.predict(stages.model(subject))
