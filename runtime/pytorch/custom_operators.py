"""Lets `torch.library.wrap_triton` take our kernels, and keeps PyTorch's caches from outliving an edit of one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..launch.kernels import Kernel
from . import internals

_WITH_HIDDEN_LAUNCHES: weakref.WeakSet[Any] = weakref.WeakSet()  # of PyTorch's tracing contexts


class TraceableKernel:
    """Launches through the operator, so that `make_fx` sees the launch even when it traces with real tensors."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self.kernel._in_graph(grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self.kernel.warmup(*args, grid=grid, **kwargs) if warmup else self[grid](*args, **kwargs)


def extend_wrap_triton() -> None:
    """Earlier imports and Dynamo's rules hold the function itself, so it is rewritten and not replaced."""
    is_enabled = internals.is_wrap_triton_enabled

    def wrap(for_triton: Callable[[Any], Any], kernel: Any) -> Any:
        if not isinstance(kernel, Kernel):
            return for_triton(kernel)
        return TraceableKernel(kernel) if is_enabled() else kernel

    internals.rewrite("wrap_triton", lambda for_triton: functools.partial(wrap, for_triton))


def note_hidden_launch() -> None:
    """A launch inside a `triton_op` is not in the graph from which AOTAutograd makes its cache key, so an edit of the
    kernel would leave the key as it was. Such a graph is not saved there. Inductor's own cache sees the launch."""
    if context := internals.TracingContext.try_get():
        _guard_autograd_cache()
        _WITH_HIDDEN_LAUNCHES.add(context)


@functools.cache
def _guard_autograd_cache() -> None:
    save = internals.save_autograd_graphs

    def save_unless_hidden(*args: Any, **kwargs: Any) -> None:
        if internals.TracingContext.try_get() not in _WITH_HIDDEN_LAUNCHES:
            save(*args, **kwargs)

    internals.replace("save_autograd_graphs", lambda _: staticmethod(save_unless_hidden))
