"""What a profile found: the kernels of each device, ranked by time, with their rates and the device's limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .limits import Limits, measure_limits
from .recording import Case, KernelRecord, Recording
from .work import Work

CASES_SHOWN = 3
_DETAILS_SHOWN = 2
_SOME_COUNTED = "only some of its launches were counted, and stand for the rest"


@dataclass(frozen=True)
class Entry:
    """A kernel, or one case of it. The figures are for all its launches together, and are None where not known."""

    name: str
    launches: int
    seconds: float | None
    work: Work | None
    cases: Sequence[Entry] = ()  # the longest first
    notes: Sequence[str] = ()

    @property
    def flops(self) -> float:
        return sum(self.work.flops.values()) if self.work else 0

    @property
    def is_estimate(self) -> bool:
        return bool(self.work and self.work.doubts)

    def slowest_kind(self, limits: Limits) -> str | None:
        """The kind of FLOPs that would take longest at its limit, which is the limit to hold the kernel against."""
        flops = self.work.flops if self.work else {}
        return max(flops.keys() & limits.flops, key=lambda kind: flops[kind] / limits.flops[kind], default=None)

    def nearest_limit(self, limits: Limits) -> tuple[float, str] | None:
        """The share that it reached of the limit that it came closest to, and that limit's name."""
        if not (self.work and self.seconds):
            return None
        shares = [(self.work.bytes / self.seconds / limits.bandwidth, "memory")] if limits.bandwidth else []
        if kind := self.slowest_kind(limits):
            shares.append((self.flops / self.seconds / limits.flops[kind], kind))
        return max(shares, default=None)


@dataclass(frozen=True)
class DeviceReport:
    limits: Limits
    kernels: list[Entry]  # the longest first

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds or 0 for kernel in self.kernels)


@dataclass(frozen=True)
class Report:
    devices: list[DeviceReport]
    notes: list[str]


def _longest_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.seconds or 0, reverse=True)


def _label(case: Case, in_all: set[str]) -> str:
    x, y, z = case.grid
    grid = "x".join(map(str, (x, y, z) if z > 1 else (x, y) if y > 1 else (x,)))
    return ", ".join([f"grid {grid}", *[detail for detail in case.details if detail not in in_all][:_DETAILS_SHOWN]])


def _of_case(case: Case, in_all: set[str]) -> Entry:
    launches = case.times.launches
    work = case.work * (launches / case.counted) if case.counted else None
    if work and case.depends_on_data and case.counted < launches:
        work = work.doubted(_SOME_COUNTED)
    return Entry(_label(case, in_all), launches, case.times.total, work)


def _of_kernel(record: KernelRecord, name: str) -> Entry:
    launched = [case for case in record.cases.values() if case.times.launches]
    in_all = set(launched[0].details).intersection(*(case.details for case in launched))
    cases, notes = _longest_first([_of_case(case, in_all) for case in launched]), []
    timed = [case for case in cases if case.seconds is not None]
    seconds = sum(case.seconds or 0 for case in timed) if timed else None
    if untimed := sum(case.launches for case in cases if case.seconds is None):
        notes.append(f"{untimed} of its launches could not be timed" + ", and are left out" * bool(timed))
    if any(case.times.with_host_delay and not case.times.seconds for case in launched):
        notes.append("its time may include a wait for the host; launch it more than once")
    included = timed or cases
    counted = [case for case in included if case.work]
    work = sum((case.work for case in counted if case.work), Work()) if counted else None
    if work and len(counted) < len(included):
        covered = sum(case.seconds or 0 for case in counted)
        work = (work * (seconds / covered)).doubted(_SOME_COUNTED) if seconds and covered else None
    if record.failure:
        notes.append(f"counting its work failed ({record.failure})")
    elif not counted:
        notes.append("its work depends on its tensors' contents, and it ran only inside a CUDA graph")
    notes += [f"~ marks an estimate: {doubt}" for doubt in sorted(work.doubts if work else ())]
    return Entry(name, sum(case.launches for case in included), seconds, work, cases, notes)


def _of_device(device: torch.device, records: Sequence[KernelRecord]) -> DeviceReport:
    names = Counter(record.kernel.__name__ for record in records)

    def name(record: KernelRecord) -> str:
        kernel = record.kernel
        return kernel.__name__ + f" ({Path(kernel.file).name}:{kernel.tree.lineno})" * (names[kernel.__name__] > 1)

    kernels = _longest_first([_of_kernel(record, name(record)) for record in records])
    limits = measure_limits(device, {kind for kernel in kernels if kernel.work for kind in kernel.work.flops})
    for n, kernel in enumerate(kernels):
        share, limit = kernel.nearest_limit(limits) or (0, "")
        if share > 1:
            cause = "its tensors may stay in the cache" if limit == "memory" else "it beats PyTorch's product"
            kernels[n] = replace(kernel, notes=[*kernel.notes, f"it is over the limit, so {cause}"])
    return DeviceReport(limits, kernels)


def report_on(recording: Recording) -> Report:
    """It runs the counting kernels that are still due, and measures each device that was used."""
    recording.finish()
    records = [each for each in recording.kernels.values() if any(case.times.launches for case in each.cases.values())]
    used = dict.fromkeys(record.device for record in records)
    devices = [_of_device(device, [each for each in records if each.device == device]) for device in used]
    notes = [
        f"{count} launch{'es' * (count > 1)} on the target {target} had no device to run on, and a simulator's time "
        "says nothing of a device's."
        for target, count in recording.simulated.items()
    ]
    if count := recording.clock.unseen_captures:
        notes.append(f"{count} launch{'es' * (count > 1)} went into a CUDA graph that PyTorch does not replay.")
    if recording.fault:
        notes.append(f"The device reported a fault, so the last launches have no times ({recording.fault}).")
    if not devices:
        notes.insert(0, "No Tilewright kernel ran on a device in the script's own process.")
    return Report(devices, notes)
