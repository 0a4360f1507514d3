"""The child process. It describes its target, and then runs each check that it is asked for, as `child.py` expects."""

from __future__ import annotations

import json
import os
import platform
import statistics
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import llvmlite
import torch

from .. import __version__, hardware
from ..backends import registry
from ..backends.interface import MissingDriver
from ..compiler import optimisations
from ..runtime import targets
from ..runtime.autotuning.timing import Stopwatch
from .checks import CHECKS, Setting, mismatch
from .child import MARK, Machine, Outcome

_MILLISECONDS, _WARMUP_MILLISECONDS = 60, 10  # of calls, for each time


def _placement(name: str | None) -> hardware.Placement:
    """By default that of the first card. One that is unsupported is an error, and no reason to test the CPU."""
    return hardware.place(name or targets.chosen_target() or registry.by_device(hardware.devices()[0])[1].name)


def _machine(placement: hardware.Placement) -> Machine:
    device = placement.device
    if device != targets.HOST:
        where = torch.get_device_module(device).get_device_name(device)
    else:
        threads = torch.get_num_threads()
        where = "the simulator" if placement.simulated else f"the CPU, with {threads} thread{'s' * (threads > 1)}"
    software = (
        f"Tilewright {__version__}, PyTorch {torch.__version__}, llvmlite {llvmlite.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    )
    return Machine(placement.name, where, placement.simulated, software, list(CHECKS))


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    call()
    return statistics.median(Stopwatch(call, device).times_for(_MILLISECONDS, _WARMUP_MILLISECONDS))


def run_check(name: str, placement: hardware.Placement) -> Outcome:
    problem = CHECKS[name](Setting(placement))
    ours, theirs = (partial(function, *problem.arguments) for function in (problem.ours, problem.theirs))
    outcome, result, expected = Outcome(problem.description), ours(), problem.expected()
    outcome.failure = mismatch(result, expected, problem.tolerance)
    if outcome.failure or placement.simulated:
        return outcome
    outcome.milliseconds = _milliseconds(ours, placement.device)
    # By now launches take the fast path, and a race gets a second chance to show.
    outcome.failure = mismatch(ours(), expected, problem.tolerance)
    if problem.is_comparable:
        with suppress(RuntimeError):  # PyTorch lacks some types on some devices
            outcome.pytorch_milliseconds = _milliseconds(theirs, placement.device)
    return outcome


def _reply(**fields: Any) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def main(target: str | None = None) -> None:
    try:
        placement = _placement(target)
    except ValueError as error:
        return _reply(refusal=str(error))
    os.environ[targets.VARIABLE] = placement.name  # unlike `tw.target`, this reaches autograd's threads
    _reply(**asdict(_machine(placement)))
    for request in map(json.loads, sys.stdin):
        os.environ[optimisations.VARIABLE] = ",".join(request["disabled"])
        torch.manual_seed(request["seed"])
        try:
            _reply(**asdict(run_check(request["check"], placement)))
        except MissingDriver as error:
            _reply(refusal=str(error))
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            _reply(**asdict(Outcome(failure=f"{type(error).__name__}: {first_line}")))


if __name__ == "__main__":
    main(*sys.argv[1:])
