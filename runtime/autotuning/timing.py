"""Times calls on the device that does their work."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .. import targets

FLUSH_BYTES = 256 << 20  # more than any GPU's last-level cache
_SUMMARIES: dict[str, Callable[..., Any]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "median": np.median,
    "all": np.asarray,
}
_GRAPH_REPLAYS = 10
_MOST_CALLS_IN_A_GRAPH = 2000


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


def _summariser(quantiles: Sequence[float] | None, return_mode: str) -> Callable[[list[float]], Any]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is None:
        return lambda times: _SUMMARIES[return_mode](times).tolist()
    if not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {quantiles}")
    return lambda times: np.quantile(times, quantiles[0] if len(quantiles) == 1 else quantiles).tolist()


def _forget_gradients(tensors: Iterable[torch.Tensor] | None) -> None:
    for tensor in tensors or ():
        tensor.grad = None


def _awaited(fn: Callable[[], Any]) -> Callable[[], Any]:
    """`fn` may give PyTorch work for a GPU that we do not launch on, and the clock has to wait for that."""
    in_use = [module for module in (torch.cuda, torch.xpu) if module.is_initialized()]

    def call() -> None:
        fn()
        for module in in_use:
            module.synchronize()

    return call if in_use else fn


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds for a call of `fn`, from about `rep` milliseconds of calls after `warmup` milliseconds of them.

    With a GPU in use this is the device's time, from a cold cache; otherwise it is the time on the clock.
    """
    summarise = _summariser(quantiles, return_mode)
    fn()  # this one compiles
    device = targets.default_device()
    if device != targets.HOST and not torch.get_device_module(device).is_initialized():  # so `fn` has not used it
        device = targets.HOST
    stopwatch = Stopwatch(
        _awaited(fn) if device == targets.HOST else fn, device, lambda: _forget_gradients(grad_to_none)
    )
    return summarise(stopwatch.times_for(rep, warmup))


def do_bench_cudagraph(
    fn: Callable[[], Any],
    rep: float = 20,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Like `do_bench`, but the calls are replayed from a CUDA graph, so that no host time counts. With no CUDA device
    there is no launch to hide, and it is `do_bench`."""
    device, summarise = targets.default_device(), _summariser(quantiles, return_mode)
    if device.type != "cuda":
        return do_bench(fn, 0, rep, grad_to_none, quantiles, return_mode)
    each = do_bench(fn, 0, 1, grad_to_none)
    calls, graph = min(_MOST_CALLS_IN_A_GRAPH, max(1, int(rep / max(each, 1e-3)))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            _forget_gradients(grad_to_none)
            fn()
    graph.replay()
    return summarise([time / calls for time in Stopwatch(graph.replay, device).times(_GRAPH_REPLAYS)])
