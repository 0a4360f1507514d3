"""Runs one kernel text under Tilewright or Triton, and fills their disk caches in parallel."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import wait
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .cases import Described, Launch
from .processes import Child, describe


@dataclass(frozen=True)
class Machine:
    name: str
    device: str
    target: str
    multiprocessors: int
    capability: int  # 90 for Hopper


@dataclass(frozen=True)
class Compiler:
    name: str
    package: str

    def bind(self, launch: Launch) -> Callable[[], Any]:
        return partial(self._kernel(launch)[launch.grid], *self._arguments(launch), **launch.meta)

    def compile(self, launch: Launch, machine: Machine) -> None:
        """Leaves the binary in the disk cache, and does not touch the device."""
        kernel, args = self._kernel(launch), self._arguments(launch)
        if self == TILEWRIGHT:
            kernel.compile(*args, target=machine.target, **launch.meta)
            return
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.driver import CudaLauncher
        from triton.runtime import driver

        target = GPUTarget("cuda", machine.capability, 32)
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
            )
        )
        compiled = kernel.warmup(*args, grid=launch.grid, **launch.meta)
        if machine.device == "cuda":
            CudaLauncher(compiled.src, compiled.metadata)  # Triton builds a C launcher for each signature

    def _kernel(self, launch: Launch) -> Any:
        module, name = launch.kernel.split(".")
        return getattr(_load(module, self.package), name)

    def _arguments(self, launch: Launch) -> list[Any]:
        def descriptor(argument: Described) -> Any:
            module = importlib.import_module(f"{self.package}.tools.tensor_descriptor")
            return module.TensorDescriptor.from_tensor(argument.tensor, argument.block)

        return [descriptor(argument) if isinstance(argument, Described) else argument for argument in launch.args]


TILEWRIGHT, TRITON = Compiler("Tilewright", "tilewright"), Compiler("Triton", "triton")


@cache
def _load(name: str, package: str) -> ModuleType:
    """A private copy of a file of kernels, in which importing `tilewright` gives `package`."""

    def redirected(module: str, *rest: Any) -> ModuleType:
        return builtins.__import__(module.replace("tilewright", package), *rest)

    spec = importlib.util.find_spec(f"{__package__}.kernels.{name}")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": redirected}
    spec.loader.exec_module(module)
    if package == "triton":  # it makes descriptors in global memory
        module.tw.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    return module


def specialisation(compiler: Compiler, launch: Launch) -> tuple[Hashable, ...]:
    """Launches that agree in this share a binary. It starts with the names of the compiler and the kernel."""

    def seen(argument: Any) -> Hashable:
        if isinstance(argument, Described):
            return argument.tensor.dtype
        if isinstance(argument, torch.Tensor):
            return argument.dtype
        if isinstance(argument, int) and argument != 1:
            return "multiple of", (argument | 16) & -(argument | 16)
        return argument if isinstance(argument, int) else type(argument).__name__

    return compiler.name, launch.kernel, tuple(launch.meta.items()), tuple(map(seen, launch.args))


def precompile(jobs: Iterable[tuple[Compiler, Launch]], machine: Machine, patience: float) -> dict[Hashable, str]:
    """Gives the reason for each specialisation that failed. A process for each keeps a crash to itself."""
    waiting = {specialisation(*job): job for job in jobs}

    def work(send: Callable[[Any], None], compiler: Compiler, launch: Launch) -> None:
        try:
            compiler.compile(launch, machine)
            send(None)
        except Exception as error:
            send(describe(error))

    failures, running = {}, {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            key, job = waiting.popitem()  # the last rows are the slowest to compile
            running[key] = Child(work, *job, patience=patience)
        wait([child.pipe for child in running.values()], timeout=1)
        for key in [key for key, child in running.items() if child.has_news()]:
            with running.pop(key) as child:
                try:
                    reason = child.receive()
                except ChildProcessError as error:
                    reason = f"compiling, {error}"
            if reason:
                failures[key] = reason
    return failures
