"""Every live kernel, and what a graph of PyTorch's may know of one.

A launch that is being traced goes to `pytorch/`, which therefore knows kernels by this class and not by their own.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

KERNELS: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()  # by handle
_SERIALS = itertools.count()


class Kernel:
    """A `@jit` function, or a decorator above one."""

    fn: Any
    arg_names: list[str]
    jit_function: Any  # the `@jit` function under all the decorators
    _is_autotuner = False

    def _enlist(self) -> None:
        self._handle = f"kernel {next(_SERIALS)}"
        KERNELS[self._handle] = self

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        raise NotImplementedError

    def _candidates(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """Each way in which a launch's arguments and options may reach the `@jit` function. Dynamo traces this."""
        raise NotImplementedError


def layers(kernel: Any) -> Iterator[Any]:
    """From the outermost decorator down to the `@jit` function."""
    while isinstance(kernel, Kernel):
        yield kernel
        kernel = kernel.fn


def autotuners(kernel: Kernel) -> list[Any]:
    return [layer for layer in layers(kernel) if layer._is_autotuner]
