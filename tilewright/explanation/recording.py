"""Watches launches, compiles each kernel for the target that is to be explained, and lets the launch go ahead."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backends import registry
from ..compiler.ir import CompilationError, OutOfResources
from ..runtime import hooks, targets
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.foreign import as_tensors
from ..runtime.launch.launchable import KernelInterface
from ..runtime.launch.options import checked_grid
from ..runtime.launch.prediction import numbers_of, variant_for
from ..runtime.wrappers import MockTensor, named_tensors
from ..scripts import run_script
from . import page, text
from .report import KernelReport, report_on


def _arguments_of(compiled: CompiledKernel, kernel: KernelInterface, given: dict[str, Any]) -> dict[str, Any]:
    """All of them, with those that an autotuner or a heuristic has added."""
    candidates, constants = kernel._candidates(given), compiled.constants
    chosen = max(candidates, key=lambda each: sum(each.get(name) is value for name, value in constants.items()))
    return as_tensors(compiled.kernel.bind((), {**chosen, **constants})[0], compiled.kernel.params)


class Explanation:
    """Prints as text, and shows in a notebook as the page. As a context manager it gathers the launches inside."""

    def __init__(self, target: str | None = None) -> None:
        if target is not None and not isinstance(target, str):
            raise TypeError(
                f"target must be a name such as 'sm_90a', not a {type(target).__name__}; "
                "if the kernel has a parameter called `target`, pass its argument by position"
            )
        self.target = registry.by_name(target)[1].name if target else None
        self.kernels: list[KernelReport] = []
        self._by_hash: dict[str, KernelReport] = {}
        self._stack = ExitStack()

    def add(self, compiled: CompiledKernel) -> KernelReport:
        if compiled.hash not in self._by_hash:
            self._by_hash[compiled.hash] = report_on(compiled)
            self.kernels.append(self._by_hash[compiled.hash])
        return self._by_hash[compiled.hash]

    def __enter__(self) -> Explanation:
        # Code that asks which target it is on should hear of this one; but a GPU's tensors can only run their own.
        device = targets.default_device()
        if self.target:
            backend, target = registry.by_name(self.target)
            if device == targets.HOST or backend.runs_on(target, device):
                self._stack.enter_context(targets.target(self.target))
        self._stack.enter_context(hooks.intercept(self._launch))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _launch(self, launch: hooks.PendingLaunch, proceed: Callable[[], None]) -> None:
        compiled, settings = launch.compiled, {**launch.arguments, **launch.options}
        if self.target not in (None, compiled.target.name):
            compiled = launch.kernel.compile_for(self.target, **settings)
            compiled = variant_for(compiled, launch.grid, numbers_of(launch.kernel, launch.arguments), launch.device)
        self.add(compiled).note_launch(launch.grid, launch.arguments, launch.device)
        if not launch.compiled.is_simulated_on(launch.device):
            return proceed()
        try:
            with targets.target("cpu"):  # the same results as the simulator's, thousands of times sooner
                launch.kernel[launch.grid](**settings)
        except (CompilationError, OutOfResources) as error:
            reason = str(error).partition("\n")[0]
            print(f"tilewright: simulating {compiled.name}, since it cannot run on the CPU: {reason}", file=sys.stderr)
            proceed()

    def _compile(self, kernel: KernelInterface, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """With a `grid` it is judged as a launch, though nothing runs."""
        grid = None if "grid" in kernel.arg_names else kwargs.pop("grid", None)
        compiled = kernel.compile_for(self.target, *args, **kwargs)
        find_arguments = partial(_arguments_of, compiled, kernel, {**dict(zip(kernel.arg_names, args)), **kwargs})
        if grid is None:
            return self.add(compiled).note_arguments(find_arguments)
        arguments = find_arguments()
        limits = compiled.build.backend.grid_limits(compiled.target)
        grid = checked_grid(grid(dict(arguments)) if callable(grid) else grid, limits)
        for name, value in arguments.items():
            if isinstance(value, MockTensor | torch.dtype) and name not in compiled.constants:
                raise TypeError(f"with a grid, `{name}` must be a tensor, since its size matters: use torch.empty")
        numbers, device = numbers_of(compiled.kernel, arguments), targets.common_device(named_tensors(arguments))
        self.add(variant_for(compiled, grid, numbers, device)).note_launch(grid, arguments, device)

    def run_script(self, path: str | os.PathLike[str], arguments: Sequence[str] = ()) -> None:
        """As `python path arguments` would."""
        with self:
            run_script(path, arguments)

    def html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to `path` if that is given."""
        document = page.document(self.kernels)
        if path is not None:
            Path(path).write_text(document, "utf-8", "backslashreplace")
        return document

    def text(self, decisions: bool = False) -> str:
        """Each kernel's verdict and findings. With `decisions`, also its source and all of the compiler's notes."""
        return text.render(self.kernels, decisions)

    def _repr_html_(self) -> str:
        return page.fragment(self.kernels)

    def __repr__(self) -> str:
        return self.text()


def explain(subject: Any = None, /, *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Explain kernels for `target`, which by default is the one that they run on. It needs no device.

    `subject` is a script's path, or a function, which is run with the arguments; or a kernel, which is only compiled
    for them, and for the keyword `grid` if that is given; or a compiled kernel. With none,
    `with tw.explain() as explanation:` takes the launches inside.
    """
    explanation = Explanation(target)
    if isinstance(subject, CompiledKernel):
        if explanation.target not in (None, subject.target.name):
            raise ValueError(f"{subject!r} cannot be explained for {target}: pass the kernel and its arguments")
        explanation.add(subject)
    elif isinstance(subject, KernelInterface):
        explanation._compile(subject, args, kwargs)
    elif isinstance(subject, str | os.PathLike):
        if kwargs:
            raise TypeError(f"a script takes no keyword arguments, but was given {', '.join(kwargs)}")
        explanation.run_script(subject, [str(argument) for argument in args])
    elif callable(subject):
        with explanation:
            subject(*args, **kwargs)
    elif subject is not None:
        raise TypeError(f"explain takes a script's path, a function or a kernel, not a {type(subject).__name__}")
    return explanation
