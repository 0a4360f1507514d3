"""Loads code objects and launches them, through AMD's hip-python."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...compiler.ir.numbers import bits_of
from ...compiler.ir.types import DType
from ..bindings import checked, importing
from ..interface import Artifact, Launch, MissingDriver
from ..packing import format_of, is_narrow_float, new_buffer
from ..reports import Site
from .log import LOG_WORDS, replay

MOST_THREADS = 2**32 - 1  # along a grid's first axis: a dispatch counts threads, not programs
_IMAGES: list[Any] = []  # the runtime may read one for as long as its module lives, and none is unloaded


def _loaded_runtimes() -> set[Path]:
    paths = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(path) for path in paths if "/libamdhip64.so" in path}


@cache
def _api() -> Any:
    with importing("AMD", "hip-python", "hip.hip"):
        from hip import hip
    # PyTorch's streams and memory mean nothing to a second copy of the runtime. hip-python opens its own on the first
    # call, and looks under ROCM_PATH.
    ours, chosen = _loaded_runtimes(), os.environ.get("ROCM_PATH")
    try:
        for path in ours:
            os.environ["ROCM_PATH"] = str(path.parents[1])
        hip.hipGetDevice()
    except RuntimeError as error:
        raise MissingDriver(
            "launching on an AMD GPU needs ROCm's HIP runtime, libamdhip64.so: install ROCm, or a ROCm build of "
            f"PyTorch, which brings its own ({error})"
        ) from None
    finally:
        os.environ.pop("ROCM_PATH", None)
        os.environ.update({} if chosen is None else {"ROCM_PATH": chosen})
    if ours and (others := _loaded_runtimes() - ours):
        raise MissingDriver(
            f"hip-python has opened {others.pop()}, but PyTorch uses {ours.pop()}: "
            "put the folder of PyTorch's first in LD_LIBRARY_PATH"
        )
    return hip


_call = checked(_api)


def _on_device(index: int, name: str, *args: Any) -> Any:
    current = _call("hipGetDevice")
    if current == index:
        return _call(name, *args)
    _call("hipSetDevice", index)
    try:
        return _call(name, *args)
    finally:
        _call("hipSetDevice", current)


def _with_log(launch: Launch, sites: Sequence[Site], device: torch.device) -> Launch:
    """A kernel that prints or asserts takes a log as its last argument, and its launch waits for it to finish."""

    def launch_and_report(*arguments: Any) -> None:
        log = torch.zeros(LOG_WORDS, dtype=torch.int64, device=device)
        launch(*arguments, log.data_ptr())
        replay(log.cpu().numpy(), sites)

    return launch_and_report


def load(artifact: Artifact, device: torch.device) -> Launch:
    metadata, _ = artifact.metadata, _api()
    index, threads = _call("hipGetDevice") if device.index is None else device.index, metadata["threads"]
    image, shared = ctypes.create_string_buffer(artifact.binary), metadata["shared"]
    _IMAGES.append(image)
    module = _on_device(index, "hipModuleLoadData", ctypes.addressof(image))
    function = _on_device(index, "hipModuleGetFunction", module, metadata["symbol"].encode())
    types = [*metadata["parameters"], *["uint64"] * bool(metadata["sites"])]
    formats, idle = [format_of(type) for type in types], list[tuple[Any, Any]]()
    narrow = {n: DType(type) for n, type in enumerate(types) if is_narrow_float(type)}
    pack = struct.Struct("".join(formats)).pack_into

    def launch(x: int, y: int, z: int, *arguments: Any) -> None:
        if x * threads > MOST_THREADS:
            raise ValueError(
                f"axis 0 of the grid has {x} programs, and with {threads} threads each the limit is "
                f"{MOST_THREADS // threads}: give each program more work, or spread the programs over another axis"
            )
        if narrow:
            arguments = tuple(bits_of(value, narrow[n]) if n in narrow else value for n, value in enumerate(arguments))
        try:  # each call takes a buffer out of `idle`, so that threads never share one
            values, pointers = idle.pop()
        except IndexError:
            values, pointers = new_buffer(formats)
        pack(values, 0, *arguments)
        shape, stream = (x, y, z, threads, 1, 1, shared), torch.cuda.current_stream(index).cuda_stream
        _on_device(index, "hipModuleLaunchKernel", function, *shape, stream, ctypes.addressof(pointers), None)
        idle.append((values, pointers))

    return _with_log(launch, metadata["sites"], device) if metadata["sites"] else launch
