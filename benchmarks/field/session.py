"""Makes `import triton` give one compiler for the rest of the process, with a short search in every autotuner."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .libraries.common import HAS_GPU
from .timing import quick_bench

TRITON, TILEWRIGHT = "triton", "tilewright"
GOLDEN_RATIO = 0.618  # its multiples spread a sample over a list without falling into step with the list's period


def _label(config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return " ".join(f"{name}={value}" for name, value in sorted(settings.items()))


def _function(kernel: Any) -> Callable[..., Any]:
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    return kernel


def _full_name(kernel: Any) -> str:
    return f"{_function(kernel).__module__}.{_function(kernel).__name__}"


class Session:
    """Each tuner tries at most `configs` configurations, or takes the ones in `fixed`, an earlier `choices()`."""

    def __init__(self, compiler: str, configs: int = 1, fixed: Mapping[str, Sequence[str]] | None = None) -> None:
        self.compiler, self.configs = compiler, configs
        self.fixed = {name: list(labels) for name, labels in (fixed or {}).items()}
        self.kernels: dict[str, Any] = {}  # by module and name
        self.tuners: list[Any] = []
        if compiler == TILEWRIGHT:
            import tilewright
            from tilewright.runtime.autotuning import progress

            tilewright.alias_triton()
            progress.QUIET_SECONDS = math.inf  # or dozens of searches would write across the table
        self._list_kernels()
        self._shorten_searches()

    def _list_kernels(self) -> None:
        from triton.runtime.jit import JITFunction

        construct = JITFunction.__init__

        def construct_and_list(kernel: Any, *args: Any, **kwargs: Any) -> None:
            construct(kernel, *args, **kwargs)
            self.kernels[_full_name(kernel)] = kernel

        JITFunction.__init__ = construct_and_list

    def _shorten_searches(self) -> None:
        from triton.runtime.autotuner import Autotuner

        construct = Autotuner.__init__

        def construct_short(tuner: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(construct).bind(tuner, *args, **kwargs).arguments
            pruning = dict(given.get("prune_configs_by") or {})
            pruning["early_config_prune"] = self._few(_full_name(given["fn"]), pruning.get("early_config_prune"))
            given.update(prune_configs_by=pruning, cache_results=False, do_bench=quick_bench if HAS_GPU else None)
            construct(**given)
            self.tuners.append(tuner)

        Autotuner.__init__ = construct_short

    def _few(self, name: str, library_prune: Callable[..., Any] | None) -> Callable[..., list[Any]]:
        def prune(configs: Sequence[Any], *args: Any, **kwargs: Any) -> list[Any]:
            kept = list(library_prune(configs, *args, **kwargs) if library_prune else configs)
            wanted = self.fixed[name].pop(0) if self.fixed.get(name) else None
            if chosen := [config for config in kept if _label(config) == wanted]:
                return chosen[:1]
            count = min(len(kept), self.configs)
            return [kept[int((i + GOLDEN_RATIO * i % 1) * len(kept) / count)] for i in range(count)]

        return prune

    def kernel_names(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.kernels}

    def choices(self) -> dict[str, list[str]]:
        """What each tuner has chosen, in the order in which it was asked."""
        return {_full_name(tuner): [*map(_label, tuner.cache.values())] for tuner in self.tuners if tuner.cache}


@contextmanager
def triton_launches() -> Iterator[list[Any]]:
    """Collects the compiled kernel of each launch that Triton makes inside."""
    from triton.runtime.jit import JITFunction

    run, launched = JITFunction.run, []

    def run_and_note(*args: Any, **kwargs: Any) -> Any:
        launched.append(run(*args, **kwargs))
        return launched[-1]

    JITFunction.run = run_and_note
    try:
        yield launched
    finally:
        JITFunction.run = run
