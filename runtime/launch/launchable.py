"""What `@jit`, `@autotune` and `@heuristics` functions have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...compiler.ir import CompilationError
from ...compiler.ir.errors import TilewrightError
from ..bundles import recording
from .compiled import CompiledKernel
from .kernels import Kernel

IGNORING_ERRORS = ContextVar("whether a failed warmup returns None", default=False)


class KernelInterface(Kernel):
    """Launched with `kernel[grid](*args, **kwargs)`."""

    _launch: Callable[..., Any]  # (grid, *args, **kwargs)

    __iter__ = None  # or Python would iterate for ever through `kernel[0]`, `kernel[1]`...

    def __deepcopy__(self, memo: object) -> KernelInterface:
        """A copy of a model shares its kernels, as it does its functions."""
        return self

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        """The function that launches the kernel on this grid: one to three sizes, or a function from the arguments to
        them."""
        if is_dynamo_compiling():
            return self._in_graph(grid)
        # Libraries override or replace `run`, and expect launches to pass through it. Ours would only cost time.
        if type(self).run is not _OWN_RUN or "run" in self.__dict__:
            return partial(self.run, grid=grid, warmup=False)
        try:
            return MethodType(self._launch, grid)  # the cheapest way to bind one argument
        except TypeError:  # it refuses None, which the launch has better words for
            return partial(self._launch, grid)

    def _in_graph(self, grid: Any) -> Callable[..., None]:
        from ..pytorch.graph_tracing import record_launch  # it loads Dynamo, which takes seconds

        return lambda *args, **kwargs: record_launch(self, grid, args, kwargs)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """The same as `kernel[grid](*args, **kwargs)`, or with `warmup=True` as `kernel.warmup`."""
        return self.warmup(*args, grid=grid, **kwargs) if warmup else self._launch(grid, *args, **kwargs)

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compile for where these arguments would run, without launching. A `torch.dtype` may stand for a tensor."""
        with suppress(TilewrightError) if IGNORING_ERRORS.get() else nullcontext():
            return self.compile_for(None, *args, **kwargs)

    def compile(self, /, *args: Any, target: Any = None, **kwargs: Any) -> CompiledKernel:
        """Compile for the target of that name, with no device; by default, for where these arguments would run.
        With a name, tensors only stand for their types, so one may stand for several without counting as overlap.

        If the kernel has a parameter called `target`, a value that is neither a name nor None is its argument.
        """
        if target is None or isinstance(target, str):
            return self.compile_for(target, *args, **kwargs)
        if "target" not in self.arg_names:
            raise TypeError(f"target must be a name such as 'cpu', not {target!r}")
        return self.compile_for(None, *args, target=target, **kwargs)

    def compile_for(self, target: str | None, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """As `compile`, but every keyword is the launch's own."""
        try:
            compiled = self._prepare(args, kwargs, target)
            compiled = compiled if target is None else compiled._plain
            if recording.DEFERRED:
                recording.DEFERRED[-1].append(compiled.build)
            else:
                compiled.complete(is_warmup=True)
            recording.note(compiled.build)
        except CompilationError as error:
            raise error.with_traceback(None) from None  # its message has the frames that matter
        return compiled

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None) -> CompiledKernel:
        """Trace, and leave compiling until the binary is wanted."""
        raise NotImplementedError


_OWN_RUN = KernelInterface.run


def _is_real_gluon(kernel: Any) -> bool:
    """Whether this is a Gluon kernel that the alias has handed to the real Triton."""
    return not isinstance(kernel, KernelInterface) and getattr(kernel, "is_gluon", bool)()


class KernelWrapper(KernelInterface):
    """A decorator's result, which adds arguments to a launch and passes it on to `fn`."""

    def __init__(self, fn: KernelInterface, arg_names: Sequence[str]) -> None:
        if not (isinstance(fn, KernelInterface) or _is_real_gluon(fn)):
            raise TypeError(f"@autotune and @heuristics go above @tw.jit, but were given {fn!r}")
        self.fn, self.arg_names, self.jit_function = fn, list(arg_names), getattr(fn, "jit_function", fn)
        self.base_fn = self.jit_function.fn
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__
        self._wraps_gluon = _is_real_gluon(self.jit_function)
        self._defaults = {} if self._wraps_gluon else self.jit_function.defaults
        if not self._wraps_gluon:
            self._enlist()

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.arg_names, args)), **kwargs}
