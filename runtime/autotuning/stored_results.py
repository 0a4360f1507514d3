"""Where an autotuner's choices outlive the process: in the cache on disk, and in bundles."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import cache, targets
from ..bundles import loaded, recording
from ..bundles.file_format import Tuning
from ..bundles.identity import Identity, PortableFingerprint, Words
from ..bundles.recording import RECORDINGS
from ..caching.fingerprints import OWN_CODE, digest
from ..caching.source_fingerprint import SourceFingerprint
from ..config import Config
from ..wrappers import leaves

if TYPE_CHECKING:
    from ..autotuner import Autotuner
    from ..launch.compiled import CompiledKernel
    from .tuning import Search


def _machine(device: torch.device) -> str:
    if device == targets.HOST:
        return f"{torch.get_num_threads()} threads"
    return torch.get_device_module(device).get_device_name(device)


def _dtype_name(value: Any) -> str | None:
    dtype = value if isinstance(value, torch.dtype) else getattr(value, "dtype", None)
    return None if dtype is None or getattr(value, "shape", None) == () and not torch.is_tensor(value) else str(dtype)


def _key_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_key_value, value))
    if torch.is_tensor(value) or len(getattr(value, "shape", ())):
        return f"shape {list(value.shape)}"
    return value


class _Choice:
    """One of an autotuner's choices, as a bundle knows it: by the values of its key, the dtypes and the target."""

    def __init__(self, tuner: Autotuner, arguments: Mapping[str, Any], target: str) -> None:
        kernel = tuner.jit_function
        self._fingerprint, words = PortableFingerprint(kernel), []
        for param in kernel.params:
            value = arguments.get(param.name)
            if param.name in tuner.keys:
                words += self._fingerprint.words(param.name, _key_value(value))
            if not param.is_constexpr and (dtypes := list(filter(None, map(_dtype_name, leaves(value))))):
                words.append((f"{param.name}.dtype", ", ".join(dtypes).replace("torch.", "")))
        configs = digest(sorted(map(self.words_for, tuner.configs)))[:16]
        self.identity = Identity(kernel.__name__, target, self._fingerprint.text, tuple(words), (("configs", configs),))

    def words_for(self, config: Config) -> Words:
        settings = config.kwargs | {name: getattr(config, name) for name in ("num_warps", "num_stages", "maxnreg")}
        return tuple(found for name in sorted(settings) for found in self._fingerprint.words(name, settings[name]))

    def among(self, configs: Sequence[Config], tuning: Tuning | None) -> Config | None:
        return next((config for config in configs if tuning and self.words_for(config) == tuning.config), None)


class StoredResults:
    """Of one search."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self._choice: _Choice | None = None
        self._cache_key: str | None = None

    @property
    def choice(self) -> _Choice:
        if self._choice is None:
            self._choice = _Choice(self.search.tuner, self.search.arguments, self.search.target.name)
        return self._choice

    def from_bundle(self) -> Config | None:
        if RECORDINGS:
            return self.choice.among(self.search.configs, RECORDINGS[-1].tunings.get(self.choice.identity))
        if loaded.BUNDLES:
            return self.choice.among(self.search.configs, loaded.tuning_for(self.choice.identity))
        return None

    def from_cache(self) -> dict[Config, float] | None:
        """Each configuration's milliseconds."""
        search, kernel = self.search, self.search.tuner.jit_function
        if not search.tuner.cache_results:
            return None
        constants = [search.arguments.get(param.name) for param in kernel.params if param.is_constexpr]
        candidates = [list(config.all_kwargs().items()) for config in search.configs]
        source = SourceFingerprint([kernel, search.key, constants, candidates]).text
        setting = OWN_CODE, search.target.name, search.backend.toolchain(search.target), _machine(search.device)
        self._cache_key = digest(setting, source)
        content = cache.read(self._cache_key, cache.TUNING)
        return dict(zip(search.configs, json.loads(content))) if content else None

    def to_cache(self) -> None:
        if self._cache_key:
            timings = [self.search.timings[config] for config in self.search.configs]
            cache.write(self._cache_key, cache.TUNING, json.dumps(timings).encode())

    def to_bundle(self, best: Config) -> None:
        if RECORDINGS:
            search = self.search
            timed_on = _machine(search.device) if best in search.timings and not search.is_simulated else None
            tuning = Tuning(self.choice.identity, self.choice.words_for(best), timed_on)
            RECORDINGS[-1].tunings.setdefault(tuning.identity, tuning)

    def check_that_tuning_is_allowed(self) -> None:
        """A simulated target is never timed. With a bundle it is refused all the same, as the card would be."""
        if loaded.is_compiling_forbidden() and (loaded.BUNDLES or not self.search.is_simulated):
            raise loaded.missing_tuning(self.choice.identity)


def note_compiled(tuner: Autotuner, arguments: Mapping[str, Any], config: Config, compiled: CompiledKernel) -> None:
    """For `warmup` and `compile`, which choose nothing: the first configuration that fits stands in for a choice."""
    if RECORDINGS:
        recording.note(compiled.build)
        if len(tuner.configs) > 1:
            choice = _Choice(tuner, arguments, compiled.target.name)
            tuning = Tuning(choice.identity, choice.words_for(config), None)
            RECORDINGS[-1].provisional.setdefault(choice.identity, tuning)
