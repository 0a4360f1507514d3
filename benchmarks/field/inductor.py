"""Times the kernels that torch.compile generates, under Triton and under Tilewright.

A model is compiled by Inductor and Triton as usual. Every generated kernel is then replayed on copies of its arguments:
by Inductor's own launcher, and by Tilewright from the same source, with the configuration that was chosen for Triton.
"""

from __future__ import annotations

import importlib.util
import os
import re
import statistics
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import tilewright as tw

from .inductor_models import MODELS
from .libraries.common import Call
from .measuring import add_triton_kernel, recording
from .results import Measurement, Row
from .timing import REPEATS, cpu_seconds, spans

DECORATORS = "pointwise reduction persistent_reduction cooperative_reduction split_scan template foreach".split()


@dataclass
class Generated:
    """What Inductor did with one kernel."""

    path: str
    compile_seconds: list[tuple[Any, float]] = field(default_factory=list)  # Triton's, for each configuration
    arguments: list[Any] | None = None  # of its first launch


def _copied(args: Sequence[Any]) -> list[Any]:
    """Copies whole storages, so that arguments which overlap still do."""
    storages = {}

    def copy(x: torch.Tensor) -> torch.Tensor:
        storage = x.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        return x.new_empty(0).set_(storages[storage.data_ptr()], x.storage_offset(), x.shape, x.stride())

    return [copy(x.detach()) if torch.is_tensor(x) else x for x in args]


def _capture(step: Call) -> dict[Any, Generated]:
    """The kernels that a step launches, by Inductor's tuner for each."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run, precompile = CachingAutotuner.run, CachingAutotuner._precompile_config
    found: dict[Any, Generated] = {}

    def generated(tuner: Any) -> Generated:
        if tuner not in found:
            found[tuner] = Generated(tuner.filename or tuner.fn.fn.__code__.co_filename)  # a template has no filename
        return found[tuner]

    def timed_precompile(tuner: Any, config: Any) -> Any:
        times, start = generated(tuner).compile_seconds, cpu_seconds()
        result = precompile(tuner, config)
        times.append((config, cpu_seconds() - start))
        return result

    def noted_run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if generated(tuner).arguments is None:
            generated(tuner).arguments = _copied(args)
        return run(tuner, *args, **kwargs)

    CachingAutotuner._precompile_config = timed_precompile
    step()
    CachingAutotuner.run = noted_run
    step()
    CachingAutotuner.run = run
    return {tuner: kernel for tuner, kernel in found.items() if kernel.arguments is not None}


def _import_file(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load_helpers() -> None:
    """Inductor's helpers once more, as `replay.triton_helpers`: outside `torch`, the alias gives them Tilewright."""
    tw.alias_triton()
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.language.standard import _log2

    package, compat, heuristics = (ModuleType(f"replay{name}") for name in ("", ".triton_compat", ".triton_heuristics"))
    vars(compat).update(triton=triton, tl=tl, libdevice=libdevice, math=tl.math, JITFunction=triton.JITFunction)
    vars(compat).update(_log2=_log2, builtins_use_semantic_kwarg=False)
    vars(heuristics).update(dict.fromkeys(DECORATORS, lambda *args, **kwargs: lambda kernel: kernel))
    package.__path__ = []
    sys.modules.update({module.__name__: module for module in (package, compat, heuristics)})
    helpers = _import_file("replay.triton_helpers", Path(torch.__file__).parent / "_inductor/runtime/triton_helpers.py")
    vars(helpers).update(set_driver_to_gpu=lambda: None, set_driver_to_cpu=lambda: None)
    vars(package).update(triton_helpers=helpers)


def load_kernel(name: str, source: str) -> Any:
    """Tilewright's kernel for a generated source, whose file is left in `tempfile`'s folder."""
    _load_helpers()
    with tempfile.NamedTemporaryFile("w", prefix="generated_", suffix=".py", delete=False) as file:
        file.write(re.sub(r"torch\._inductor\.runtime(?= import|\.triton_)", "replay", source))
    return getattr(_import_file(Path(file.name).stem, Path(file.name)), name)


def _settings(tuner: Any, config: Any) -> dict[str, Any]:
    fusion = tuner.triton_meta.get("enable_fp_fusion", True)
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, "enable_fp_fusion": fusion}
    return config.kwargs | options | {"debug": True}


def _difference(theirs: Sequence[Any], ours: Sequence[Any]) -> float:
    def whole(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(0).set_(x.untyped_storage()).double().nan_to_num(1e4, 2e4, -2e4).clamp(-1e30, 1e30)

    pairs = ((whole(a), whole(b)) for a, b in zip(theirs, ours) if torch.is_tensor(a))
    return max(((a - b).norm() / (a.norm() + 1e-30)).item() for a, b in pairs)


def _replay(name: str, tuner: Any, generated: Generated, row: Row) -> None:
    """Fills `row` step by step, so that a failure leaves what was learnt before it."""
    assert row.triton and generated.arguments
    config, source = tuner.launchers[0].config, Path(generated.path).read_text()
    settings = _settings(tuner, config)
    compile_seconds = (seconds for tried, seconds in generated.compile_seconds if _settings(tuner, tried) == settings)
    row.triton.first_call_s = round(next(compile_seconds, 0), 2)
    for result in tuner.compile_results:
        if _settings(tuner, result.config) == settings and hasattr(result.kernel, "asm"):
            add_triton_kernel(row.triton, name, result.kernel)
    theirs, ours = _copied(generated.arguments), _copied(generated.arguments)
    passed, grid = tuner._interpret_args_grid(tuple(ours), config)

    def their_launch(args: Sequence[Any] = ours) -> None:
        tuner.run(*args, stream=torch.cuda.current_stream().cuda_stream)

    def our_launch() -> None:
        kernel[tuple(grid)](*passed, **settings)

    their_launch(theirs)
    start = cpu_seconds()
    kernel = load_kernel(name, source)
    with recording(row.tilewright.launches):
        our_launch()
    row.tilewright.first_call_s = round(cpu_seconds() - start, 2)
    row.tilewright.launches[0]["source"] = source
    row.difference = _difference(theirs, ours)
    times = spans([their_launch, our_launch], [name])[name]
    assert len(times) == 2 * REPEATS, f"the profiler saw {len(times)} launches of {name}"
    for first, measurement in enumerate((row.triton, row.tilewright)):
        measurement.micros = {name: round(statistics.median(times[first::2]), 2)}
        measurement.card = torch.cuda.get_device_name()


def measure(model: str) -> Iterator[tuple[str, Row]]:
    """A row for each kernel."""
    torch.manual_seed(0)
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"  # that launcher does not keep the cubin
    kernels = _capture(MODELS[model]())
    _load_helpers()
    for number, tuner in enumerate(list(kernels)):
        name, row = tuner.inductor_meta["kernel_name"], Row(Measurement(), Measurement())
        try:
            _replay(name, tuner, kernels.pop(tuner), row)
        except Exception:
            row.tilewright.error = traceback.format_exc()[-1500:]
        yield f"{model} {number} {name.removeprefix('triton_').replace('_fused', '')[:40]}", row
