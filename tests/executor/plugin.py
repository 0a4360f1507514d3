"""Makes simulated launches execute NVIDIA's PTX, or AMD's assembly.

Use `with executing():`, or give pytest `-p tests.executor.plugin` to run any test so.
"""

import math
import struct
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from tilewright.backends.amd.log import LOG_WORDS, replay
from tilewright.backends.nvidia.copies.tensor_maps import TensorMap, pitch_source
from tilewright.backends.nvidia.simulation.hopper_simulator import tiled_map
from tilewright.backends.packing import format_of, is_narrow_float
from tilewright.compiler.evaluate.memory import Buffer
from tilewright.compiler.ir.numbers import bits_of
from tilewright.compiler.ir.types import DType
from tilewright.runtime.launch.compiled import CompiledKernel

from .amd import machine as amd
from .machine import Executable, Shape

_RESIDENT = 2  # programs of a persistent grid: so few that small tests too make it loop
_SHARES = 3  # blocks that split a sum: the fewest that add in more than one round


def _packed(type, number):
    return struct.pack(format_of(type), bits_of(number, DType(type)) if is_narrow_float(type) else number)


def launch(executable, metadata, grid, numbers, memory, seed=0, resident=_RESIDENT):
    """As the driver does, from what an artifact says."""
    arguments, (x, y, z) = list(map(_packed, metadata["parameters"], numbers)), grid
    threads, shared, cluster = metadata["threads"], metadata["shared"], metadata["cluster"]
    if metadata["packed"]:  # as many as fit, whatever the grid's size
        warps = min(-(-x // metadata["packed"]), threads // 32)
        count = warps * metadata["packed"]
        arguments += [_packed("int32", x), _packed("int32", count)]
        grid, threads, shared = (-(-x // count), y, z), 32 * warps, shared // (threads // 32) * warps
    if metadata["persistent"]:
        arguments += [_packed("int32", size) for size in (x, y, z)]
        numbers = [*numbers, x, y, z]  # a pitch may follow from them
        grid = min(max(math.prod(grid), cluster), max(resident, cluster)), 1, 1
    if metadata["split"]:
        grid, cluster = (x * _SHARES, y, z), _SHARES
    names = {f"a{n}": number for n, number in enumerate(numbers)}
    for description in (TensorMap(**fields) for fields in metadata["tensor_maps"]):
        pitch = eval(pitch_source(description.pitch), names)
        arguments.append(tiled_map(description, pitch, executable.addresses["map_base"]))
    executable.launch(Shape(grid, threads, shared, cluster, metadata["dependent"]), arguments, memory, seed)


def launch_on_amd(executable, metadata, grid, numbers, memory, seed=0):
    """A kernel that prints or asserts takes a log as its last argument."""
    arguments = list(map(_packed, metadata["parameters"], numbers))
    if metadata["sites"]:
        log = np.zeros(LOG_WORDS, "i8")
        memory.buffers.append(Buffer("log", log.ctypes.data, log.nbytes))
        arguments.append(_packed("uint64", log.ctypes.data))
    executable.launch(grid, metadata["threads"], metadata["shared"], arguments, memory, seed)
    if metadata["sites"]:
        replay(log, metadata["sites"])


@contextmanager
def executing(launch=launch, launch_on_amd=launch_on_amd):
    """Yields a list, which gains the `Executable` of each launch."""
    simulate, executables, launched = CompiledKernel.simulate, {}, []
    vendors = {"nvidia": ("ptx", Executable, launch), "amd": ("amdgcn", amd.Executable, launch_on_amd)}

    def execute(kernel, *arguments):
        if kernel.target.vendor not in vendors:
            return simulate(kernel, *arguments)
        artifact, (stage, load, start) = kernel.build.artifact, vendors[kernel.target.vendor]
        if (text := kernel.asm[stage]) not in executables:
            executables[text] = load(text)
        launched.append(executable := executables[text])
        with patch.object(kernel, "_simulation", lambda *rest: start(executable, artifact.metadata, *rest)):
            return simulate(kernel, *arguments)

    with patch.object(CompiledKernel, "simulate", execute):
        yield launched


@pytest.fixture(autouse=True)
def executor_in_place_of_the_simulator():
    with executing() as launched:
        yield launched
