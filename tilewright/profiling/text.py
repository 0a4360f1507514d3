"""A profile as a table, for the terminal and for the page."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .report import CASES_SHOWN, DeviceReport, Entry, Report

HEADINGS = "# kernel launches time share each bytes GB/s limit FLOPs GFLOP/s limit reached".split()
LEFT_ALIGNED = (HEADINGS.index("kernel"), HEADINGS.index("reached"))
LEGEND = (
    "Bytes and FLOPs are for one launch. An element counts once if it is read and once if it is written.",
    "The limits were measured on the device just now, with PyTorch's copy, fill, sum and matrix product.",
)
_UNKNOWN = "?"


def figure(number: float) -> str:
    """To three digits, with no exponent."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(rounded)))}f}" if rounded else "0"


def _prefixed(number: float, units: tuple[str, ...]) -> str:
    for unit in units:
        if number < 999.5 or unit == units[-1]:
            break
        number /= 1000
    return f"{f'{number:.0f}' if unit == units[0] and number == int(number) else figure(number)} {unit}".rstrip()


def duration(seconds: float | None) -> str:
    return _UNKNOWN if seconds is None else _prefixed(seconds * 1e6, ("us", "ms", "s"))


def size(count: float) -> str:
    return _prefixed(float(count), ("B", "kB", "MB", "GB", "TB"))


def _giga(rate: float | None) -> str:
    return _UNKNOWN if rate is None else figure(rate / 1e9)


def _cells(entry: Entry, device: DeviceReport) -> list[str]:
    seconds, work, limits, mark = entry.seconds, entry.work, device.limits, "~" * entry.is_estimate
    share = f"{seconds / device.seconds:.0%}" if seconds else _UNKNOWN
    cells = [f"{entry.launches:,}", duration(seconds), share, duration(seconds and seconds / entry.launches)]
    if work is None:
        return [*cells, _UNKNOWN, _UNKNOWN, _giga(limits.bandwidth), _UNKNOWN, _UNKNOWN, "", ""]

    def rate(amount: float) -> str:
        return mark + _giga(amount / seconds) if seconds else _UNKNOWN

    kind, nearest = entry.slowest_kind(limits), entry.nearest_limit(limits)
    cells += [mark + size(work.bytes / entry.launches), rate(work.bytes), _giga(limits.bandwidth)]
    cells += [mark + _prefixed(entry.flops / entry.launches, ("", "k", "M", "G", "T")), rate(entry.flops)]
    reached = f"{mark}{nearest[0]:.0%} of {nearest[1]}" if nearest else ""
    return [*cells, _giga(limits.flops[kind]) if kind else "", reached]


def shown_cases(rank: int, kernel: Entry) -> list[tuple[str, Entry]]:
    """The longest of a kernel's cases, each with its number, such as 2a. None, if there is only one."""
    cases = kernel.cases[:CASES_SHOWN] if len(kernel.cases) > 1 else ()
    return [(f"{rank}{letter}", case) for letter, case in zip("abcdefghij", cases)]


def rows(device: DeviceReport) -> Iterator[list[str]]:
    for rank, kernel in enumerate(device.kernels, 1):
        yield [str(rank), kernel.name, *_cells(kernel, device)]
        for number, case in shown_cases(rank, kernel):
            yield [number, f"  {case.name}", *_cells(case, device)]
        if len(kernel.cases) > CASES_SHOWN:
            yield ["", f"  and {len(kernel.cases) - CASES_SHOWN} more", *[""] * (len(HEADINGS) - 2)]


def title(device: DeviceReport) -> str:
    count = len(device.kernels)
    return f"{device.limits.device}: {duration(device.seconds)} in {count} kernel{'s' * (count > 1)}"


def notes(device: DeviceReport) -> list[str]:
    return [f"{kernel.name}: {note}." for kernel in device.kernels for note in kernel.notes]


def _table(device: DeviceReport) -> list[str]:
    table = [list(HEADINGS), *rows(device)]
    widths = [max(map(len, column)) for column in zip(*table)]
    justify = [str.ljust if n in LEFT_ALIGNED else str.rjust for n in range(len(HEADINGS))]
    return ["  ".join(pad(cell, width) for pad, cell, width in zip(justify, row, widths)).rstrip() for row in table]


def render(report: Report) -> str:
    parts = [part for each in report.devices for part in ([title(each)], _table(each), notes(each))]
    parts += [report.notes, list(LEGEND) if report.devices else []]
    return "\n\n".join("\n".join(part) for part in parts if part)
