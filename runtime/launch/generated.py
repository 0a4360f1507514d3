"""Compiles the Python text that a repeated launch runs. In it, `$` starts a name that cannot clash with a parameter."""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ...compiler import optimisations
from .. import targets
from .arguments import PLAIN_TENSORS
from .traces import GENERATED_NAMES

# Two parts of a key: the chosen target, and the optimisations that are off. `os.environ.get` takes as long as all the
# rest of a small launch, so this reads its dictionary.
TARGET_KEY = "$chosen() or $getenv($VARIABLE), $getenv($DISABLE)"
_NAMES: dict[str, Any] = {builtin.__name__: builtin for builtin in (type, int, float, tuple, len, callable)} | {
    **GENERATED_NAMES,
    "TENSORS": PLAIN_TENSORS,
    "chosen": targets.CHOSEN.get,
    "getenv": vars(os.environ)["_data"].get,
    "VARIABLE": os.environ.encodekey(targets.VARIABLE),
    "DISABLE": os.environ.encodekey(optimisations.VARIABLE),
}


@lru_cache(maxsize=1024)
def _compile(source: str) -> types.CodeType:
    return compile(source.replace("$", "_tw_"), "<tilewright launch>", "exec")


def generate(name: str, lines: Sequence[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `$function` that `lines` define. Python's own errors about its arguments will call it `name`."""
    scope = {f"_tw_{key}": value for key, value in {**_NAMES, **names}.items()}
    exec(_compile("\n".join(lines)), scope)
    function = scope["_tw_function"]
    # Its own copy of the code, because the interpreter tunes bytecode to the globals that it meets.
    function.__code__, function.__qualname__ = function.__code__.replace(co_name=name), name
    return function
