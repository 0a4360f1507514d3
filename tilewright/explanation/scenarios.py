"""What a verdict is about: a launch that was seen, or one that is assumed where a kernel was only compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..compiler.cost.prediction import Model, Prediction, Subject, predict
from ..compiler.cost.sampling import Transfer
from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import Parameter
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.prediction import numbers_of, on_a_card

_ASSUMED_WORKGROUPS = 1 << 14  # plenty for any card
_ASSUMED_INTEGER = 4096
_ADDRESS_BITS = 40  # so that tensors which are made up lie far apart

Modeller = Callable[[Subject], Model]


@dataclass(frozen=True)
class Scenario:
    model: Model
    grid: Grid | None  # None if it is assumed
    values: Mapping[str, Any]  # of the parameters, by name, as far as they were given
    is_own_card: bool = False  # whether the model has figures from the card that the tensors are on

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.model)


def _by_name(compiled: CompiledKernel, numbers: Sequence[Any]) -> dict[str, Any]:
    return {parameter.name: number for parameter, number in zip(compiled.function.parameters, numbers)}


def seen(
    compiled: CompiledKernel, modeller: Modeller, grid: Grid, arguments: Mapping[str, Any], device: torch.device
) -> Scenario:
    build, numbers = compiled.build, numbers_of(compiled.kernel, arguments)
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()  # which forbids reading a tensor
    figures = build.backend.figures_of(device) if build.backend.runs_on(build.target, device) else {}
    subject = Subject(grid, *on_a_card(numbers, arguments, not is_captured), build.artifact.metadata, figures)
    return Scenario(modeller(subject), grid, _by_name(compiled, numbers), bool(figures))


def _made_up(place: int, parameter: Parameter, given: Any) -> Any:
    """The specialisation's promises hold of it, and no better ones."""
    if parameter.type.scalar.is_ptr():
        return (place + 1 << _ADDRESS_BITS) + parameter.divisor % 16
    if given is not None:
        return given
    return _ASSUMED_INTEGER + parameter.divisor % 16 if parameter.type.scalar.itemsize >= 2 else 1


def _among_other_programs(transfer: Transfer) -> Transfer:
    """The samples are all of one program, so that their atomics meet proves nothing, unless its own lanes' do."""
    return transfer if transfer.pattern and transfer.pattern.distinct < 0.5 else replace(transfer, contended=0)


def assumed(compiled: CompiledKernel, modeller: Modeller, given: Sequence[Any]) -> Scenario:
    """A large grid of programs that are all like the first. They share their dots' operands, and nothing else."""
    values = _by_name(compiled, given)
    parameters = enumerate(compiled.function.parameters)
    numbers = [_made_up(place, parameter, values.get(parameter.name)) for place, parameter in parameters]
    model = modeller(Subject((1, 1, 1), numbers, (), compiled.build.artifact.metadata, {}))
    if any(op.name in ("dot", "dot_scaled") for op in compiled.function.body.walk()):
        model = replace(model, chip=replace(model.chip, memory_rate=model.chip.cache_rate))
    profiles = [
        replace(profile, transfers={op: _among_other_programs(each) for op, each in profile.transfers.items()})
        for profile in model.profiles
    ]
    launch = replace(model.launch, workgroups=_ASSUMED_WORKGROUPS)
    return Scenario(replace(model, launch=launch, profiles=profiles), None, values)
