"""`@jit`, and the general path of a launch. Repeated launches skip most of it: see fast_path.py."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, overload

import torch

from ..backends import registry
from ..backends.interface import Backend
from ..compiler.ir import Options, Target
from ..compiler.ir.target import COMPACT_BYTES
from ..language.semantics.source import SourceFunction, constexpr_function, with_source
from . import driver, hooks, targets
from .arrays import is_read_only
from .build import COMPILING
from .bundles import loaded
from .caching.source_fingerprint import SourceFingerprint
from .caching.specialisation import is_current, specialise
from .errors import advice
from .launch.arguments import KernelParam, Kind, describe, is_being_traced, passed, read, without_device
from .launch.binding import DeviceCache, compute_cache_key  # noqa: F401
from .launch.compiled import CompiledKernel
from .launch.fast_path import Launchers, make_dispatcher
from .launch.foreign import as_tensors, has_arrays, in_stream_order, refuse_writes_to_read_only
from .launch.launchable import KernelInterface
from .launch.listeners import serialize_specialization_data  # noqa: F401
from .launch.options import OPTION_NAMES, checked_grid, parse_options
from .launch.overlap import Extent, alias_groups, pointer_extents
from .launch.splitting import split_if_possible, split_rule
from .launch.traces import named_in_traces
from .wrappers import MockTensor, TensorWrapper, named_tensors, reinterpret, storage_bytes

__all__ = ["JITFunction", "KernelInterface", "MockTensor", "TensorWrapper", "constexpr_function", "jit", "reinterpret"]


class JITFunction(SourceFunction, KernelInterface):
    """A function that kernels can call, and that compiles for its arguments when it is launched."""

    def __init__(
        self,
        fn: Callable[..., Any],
        version: Any = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[..., str] | None = None,
        launch_metadata: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(fn)
        self.arg_names = list(self.signature.parameters)
        self.defaults = {name: p.default for name, p in self.signature.parameters.items() if p.default is not p.empty}
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.debug, self.launch_metadata, self._repr = debug, launch_metadata, repr
        self._params: list[KernelParam] | None = None
        self._compiled: dict[Any, CompiledKernel] = {}
        self._cache_keys: dict[Any, str] = {}
        self.pre_run_hooks: list[Callable[..., Any]] = []
        self._launchers = Launchers()
        self._launch = self._first_launch
        self._has_repeated = False  # whether a launch has found its binary loaded
        self.jit_function = self
        self._enlist()

    @property
    def params(self) -> list[KernelParam]:
        """How the argument of each parameter is read."""
        if self._params is None:  # not a cached_property, whose lock a fork could leave held
            exempt = self.do_not_specialize, self.do_not_specialize_on_alignment
            self._params = [KernelParam.of(n, p, *exempt) for n, p in enumerate(self.signature.parameters.values())]
        return self._params

    @property
    def constexprs(self) -> list[int]:
        """The positions of the `tl.constexpr` parameters."""
        return [param.num for param in self.params if param.is_constexpr]

    @property
    def cache_key(self) -> str:
        """A hash of the source, with that of the functions and the values of the constants that it names."""
        return SourceFingerprint([self]).text

    @property
    def device_caches(self) -> dict[int, DeviceCache]:
        """The specialisations so far, where code written for Triton looks for them."""
        cache = DeviceCache(self._compiled, self._cache_keys, driver.active.get_current_target(), None, self._binder)
        return dict.fromkeys(range(max(1, torch.accelerator.device_count())), cache)

    def _binder(self, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        arguments, options = self.bind(args, kwargs)
        return arguments, [without_device(kind) for kind in self._read(arguments)[1]], options

    def repr(self, specialization: Any) -> str:
        return self._repr(specialization) if self._repr else self.__name__

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        """`hook(*args, **kwargs)` precedes each launch."""
        self.pre_run_hooks.append(hook)

        def run(*args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
            for hook in self.pre_run_hooks:
                hook(*args, **kwargs)
            return type(self).run(self, *args, grid=grid, warmup=warmup, **kwargs)

        vars(self)["run"] = run

    def _unsafe_update_src(self, new_src: str) -> None:
        """Libraries that generate kernels make one from an empty function, and then give it its text."""
        settings = self.do_not_specialize, self.do_not_specialize_on_alignment, self.debug
        function = with_source(self.fn, new_src)
        vars(self).pop("tree", None)
        JITFunction.__init__(self, function, None, *settings, None, self._repr, self.launch_metadata)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A launch's arguments by name, and its options."""
        parameters = self.signature.parameters
        for parameter in parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{self.__name__} cannot be launched, because it takes `{parameter}`: pass a tuple")
        options = {name: value for name, value in kwargs.items() if name not in parameters and value is not None}
        try:
            bound = self.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
        except TypeError as error:
            parse_options(self.__name__, options, parameters)  # a misspelt name is the likelier mistake
            raise TypeError(f"in the launch of {self.__name__}({', '.join(parameters)}): {error}") from None
        bound.apply_defaults()
        return bound.arguments, options

    def _options(self, arguments: Mapping[str, Any], given: Mapping[str, Any], target: Target) -> Options:
        # A constexpr parameter with the name of an option is both, as in Triton.
        both = {p.name: arguments[p.name] for p in self.params if p.is_constexpr and p.name in OPTION_NAMES}
        both.pop("disable", None)  # Triton has no such option, so a kernel's own `disable` means something else
        options = parse_options(self.__name__, {"debug": self.debug, **both, **given}, self.arg_names)
        if not target.tell_compact_apart:
            return options
        compact = (name for name, value in arguments.items() if storage_bytes(value) <= COMPACT_BYTES)
        pinned = any(tensor.is_cpu and tensor.is_pinned() for _, tensor in named_tensors(arguments))
        return dataclasses.replace(options, compact_arguments=tuple(compact), has_pinned_argument=pinned)

    def _read(self, arguments: Mapping[str, Any]) -> tuple[list[Any], tuple[Kind, ...]]:
        pairs = [read(value, param) for value, param in zip(arguments.values(), self.params)]
        return [number for number, _ in pairs], tuple(kind for _, kind in pairs)

    def _specialise(
        self,
        values: Sequence[Any],
        kinds: tuple[Kind, ...],
        extents: Mapping[int, Extent],
        options: Options,
        backend: Backend,
        target: Target,
    ) -> CompiledKernel:
        key = tuple(map(without_device, kinds)), options, target.name
        with COMPILING:
            compiled = self._compiled.get(key)
            if compiled is None or not all(map(is_current, compiled.dependencies)):
                described = {p.name: describe(p.name, values[p.num], kinds[p.num], p.is_const) for p in self.params}
                constants = {p.name: value for p, value in zip(self.params, values) if p.is_constexpr}
                build, watched = specialise(self, described, backend, target, options)
                compiled = self._compiled[key] = CompiledKernel(self, build, watched, constants, kinds)
            return compiled._with_aliases(alias_groups(extents, compiled.build.written))

    def _forget_unbuilt(self) -> None:
        """So that launches which found no binary look again."""
        for key, compiled in list(self._compiled.items()):
            compiled._forget_unbuilt()
            if not compiled.build.is_in_memory:
                del self._compiled[key]

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None) -> CompiledKernel:
        arguments, given = self.bind(args, kwargs)
        arguments = as_tensors(arguments, self.params)
        values, kinds = self._read(arguments)
        if target is None:
            place = targets.target_for(targets.common_device(named_tensors(arguments)))
        else:
            place = registry.by_name(target)
        extents = pointer_extents(list(arguments.values()), values, kinds) if place[0].needs_alias_groups else {}
        return self._specialise(values, kinds, extents, self._options(arguments, given, place[1]), *place)

    def _candidates(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        return [arguments]

    def _first_launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._launch != self._first_launch:  # `kernel[grid]` was taken before the first launch, and kept
            return self._launch(grid, *args, **kwargs)
        if loaded.BUNDLES and not self._has_repeated:
            # Writing the fast path takes longer than all the rest of a launch from a bundle, so it waits for a repeat.
            return self._general_launch(None, grid, args, kwargs)
        arguments, _ = self.bind(args, kwargs)
        if is_being_traced(arguments):
            return self._in_graph(grid)(*args, **kwargs)
        with COMPILING:  # keys from two different dispatchers must never meet in one table
            if self._launch == self._first_launch:
                first = list(as_tensors(arguments, self.params).values())
                self._launch = make_dispatcher(self.__name__, self.params, first, self._launchers, self._general_launch)
        return self._launch(grid, *args, **kwargs)

    def _launch_on_arrays(self, grid: Any, arguments: dict[str, Any], given: Mapping[str, Any]) -> Any:
        tensors = [tensor for _, tensor in named_tensors(arguments)]
        if any(map(is_read_only, tensors)):
            written = self._prepare((), {**arguments, **given}).build.written
            refuse_writes_to_read_only(arguments, self.params, self._read(arguments)[1], written)
        with in_stream_order(tensors):
            return self._launch(grid, **arguments, **given)

    def _general_launch(self, key: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments, given = self.bind(args, kwargs)
        if is_being_traced(arguments):
            return self._in_graph(grid)(**arguments, **given)
        if callable(grid):
            parse_options(self.__name__, given, self.arg_names)  # or the function might trip over a misspelt name first
            grid = grid(dict(arguments))
        if key is None and has_arrays(arguments, self.params):
            return self._launch_on_arrays(grid, as_tensors(arguments, self.params), given)
        values, kinds = self._read(arguments)
        tensors = named_tensors(arguments)
        places = [(n, path, part) for n, kind in enumerate(kinds) for path, part in passed(kind)]
        device = targets.common_device(tensors)
        backend, target = targets.target_for(device)
        runs_on_host = device == targets.HOST and backend.runs_on(target, device)
        for n, _, part in places:
            if part[0] == "pointer":
                _check_pointer(self.arg_names[n], part, runs_on_host)
        limits = backend.grid_limits(target)
        grid = checked_grid(grid, limits)
        extents = pointer_extents(list(arguments.values()), values, kinds) if backend.needs_alias_groups else {}
        options = self._options(arguments, given, target)
        compiled = self._specialise(values, kinds, extents, options, backend, target)
        numbers = [reduce(operator.getitem, path, values[n]) for n, path, _ in places]
        if max(grid) > compiled.build.most_programs:
            options = dataclasses.replace(options, large_grid=True)
            for_small_grids = compiled.build
            compiled = self._specialise(values, kinds, extents, options, backend, target)
            if for_small_grids not in compiled.build.prerequisites:
                compiled.build.prerequisites += (for_small_grids,)
        rule = split_rule(compiled, device)
        is_split = rule is not None and rule.holds(grid, numbers)
        if is_split:
            compiled = split_if_possible(compiled, grid)

        def proceed() -> None:
            compiled.complete()  # a simulated launch builds the real binary too
            if not all(grid):
                return
            if compiled.is_simulated_on(device):
                return compiled.simulate(grid, numbers, tensors)
            is_repeat = device in compiled._launches
            self._has_repeated |= is_repeat
            launch = compiled.loaded_on(device)
            named_in_traces(launch, compiled.name)(*grid, *numbers)
            # With no tensors, or with host tensors beside a GPU's, the key does not say all that was checked above.
            key_says_all = key is not None and tensors and all(tensor.device == device for _, tensor in tensors)
            if key_says_all and not hooks.HOOKS and (is_repeat or not compiled.build.is_bundled):
                self._launchers.add(key, compiled, launch, kinds, extents, limits, rule, is_split)

        hooks.run_through_hooks(hooks.PendingLaunch(self, grid, arguments, given, device, compiled), proceed)
        return compiled


def _check_pointer(name: str, kind: Kind, runs_on_host: bool) -> None:
    _, element, divisor, device = kind
    if device is None:
        raise TypeError(f"argument `{name}`: a dtype stands for a tensor only in compile and warmup")
    # Weights that are mapped from a file can lie at any address, which a CPU does not mind.
    if divisor < element.itemsize and not runs_on_host:
        raise ValueError(f"argument `{name}`: its address is not a multiple of the size of {element}; clone it")


# Read now, since a library may replace the constructor.
_SETTINGS = list(inspect.signature(JITFunction.__init__).parameters)[2:]


@overload
def jit(fn: Callable[..., Any]) -> JITFunction: ...
@overload
def jit(**settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Make a function a kernel. `do_not_specialize` and `do_not_specialize_on_alignment` list parameters, by name or
    position, whose values are not to cause a recompilation; `debug` turns assertions on."""
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise TypeError(f"jit has no keyword `{unknown[0]}`; {advice(unknown[0], _SETTINGS)}")
    return partial(JITFunction, **settings) if fn is None else JITFunction(fn, **settings)
