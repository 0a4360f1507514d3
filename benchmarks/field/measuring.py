"""Measures one library's case under one compiler. It takes over `import triton`, so it needs a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import tilewright as tw
from tilewright.runtime import hooks

from . import launches
from .libraries import CASES
from .libraries.common import HAS_GPU
from .results import SAMPLE, Measurement
from .session import TILEWRIGHT, Session, triton_launches
from .timing import cpu_seconds, kernel_micros


@contextmanager
def recording(into: list[dict[str, Any]]) -> Iterator[None]:
    """Records the first launch of each kernel that Tilewright compiles. With no card, nothing is launched."""
    seen = set()

    def note(launch: hooks.PendingLaunch, proceed: Callable[[], None]) -> None:
        if (compiled := launch.compiled) not in seen:
            seen.add(compiled)
            into.append(launches.record(launch))
            if HAS_GPU:
                into[-1].update(registers=compiled.n_regs, spills=compiled.n_spills, shared=compiled.metadata.shared)
        if HAS_GPU:
            proceed()

    with hooks.intercept(note):
        yield


def add_triton_kernel(measurement: Measurement, name: str, compiled: Any) -> None:
    number = sum(launch["name"] == name for launch in measurement.launches)
    measurement.cubins[f"{name}.{number}"] = compiled.asm["cubin"]
    figures = {"registers": compiled.n_regs, "spills": compiled.n_spills, "shared": compiled.metadata.shared}
    options = {"num_warps": compiled.metadata.num_warps, "num_stages": compiled.metadata.num_stages}
    measurement.launches.append({"name": name, "options": options, **figures})


def measure(name: str, compiler: str, configs: int, fixed: Mapping[str, Sequence[str]] | None) -> Measurement:
    found = Measurement()
    session = Session(compiler, configs if HAS_GPU else 1, fixed)
    torch.manual_seed(0)
    if not HAS_GPU:
        with tw.target("sm_90a"), recording(found.launches):
            CASES[name]()()
        return found

    call, start = CASES[name](), cpu_seconds()
    outputs = call()
    found.first_call_s, found.choices = round(cpu_seconds() - start, 2), session.choices()
    for output in filter(torch.is_tensor, [outputs] if torch.is_tensor(outputs) else outputs):
        found.samples.append(output.detach().flatten()[:: output.numel() // SAMPLE + 1].float().cpu().numpy())
    if compiler == TILEWRIGHT:
        with recording(found.launches):
            call()
    else:
        with triton_launches() as launched:
            call()
        for compiled in {id(compiled): compiled for compiled in launched}.values():
            add_triton_kernel(found, compiled.name, compiled)
    found.micros, found.card = kernel_micros(call, session.kernel_names()), torch.cuda.get_device_name()
    return found
