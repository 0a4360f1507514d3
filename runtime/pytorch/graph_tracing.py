"""Records a launch in the graph that PyTorch is tracing, as a call of the operator in graph_operator.py.

Dynamo traces this code, with the user's grid and heuristics. The functions marked as constant it simply runs.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value, statically_known_true

from ...compiler.ir import CompilationError
from ...compiler.ir.types import DType
from ...language.semantics.values import constexpr
from .. import targets
from ..autotuning.scratch_copies import written_arguments
from ..launch.arguments import is_being_traced
from ..launch.kernels import KERNELS, Kernel, autotuners
from ..wrappers import MockTensor, TensorDescriptor, TensorWrapper
from .custom_operators import note_hidden_launch
from .graph_operator import Operands, argument_builder, name_of, name_of_object

_TYPICAL_INT = 48  # what the kernel is traced with to see what it writes; any value but 1 would do


def _operand(sort: str, value: Any, operands: dict[str, list[Any]]) -> tuple[Any, ...]:
    operands[sort].append(value)
    return sort, len(operands[sort]) - 1


def _layout(value: Any, operands: dict[str, list[Any]], constant: bool) -> tuple[Any, ...]:
    """A constant that depends on a dynamic size ties the graph to its present value."""
    if isinstance(value, torch.Tensor):
        # A tensor passed twice is one operand, or PyTorch could have the kernel write a copy and read the original.
        is_same = [earlier is value for earlier in operands["tensor"]]
        return ("tensor", is_same.index(True)) if any(is_same) else _operand("tensor", value, operands)
    if value is None or isinstance(value, str):
        return "value", value
    if isinstance(value, (bool, torch.SymBool)):
        return "value", True if value else False
    if isinstance(value, enum.Enum):
        return "import", type(value).__module__, f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, (int, torch.SymInt)):
        is_fixed = constant or statically_known_true(value >= 2**63)
        return ("value", guard_scalar(value)) if is_fixed else _operand("int", value, operands)
    if isinstance(value, (float, torch.SymFloat)):
        if constant or has_static_value(value):
            return "value", guard_scalar(value)
        # Only arithmetic with a tensor keeps a float dynamic. Any other use compiles the graph anew for each value.
        return _operand("float", torch.ones((), dtype=torch.float64, device="cpu").mul(value), operands)
    if isinstance(value, (tuple, list)):
        parts = tuple([_layout(item, operands, constant) for item in value])
        return "tuple", getattr(type(value), "_fields", None), parts
    if isinstance(value, constexpr):
        return _layout(value.value, operands, True)
    if isinstance(value, DType):
        return "dtype", value.name
    if isinstance(value, torch.dtype):
        return "import", "torch", str(value).partition(".")[2]
    if isinstance(value, TensorWrapper):
        return "reinterpret", _layout(value.base, operands, False), _layout(value.dtype, operands, True)
    if isinstance(value, TensorDescriptor):
        sizes = [_layout(part, operands, False) for part in (value.base, value.shape, value.strides)]
        rounding = [("value", True)] if value.round_f32_to_tf32 else []
        return "descriptor", *sizes, _layout(value.block_shape, operands, True), ("value", value.padding), *rounding
    if isinstance(value, Kernel):
        return "kernel", _stable_name(value._handle)
    if isinstance(value, np.ndarray) or hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return _operand("array", value, operands)
    return "object", _object_name(value)


@torch.compiler.disable
def _launch_outside_the_graph(kernel: Kernel, grid: Any, arguments: Mapping[str, Any]) -> None:
    """A graph knows nothing of other libraries' arrays: neither their streams, nor which are read-only."""
    if is_being_traced(arguments):
        raise TypeError("a launch that PyTorch traces must be on tensors: convert arrays with torch.from_dlpack")
    kernel[grid](**arguments)


def record_launch(kernel: Kernel, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if not torch.compiler.is_dynamo_compiling():
        note_hidden_launch()
    names, dynamic = kernel.arg_names, _dynamic_parameters(kernel._handle).split()
    if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
        raise TypeError(f"a launch has too many arguments for the parameters {', '.join(names)}")
    given = {**dict(zip(names, args)), **kwargs}
    operands: dict[str, list[Any]] = {"tensor": [], "int": [], "float": [], "array": []}
    layout = tuple([(name, _layout(value, operands, name not in dynamic)) for name, value in given.items()])
    tensors, ints, floats = [*operands["tensor"]], [*operands["int"]], [*operands["float"]]

    grids, candidates = [], []
    for candidate in kernel._candidates(given):
        sizes = grid({**kernel.jit_function.defaults, **candidate}) if callable(grid) else grid
        if not isinstance(sizes, (tuple, list)) or not 1 <= len(sizes) <= 3:
            raise TypeError("a grid must be a tuple of 1 to 3 integers, or a function that returns one")
        grids += [*sizes, 1, 1][:3]
        added = [name for name in candidate if name in names and name not in given]
        candidates.append(tuple([(name, _layout(candidate[name], operands, name not in dynamic)) for name in added]))

    if operands["array"]:
        return _launch_outside_the_graph(kernel, grid, given)
    kinds = tuple([(tensor.dtype, tensor.device) for tensor in operands["tensor"]])
    counts = len(tensors), len(operands["int"]), len(operands["float"])
    plan = _plan(kernel._handle, layout, tuple(candidates), kinds, counts)
    read = [tensor for n, tensor in enumerate(tensors) if plan[n] == "0"]
    written = [tensor.detach() for n, tensor in enumerate(tensors) if plan[n] == "1"]
    torch.ops.tilewright.launch(plan, grids, read, written, ints, floats)


@torch.compiler.assume_constant_result
def _stable_name(handle: str) -> str:
    return name_of(KERNELS[handle])


@torch.compiler.assume_constant_result
def _object_name(value: Any) -> str:
    return name_of_object(value)


@torch.compiler.assume_constant_result
def _dynamic_parameters(handle: str) -> str:
    kernel = KERNELS[handle]
    tuners = autotuners(kernel)
    tuned = {name for tuner in tuners for config in tuner.configs for name in config.kwargs}
    return " ".join(p.name for p in kernel.jit_function.params if not p.is_constexpr and p.name not in tuned)


def _tensor_numbers(layout: Any) -> list[int]:
    match layout:
        case "tensor", int(number):
            return [number]
        case [*parts]:
            return [number for part in parts for number in _tensor_numbers(part)]
    return []


@torch.compiler.disable  # after a graph break this runs for real, and Dynamo would start on the front end
def _written(kernel: Kernel, launches: list[dict[str, Any]], target: str) -> set[str] | None:
    traced, tuners = [], autotuners(kernel)
    for arguments in launches:
        try:
            traced.append(kernel.jit_function._prepare((), arguments, target))
        except CompilationError:
            # An autotuner may never launch this one, or may complete a descriptor in a hook first.
            if not tuners:
                raise
    written = written_arguments(traced) if traced else None
    return None if written is None else written.union(*(tuner.reset_to_zero for tuner in tuners))


@torch.compiler.assume_constant_result
def _plan(handle: str, layout: Any, candidates: Any, kinds: Any, counts: tuple[int, int, int]) -> str:
    kernel, (tensors, ints, floats) = KERNELS[handle], counts
    mocks = [MockTensor(dtype) for dtype, _ in kinds]
    operands: Operands = {"tensor": mocks, "int": [_TYPICAL_INT] * ints, "float": [0.5] * floats}
    launches = [{name: argument_builder(v)(operands) for name, v in (*layout, *added)} for added in candidates]
    device = next((device for _, device in kinds if device.type not in ("cpu", "meta")), targets.HOST)
    names = _written(kernel, launches, targets.target_for(device)[1].name)
    written = {n for name, value in layout if names is None or name in names for n in _tensor_numbers(value)}
    dynamic = _dynamic_parameters(handle).split()
    constants = [[(name, value) for name, value in added if name not in dynamic] for added in candidates]
    flags = "".join("01"[n in written] for n in range(tensors))
    return f"{flags} {json.dumps([name_of(kernel), layout, constants])}"
