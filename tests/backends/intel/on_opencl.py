"""A pytest plugin under which Intel's CPU OpenCL runtime executes the real SPIR-V, in place of the simulator.

`make test-opencl` installs that runtime and loads this. Every module must also pass spirv-val.
"""

import ctypes
import subprocess
from dataclasses import replace
from functools import cache

import pytest

from tilewright.backends.intel import IntelBackend, driver

from .emulation import linked


@cache
def queue():
    """Through a bare address, which is how PyTorch hands its queue over."""
    import dpctl

    own = dpctl.SyclQueue("opencl:cpu", property="in_order")
    return driver._queue_at(own.addressof_ref())


def on_runtime(backend, function, target, options):
    artifact = backend.compile(function, target, options)
    subprocess.run(["spirv-val", "-"], input=artifact.binary, check=True)
    flags = [flag for flag in artifact.metadata["build_options"].split() if "GRF" not in flag]  # that one is for GPUs
    binary = linked(artifact)
    flags += ["-cl-opt-disable"] * (binary != artifact.binary)  # inlining the emulation takes the runtime minutes
    metadata = {**artifact.metadata, "build_options": " ".join(flags)}
    launch = driver.load(replace(artifact, binary=binary, metadata=metadata), queue)

    def run(grid, arguments, memory):
        launch(*grid, *arguments)
        queue().wait()
        ctypes.CDLL(None).fflush(None)

    return run


@pytest.fixture(autouse=True, scope="session")
def runtime_in_place_of_the_simulator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CL_CONFIG_CPU_O0_VECTORIZATION", "true")  # its sub-groups are vectors
        patch.setattr(IntelBackend, "simulator", on_runtime)
        yield
