"""`runtime.driver.active`: what libraries ask Triton about the device that launches would go to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..language.target_info import GPUTarget
from . import targets
from .autotuning.timing import do_bench


class Driver:
    @property
    def utils(self) -> Driver:
        return self

    def get_active_torch_device(self) -> torch.device:
        return targets.default_device()

    def get_device_interface(self) -> Any:
        return torch.get_device_module(targets.default_device())

    def get_current_device(self) -> int:
        return targets.default_device().index or 0

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        match targets.default_device().type:
            case "cuda":
                return torch.cuda.current_stream(device).cuda_stream
            case "xpu":
                return torch.xpu.current_stream(device).sycl_queue
        return 0

    def on_stream(self, stream: int | None) -> AbstractContextManager[Any]:
        """Inside, launches go to the stream with this handle, as `get_current_stream` gives them."""
        if stream is None or stream == self.get_current_stream():
            return nullcontext()
        module, device = self.get_device_interface(), targets.default_device()
        if device == targets.HOST:
            raise ValueError(f"the stream {stream} is not one of the CPU's, which has none")
        return module.stream(module.get_stream_from_external(stream, device))

    def get_benchmarker(self) -> Callable[..., Any]:
        return do_bench

    def get_current_target(self) -> GPUTarget:
        """Libraries take their torch device from `.backend`, so it is "cpu" for a simulated target too."""
        device = targets.default_device()
        target = targets.target_for(device)[1]
        if device == targets.HOST:
            return GPUTarget("cpu", target.name, target.subgroup_size)
        return GPUTarget.of(target)

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        current = targets.default_device()
        target, card, multiprocessors = targets.target_for(current)[1], None, torch.get_num_threads()
        if current != targets.HOST:
            card = self.get_device_interface().get_device_properties(current if device is None else device)
            multiprocessors = targets.multiprocessor_count(card)
        elif target.vendor != "cpu":
            multiprocessors = targets.simulated_multiprocessors(multiprocessors)
        return {
            # With no shared memory there is no limit, but libraries size their tiles by this figure.
            "max_shared_mem": target.shared_memory_limit or 64 << 10,
            "max_num_regs": getattr(card, "regs_per_multiprocessor", 64 << 10),
            "multiprocessor_count": multiprocessors,
            "max_threads_per_sm": getattr(card, "max_threads_per_multi_processor", 2048),
            "warpSize": target.subgroup_size,
            "sm_clock_rate": getattr(card, "clock_rate", 0),
            "mem_clock_rate": getattr(card, "memory_clock_rate", 0),
            "mem_bus_width": getattr(card, "memory_bus_width", 0),
        }


def set_allocator(allocator: Callable[[int, int, int | None], Any] | None) -> None:
    """Accepted and never called: descriptors that a kernel makes need no memory here."""
    if allocator is not None and not callable(allocator):
        raise TypeError(f"an allocator is a function of (size, alignment, stream), not {allocator!r}")


active = default = Driver()
driver = sys.modules[__name__]  # for `from triton.runtime.driver import driver`
