"""Runs a case on the interpreter and on other targets, and compares all the memory that it was given."""

import contextlib
import hashlib
import linecache
import re
import traceback
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch

import tilewright as tw
from tilewright.backends.cpu.memory import non_temporal_stores
from tilewright.backends.nvidia.grid.shapes import LEAST_SHARE
from tilewright.compiler.evaluate import checker

from ..backends.amd.counters import check_waits
from .data import filled

FAILURES = ("differs", "error", "crash")


@dataclass(frozen=True)
class Verdict:
    kind: str  # "agrees", "too big" (for the target's memory), "refused" (by Triton), "differs", "error" or "crash"
    detail: str = ""

    @property
    def failed(self):
        return self.kind in FAILURES


def _memory(case):
    random = np.random.default_rng(case.seed)
    return {b.name: filled(random, b.size, b.dtype, b.data, b.values) for b in case.buffers if not b.same_as}


def _widened(x):
    """In a type that NumPy has."""
    return (x.cpu().float() if x.is_floating_point() and x.itemsize < 4 else x.cpu()).numpy()


@lru_cache(maxsize=1)  # a case runs on the interpreter, and then on its targets
def _module(source):
    name, module = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>", ModuleType("case")
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), vars(module))
    return module


def _without_binary(launch, proceed):
    with contextlib.ExitStack() as stack:
        if launch.compiled.is_simulated_on(launch.device):  # a simulator runs lane IR, and never reads the binary
            stack.enter_context(patch.object(launch.compiled, "complete", lambda: None))
        proceed()


def _shortcuts(case, memory):
    """What a simulated launch can do without."""
    yield tw.runtime.hooks.intercept(_without_binary)
    yield patch.object(checker, "dry_run", lambda *_: None)  # the interpreter makes the same checks
    if sum(memory[b.name].nbytes for b in case.buffers if not b.written) < 2 * LEAST_SHARE:
        # A launch builds the binary only to ask it whether to split a sum, and none here is long enough.
        yield patch("tilewright.runtime.jit.split_rule", lambda *_: None)


def run(case, target, device="cpu", binary=True):
    """Every buffer after the launch. Besides a target's name, `target` may be "cuda" or "triton", on the first GPU, or
    such as "ptx:sm_100" or "asm:gfx950", for that target's PTX or assembly in the executor."""
    if case.has_assembly and target.startswith("sm_") and device == "cpu":  # the simulator cannot read it
        target = f"ptx:{target}"
    if not target.startswith(("ptx:", "asm:")):
        return _run(case, target, device, binary)
    from ..executor.plugin import executing

    with executing() as launched:
        memory = _run(case, target.partition(":")[2], "cpu", binary=True)
    assert launched or case.refusal, "nothing was executed"
    return memory


def _launch(case, module, arguments):
    """The compiled kernel, or None if it was rightly refused."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "kernel is (not tuned|tuned in place)")
            launch = partial(module.launch, case.grid) if case.has_launcher else module.kernel[case.grid]
            compiled = launch(*arguments, **case.options)
    except module.tw.CompilationError as error:
        if case.refusal and case.refusal in str(error):
            return None
        raise
    assert not case.refusal, f"it ran, but should have raised an error about a {case.refusal}"
    return compiled


def _run(case, target, device, binary):
    native = target in ("cuda", "triton")
    device = "cuda" if native else device
    memory = {name: tensor.to(device) for name, tensor in _memory(case).items()}
    tensors = {buffer.name: memory[buffer.same_as or buffer.name][buffer.skew :] for buffer in case.buffers}
    module = _module(case.source("triton" if target == "triton" else "tilewright"))
    module.PLAIN = module.tl.constexpr(case.is_plain_on(target))
    with contextlib.ExitStack() as stack:
        if target == "triton":  # its descriptors live in memory that the caller supplies
            module.tw.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        if not native:
            stack.enter_context(tw.target(target))
        for shortcut in () if native or binary else _shortcuts(case, memory):
            stack.enter_context(shortcut)
        if target == "cpu" and case.seed % 3 == 0:  # no random kernel's output is as large as the cache
            stack.enter_context(patch.object(non_temporal_stores, "_TOO_LARGE_TO_CACHE", 1))
        compiled = _launch(case, module, [tensors.get(name, value) for name, value in case.arguments])
        if compiled and binary and target.startswith("gfx9"):
            check_waits(compiled.asm["amdgcn"])
    return {name: _widened(tensor) for name, tensor in memory.items()}


def _answers(case, buffer, expected):
    """What a buffer may hold: values and bounds, of which each element must fit one."""
    if buffer.name not in case.references:
        yield expected[buffer.name], None
        return
    inputs = {b.name: expected[b.name][b.origin :].astype(float) for b in case.buffers if not b.same_as}
    may_fuse = "fma-contraction" not in case.options.get("disable", ())
    for values, errors in case.references[buffer.name](inputs, may_fuse):
        wanted, bounds = expected[buffer.name].astype(float), np.zeros(buffer.size)
        result = slice(buffer.origin, buffer.origin + values.size)
        wanted[result], bounds[result] = values.ravel(), errors.ravel()
        yield wanted, bounds


def _fits(buffer, found, wanted, bounds):
    is_equal = (found == wanted) & (not buffer.has_signed_zeros or np.signbit(found) == np.signbit(wanted))
    is_same = is_equal | np.isnan(found) & np.isnan(wanted)
    return is_same if bounds is None else is_same | np.isfinite(wanted) & (abs(found - wanted) <= bounds)


def _difference(case, got, expected):
    for buffer in case.buffers:
        if buffer.same_as:
            continue
        found, answers = got[buffer.name], list(_answers(case, buffer, expected))
        if (wrong := np.flatnonzero(~np.any([_fits(buffer, found, *answer) for answer in answers], axis=0))).size:
            first = wrong[:6]
            allowed = " or ".join(
                f"{wanted[first].tolist()}" + ("" if bounds is None else f" within {bounds[first].tolist()}")
                for wanted, bounds in answers
            )
            return (
                f"{wrong.size} of {found.size} elements of {buffer.name}: at {(first - buffer.origin).tolist()} "
                f"are {found[first].tolist()}, not {allowed}"
            )
    return None


def judge(case, target, expected, device="cpu", binary=True):
    """Exact results must be those of `expected`, the interpreter's, and the others near their references. A kernel that
    does not fit gets a second try without its pipelines."""
    try:
        got = run(case, target, device, binary)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}"
        if type(error).__name__ == "OutOfResources":
            body = re.sub(r", num_stages=\d", "", case.body)
            shallow = replace(case, body=body, options={**case.options, "num_stages": 1})
            return Verdict("too big", summary) if shallow == case else judge(shallow, target, expected, device, binary)
        if target == "triton":
            return Verdict("refused", summary)
        return Verdict("error", summary + "\n" + "".join(traceback.format_tb(error.__traceback__)[-4:]))
    with np.errstate(all="ignore"):
        difference = _difference(case, got, expected)
    return Verdict("differs", difference) if difference else Verdict("agrees")
