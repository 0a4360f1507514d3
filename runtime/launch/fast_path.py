"""Writes the Python code that a repeated launch runs. It is two functions, both free of loops:

    the dispatcher, one for each kernel, binds the arguments, reads their addresses and builds a key;
    the launcher that the key finds checks the kernel's globals, the overlaps and the grid, and calls the back end.

Neither decides anything. On a key that is new, or at any doubt, they hand the launch to the general path in jit.py.
"""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...backends.interface import Launch
from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir import CompilationError
from ...compiler.ir import types as t
from ...compiler.ir.target import COMPACT_BYTES
from ...language.semantics.source import SourceFunction
from ..hooks import HOOKS
from ..wrappers import TensorDescriptor, storage_bytes
from .arguments import DIVISORS, FLOAT32_OVERFLOW, LARGEST_SMALL, PLAIN_TENSORS, KernelParam, Kind, passed, read
from .compiled import CompiledKernel
from .generated import TARGET_KEY, generate
from .options import MOST_PROGRAMS, checked_grid
from .overlap import AliasGroups, Extent, alias_groups, bytes_spanned, overlap
from .splitting import SplitRule
from .traces import callee_source

MAX_FAST_KEYS = 4096  # for one kernel; more would only be a leak
_MOST_PAIRS = 256  # of pointers that a launcher compares one by one; past that, sorting them is cheaper
_MISSING = object()  # in place of an argument that was left out, so that the error is ours and not Python's
_USUAL_OPTIONS = ("num_warps", "num_stages")
_Inline = tuple[str, list[str], str]  # a test, the statements for when it holds, and the letters of the key's parts


class _Reader:
    """Writes the statements that read one parameter. An argument `x` in slot `s` leaves what is passed in `$v<s>` and
    parts of the key in `$a<s>`, `$b<s>` and `$c<s>`. Those may tell apart more than its kind does, never less.

    Most parameters keep the type of their first argument, so that type is read in line and any other by `read`.
    """

    def __init__(self, param: KernelParam, names: dict[str, Any]) -> None:
        self.param, self.names = param, names

    def statements(self, x: str, slot: str, first: Any) -> tuple[list[str], list[str]]:
        """The statements, and the variables that belong in the key."""
        self.names[f"class{slot}"] = type(first)
        any_type = f"$v{slot}, $a{slot} = $read({x}, $param{self.param.num})"
        inline = self._constant(x, slot, first) if self.param.is_constexpr else self._run_time(x, slot, first)
        if inline is None:
            return [any_type], [f"$a{slot}"]
        test, body, parts = inline
        unused = "".join(f"; ${part}{slot} = None" for part in parts[1:])
        lines = [f"if {test}:", *(f" {line}" for line in body), f"else: {any_type}{unused}"]
        return lines, [f"${part}{slot}" for part in parts]

    def _constant(self, x: str, slot: str, first: Any) -> _Inline | None:
        is_own_key = type(first) in (int, bool, str, t.DType, types.NoneType) or isinstance(first, SourceFunction)
        return (f"$type({x}) is $class{slot}", [f"$a{slot} = {x}"], "a") if is_own_key else None

    def _run_time(self, x: str, slot: str, first: Any) -> _Inline | None:
        cls, fixed, same = type(first), self.param.annotation_type, f"$type({x}) is $class{slot}"
        v, a = f"$v{slot}", f"$a{slot}"
        if cls in PLAIN_TENSORS:
            test = f"$type({x}) in $TENSORS and ({v} := {x}.data_ptr())"
            body = [f"{a} = {x}.dtype; $b{slot} = $DIVISORS[{v} & 15]"]
            if first.is_cpu:
                return f"{test} and {x}.is_cpu", body, "ab"
            return f"{test} and ($c{slot} := {x}.get_device()) >= 0", body, "abc"
        if cls is int and fixed in (None, t.int32, t.int64):
            body = [f"{v} = {x}; {a} = 0 if {x} == 1 else $DIVISORS[{x} & 15]"]
            return f"{same} and 0 <= {x} <= {LARGEST_SMALL}", body, "a"
        if cls is float and fixed in (None, t.float32, t.float64):
            return f"{same} and {-FLOAT32_OVERFLOW} < {x} < {FLOAT32_OVERFLOW}", [f"{v} = {x}; {a} = None"], "a"
        if first is None or (cls is bool and fixed in (None, t.int1)):
            return same, [f"{v} = {x}; {a} = None"], "a"
        if isinstance(first, tuple) and first and not self.param.parts:
            return f"{same} and $len({x}) == {len(first)}", self._parts(x, slot, first, []), "a"
        if cls is TensorDescriptor and fixed is None:
            fields = f"{x}.base, $tuple({x}.shape), $tuple({x}.strides)"
            parts = first.base, tuple(first.shape), tuple(first.strides)
            settings = [f"*{x}.block_shape", f"{x}.padding", f"{x}.round_f32_to_tf32"]
            return same, self._parts(fields, slot, parts, settings), "a"
        return None

    def _parts(self, source: str, slot: str, first: Sequence[Any], more_key: list[str]) -> list[str]:
        slots = [f"{slot}_{n}" for n in range(len(first))]
        key: list[str] = []
        lines = [f"{''.join(f'$x{inner}, ' for inner in slots)}= {source}"]
        for inner, item in zip(slots, first):
            statements, parts = self.statements(f"$x{inner}", inner, item)
            lines, key = lines + statements, key + parts
        numbers = "".join(f"$v{inner}, " for inner in slots)
        return [*lines, f"$v{slot} = ({numbers}); $a{slot} = ({', '.join(key + more_key)},)"]


def _header(params: Sequence[KernelParam], positional: int, options: Sequence[str]) -> str:
    declared = [f"{p.name}=$default{p.num}" if p.has_default else f"{p.name}=$MISSING" for p in params]
    declared.insert(positional, "*$surplus")
    return f"def $function($grid, /, {', '.join([*declared, *(f'{name}=None' for name in options)])}, **$other):"


def make_dispatcher(
    name: str,
    params: Sequence[KernelParam],
    first: Sequence[Any],
    launchers: Launchers,
    general: Callable[..., Any],
) -> Callable[..., Any]:
    """`dispatcher(grid, *args, **kwargs)`, which falls back on `general(key, grid, args, kwargs)`."""
    options = [option for option in _USUAL_OPTIONS if all(param.name != option for param in params)]
    positional = sum(not param.is_keyword_only for param in params)
    lines, key = [_header(params, positional, options), " try:"], []

    def without_missing(key: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if any(value is _MISSING for value in args):
            kwargs = {param.name: value for param, value in zip(params, args)} | dict(kwargs)
            args = ()
        return general(key, grid, args, {name: value for name, value in kwargs.items() if value is not _MISSING})

    names: dict[str, Any] = {"find": launchers.by_key.get, "general": without_missing, "MISSING": _MISSING}
    names |= {"read": read, "DIVISORS": DIVISORS}
    names |= {"Unusual": (TypeError, RuntimeError), "CompilationError": CompilationError}
    for param, value in zip(params, first):
        names |= {f"param{param.num}": param, f"default{param.num}": param.default}
        statements, parts = _Reader(param, names).statements(param.name, str(param.num), value)
        lines += [f"  {statement}" for statement in statements]
        key += parts
    if torch.version.hip:  # only AMD's targets `tell_compact_apart`, and nobody else should pay for asking
        names["storage"] = storage_bytes
        key += [
            f"$type({p.name}) is $int or $storage({p.name}) <= {COMPACT_BYTES}" for p in params if not p.is_constexpr
        ]
    key += [*options, "$tuple($other.items()) if $other else None", "$surplus", TARGET_KEY]
    by_name = [f"{p.name!r}: {p.name}" for p in params]
    args = "".join(f"{p.name}, " for p in params[:positional])
    kwargs = "".join(f"{item}, " for item in (*by_name[positional:], *(f"{name!r}: {name}" for name in options)))
    numbers = "".join(f", $v{p.num}, {p.name}" for p in params if not p.is_constexpr)
    lines += [
        f"  $key = ({', '.join(key)})",
        "  $launcher = $find($key)",
        " except $Unusual: $key = $launcher = None",  # such as a sparse tensor, or an option that cannot be hashed
        f" if $callable($grid) and $launcher: $grid = $grid({{{', '.join(by_name)}}})",
        f" try: return $launcher and $launcher($grid{numbers}) or "
        f"$general($key, $grid, ({args}*$surplus,), {{{kwargs}**$other}})",
        # Its message has the kernel's own frames. A bare `raise` adds none of ours.
        " except $CompilationError as $error: $error.__traceback__ = None; raise",
    ]
    return generate(name, lines, names)


class Launchers:
    """A kernel's launchers. A key says neither which arguments overlap nor whether sums are split, so it may have
    several: `by_key` holds the one that was last used, which passes on a launch that is another's."""

    def __init__(self) -> None:
        self.by_key: dict[Any, Callable[..., Any]] = {}
        self._variants: dict[tuple[Any, AliasGroups, bool], Callable[..., Any]] = {}

    def add(
        self,
        key: Any,
        compiled: CompiledKernel,
        launch: Launch,
        kinds: Sequence[Kind],
        extents: Mapping[int, Extent],
        limits: Grid,
        rule: SplitRule | None,
        is_split: bool,
    ) -> None:
        if len(self._variants) >= MAX_FAST_KEYS:
            self.by_key.clear()
            self._variants.clear()
        written = compiled.build.written
        groups, family = alias_groups(extents, written), (key, written)

        def pass_on(found: AliasGroups, split: bool, *arguments: Any) -> CompiledKernel | None:
            if launcher := self._variants.get((family, found, split)):
                self.by_key[key] = launcher
            return launcher(*arguments) if launcher else None

        names = {"launch": launch, "limits": limits, "pass_on": pass_on, "groups": groups, "written": written}
        launcher = _make_launcher(compiled, kinds, extents, rule, names | {"is_split": is_split})
        self.by_key[key] = self._variants[family, groups, is_split] = launcher


def _access_paths(kind: Kind, number: str, argument: str) -> Iterator[tuple[str, str]]:
    """For each part that is `passed`, the expressions for its number and, if it is a pointer, for its tensor."""
    if kind[0] == "tuple":
        for index, part in enumerate(kind[2]):
            yield from _access_paths(part, f"{number}[{index}]", f"{argument}[{index}]")
    else:
        tensor = f"{argument}.base" if kind[0] == "descriptor" else argument
        yield from ((number + "".join(f"[{index}]" for index in path), tensor) for path, _ in passed(kind))


def _overlap_test(
    paths: Sequence[tuple[str, str]], extents: Mapping[int, Extent], written: Collection[int], arguments: str
) -> list[str]:
    """Statements that pass a launch on unless its alias groups are those of `extents`."""
    pairs = [(a, b) for a, b in itertools.combinations(extents, 2) if a in written or b in written]
    if not pairs:
        return []
    lines, changes = [], []
    for n in extents:
        address, x = paths[n]
        lines.append(f" start{n} = {address}; end{n} = start{n} + ({x}.nbytes if {x}.is_contiguous() else $span({x}))")
    for a, b in pairs[:_MOST_PAIRS]:
        changes.append("not " * overlap(extents[a], extents[b]) + f"(start{a} < end{b} and start{b} < end{a})")
    now = ", ".join(f"{n}: (start{n}, end{n})" for n in extents)
    return [
        *lines,
        f" if {' or '.join(changes) if len(pairs) <= _MOST_PAIRS else True}:",
        f"  found = $alias_groups({{{now}}}, $written)",
        f"  if found != $groups: return $pass_on(found, $is_split, {arguments})",
    ]


def _make_launcher(
    compiled: CompiledKernel,
    kinds: Sequence[Kind],
    extents: Mapping[int, Extent],
    rule: SplitRule | None,
    names: dict[str, Any],
) -> Callable[..., CompiledKernel | None]:
    """`launcher(grid, v0, x0, v1, x1...)`, where `v` is what was read from the run-time argument `x`. It returns None,
    having done nothing, if the general path must take over."""
    params, limits = compiled.kernel.params, names["limits"]
    names |= {"compiled": compiled, "checked_grid": checked_grid, "alias_groups": alias_groups, "span": bytes_spanned}
    names["hooks"], doubts = HOOKS, ["$hooks"]
    for n, dependency in enumerate(compiled.dependencies):
        names |= {f"space{n}": dependency.namespace, f"name{n}": dependency.name, f"value{n}": dependency.value}
        access = ".cell_contents" if isinstance(dependency.namespace, types.CellType) else f"[$name{n}]"
        doubts.append(f"$space{n}{access} is not $value{n}")
    paths = [path for n, kind in enumerate(kinds) for path in _access_paths(kind, f"v{n}", f"x{n}")]
    numbers = "".join(f", {number}" for number, _ in paths)
    arguments = "grid" + "".join(f", v{p.num}, x{p.num}" for p in params if not p.is_constexpr)
    most = compiled.build.most_programs
    usual = [f"type({axis}) is int and 0 < {axis} <= {min(limit, most)}" for axis, limit in zip("xyz", limits)]
    if math.prod(min(limit, most) for limit in limits) > MOST_PROGRAMS:
        usual.append(f"x * y * z <= {MOST_PROGRAMS}")
    splits = rule.source([number for number, _ in paths]) if rule else None
    other_split = f" if ({splits}) is not $is_split: return $pass_on($groups, not $is_split, {arguments})"
    lines = [
        f"def $function({arguments}):",
        " try:",
        f"  if {' or '.join(doubts)}: return None",
        " except (KeyError, ValueError): return None",
        *_overlap_test(paths, extents, compiled.build.written, arguments),
        " rank = len(grid) if type(grid) is tuple else 0",
        f" if rank == 1: x, = grid; y = z = 1; usual = {usual[0]}",
        f" elif rank == 2: x, y = grid; z = 1; usual = {' and '.join(usual[:2])}",
        f" elif rank == 3: x, y, z = grid; usual = {' and '.join(usual)}",
        " else: usual = False",
        " if not usual:",
        "  x, y, z = $checked_grid(grid, $limits)",
        "  if not (x and y and z): return $compiled",
        f"  if max(x, y, z) > {most}: return None",
        *[other_split] * bool(rule),
        f" {callee_source('$launch', '$compiled.name')}(x, y, z{numbers})",
        " return $compiled",
    ]
    return generate(compiled.name, lines, names)
