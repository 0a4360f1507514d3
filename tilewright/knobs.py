"""Settings under the names of `triton.knobs`. Each one that has an effect is a view of an environment variable."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

from .runtime import cache as _cache
from .runtime.autotuning import tuning
from .runtime.launch import options


def _variable(name: str, read: Any) -> Any:
    def write(self: object, value: Any) -> None:
        os.environ[name] = str(int(value) if isinstance(value, bool) else value or "")

    return property(lambda self: read(), write, lambda self: write(self, None))


class _Autotuning:
    cache = True
    print = _variable("TILEWRIGHT_PRINT_AUTOTUNING", tuning.is_verbose)


class _Cache:
    dir = _variable("TILEWRIGHT_CACHE_DIR", lambda: str(_cache.directory()))


class _Runtime:
    debug = _variable("TILEWRIGHT_DEBUG", options.is_debugging)
    interpret = False
    launch_enter_hook = launch_exit_hook = jit_cache_hook = jit_post_compile_hook = override_arch = None


autotuning, cache, runtime = _Autotuning(), _Cache(), _Runtime()
compilation = SimpleNamespace(always_compile=False, disable_line_info=False, listener=None)
language = SimpleNamespace(fp32_default=None, default_fp_fusion=True)
amd, nvidia = SimpleNamespace(), SimpleNamespace()
