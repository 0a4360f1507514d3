"""Settings under the names of `triton.knobs`. One that has an effect is a view of an environment variable or a hook."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .runtime import cache as _cache
from .runtime.autotuning import tuning
from .runtime.launch import listeners, options
from .runtime.launch.listeners import HookChain  # noqa: F401


class _Variable(property):
    def __init__(self, name: str, read: Callable[[], Any]) -> None:
        super().__init__(lambda _: read(), lambda _, value: self.write(value), lambda _: self.write(None))
        self.name = name

    def write(self, value: Any) -> None:
        os.environ[self.name] = str(int(value) if isinstance(value, bool) else value or "")


def _hook(name: str) -> Any:
    return property(lambda _: listeners.LISTENERS[name], lambda _, hook: listeners.set_listener(name, hook))


def _refused(name: str, unset: Any) -> Any:
    """A setting that would have Triton run other code than the kernel's own."""

    def write(self: object, value: Any) -> None:
        if value:
            raise NotImplementedError(f"knobs.{name} acts on Triton's own compiler, so Tilewright cannot honour it")

    return property(lambda _: unset, write)


class _Group:
    @contextmanager
    def scope(self) -> Iterator[None]:
        """On leaving, each setting of this group is again what it was."""
        views = {name: view for name, view in vars(type(self)).items() if isinstance(view, property)}
        variables = {view.name: os.environ.get(view.name) for view in views.values() if isinstance(view, _Variable)}
        others = {name: getattr(self, name) for name, view in views.items() if not isinstance(view, _Variable)}
        own = dict(vars(self))
        try:
            yield
        finally:
            self.__dict__ = own
            for name, value in others.items():
                setattr(self, name, value)
            for name, text in variables.items():
                os.environ.pop(name, None)
                os.environ.update({} if text is None else {name: text})


class _Autotuning(_Group):
    cache = True
    print = _Variable("TILEWRIGHT_PRINT_AUTOTUNING", tuning.is_verbose)


class _Cache(_Group):
    dir = _Variable("TILEWRIGHT_CACHE_DIR", lambda: str(_cache.directory()))


class _Compilation(_Group):
    always_compile = disable_line_info = fpsan_homomorphic_casts = False
    listener = _hook("listener")
    override = _refused("compilation.override", False)
    instrumentation_mode = _refused("compilation.instrumentation_mode", "")


class _Language(_Group):
    fp32_default = _Variable("TRITON_F32_DEFAULT", lambda: os.environ.get("TRITON_F32_DEFAULT") or None)
    default_fp_fusion = _Variable("TRITON_DEFAULT_FP_FUSION", options.fuses_by_default)
    force_disable_fp_fusion = _Variable("TRITON_FORCE_DISABLE_FP_FUSION", options.never_fuses)


class _Runtime(_Group):
    debug = _Variable("TILEWRIGHT_DEBUG", options.is_debugging)
    interpret = sanitize_overflow = False
    override_arch = None
    add_stages_inspection_hook = _refused("runtime.add_stages_inspection_hook", None)
    launch_enter_hook, launch_exit_hook = _hook("launch_enter_hook"), _hook("launch_exit_hook")
    kernel_load_start_hook, kernel_load_end_hook = _hook("kernel_load_start_hook"), _hook("kernel_load_end_hook")
    jit_cache_hook, jit_post_compile_hook = _hook("jit_cache_hook"), _hook("jit_post_compile_hook")


autotuning, cache, compilation, language, runtime = _Autotuning(), _Cache(), _Compilation(), _Language(), _Runtime()
amd, nvidia = _Group(), _Group()
