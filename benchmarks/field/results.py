"""What a run measures, and the two files that keep it: `field.json`, and `triton.zip` with cubins and outputs."""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCE = 2e-2  # of an output's norm
SAMPLE, KEPT_STEP = 200_003, 97  # a run compares this many elements of each output, and its files keep every 97th


@dataclass
class Measurement:
    """One case under one compiler."""

    error: str = ""
    card: str = ""
    micros: dict[str, float] = field(default_factory=dict)  # by kernel
    first_call_s: float = 0  # of the processor, for compiling and tuning
    choices: dict[str, list[str]] = field(default_factory=dict)
    launches: list[dict[str, Any]] = field(default_factory=list)  # each distinct one; see launches.py
    is_earlier: bool = False  # whether it was taken from another run's files
    samples: list[np.ndarray] = field(default_factory=list)
    cubins: dict[str, bytes] = field(default_factory=dict)  # by kernel's name and number, as in `name.0`

    def as_json(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self) if part.name not in ("samples", "cubins")}


@dataclass
class Row:
    tilewright: Measurement
    triton: Measurement | None = None
    difference: float = math.nan

    @property
    def is_timed(self) -> bool:
        return bool(self.triton and self.triton.micros and self.tilewright.micros)

    @property
    def ratio(self) -> float | None:
        """Tilewright's speed over Triton's. A wrong result has none."""
        if not (self.triton and self.is_timed and self.difference < TOLERANCE):
            return None
        return sum(self.triton.micros.values()) / sum(self.tilewright.micros.values())


def _difference(theirs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> float:
    if not theirs or [x.shape for x in theirs] != [x.shape for x in ours]:
        return math.nan
    finite = ([np.nan_to_num(x, nan=1e4, posinf=2e4, neginf=-2e4).astype(float) for x in xs] for xs in (theirs, ours))
    return max(math.sqrt(np.square(a - b).sum() / (np.square(a).sum() + 1e-60)) for a, b in zip(*finite))


def compared(ours: Measurement, theirs: Measurement | None) -> Row:
    if theirs is None:
        return Row(ours)
    samples = [x[::KEPT_STEP] for x in ours.samples] if theirs.is_earlier else ours.samples
    return Row(ours, theirs, _difference(theirs.samples, samples))


def write(folder: Path, rows: Mapping[str, Row]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    report = {
        name: {"ratio": row.ratio, "difference": row.difference, "tilewright": row.tilewright.as_json()}
        | ({"triton": row.triton.as_json()} if row.triton else {})
        for name, row in rows.items()
    }
    (folder / "field.json").write_text(json.dumps(report))
    measured = {name: row.triton for name, row in rows.items() if row.triton and not row.triton.is_earlier}
    if not measured:
        return
    with zipfile.ZipFile(folder / "triton.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, theirs in measured.items():
            for kernel, cubin in theirs.cubins.items():
                archive.writestr(f"{name}/{kernel}.cubin", cubin)
            for number, sample in enumerate(theirs.samples):
                with archive.open(f"{name}/{number}.npy", "w") as file:
                    np.save(file, sample[::KEPT_STEP])


def read(folder: Path) -> dict[str, Row]:
    rows = {}
    for name, found in json.loads((folder / "field.json").read_text()).items():
        theirs = Measurement(**found["triton"] | {"is_earlier": True}) if "triton" in found else None
        rows[name] = Row(Measurement(**found["tilewright"]), theirs, found["difference"])
    if (folder / "triton.zip").exists():
        with zipfile.ZipFile(folder / "triton.zip") as archive:
            for member in archive.namelist():
                name, _, file = member.rpartition("/")
                if name not in rows or not (theirs := rows[name].triton):
                    continue
                if file.endswith(".npy"):
                    theirs.samples.append(np.load(io.BytesIO(archive.read(member))))
                else:
                    theirs.cubins[file.removesuffix(".cubin")] = archive.read(member)
    return rows
