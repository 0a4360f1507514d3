"""Names epilogues, because the arguments of a PyTorch operator cannot be functions."""

from __future__ import annotations

from typing import Any

from ..runtime.jit import JITFunction
from ..runtime.launch.kernels import KERNELS
from . import epilogues

_EPILOGUES: dict[str, JITFunction] = {}
_NAMES: dict[JITFunction, str] = {}


def name_of(handle: str) -> str:
    """A name that holds in other processes too, from a function's handle, which Dynamo can guard on."""
    epilogue: Any = KERNELS[handle]
    if epilogue not in _NAMES:
        name = f"{epilogue.fn.__module__}.{epilogue.fn.__qualname__}"
        if _EPILOGUES.setdefault(name, epilogue) is not epilogue:  # a closure, or a definition that was run again
            name += f"@{id(epilogue):x}"
            _EPILOGUES[name] = epilogue
        _NAMES[epilogue] = name
    return _NAMES[epilogue]


def named(name: str) -> JITFunction:
    if name not in _EPILOGUES:
        raise LookupError(f"the epilogue {name} is not known to this process: pass it to ops.matmul once first")
    return _EPILOGUES[name]


# What `torch.compiler.assume_constant_result` does, without the seconds that it takes to import Dynamo.
vars(name_of)["_dynamo_marked_constant"] = True

# A saved export may name one of ours before any call has.
for _ready_made in vars(epilogues).values():
    if hasattr(_ready_made, "gradient"):
        name_of(_ready_made._handle)
