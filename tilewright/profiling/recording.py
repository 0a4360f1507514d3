"""Watches a script's launches, sorts them into cases that do the same work, and has each case timed and counted."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..compiler.evaluate.evaluator import Grid
from ..runtime import hooks
from ..runtime.bundles.recording import DEFERRED
from ..runtime.jit import JITFunction
from ..runtime.launch.arguments import received
from ..runtime.launch.overlap import Extent, pointer_extents
from ..runtime.launch.traces import named_in_traces
from ..runtime.pytorch import internals
from ..runtime.wrappers import named_tensors
from ..tables import printable
from .clocks import Clock, Times
from .work import Work, WorkCounter

COUNTING_SECONDS = 2.0  # for each kernel, once its counting kernel is compiled


@dataclass
class Case:
    """Launches of one binary that agree in their grid, in their tensors' sizes and in the numbers that steer them."""

    details: list[str]
    counter: WorkCounter | None
    grid: Grid
    numbers: Sequence[Any]
    extents: Mapping[int, Extent]
    times: Times = field(default_factory=Times)
    counted: int = 0  # launches
    work: Work = field(default_factory=Work)  # of those together

    @property
    def depends_on_data(self) -> bool:
        return self.counter is not None and self.counter.kernel.reads_tensors


@dataclass
class KernelRecord:
    kernel: JITFunction
    device: torch.device
    cases: dict[Any, Case] = field(default_factory=dict)
    counters: dict[str, WorkCounter | None] = field(default_factory=dict)  # by binary
    counting_seconds: float = 0
    failure: str = ""  # why its work, or some of it, could not be counted

    @contextlib.contextmanager
    def surviving_failure(self) -> Iterator[None]:
        """The script goes on, and the kernel keeps its time, whatever goes wrong with counting."""
        try:
            yield
        except Exception as error:
            self.failure = first_line(error)

    def count(self, case: Case) -> None:
        if case.counter is None or self.failure or self.counting_seconds > COUNTING_SECONDS:
            return
        with self.surviving_failure():
            case.counter.prepare(self.device)
            if self.device.type != "cpu":  # or the kernels that are queued would use up the time for counting
                torch.accelerator.current_stream(self.device).synchronize()
            start = time.perf_counter()
            case.work += case.counter.count(self.device, case.grid, case.numbers, case.extents)
            case.counted += 1
            self.counting_seconds += time.perf_counter() - start


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _details(launch: hooks.PendingLaunch, steering: Mapping[str, Any]) -> list[str]:
    """What may tell a case from the kernel's others, the likeliest first."""
    tensors, constants = named_tensors(launch.arguments), launch.compiled.constants
    numbers = {name: value for name, value in steering.items() if "." not in name}  # not the parts of tuples
    settings = {name: value for name, value in constants.items() if isinstance(value, int | float | str)}
    return [
        *(f"{name}{list(tensor.shape)}" for name, tensor in tensors),
        *(f"{name}={str(tensor.dtype).removeprefix('torch.')}" for name, tensor in tensors),
        *(printable(f"{name}={value}") for name, value in (numbers | settings | launch.options).items()),
    ]


class Recording:
    def __init__(self) -> None:
        self.kernels: dict[tuple[JITFunction, torch.device], KernelRecord] = {}
        self.simulated: Counter[str] = Counter()  # launches, by target
        self.fault = ""
        self.clock = Clock()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooks.intercept(self._launch), self.clock.watching_graphs():
            yield

    def _launch(self, launch: hooks.PendingLaunch, proceed: Callable[[], None]) -> None:
        compiled, device = launch.compiled, launch.device
        # Inside `compile_only` nothing runs, and what runs while `torch.compile` is at work is Inductor's trial.
        if not all(launch.grid) or DEFERRED or internals.TracingContext.try_get() is not None:
            return proceed()
        if compiled.is_simulated_on(device):
            self.simulated[compiled.target.name] += 1
            return proceed()
        compiled.complete()
        loaded = named_in_traces(compiled.loaded_on(device), compiled.name)
        values, kinds = launch.kernel._read(launch.arguments)
        numbers = received(values, kinds)
        extents = pointer_extents(list(launch.arguments.values()), values, kinds)
        with self._lock:
            record = self.kernels.setdefault((launch.kernel, device), KernelRecord(launch.kernel, device))
            case = _case_of(record, launch, numbers, extents)
            # Any other case is counted when the script has ended, where that disturbs no cache.
            if case.depends_on_data and self.clock.may_wait_for(device):
                case.numbers, case.extents = numbers, extents
                record.count(case)
        is_only_hook = len(hooks.HOOKS) == 1  # then microseconds of Python can be left out of the time
        self.clock.time(partial(loaded, *launch.grid, *numbers) if is_only_hook else proceed, device, case.times)

    def finish(self) -> None:
        """Once the script has ended: wait for the device, and count the longest cases first."""
        try:
            self.clock.finish()
        except RuntimeError as error:
            self.fault = first_line(error)
        for record in self.kernels.values():
            for case in sorted(record.cases.values(), key=lambda case: case.times.total or 0, reverse=True):
                if case.times.launches and not case.depends_on_data and not case.counted:
                    record.count(case)


def _case_of(
    record: KernelRecord, launch: hooks.PendingLaunch, numbers: Sequence[Any], extents: Mapping[int, Extent]
) -> Case:
    binary = launch.compiled.hash
    if binary not in record.counters:
        record.counters[binary] = None
        with record.surviving_failure():
            record.counters[binary] = WorkCounter(launch.compiled)
    counter, steering = record.counters[binary], {}
    if counter:
        steering = {counter.kernel.function.parameters[n].name: numbers[n] for n in counter.kernel.steering}
    starts = [start for start, _ in extents.values()]
    sizes = tuple((starts.index(start), end - start) for start, end in extents.values())  # with which of them are one
    key = binary, launch.grid, tuple(steering.values()), sizes
    if key not in record.cases:
        record.cases[key] = Case(_details(launch, steering), counter, launch.grid, numbers, extents)
    return record.cases[key]
