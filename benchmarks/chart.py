"""Draws the results of `benchmarks.gpu --json`: `python -m benchmarks.chart results.json chart.svg`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# A group is drawn against the first of these that it has.
VENDORS = ("cuBLAS", "cuDNN", "_scaled_mm", "copy", "PyTorch")
COLOURS = {"Tilewright": "#1f6feb", "Triton": "#b1b8c0"}


def draw(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(report["means"])), layout="constrained")
    axes, labels = figure.subplots(), []
    for group, means in report["means"].items():
        if not (vendor := next((name for name in VENDORS if name in means), None)):
            continue
        lengths = {"Tilewright": means[vendor]}
        if "Triton" in means:
            lengths["Triton"] = means[vendor] / means["Triton"]
        for offset, (name, length) in zip((-0.19, 0.19), lengths.items()):
            bar = axes.barh(len(labels) + offset, length, 0.36, color=COLOURS[name], label=None if labels else name)
            axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=8)
        labels.append(f"{group} / {vendor}")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("speed over the named peer's (geometric mean; higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"The same kernel text under both compilers, on one {report['device']}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/images/performance.svg"))
    args = parser.parse_args()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        draw(json.loads(args.results.read_text())).savefig(args.picture, metadata={"Date": None})
