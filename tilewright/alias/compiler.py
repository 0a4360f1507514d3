"""`triton.compile`: compiles for the types in a signature, where a launch would read them from its arguments."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..backends import registry
from ..language.dtypes import str_to_ty
from ..language.semantics.values import like
from ..language.target_info import GPUTarget
from ..runtime.jit import JITFunction
from ..runtime.launch.arguments import KernelParam
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.launchable import IGNORING_ERRORS
from ..runtime.launch.signatures import ALIGNED, ASTSource
from ..runtime.wrappers import MockTensor, TensorDescriptor, reinterpret


def _target_name(target: GPUTarget | str | None) -> str | None:
    if target is None or isinstance(target, str):
        return target
    wanted = GPUTarget(target.backend, target.arch, target.warp_size)
    if wanted.backend == "cpu":  # `get_current_target` calls a simulated target that too
        return str(wanted.arch) if wanted.arch in registry.target_names() else "cpu"
    known = {name: GPUTarget.of(registry.by_name(name)[1]) for name in registry.target_names()}
    for name in (name for name, candidate in known.items() if candidate == wanted):
        return name
    raise ValueError(f"there is no target like {target}; the targets are {', '.join(known)}")


def _stand_in(spelling: str, is_aligned: bool) -> Any:
    """An argument of that type."""
    if spelling.startswith("tensordesc<"):
        element, _, sizes = spelling.removeprefix("tensordesc<").partition("[")
        block = [int(size) for size in sizes.partition("]")[0].split(",")]
        return TensorDescriptor(
            MockTensor(_element(f"*{element}")), [3] * len(block), [16] * (len(block) - 1) + [1], block
        )
    return MockTensor(_element(spelling)) if spelling.startswith("*") else 16 if is_aligned else 0


def _element(spelling: str) -> Any:
    return str_to_ty(spelling.removeprefix("*").removeprefix("k"))


def _typed(param: KernelParam, spelling: Any, path: tuple[int, ...], source: ASTSource) -> tuple[KernelParam, Any]:
    """How to read the argument at `path`, which is a parameter's position and then an item's, and a stand-in for it."""
    if path in source.constants or spelling == "constexpr":
        if path not in source.constants and not param.has_default:
            raise ValueError(f"`{param.name}` needs a type in the signature, or a value in constexprs")
        return dataclasses.replace(param, is_constexpr=True), source.constants.get(path, param.default)
    if isinstance(spelling, tuple):
        items = [KernelParam(f"{param.name}[{n}]") for n in range(len(spelling))]
        typed = [_typed(item, spelling[n], (*path, n), source) for n, item in enumerate(items)]
        parts, stand_ins = tuple(part for part, _ in typed), [stand_in for _, stand_in in typed]
        return dataclasses.replace(param, parts=parts), like(spelling, stand_ins)
    is_aligned = ALIGNED in map(list, source.attrs.get(path, ()))
    stand_in = _stand_in(spelling, is_aligned)
    param = dataclasses.replace(
        param,
        annotation_type=_element(spelling) if isinstance(stand_in, int) else None,
        do_not_specialize=isinstance(stand_in, int) and not is_aligned,
        do_not_specialize_on_alignment=not is_aligned and not isinstance(stand_in, TensorDescriptor),
        is_const=param.is_const or spelling.startswith("*k"),
    )
    return param, stand_in


def _seen_as(stand_in: Any, value: Any) -> Any:
    """An argument whose tensors have the element types of the stand-in's."""
    if isinstance(stand_in, tuple) and isinstance(value, tuple) and len(stand_in) == len(value):
        return like(stand_in, list(map(_seen_as, stand_in, value)))
    if isinstance(stand_in, MockTensor) and isinstance(value, torch.Tensor):
        return reinterpret(value, stand_in.dtype)
    return value


class _TypedFunction(JITFunction):
    """A copy of a kernel, whose parameters have the signature's types whatever a launch passes."""

    def __init__(self, source: ASTSource) -> None:
        super().__init__(source.fn.fn, debug=source.fn.debug, launch_metadata=source.fn.launch_metadata)
        self.src = source.fn.src
        if unknown := source.signature.keys() - set(self.arg_names):
            raise ValueError(f"the signature names `{min(unknown)}`, which {self.__name__} does not take")
        typed = [_typed(p, source.signature.get(p.name, "constexpr"), (p.num,), source) for p in source.fn.params]
        self._params = [param for param, _ in typed]
        self.stand_ins = {param.name: stand_in for param, stand_in in typed}

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        given = dict(zip(self.arg_names, args)) | kwargs
        arguments = {name: _seen_as(self.stand_ins.get(name), value) for name, value in given.items()}
        return super().run(grid=grid, warmup=warmup, **arguments)


def compile(
    src: ASTSource, target: GPUTarget | str | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile with no arguments; by default for the current device. Launch the result as `result[grid](...)`."""
    if isinstance(src, str | os.PathLike):
        raise NotImplementedError(
            f"triton.compile cannot take the file {src}: Tilewright has its own IR and its own way to launch, and "
            "compiles from Python alone. Pass an ASTSource of the @jit function that the file came from"
        )
    if not isinstance(src, ASTSource) or not isinstance(src.fn, JITFunction):
        raise TypeError(f"triton.compile takes an ASTSource of a @jit function, not {src!r}")
    kernel = _TypedFunction(src)
    return kernel.compile_for(_target_name(target), **{**(options or {}), **kernel.stand_ins})


@contextmanager
def AsyncCompileMode(executor: object, *, ignore_errors: bool = False) -> Iterator[None]:
    """Each `warmup` inside compiles at once, since compiling holds Python's lock and threads would gain nothing."""
    token = IGNORING_ERRORS.set(ignore_errors)
    try:
        yield
    finally:
        IGNORING_ERRORS.reset(token)
