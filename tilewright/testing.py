"""Timing and plotting, with the names and behaviour of `triton.testing`."""

from __future__ import annotations

import csv
import dataclasses
import html
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .runtime.autotuning.timing import do_bench, do_bench_cudagraph
from .tables import aligned

__all__ = ["Benchmark", "Mark", "assert_close", "do_bench", "do_bench_cudagraph", "perf_report"]


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Tolerances may be functions of the dtype. By default `atol` is 0.01 and `rtol` is 0."""
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    atol, rtol = (tolerance(x.dtype) if callable(tolerance) else tolerance for tolerance in (atol, rtol))
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64  # NumPy has no bf16 or fp8
    actual, expected = (value.cpu().to(wide).numpy(force=True) for value in (x, y))
    np.testing.assert_allclose(actual, expected, rtol or 0, 1e-2 if atol is None else atol, err_msg=err_msg)


@dataclasses.dataclass
class Benchmark:
    """One plot: a line for each of `line_vals`, given to the function as `line_arg`, over the points `x_vals`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


@dataclasses.dataclass(frozen=True)
class _Results:
    benchmark: Benchmark
    points: list[Sequence[Any]]
    figures: list[list[Sequence[Any]]]  # by point and line: a value, and perhaps its low and high bounds

    def table(self, difference: bool) -> list[list[Any]]:
        rows: list[list[Any]] = [[*self.benchmark.x_names, *self.benchmark.line_names]]
        rows += [[*point, *(figure[0] for figure in row)] for point, row in zip(self.points, self.figures)]
        if difference and len(self.benchmark.line_names) == 2:
            rows = [[*rows[0], "Diff"], *([*row, row[-1] - row[-2]] for row in rows[1:])]
        return rows

    def plot(self, path: str | None, show: bool) -> None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plots need matplotlib: pip install matplotlib") from None
        benchmark, xs = self.benchmark, [point[0] for point in self.points]
        figure, axes = pyplot.subplots()
        for n, label in enumerate(benchmark.line_names):
            colour, dashes = benchmark.styles[n] if benchmark.styles else (None, None)
            values, *bounds = zip(*(row[n] for row in self.figures))
            (line,) = axes.plot(xs, values, label=label, color=colour, linestyle=dashes)
            if len(bounds) == 2 and None not in (*bounds[0], *bounds[1]):
                axes.fill_between(xs, bounds[0], bounds[1], alpha=0.15, color=line.get_color())
        axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel, title=benchmark.plot_name)
        if benchmark.x_log:
            axes.set_xscale("log")
        if benchmark.y_log:
            axes.set_yscale("log")
        axes.legend()
        if path:
            figure.savefig(path)
        if show:
            pyplot.show()
        pyplot.close(figure)


def _as_text(table: list[list[Any]], precision: int) -> list[list[str]]:
    return [[f"{cell:.{precision}f}" if isinstance(cell, float) else str(cell) for cell in row] for row in table]


class Mark:
    """A function with the benchmarks to run it on."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def _measure(self, benchmark: Benchmark, extra: dict[str, Any]) -> _Results:
        names, figures = benchmark.x_names, []
        points: list[Any] = [x if isinstance(x, tuple | list) else [x] * len(names) for x in benchmark.x_vals]
        for point in points:
            if len(point) != len(names):
                raise ValueError(f"each of x_vals needs a value for each of {list(names)}, but one is {point}")
            arguments = {**dict(zip(names, point)), **benchmark.args, **extra}
            row = [self.fn(**arguments, **{benchmark.line_arg: line}) for line in benchmark.line_vals]
            figures.append([figure if isinstance(figure, Sequence) else (figure,) for figure in row])
        return _Results(benchmark, points, figures)

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | os.PathLike[str] = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        """With `save_path`, writes a PNG and a CSV file for each benchmark there, and results.html."""
        tables, images = [], []
        if save_path:
            os.makedirs(save_path, exist_ok=True)
        for benchmark in [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks:
            results, stem = self._measure(benchmark, kwargs), benchmark.plot_name.replace(os.sep, "_")
            tables.append(results.table(diff_col))
            text = _as_text(tables[-1], save_precision)
            if print_data:
                print(f"{benchmark.plot_name}:\n{aligned(text, str.rjust)}")
            if save_path:
                with open(os.path.join(save_path, f"{stem}.csv"), "w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows(text)
            if stem and (save_path or show_plots):
                results.plot(os.path.join(save_path, f"{stem}.png") if save_path else None, show_plots)
                images.append(f'<img src="./{html.escape(stem)}.png">\n')
        if save_path:
            with open(os.path.join(save_path, "results.html"), "w", encoding="utf-8") as page:
                page.write(f"<html><meta charset='utf-8'><body>\n{''.join(images)}</body></html>\n")
        if not return_df:
            return None
        import pandas

        frames = [pandas.DataFrame(rows, columns=header) for header, *rows in tables]
        return frames[0] if isinstance(self.benchmarks, Benchmark) else frames


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Mark a function that returns a figure, or (figure, low, high), for each point and line. Then call `.run()`."""
    return lambda fn: Mark(fn, benchmarks)
