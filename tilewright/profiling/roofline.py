"""Draws a device's roofline as SVG: FLOP/s against FLOPs for each byte, on logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from .report import DeviceReport
from .text import figure, shown_cases, size

WIDTH, HEIGHT = 960, 520
_LEFT, _RIGHT, _TOP, _BOTTOM = 96, WIDTH - 220, 16, HEIGHT - 52
_LINE = 16  # the height of a label


class _Point(NamedTuple):
    number: str
    intensity: float  # FLOPs for each byte
    rate: float  # GFLOP/s
    share: float  # of the device's time
    is_estimate: bool
    tip: str


@dataclass(frozen=True)
class _Axis:
    decades: range
    start: float
    end: float

    @staticmethod
    def spanning(values: Sequence[float], start: float, end: float) -> _Axis:
        low, high = math.floor(math.log10(min(values) / 1.3)), math.ceil(math.log10(max(values) * 1.3))
        return _Axis(range(low, high + 1), start, end)

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (math.log10(value) - self.decades[0]) / (len(self.decades) - 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [(self(10.0**decade), f"{10.0**decade:,.{max(0, -decade)}f}") for decade in self.decades]


def _points(device: DeviceReport) -> Iterator[_Point]:
    for rank, kernel in enumerate(device.kernels, 1):
        for number, entry in shown_cases(rank, kernel) or [(str(rank), kernel)]:
            if entry.work and entry.work.bytes and entry.flops and entry.seconds:
                intensity, rate = entry.flops / entry.work.bytes, entry.flops / entry.seconds / 1e9
                name = kernel.name if entry is kernel else f"{kernel.name}, {entry.name}"
                tip = (
                    f"{name}\n{figure(rate)} GFLOP/s at {figure(intensity)} FLOPs a byte\n"
                    f"{size(entry.work.bytes / entry.launches)} a launch, "
                    f"or {size(entry.work.requested / entry.launches)} with repeated accesses"
                )
                yield _Point(number, intensity, rate, entry.seconds / device.seconds, entry.is_estimate, tip)


def left_out(device: DeviceReport) -> list[str]:
    """The kernels that have no place on logarithmic axes."""
    drawn = {point.number.rstrip("abcdefghij") for point in _points(device)}
    return [kernel.name for rank, kernel in enumerate(device.kernels, 1) if str(rank) not in drawn]


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(words: str, x: float, y: float, anchor: str = "start", angle: float = 0, kind: str = "") -> str:
    place = f'transform="translate({x:.1f} {y:.1f}) rotate({angle:.1f})"'
    return f'<text class="{kind}" {place} text-anchor="{anchor}">{escape(words)}</text>'


def _axes(x: _Axis, y: _Axis) -> Iterator[str]:
    for at, label in x.ticks():
        yield _line("grid", at, _TOP, at, _BOTTOM) + _text(label, at, _BOTTOM + 18, "middle")
    for at, label in y.ticks():
        yield _line("grid", _LEFT, at, _RIGHT, at) + _text(label, _LEFT - 6, at + 4, "end")
    yield _text("FLOPs for each byte", (_LEFT + _RIGHT) / 2, HEIGHT - 10, "middle")
    yield _text("GFLOP/s", 12, (_TOP + _BOTTOM) / 2, "middle", -90)


def _roofs(x: _Axis, y: _Axis, bandwidth: float, ceilings: dict[float, list[str]]) -> Iterator[str]:
    first, ridge = max(10.0 ** x.decades[0], 10.0 ** y.decades[0] / bandwidth), max(ceilings) / bandwidth
    x1, y1, x2, y2 = x(first), y(first * bandwidth), x(ridge), y(ridge * bandwidth)
    yield _line("roof", x1, y1, x2, y2)
    angle = math.degrees(math.atan2(y2 - y1, x2 - x1))
    yield _text(f"memory, {figure(bandwidth)} GB/s", (x1 + x2) / 2 - 6, (y1 + y2) / 2 - 8, "middle", angle, "limit")
    label_at = -math.inf
    for rate, kinds in sorted(ceilings.items(), reverse=True):
        yield _line("roof", x(rate / bandwidth), y(rate), _RIGHT, y(rate))
        for kind in kinds:
            label_at = max(y(rate) + 4, label_at + _LINE)
            yield _text(f"{kind}, {figure(rate)} GFLOP/s", _RIGHT + 8, label_at, kind="limit")


def _marks(x: _Axis, y: _Axis, points: Sequence[_Point]) -> Iterator[str]:
    """The longest first, so that they are not drawn over the small ones, and are the first to get room for a label."""
    labelled: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: point.share, reverse=True):
        cx, cy, radius = x(point.intensity), y(point.rate), 4 + 9 * math.sqrt(point.share)
        kind = "estimate" if point.is_estimate else "point"
        tip = f"<title>{escape(point.tip)}</title>"
        yield f'<circle class="{kind}" cx="{cx:.1f}" cy="{cy:.1f}" r="{radius:.1f}">{tip}</circle>'
        places = [(cx + side * (radius + 11), cy + 4 + down * _LINE) for down in (0, 0.8, -0.8) for side in (1, -1)]
        for left, top in places:
            if all(abs(left - a) > 1.3 * _LINE or abs(top - b) > 0.75 * _LINE for a, b in labelled):
                labelled.append((left, top))
                yield _text(point.number, left, top, "middle", kind="number")
                break


def roofline(device: DeviceReport) -> str | None:
    """None if there is nothing to draw."""
    points, limits = list(_points(device)), device.limits
    if not (points and limits.bandwidth and limits.flops):
        return None
    bandwidth, ceilings = limits.bandwidth / 1e9, dict[float, list[str]]()
    # A stray scalar in fp64 would otherwise draw a roof that nothing is held against.
    held_against = {each.slowest_kind(limits) for kernel in device.kernels for each in (kernel, *kernel.cases)}
    for kind in sorted(filter(None, held_against)):
        ceilings.setdefault(limits.flops[kind] / 1e9, []).append(kind)
    ridges = [rate / bandwidth for rate in ceilings]
    x = _Axis.spanning([*(point.intensity for point in points), min(ridges) / 4, 2 * max(ridges)], _LEFT, _RIGHT)
    y = _Axis.spanning([*(point.rate for point in points), min(ceilings) / 4, *ceilings], _BOTTOM, _TOP)
    shapes = "\n".join([*_axes(x, y), *_roofs(x, y, bandwidth, ceilings), *_marks(x, y, points)])
    label = escape(f"The roofline of {limits.device}")
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">\n{shapes}\n</svg>'
