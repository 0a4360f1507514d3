"""`torch.ops.tilewright.launch`, which stands for a launch in a graph of `torch.compile` or `torch.export`.

Its first argument is a plan, as text that means the same in any process: a digit for each tensor, 1 if the kernel may
write it, and then JSON that names the kernel and lays out its arguments. Each argument is one of these lists:

    ["tensor", n]  ["int", n]  ["float", n]      an operand of the operator
    ["value", v]  ["dtype", name]  ["kernel", name]  ["import", module, path]  ["object", name]      a constant
    ["tuple", field names or null, parts]  ["reinterpret", tensor, dtype]  ["descriptor", *fields]
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compiler.ir.types import DType
from ..caching.source_fingerprint import SourceFingerprint
from ..errors import AutotunerError
from ..launch.arguments import constant_key
from ..launch.kernels import KERNELS, Kernel, layers
from ..wrappers import TensorDescriptor, TensorWrapper
from .control_flow import allow_launches_in_control_flow

Operands = dict[str, Sequence[Any]]  # under "tensor", "int" and "float"

_NAMED: dict[str, Kernel] = {}  # a graph keeps its kernels alive
_OBJECTS: dict[str, Any] = {}  # constants that have no name outside this process
_PROCESS = os.urandom(8).hex()


def _identity(kernel: Kernel) -> str:
    decorators = [
        [list(config.all_kwargs().items()) for config in layer.configs]
        if layer._is_autotuner
        else list(getattr(layer, "values", ()))
        for layer in layers(kernel)
    ]
    return SourceFingerprint([kernel.jit_function, decorators]).text[:16]


def name_of(kernel: Kernel) -> str:
    """`module:function:hash:n`, where n tells apart this process's kernels that have the same text."""
    fn, n = kernel.jit_function.fn, 0
    stem = f"{fn.__module__}:{fn.__name__}:{_identity(kernel)}"
    while _NAMED.setdefault(f"{stem}:{n}", kernel) is not kernel:
        n += 1
    return f"{stem}:{n}"


def name_of_object(value: Any) -> str:
    name = f"{getattr(value, '__name__', type(value).__name__)} {_PROCESS}:{id(value)}"
    _OBJECTS[name] = value
    return name


def _kernel_named(name: str) -> Kernel:
    if name in _NAMED:
        return _NAMED[name]
    module, function, identity, _ = name.rsplit(":", 3)
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
    for kernel in reversed(list(KERNELS.values())):
        if kernel.jit_function.__name__ == function and _identity(kernel) == identity:
            return kernel
    raise LookupError(
        f"this graph launches the kernel {function} of the module {module}, which is not defined in this process or "
        "has been edited since: import its definition first, or export the graph again"
    )


def argument_builder(layout: Any) -> Callable[[Operands], Any]:
    match layout:
        case "tensor" | "int" | "float" as sort, index:
            return lambda operands: operands[sort][index]
        case "tuple", fields, parts:
            cls: Any = collections.namedtuple("Argument", fields) if fields else tuple
            make, builders = getattr(cls, "_make", cls), [argument_builder(part) for part in parts]
            return lambda operands: make([build(operands) for build in builders])
        case "reinterpret" | "descriptor" as sort, *parts:
            cls = TensorWrapper if sort == "reinterpret" else TensorDescriptor
            builders = [argument_builder(part) for part in parts]
            return lambda operands: cls(*[build(operands) for build in builders])
        case "dtype", name:
            value: Any = DType(name)
        case "kernel", name:
            value = _kernel_named(name)
        case "import", module, path:
            value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        case "object", name:
            if name not in _OBJECTS:
                raise LookupError(
                    f"this graph passes a kernel the Python object {name.split()[0]}, which a file cannot hold"
                )
            value = _OBJECTS[name]
        case _:
            value = layout[1]
    return lambda operands: value


class _Plan:
    def __init__(self, text: str) -> None:
        flags, _, rest = text.partition(" ")
        name, arguments, candidates = json.loads(rest)
        self.kernel = _kernel_named(name)
        self.is_written = [flag == "1" for flag in flags]
        self.builders = {name: argument_builder(layout) for name, layout in arguments}
        # The grid was worked out for each candidate of an autotuner. These are the values that tell them apart.
        self.candidates = [{name: constant_key(argument_builder(v)({})) for name, v in found} for found in candidates]

    def grid(self, grids: Sequence[int], chosen: dict[str, Any]) -> tuple[int, ...]:
        for n, candidate in enumerate(self.candidates):
            if all(constant_key(chosen[name]) == key for name, key in candidate.items()):
                return tuple(grids[3 * n : 3 * n + 3])
        raise AutotunerError("in a compiled graph, early_config_prune may only choose among the kernel's own configs")


_parse = functools.cache(_Plan)


@torch._disable_dynamo  # or, after a graph break, Dynamo would trace this launch back into the operator
def _launch(
    plan: str,
    grids: list[int],
    read: list[torch.Tensor] | None,
    written: list[torch.Tensor] | None,
    ints: list[int] | None,
    floats: list[torch.Tensor] | None,
) -> None:
    """AOTInductor passes None for an empty list."""
    parsed, supplies = _parse(plan), (iter(read or ()), iter(written or ()))
    operands: Operands = {
        "tensor": [next(supplies[flag]) for flag in parsed.is_written],
        "int": ints or (),
        "float": [x.item() for x in floats or ()],
    }
    grid = tuple(grids) if len(grids) == 3 else functools.partial(parsed.grid, grids)
    parsed.kernel[grid](**{name: build(operands) for name, build in parsed.builders.items()})


_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")
_LIBRARY.define(
    "launch(str plan, SymInt[] grids, Tensor[] read, Tensor(a!)[] written, SymInt[] ints, Tensor[] floats) -> ()",
    # Strides are passed as numbers, so the compiler must not lay a tensor out anew.
    tags=(torch.Tag.needs_exact_strides,),
)
_LIBRARY.impl("launch", _launch, "CompositeExplicitAutograd")
_LIBRARY.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # autograd does not see an eager launch either
torch.library.register_fake("tilewright::launch", lambda *args: allow_launches_in_control_flow(), lib=_LIBRARY)
