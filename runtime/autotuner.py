"""`@autotune`: launches a kernel with the configuration that is fastest for its arguments."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compiler.ir import CompilationError, OutOfResources
from .arrays import is_read_only
from .autotuning.heuristics import Heuristics, heuristics
from .autotuning.stored_results import note_compiled
from .autotuning.tuning import Search
from .autotuning.tuning_key import check_key, make_tuning_key, misspelt_as
from .autotuning.workers import compile_in_parallel
from .config import Config, refuse_keywords
from .errors import AutotunerError, CompileTimeAssertionFailure, NotCompiled, advice
from .launch.arguments import is_being_traced
from .launch.compiled import CompiledKernel
from .launch.foreign import as_tensors, in_stream_order
from .launch.kernels import KERNELS
from .launch.launchable import KernelInterface, KernelWrapper
from .launch.options import MAX_WARPS, is_option, parse_options
from .wrappers import TensorDescriptor, map_tensors, named_tensors, tensors_in

__all__ = ["Autotuner", "Config", "Heuristics", "autotune", "heuristics"]

_PRUNING = ("early_config_prune", "perf_model", "top_k")


def _names(given: Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


class _Positional(dict[str, Any]):
    """As in Triton it lists only the positional arguments, but a look-up by name finds the others too."""

    def __init__(self, positional: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        super().__init__(positional)
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self._others.get(name, default))


class Autotuner(KernelWrapper):
    """What `@autotune` makes of a kernel. After a launch, `best_config` is the configuration that it chose."""

    _is_autotuner = True

    def __init__(
        self,
        fn: KernelInterface,
        arg_names: Sequence[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: Any = None,
        rep: Any = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = True,
    ) -> None:
        super().__init__(fn, arg_names)
        self.configs = list(configs or [Config({})])
        self.keys = _names(key)
        self.reset_to_zero, self.restore_value = _names(reset_to_zero), _names(restore_value)
        self.pre_hook, self.post_hook, self.do_bench, self.cache_results = pre_hook, post_hook, do_bench, cache_results
        self.user_defined_pre_hook, self.user_defined_post_hook = pre_hook is not None, post_hook is not None
        pruning = prune_configs_by or {}
        for name in pruning:
            if meant := misspelt_as(name, [rule for rule in _PRUNING if rule not in pruning]):
                raise ValueError(f"prune_configs_by has no rule `{name}`; did you mean `{meant}`?")
        self.early_config_prune, self.perf_model = pruning.get("early_config_prune"), pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k")
        for config in self.configs:
            if not isinstance(config, Config):
                raise TypeError(f"the configs of {self.__name__} must be tw.Config objects, not {config!r}")
        self.cache: dict[Any, Config] = {}
        self.nargs: dict[str, Any] | None = None
        self._key: Callable[..., Any] = self._first_key
        self._searching = threading.RLock()
        if self._wraps_gluon:
            settings = reset_to_zero, restore_value, pre_hook, post_hook, prune_configs_by
            self._hand_over(
                sys.modules["triton"].runtime.Autotuner(fn, arg_names, configs, key, *settings, do_bench=do_bench)
            )

    def _hand_over(self, real: Any) -> None:
        """Only the real Triton can compile the kernel, so its autotuner does the work."""

        def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            compiled = real[grid](*args, **kwargs)
            self.best_config = real.best_config
            return compiled

        vars(self).update(_launch=launch, warmup=real.warmup, cache=real.cache)

    @property
    def _is_watched(self) -> bool:
        return self.user_defined_pre_hook or self.user_defined_post_hook or self.do_bench is not None

    def _first_key(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._searching:
            if self._key == self._first_key:
                params = self.jit_function.params
                first = as_tensors(self._named(args, kwargs), params)
                self._check_names(first)
                self._key = make_tuning_key(self.__name__, params, self.keys, first)
        return self._key(*args, **kwargs)

    def _check_names(self, first: Mapping[str, Any]) -> None:
        """At the first launch and not before, so that one kernel's mistake does not stop a library's import."""
        check_key(self.__name__, self.keys, self.arg_names, first)
        for setting in ("reset_to_zero", "restore_value"):
            for name in getattr(self, setting):
                # With one configuration these are never used.
                if name not in self.arg_names and (len(self.configs) > 1 or misspelt_as(name, self.arg_names)):
                    raise ValueError(
                        f"{setting} names `{name}`, which {self.__name__} does not take; {advice(name, self.arg_names)}"
                    )

    def _checked(self, config: Config) -> Config:
        """Before a hook or a heuristic trips over the name that it expected."""
        given = {name: value for name, value in config.kwargs.items() if value is not None}
        if unknown := {name: given[name] for name in given if name not in self.arg_names and not is_option(name)}:
            parse_options(self.__name__, unknown, self.arg_names)
        return config

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = self._key(*args, **kwargs)
        config = self.cache.get(key)
        if config is None:
            if is_being_traced(self._named(args, kwargs)):
                return self._in_graph(grid)(*args, **kwargs)
            with in_stream_order(tensors_in((*args, *kwargs.values()))):
                config = self._tune(key, grid, args, kwargs)
        self.best_config = config
        if config.pre_hook:
            config.pre_hook(self._named(args, kwargs) | config.all_kwargs())
        return self.fn[grid](*args, **(self._with(config, kwargs) if kwargs else config._launch_kwargs()))

    def _with(self, config: Config, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        chosen = config._launch_kwargs()
        merged = {**kwargs, **chosen}
        if len(merged) < len(kwargs) + len(chosen):
            both = ", ".join(name for name in chosen if name in kwargs)
            raise ValueError(f"the configs of {self.__name__} set {both}, so a launch must not pass it as well")
        return merged

    def _tune(self, key: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config:
        if len(self.configs) == 1:
            return self.cache.setdefault(key, self._checked(self.configs[0]))
        with self._searching:
            if key in self.cache:
                return self.cache[key]
            start = time.perf_counter()
            search = Search(self, key, grid, args, kwargs, self._pruned(args, kwargs))
            best, is_final = search.choose()
            self.bench_time, self.configs_timings = time.perf_counter() - start, search.timings
            if is_final:
                self._before_trial(search.arguments | best.all_kwargs(), reset_only=True)
                self.cache[key] = best
            return best

    def _before_trial(self, arguments: dict[str, Any], **mode: bool) -> None:
        if self.pre_hook:
            self.pre_hook(arguments, **mode)
        else:
            for name, tensor in named_tensors({name: arguments[name] for name in self.reset_to_zero}):
                if is_read_only(tensor):
                    raise ValueError(f"argument `{name}`: this array is read-only, but reset_to_zero names it")
                tensor.data.zero_()

    def _pruned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        with self._searching:
            self.nargs = dict(zip(self.arg_names, args))
            try:
                configs = [self._checked(config) for config in dict.fromkeys(self.prune_configs(dict(kwargs)))]
            finally:
                self.nargs = None
        # No target has more subgroups than this, so such a configuration is ruled out like any other that does not fit.
        return [config for config in configs if (config.num_warps or 0) <= MAX_WARPS] or configs

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        """The configurations to try, for a launch with these keywords and with the positional arguments in `nargs`."""
        configs, positional = self.configs, self.nargs or {}
        if self.early_config_prune:
            named = _Positional(positional, self._named((), kwargs))
            configs = list(self.early_config_prune(list(configs), named, **kwargs) or ())
            if not configs:
                raise AutotunerError(f"early_config_prune left {self.__name__} no configuration: it must keep one")
        if model := self.perf_model:
            keep = 1.0 if self.configs_top_k is None else self.configs_top_k
            if isinstance(keep, float) and keep <= 1:
                keep = int(len(self.configs) * keep)
            if not isinstance(keep, int):
                raise TypeError(f"top_k must be a count, or a fraction of at most 1.0, not {keep!r}")
            if len(configs) > keep:
                given = positional | kwargs
                configs = sorted(configs, key=lambda config: model(**given | config.all_kwargs()))[: max(1, keep)]
        return list(configs)

    @staticmethod
    def _rules_out(error: Exception) -> bool:
        """Whether this says that one configuration does not suit, rather than that the kernel is wrong."""
        return isinstance(error, OutOfResources | CompileTimeAssertionFailure)

    def _prepare_with(
        self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None
    ) -> CompiledKernel:
        named = self._named(args, kwargs)
        if config.pre_hook and any(isinstance(value, TensorDescriptor) for value in named.values()):
            # The hook may set a descriptor's block shape. It may also write to tensors, so it gets ones with no data.
            seen = {name: map_tensors(lambda x: torch.empty_like(x, device="meta"), v) for name, v in named.items()}
            config.pre_hook(seen | config.all_kwargs())
            for name, value in named.items():
                if isinstance(value, TensorDescriptor):
                    value.block_shape = seen[name].block_shape
        return self.fn._prepare(args, self._with(config, kwargs), target)

    def _fitting(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None) -> Iterator[CompiledKernel]:
        """Each configuration that can run, compiled."""
        failures, configs = [], self._pruned(args, kwargs)
        for config in configs:
            try:
                compiled = self._prepare_with(config, args, kwargs, target)
                compiled.build.complete()
            except (OutOfResources, CompilationError, NotCompiled) as error:  # a bundle has only some
                failures.append(error)
                if not (self._rules_out(error) or isinstance(error, NotCompiled)) or len(failures) == len(configs):
                    raise
            else:
                note_compiled(self, self._named(args, kwargs), config, compiled)
                yield compiled

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None) -> CompiledKernel:
        tuned = None if target else self.cache.get(self._key(*args, **kwargs))
        return self._prepare_with(tuned, args, kwargs) if tuned else next(self._fitting(args, kwargs, target))

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> list[CompiledKernel]:
        """Compile every configuration that fits."""
        builds = []
        for config in self._pruned(args, kwargs):
            with contextlib.suppress(OutOfResources, CompilationError):  # `_fitting` meets these again, and decides
                builds.append(self._prepare_with(config, args, kwargs).build)
        compile_in_parallel(builds, lambda done, total: None)
        return list(self._fitting(args, kwargs, None))

    def _candidates(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        return [found for config in self.configs for found in self.fn._candidates(self._with(config, arguments))]


def _forget_searches() -> None:
    """The threads that were searching do not exist in the child of a fork, and would never release their locks."""
    for kernel in list(KERNELS.values()):
        if isinstance(kernel, Autotuner):
            kernel._searching = threading.RLock()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_forget_searches)


def autotune(
    configs: Sequence[Config] | None = None,
    key: Sequence[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: Any = None,
    rep: Any = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = True,
    **unknown: Any,
) -> Callable[[KernelInterface], Autotuner]:
    """Time `configs` whenever the arguments named in `key`, or any dtype, are new, and launch with the fastest.

    The trials never change the caller's tensors, and results are kept on disk unless `cache_results=False`.
    `warmup`, `rep` and `use_cuda_graph`, which Triton has deprecated, are accepted and have no effect.
    """
    refuse_keywords(autotune, unknown)
    if key is None:  # it has a default only so that `keys=` gets as far as a suggestion
        raise TypeError("autotune needs a `key`: the names of the arguments that the choice depends on, or []")
    settings = reset_to_zero, restore_value, pre_hook, post_hook, prune_configs_by, warmup, rep, use_cuda_graph
    return lambda fn: Autotuner(
        fn, getattr(fn, "arg_names", ()), configs or (), key, *settings, do_bench, cache_results
    )
