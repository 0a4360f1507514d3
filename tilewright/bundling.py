"""`tilewright bundle`: runs a script for each target, and writes what it needed to one file."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from . import __version__
from .backends import registry
from .runtime import targets
from .runtime.bundles import building, file_format, loaded
from .runtime.bundles.file_format import Bundle
from .scripts import run_script
from .tables import aligned


class NothingWritten(Exception):
    """The message says why."""


def target_names(given: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(registry.by_name(name)[1].name for names in given for name in names.split(",")))


def _is_for_another_card(name: str) -> bool:
    """If so the card is hidden from the script, which would otherwise put its tensors where they cannot run."""
    with targets.target(name):
        return torch.cuda.is_available() and targets.default_device() == targets.HOST


@dataclasses.dataclass(frozen=True)
class Job:
    script: Path
    arguments: Sequence[str]
    output: Path
    launches: bool

    @staticmethod
    def checked(script: Path, arguments: Sequence[str], output: Path, launches: bool) -> Job:
        """Before the script runs, which may take long, and may change directory."""
        script, output = Path(os.path.abspath(script)), Path(os.path.abspath(output))
        if output.suffix == ".py" or output.resolve() == script.resolve():
            raise ValueError(f"-o would overwrite {output}")
        if output.exists() and not output.is_file() or not output.parent.is_dir():
            raise ValueError(f"-o takes a file in a folder that exists, not {output}")
        return Job(script, arguments, output, launches)

    def write(self, names: Sequence[str]) -> Bundle:
        os.environ.pop(loaded.NO_COMPILE, None)  # an image that serves may well have it set
        is_apart = len(names) > 1 or any(map(_is_for_another_card, names))
        bundle = self._run_apart(names) if is_apart else self._run_here(*names)
        if not bundle.binaries:
            raise NothingWritten(f"{self.script} launched and compiled no kernel, so {self.output} was not written")
        file_format.write(bundle)
        return bundle

    def _run_here(self, target: str | None = None) -> Bundle:
        if target:
            os.environ[targets.VARIABLE] = target  # unlike `tw.target`, this reaches the script's threads
        with building.record_launches() as recorded, nullcontext() if self.launches else building.compile_only():
            run_script(self.script, self.arguments)
        return building.bundle_of(recorded, self.output, __version__)

    def _run_apart(self, names: Sequence[str]) -> Bundle:
        """A process for each target, because a script's modules remember which one they were imported for. They run one
        after another, since a script may use files or ports."""
        parts = []
        with tempfile.TemporaryDirectory() as folder:
            for done, name in enumerate(names, 1):
                print(f"tilewright: building for {name} ({done}/{len(names)})", file=sys.stderr, flush=True)
                part = Path(folder, f"{done}.bundle")
                command = [sys.executable, "-m", __package__, "bundle", str(self.script), "-o", str(part), "--quiet"]
                command += ["--target", name, *["--no-launch"] * (not self.launches), "--args", *self.arguments]
                hidden = (
                    {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"} if _is_for_another_card(name) else {}
                )
                if subprocess.run(command, env=os.environ | hidden).returncode or not part.exists():
                    raise NothingWritten(f"the build for {name} failed, so {self.output} was not written")
                parts.append(file_format.read(part))
        # A script that names a target itself gives that one's entries to every part.
        binaries = {binary.identity: binary for part in parts for binary in part.binaries}
        tunings = {tuning.identity: tuning for part in parts for tuning in part.tunings}
        return Bundle(self.output, __version__, list(binaries.values()), list(tunings.values()))


def summary(bundle: Bundle) -> str:
    rows = [("target", "kernels", "binaries", "tuning results")]
    for target in bundle.targets:
        kernels = [binary.identity.kernel for binary in bundle.binaries if binary.identity.target == target]
        devices = [tuning.timed_on for tuning in bundle.tunings if tuning.identity.target == target]
        untimed = f" ({devices.count(None)} not timed: the first configuration that fits)" if None in devices else ""
        rows.append((target, str(len(set(kernels))), str(len(kernels)), f"{len(devices)}{untimed}"))
    lines = [aligned(rows)]
    if traced := sorted({binary.identity.kernel for binary in bundle.binaries if binary.identity.traced}):
        lines.append(f"checked by tracing, so another release may have to compile them: {', '.join(traced)}")
    return "\n".join([*lines, f"wrote {bundle.path} ({bundle.path.stat().st_size / 2**20:.2f} MB)"])
