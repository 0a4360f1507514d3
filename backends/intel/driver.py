"""Builds kernels and launches them on PyTorch's queue, through Intel's dpctl."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ...compiler.ir.numbers import bits_of
from ...compiler.ir.types import DType
from ..bindings import importing
from ..interface import Artifact, Launch

_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_QUEUE_CAPSULE = b"SyclQueueRef"  # a capsule does not copy its name, so this must outlive it


@cache
def _api() -> Any:
    with importing("Intel", "dpctl", "dpctl.program"):
        import dpctl.program
    return dpctl


@cache
def _queue_at(address: int) -> Any:
    """dpctl's own reference to a sycl::queue. PyTorch keeps its queues for the life of the process."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return _api().SyclQueue(signature(("PyCapsule_New", ctypes.pythonapi))(address, _QUEUE_CAPSULE, None))


def current_queue(device: torch.device) -> Any:
    return _queue_at(torch.xpu.current_stream(device).sycl_queue)


def _passer(type: str) -> Callable[[Any], Any]:
    """Makes a Python number an argument. The kernel takes pointers, bools and narrow floats as integers."""
    if type.startswith("pointer"):
        return ctypes.c_uint64
    dtype = DType(type)
    if dtype.is_floating() and dtype.bits < 32:
        return lambda value: _UNSIGNED[dtype.itemsize](bits_of(value, dtype))
    return {"fp32": ctypes.c_float, "fp64": ctypes.c_double}.get(type) or _UNSIGNED[dtype.itemsize]


def load(artifact: Artifact, queue: Callable[[], Any]) -> Launch:
    """`queue` gives the queue for each launch. All of them must belong to one context."""
    metadata, api = artifact.metadata, _api()
    program = api.program.create_program_from_spirv(queue(), artifact.binary, metadata["build_options"])
    kernel, threads = program.get_sycl_kernel(metadata["symbol"]), metadata["threads"]
    passers = [_passer(type) for type in metadata["parameters"]]

    def launch(x: int, y: int, z: int, *arguments: Any) -> None:
        passed = [passer(argument) for passer, argument in zip(passers, arguments)]
        # SYCL lists a range's dimensions slowest first.
        queue().submit_async(kernel, passed, [z, y, x * threads], [1, 1, threads])

    vars(launch)["program"] = program  # the kernel's code lives as long as this does
    return launch
