"""Runs a case on the interpreter and on other targets, and compares all the memory that it was given."""

import contextlib
import importlib.util
import re
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import tilewright as tw

from .kernel import Buffer

_TORCH_NAMES = {"float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
_GUARD = 16  # elements after a buffer that is written; one that is only read ends where its last element does


@dataclass(frozen=True)
class Verdict:
    kind: str  # "agrees", "too big" (for the target's memory), "refused" (by Triton), "differs", "error" or "crash"
    detail: str = ""

    @property
    def failed(self):
        return self.kind in ("differs", "error", "crash")


def _origin(buffer):
    return buffer.lead + buffer.skew


def _filled(buffer, random):
    low, high = buffer.values
    size = _origin(buffer) + buffer.high + 1 + _GUARD * buffer.written
    numbers = torch.from_numpy(random.integers(max(low, 0) if buffer.dtype[0] == "u" else low, high + 1, size))
    return numbers.to(getattr(torch, _TORCH_NAMES.get(buffer.dtype, buffer.dtype)))


def run(case, target, device="cpu"):
    """Every buffer after the launch. Besides a target's name, `target` may be "cuda" or "triton", on the first GPU."""
    native = target in ("cuda", "triton")
    device, random = "cuda" if native else device, np.random.default_rng(case.seed)
    buffers = {name: _filled(value, random).to(device) for name, value in case.arguments if isinstance(value, Buffer)}
    arguments = [buffers[name][value.skew :] if name in buffers else value for name, value in case.arguments]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.py")
        path.write_text(case.source("triton" if target == "triton" else "tilewright"))
        spec = importlib.util.spec_from_file_location("case", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        if target == "triton":  # its descriptors live in memory that the caller supplies
            module.tw.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        with contextlib.nullcontext() if native else tw.target(target):
            module.kernel[case.grid](*arguments, **case.options)
    return {name: x.cpu().double() if x.is_floating_point() else x.cpu().long() for name, x in buffers.items()}


def _difference(case, got, expected):
    for name, buffer in case.arguments:
        if name in got and (wrong := (got[name] != expected[name]).nonzero().ravel()).numel():
            first = wrong[:6]
            return (
                f"{wrong.numel()} of {got[name].numel()} elements of {name}: at {(first - _origin(buffer)).tolist()} "
                f"are {got[name][first].tolist()}, not {expected[name][first].tolist()}"
            )
    return None


def judge(case, target, expected, device="cpu"):
    """A kernel that does not fit gets a second try without its pipelines."""
    try:
        difference = _difference(case, run(case, target, device), expected)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}"
        if type(error).__name__ == "OutOfResources":
            body = re.sub(r", num_stages=\d", "", case.body)
            shallow = replace(case, body=body, options={**case.options, "num_stages": 1})
            return Verdict("too big", summary) if shallow == case else judge(shallow, target, expected, device)
        if target == "triton":
            return Verdict("refused", summary)
        return Verdict("error", summary + "\n" + "".join(traceback.format_tb(error.__traceback__)[-4:]))
    return Verdict("differs", difference) if difference else Verdict("agrees")
