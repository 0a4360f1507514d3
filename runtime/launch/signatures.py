"""A specialisation in Triton's words: a type for each parameter, such as `*fp16`, and the constants' values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...compiler.ir import types as t
from .arguments import Kind

ALIGNED = ["tt.divisibility", 16]


class ASTSource:
    """What `compile` takes, and what a compiled kernel has as `.src`. `constants` and `attrs` are by position."""

    def __init__(
        self,
        fn: Any,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        self.fn, self.name, self.signature = fn, fn.__name__, dict(signature)
        self.constants = {self._path(key): value for key, value in (constexprs or {}).items()}
        self.attrs = {self._path(key): value for key, value in (attrs or {}).items()}

    def _path(self, key: str | int | tuple[int, ...]) -> tuple[int, ...]:
        """A parameter's position, from that or from its name."""
        if not isinstance(key, str):
            return key if isinstance(key, tuple) else (key,)
        if key not in self.fn.arg_names:
            raise ValueError(f"{self.name} has no parameter `{key}`")
        return (self.fn.arg_names.index(key),)


def _short_name(dtype: t.DType) -> str:
    return dtype.name if dtype.is_floating() else f"{'i' if dtype.is_int_signed() else 'u'}{dtype.bits}"


def _spelling(kind: Kind) -> Any:
    match kind:
        case "pointer", element, *_:
            return f"*{_short_name(element)}"
        case "integer" | "scalar" | "one", dtype, *_:
            return _short_name(dtype)
        case "tuple", _, parts:
            return tuple(map(_spelling, parts))
        case "descriptor", fields, block_shape, *_:
            return f"tensordesc<{_spelling(fields)[0][1:]}{list(block_shape)}>"
    return "constexpr"


def _leaves(kinds: Sequence[Kind], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Kind]]:
    for n, kind in enumerate(kinds):
        yield from _leaves(kind[2], (*path, n)) if kind[0] == "tuple" else [((*path, n), kind)]


def source_of(kernel: Any, kinds: Sequence[Kind], constants: Mapping[str, Any]) -> ASTSource:
    absent: dict[Any, Any] = {path: None for path, kind in _leaves(kinds) if kind == ("constant", None)}
    aligned = {path: [ALIGNED] for path, kind in _leaves(kinds) if kind[0] in ("pointer", "integer") and kind[2] == 16}
    return ASTSource(kernel, dict(zip(kernel.arg_names, map(_spelling, kinds))), absent | dict(constants), aligned)
