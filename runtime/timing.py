"""Times calls on the device that does their work."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

FLUSH_BYTES = 256 << 20  # more than any GPU's last-level cache


def is_capturing(device: torch.device) -> bool:
    """Whether launches are being recorded into a CUDA graph, where nothing may wait for the device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Stopwatch:
    """`before` runs ahead of each call, outside the time."""

    def __init__(self, call: Callable[[], Any], device: torch.device, before: Callable[[], Any] = tuple) -> None:
        self.call, self.device, self.before = call, device, before

    def times(self, count: int) -> list[float]:
        """Milliseconds for each of `count` calls."""
        return [self._host_time() for _ in range(count)] if self.device.type == "cpu" else self._device_times(count)

    def times_for(self, milliseconds: float, warmup: float = 0, most: int = 1 << 20) -> list[float]:
        """As many calls as fit in about that long, and at least one."""
        start = time.perf_counter()
        first = self.times(1)
        each = 1e3 * (time.perf_counter() - start)
        if each > milliseconds:
            return first
        if 5 * each < milliseconds:  # one call's time is mostly that of waiting for the device
            start = time.perf_counter()
            self.times(4)
            each = 1e3 * (time.perf_counter() - start) / 4
        self.times(min(most, int(warmup / each)))
        return self.times(min(most, max(1, int(milliseconds / each))))

    def _host_time(self) -> float:
        self.before()
        start = time.perf_counter()
        self.call()
        return 1e3 * (time.perf_counter() - start)

    def _device_times(self, count: int) -> list[float]:
        module = torch.get_device_module(self.device)
        with module.device(self.device):
            flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=self.device)
            events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(count)]
            for start, end in events:
                self.before()
                flush.zero_()  # it also keeps the device busy while the host prepares the call
                start.record()
                self.call()
                end.record()
            module.current_stream().synchronize()
            return [start.elapsed_time(end) for start, end in events]
