"""Writes the Python code that a repeated launch runs. It is two functions, both free of loops:

    the dispatcher, one for each kernel, binds the arguments, reads their addresses and builds a key;
    the launcher that the key finds checks the kernel's globals and the grid, and calls the back end.

Neither decides anything. On a key that is new, or at any doubt, they hand the launch to the general path in jit.py.
In the templates `$` starts a name that cannot clash with a kernel's parameter.
"""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..backends.interface import Launch
from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import types as t
from . import targets
from .arguments import DIVISORS, FLOAT32_OVERFLOW, PLAIN_TENSORS, KernelParam, Kind, passed, read
from .compiled import CompiledKernel
from .hooks import HOOKS
from .options import checked_grid
from .wrappers import tensors_in

# The chosen target. `os.environ.get` takes as long as all the rest of a small launch, so this reads its dictionary.
TARGET_KEY = "$chosen() or $environment.get($VARIABLE)"
_NAMES = {
    **{
        "type": type,
        "int": int,
        "float": float,
        "tuple": tuple,
        "len": len,
        "callable": callable,
        "TENSORS": PLAIN_TENSORS,
    },
    **{"chosen": targets.CHOSEN.get, "environment": vars(os.environ)["_data"]},
    **{"VARIABLE": os.environ.encodekey(targets.VARIABLE), "DIVISORS": DIVISORS, "read": read, "hooks": HOOKS},
}
_USUAL_OPTIONS = ("num_warps", "num_stages")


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


def _inline_read(param: KernelParam, first: Any) -> tuple[str, str, list[str]] | None:
    """Most parameters keep the type of their first argument. For that type: a test, the statements that set `$v#` to
    the number passed, and the parts of the key. The parts may tell apart more than the kind does, never less."""
    x, n, cls = param.name, param.num, type(first)
    same = f"$type({x}) is $class{n}"
    if param.is_constexpr:
        return (same, f"$a{n} = {x}", ["a"]) if cls in (int, bool, str, t.DType, types.NoneType) else None
    if cls in PLAIN_TENSORS:
        same = f"$type({x}) in $TENSORS and ($v{n} := {x}.data_ptr())"
        parts = f"$a{n} = {x}.dtype; $b{n} = $DIVISORS[$v{n} & 15]"
        if first.is_cpu:
            return f"{same} and {x}.is_cpu", parts, ["a", "b"]
        return f"{same} and ($c{n} := {x}.get_device()) >= 0", parts, ["a", "b", "c"]
    if cls is int and param.annotation_type in (None, t.int32, t.int64):
        return f"{same} and 0 <= {x} < {2**31}", f"$v{n} = {x}; $a{n} = 0 if {x} == 1 else $DIVISORS[{x} & 15]", ["a"]
    if cls is float and param.annotation_type in (None, t.float32):
        return f"{same} and {-FLOAT32_OVERFLOW} < {x} < {FLOAT32_OVERFLOW}", f"$v{n} = {x}; $a{n} = None", ["a"]
    if first is None or (cls is bool and param.annotation_type in (None, t.int1)):
        return same, f"$v{n} = {x}; $a{n} = None", ["a"]
    return None


def _header(params: Sequence[KernelParam], keyword_only: int, options: Sequence[str]) -> str:
    declared = [f"{p.name}=$default{p.num}" if p.has_default else p.name for p in params]
    declared.insert(len(params) - keyword_only, "*$surplus")
    return f"def $function($grid, /, {', '.join([*declared, *(f'{name}=None' for name in options)])}, **$other):"


def make_dispatcher(
    name: str,
    params: Sequence[KernelParam],
    keyword_only: int,
    first: Sequence[Any],
    launchers: Mapping[Any, Callable[..., Any]],
    general: Callable[..., Any],
) -> Callable[..., Any]:
    """`dispatcher(grid, *args, **kwargs)`, which falls back on `general(key, grid, args, kwargs)`."""
    options = [option for option in _USUAL_OPTIONS if all(param.name != option for param in params)]
    lines, key = [_header(params, keyword_only, options), " try:"], []
    names: dict[str, Any] = {"find": launchers.get, "general": general, "Unusual": (TypeError, RuntimeError)}
    for param, value in zip(params, first):
        n = param.num
        names |= {f"param{n}": param, f"class{n}": type(value), f"default{n}": param.default}
        any_type = f"$v{n}, $a{n} = $read({param.name}, $param{n})"
        if inline := _inline_read(param, value):
            test, statements, parts = inline
            unused = "".join(f"; ${part}{n} = None" for part in parts[1:])
            lines += [f"  if {test}: {statements}", f"  else: {any_type}{unused}"]
        else:
            parts = ["a"]
            lines.append(f"  {any_type}")
        key += [f"${part}{n}" for part in parts]
    key += [*options, "$tuple($other.items()) if $other else None", "$surplus", TARGET_KEY]
    by_name = [f"{p.name!r}: {p.name}" for p in params]
    positional = len(params) - keyword_only
    args = "".join(f"{p.name}, " for p in params[:positional])
    kwargs = "".join(f"{item}, " for item in (*by_name[positional:], *(f"{name!r}: {name}" for name in options)))
    numbers = "".join(f", $v{p.num}" for p in params if not p.is_constexpr)
    lines += [
        f"  $key = ({', '.join(key)})",
        "  $launcher = $find($key)",
        " except $Unusual: $key = $launcher = None",  # such as a sparse tensor, or an option that cannot be hashed
        f" if $callable($grid): $grid = $grid({{{', '.join(by_name)}}})",
        f" return $launcher and $launcher($grid{numbers}) or "
        f"$general($key, $grid, ({args}*$surplus,), {{{kwargs}**$other}})",
    ]
    return generate(name, lines, names)


def make_launcher(
    compiled: CompiledKernel, launch: Launch, params: Sequence[KernelParam], kinds: Sequence[Kind], limits: Grid
) -> Callable[..., CompiledKernel | None]:
    """`launcher(grid, *numbers)`, which returns None, having done nothing, if the general path must take over."""
    names: dict[str, Any] = {"compiled": compiled, "launch": launch, "checked_grid": checked_grid, "limits": limits}
    doubts = ["$hooks"]
    for n, dependency in enumerate(compiled.dependencies):
        names |= {f"space{n}": dependency.namespace, f"name{n}": dependency.name, f"value{n}": dependency.value}
        access = ".cell_contents" if isinstance(dependency.namespace, types.CellType) else f"[$name{n}]"
        doubts.append(f"$space{n}{access} is not $value{n}")
    numbers = "".join(
        f", v{param.num}" + "".join(f"[{index}]" for index in path)
        for param, kind in zip(params, kinds)
        for path, _ in passed(kind)
    )
    usual = [f"type({axis}) is int and 0 < {axis} <= {limit}" for axis, limit in zip("xyz", limits)]
    lines = [
        f"def $function(grid{''.join(f', v{p.num}' for p in params if not p.is_constexpr)}):",
        " try:",
        f"  if {' or '.join(doubts)}: return None",
        " except (KeyError, ValueError): return None",
        " rank = len(grid) if type(grid) is tuple else 0",
        f" if rank == 1: x, = grid; y = z = 1; usual = {usual[0]}",
        f" elif rank == 2: x, y = grid; z = 1; usual = {' and '.join(usual[:2])}",
        f" elif rank == 3: x, y, z = grid; usual = {' and '.join(usual)}",
        " else: usual = False",
        " if not usual:",
        "  x, y, z = $checked_grid(grid, $limits)",
        "  if not (x and y and z): return $compiled",
        f" $launch(x, y, z{numbers})",
        " return $compiled",
    ]
    return generate(compiled.name, lines, names)


def make_tuning_key(
    name: str,
    params: Sequence[KernelParam],
    keys: Sequence[str],
    first: Mapping[str, Any],
    value_key: Callable[[Any], Any],
    dtype_key: Callable[[Any], Any],
) -> Callable[..., tuple[Any, ...]]:
    """From a launch's arguments to: the values of `keys`, the dtypes, the first tensor's device, and the target."""
    names: dict[str, Any] = {"value_key": value_key, "dtype_key": dtype_key}
    names |= {f"default{p.num}": p.default if p.has_default else None for p in params}
    key = [f"{x} if $type({x}) is $int else $value_key({x})" for x in keys if any(p.name == x for p in params)]
    typed = [p.name for p in params if not p.is_constexpr and not isinstance(first.get(p.name, 0), int | float)]
    key += [f"{x}.dtype if $type({x}) in $TENSORS else $dtype_key({x})" for x in typed]
    placed = [x for x in typed if tensors_in(first[x])]
    key += [f"{x}.device if $type({x}) in $TENSORS else $dtype_key({x}, 'device')" for x in placed[:1]]
    declared = "".join(f"{p.name}=$default{p.num}, " for p in params)
    lines = [f"def $function({declared}*$surplus, **$other):", f" return ({', '.join([*key, TARGET_KEY])},)"]
    return generate(name, lines, names)
