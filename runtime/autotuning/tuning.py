"""One search for the fastest of an autotuner's configurations."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...compiler.ir import CompilationError, OutOfResources
from .. import hooks, targets
from ..bundles.recording import DEFERRED, RECORDINGS
from ..config import Config
from ..errors import warn
from ..launch.compiled import CompiledKernel
from ..launch.launchable import KernelWrapper
from ..wrappers import named_tensors, tensors_in
from .heuristics import Heuristics
from .progress import Progress
from .scratch_copies import ScratchCopies, is_out_of_memory, steering_arguments, written_arguments
from .stored_results import StoredResults
from .timing import Stopwatch, is_capturing
from .workers import compile_in_parallel

if TYPE_CHECKING:
    from ..autotuner import Autotuner

MILLISECONDS_PER_CANDIDATE = 25
MOST_TRIALS = 50
_STORES_ELSEWHERE = "it stores through a pointer that is not one of the launch's tensors"


def is_verbose() -> bool:
    return "1" in (os.environ.get("TILEWRIGHT_PRINT_AUTOTUNING"), os.environ.get("TRITON_PRINT_AUTOTUNING"))


class Search:
    def __init__(
        self,
        tuner: Autotuner,
        key: Any,
        grid: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        configs: list[Config],
    ) -> None:
        self.tuner, self.key, self.grid, self.args, self.kwargs, self.configs = tuner, key, grid, args, kwargs, configs
        self.arguments = tuner._named(args, kwargs)
        self.device = targets.common_device(named_tensors(self.arguments))
        self.backend, self.target = targets.target_for(self.device)
        self.is_simulated = targets.is_simulated(self.backend, self.target, self.device)
        self.progress = Progress(tuner.__name__, is_verbose())
        self.timings: dict[Config, float] = {}  # milliseconds
        self.failures: list[Exception] = []

    def _attempt(self, config: Config, action: Callable[[Config], Any]) -> Any:
        """What `action` returns, or None if the configuration is ruled out."""
        try:
            return action(config)
        except (OutOfResources, CompilationError) as error:
            if not self.tuner._rules_out(error):
                raise
            self.failures.append(error.with_traceback(None))  # its frames would keep the trials' copies alive
            self.timings[config] = math.inf
            return None

    def _trace(self, config: Config) -> CompiledKernel:
        return self.tuner._prepare_with(config, self.args, self.kwargs)

    def choose(self) -> tuple[Config, bool]:
        """The best configuration, and whether that is final. It is not while a graph is being captured, or inside
        `compile_only`."""
        stored = StoredResults(self)
        if best := stored.from_bundle():
            return best, not DEFERRED
        best, is_final = self._search(stored)
        stored.to_bundle(best)
        return best, is_final and not DEFERRED

    def _search(self, stored: StoredResults) -> tuple[Config, bool]:
        if timings := stored.from_cache():
            self.timings = timings
            return min(self.configs, key=timings.__getitem__), True
        if len(self.configs) > 1:
            stored.check_that_tuning_is_allowed()
        if DEFERRED or is_capturing(self.device):
            return self._first_that_fits(), False
        # A simulator's time says nothing about a GPU's. Trials still run if the user has asked to see them.
        if len(self.configs) == 1 or (self.is_simulated and (RECORDINGS or not self.tuner._is_watched)):
            return self._first_that_fits(), True
        candidates = {config: found for config in self.configs if (found := self._attempt(config, self._trace))}
        scratch_copies = self._scratch_copies(list(candidates.values()))
        if scratch_copies is None:
            return self._first_that_fits(), True
        builds = [candidate.build for candidate in candidates.values()]
        compile_in_parallel(builds, lambda done, total: self.progress.step("compiled", done, total))
        try:
            with scratch_copies, hooks.hidden():
                for done, config in enumerate(candidates, 1):
                    self._attempt(config, lambda config: self._time(config, candidates[config], scratch_copies))
                    self.progress.step("timed", done, len(candidates))
        except torch.OutOfMemoryError:
            self._warn_untuned("there is no memory to time it")
            self.failures.clear()
            return self._first_that_fits(), True
        if len(self.failures) >= len(self.configs):
            raise self._nothing_fits()
        best = min(candidates, key=self.timings.__getitem__)
        stored.to_cache()
        self.progress.finish(best)
        return best, True

    def _first_that_fits(self) -> Config:
        """One that fits only with slower code comes after all that fit as they are."""
        squeezed = []
        for config in self.configs:
            if artifact := self._attempt(config, lambda config: self._trace(config).build.complete()):
                if not any(remark.topic == "fit" for remark in artifact.remarks):
                    return config
                squeezed.append(config)
        if not squeezed:
            raise self._nothing_fits()
        return squeezed[0]

    def _nothing_fits(self) -> Exception:
        self.failures[0].add_note(f"None of the {len(self.configs)} configurations of {self.tuner.__name__} can run.")
        return self.failures[0]

    def _scratch_copies(self, candidates: list[CompiledKernel]) -> ScratchCopies | None:
        tuner, written = self.tuner, written_arguments(candidates)
        named = {*tuner.restore_value, *tuner.reset_to_zero}
        passed = self._passed_tensors()
        in_place = written is None or not written <= passed
        if in_place and not (tuner.restore_value or tuner.post_hook):
            self._warn_untuned(f"{_STORES_ELSEWHERE}; pass what it changes, and list that in restore_value")
            return None
        protected = self.arguments.keys() if written is None or in_place else written | named
        try:
            scratch_copies = ScratchCopies(self.arguments, protected, in_place)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._warn_untuned("there is no memory for a copy of the tensors that it writes")
            return None
        if in_place:
            warn(
                f"{tuner.__name__} is tuned in place, because {_STORES_ELSEWHERE}. The tensors that were passed are "
                "put back afterwards, but every trial changes again any other memory that it writes"
            )
        return scratch_copies

    def _passed_tensors(self) -> set[str]:
        """The parameters that a trial can give a copy: not those set by a default, a config or a heuristic."""
        given = dict(zip(self.tuner.arg_names, self.args)) | dict(self.kwargs)
        names, layer = {name for name, value in given.items() if tensors_in(value)}, self.tuner.fn
        while isinstance(layer, KernelWrapper):
            if isinstance(layer, Heuristics):
                names.difference_update(layer.values)
            layer = layer.fn
        return names

    def _warn_untuned(self, reason: str) -> None:
        warn(f"{self.tuner.__name__} is not tuned, and takes its first configuration: {reason}")

    def _needs_fresh_data(self, candidate: CompiledKernel, scratch_copies: ScratchCopies) -> bool:
        """Whether a run on the last run's results could go out of bounds or hang, or a hook would see them pile up."""
        if self.tuner.post_hook or (steering := steering_arguments(candidate.function)) is None:
            return True
        return any(scratch_copies.protects(self.arguments.get(name)) for name in steering)

    def _time(self, config: Config, candidate: CompiledKernel, scratch_copies: ScratchCopies) -> None:
        candidate.build.complete()
        tuner, args = self.tuner, [scratch_copies.stand_in(value) for value in self.args]
        kwargs = {name: scratch_copies.stand_in(value) for name, value in self.kwargs.items()}
        seen_by_hooks = tuner._named(args, kwargs) | config.all_kwargs()
        kwargs = tuner._with(config, kwargs)

        def prepare(with_fresh_data: bool = True) -> None:
            if with_fresh_data:
                scratch_copies.reset()
            if config.pre_hook:
                config.pre_hook(seen_by_hooks)
            if with_fresh_data or tuner.pre_hook:
                tuner._before_trial(seen_by_hooks)

        def launch() -> None:
            failure = None
            try:
                tuner.fn[self.grid](*args, **kwargs)
            except Exception as error:
                failure = error
                raise
            finally:
                if tuner.post_hook:
                    tuner.post_hook(seen_by_hooks, exception=failure)

        if tuner.do_bench:
            # The user's timer counts all that the call does, so the data is put back ahead of it where that is safe.
            needs_fresh_data = self._needs_fresh_data(candidate, scratch_copies)

            def trial() -> None:
                prepare(needs_fresh_data)
                launch()

            scratch_copies.reset()
            if not tuner.pre_hook:
                tuner._before_trial(seen_by_hooks)
            result = tuner.do_bench(trial, quantiles=(0.5, 0.2, 0.8))
            self.timings[config] = float(result[0] if isinstance(result, Sequence) else result)
            return
        stopwatch = Stopwatch(launch, self.device, prepare)
        times = stopwatch.times(1)  # this one loads the binary
        if not self.is_simulated:
            times = stopwatch.times_for(MILLISECONDS_PER_CANDIDATE, most=MOST_TRIALS)
        # Other work on the host only ever adds time.
        self.timings[config] = min(times) if self.device == targets.HOST else statistics.median(times)
