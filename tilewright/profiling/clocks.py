"""Times launches: by the host's clock on the CPU, and by events on a GPU, inside CUDA graphs too."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..runtime.autotuning.timing import is_capturing

# A GPU that is idle would record the first event at once, and then wait for the host to launch the kernel. So it is
# first kept busy for this many cycles, while the host queues both events and the kernel between them.
_HEAD_START = 300_000
_MOST_PENDING = 256


@dataclass
class Times:
    """Of launches that are alike. Those that could not be timed are taken to last as long as the others."""

    launches: int = 0
    seconds: list[float] = field(default_factory=list)
    with_host_delay: list[float] = field(default_factory=list)  # the head start was too short for these

    @property
    def total(self) -> float | None:
        known = self.seconds or self.with_host_delay
        return sum(known) / len(known) * self.launches if known else None


class _Interval(NamedTuple):
    start: Any
    end: Any
    results: list[float]

    def read(self) -> None:
        self.end.synchronize()
        self.results.append(self.start.elapsed_time(self.end) / 1e3)


class Clock:
    def __init__(self) -> None:
        self.unseen_captures = 0  # launches that went into a graph whose replays cannot be seen
        self._pending: deque[_Interval] = deque()
        self._capturing: Any = None
        self._graphs: WeakKeyDictionary[Any, list[tuple[Times, _Interval | None]]] = WeakKeyDictionary()

    def may_wait_for(self, device: torch.device) -> bool:
        """While a graph is being captured, waiting for any stream would spoil it."""
        return device.type != "cuda" or not (self._capturing is not None or is_capturing(device))

    def time(self, launch: Callable[[], None], device: torch.device, times: Times) -> None:
        if device.type == "cpu":
            start = time.perf_counter()
            launch()
            times.seconds.append(time.perf_counter() - start)
        elif is_capturing(device):
            return self._capture(launch, device, times)
        elif self.may_wait_for(device):
            self._between_events(launch, device, times)
        else:
            launch()
        times.launches += 1

    def _between_events(self, launch: Callable[[], None], device: torch.device, times: Times) -> None:
        module = torch.get_device_module(device)
        with module.device(device):
            stream, start, end = module.current_stream(), *(module.Event(enable_timing=True) for _ in range(2))
            if has_head_start := hasattr(module, "_sleep"):
                module._sleep(_HEAD_START)
            start.record(stream)
            launch()
            end.record(stream)
            was_late = has_head_start and start.query()
        self._pending.append(_Interval(start, end, times.with_host_delay if was_late else times.seconds))
        with contextlib.suppress(IndexError):  # another thread has emptied it
            while len(self._pending) > _MOST_PENDING and self._pending[0].end.query():
                self._pending.popleft().read()

    def finish(self) -> None:
        """Wait for the launches that are under way. It raises if one of them has faulted."""
        while self._pending:
            self._pending.popleft().read()

    def _capture(self, launch: Callable[[], None], device: torch.device, times: Times) -> None:
        """The launch does not run now. Its events become nodes of the graph, which each replay records anew."""
        if self._capturing is None:
            self.unseen_captures += 1
            return launch()
        interval = _interval_for_a_graph(times)
        if interval:
            interval.start.record(torch.cuda.current_stream(device))
        launch()
        if interval:
            interval.end.record(torch.cuda.current_stream(device))
        self._graphs[self._capturing].append((times, interval))

    @contextlib.contextmanager
    def watching_graphs(self) -> Iterator[None]:
        """A replay passes through none of our code, so this wraps PyTorch's methods."""
        graphs: Any = torch.cuda.CUDAGraph
        begin, end, replay = graphs.capture_begin, graphs.capture_end, graphs.replay

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            begin(graph, *args, **kwargs)
            self._capturing, self._graphs[graph] = graph, []

        def capture_end(graph: Any) -> None:
            self._capturing = None
            end(graph)

        def replay_and_read(graph: Any) -> None:
            replay(graph)
            launches = self._graphs.get(graph, ())
            if is_readable := bool(launches) and self._capturing is None:
                torch.cuda.current_stream().synchronize()
            for times, interval in launches:
                times.launches += 1
                if interval and is_readable:
                    interval.read()

        graphs.capture_begin, graphs.capture_end, graphs.replay = capture_begin, capture_end, replay_and_read
        try:
            yield
        finally:
            graphs.capture_begin, graphs.capture_end, graphs.replay = begin, end, replay


def _interval_for_a_graph(times: Times) -> _Interval | None:
    """None under ROCm and older releases of PyTorch, whose graphs cannot hold events that the host reads."""
    if torch.version.hip:
        return None
    try:
        start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    except TypeError:
        return None
    return _Interval(start, end, times.seconds)
