"""What to tell a kernel's author about a mistake."""

from __future__ import annotations

import ast
import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...language.semantics.values import show
from ..ir import InvalidIR

_CONSTRUCTS: dict[type, str] = {
    ast.Lambda: "a lambda",
    ast.FunctionDef: "a nested function",
    ast.AsyncFunctionDef: "a nested function",
    ast.ClassDef: "a class definition",
    ast.Dict: "a dict",
    ast.DictComp: "a dict",
    ast.Set: "a set",
    ast.SetComp: "a set",
    ast.Delete: "`del`",
    ast.ImportFrom: "`import`",
    ast.YieldFrom: "`yield`",
    ast.Starred: "`*` here",
    ast.TryStar: "`try`",
}


def unsupported(node: ast.AST) -> str:
    construct = _CONSTRUCTS.get(type(node), f"`{type(node).__name__.lower()}`")
    return f"{construct} is not supported in a kernel"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, [other for other in candidates if not other.startswith("_")], n=1)
    return f"; did you mean `{close[0]}`?" if close else ""


def misfit(callee: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why the arguments do not fit the callee's parameters, or None if they do."""
    try:
        signature = inspect.signature(callee)
    except ValueError:  # some of Python's builtins have none
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        for name in () if takes_any else kwargs:
            if name not in signature.parameters:
                return f"there is no parameter `{name}`{suggestion(name, signature.parameters)}"
        return f"{error}; the parameters are ({', '.join(signature.parameters)})"
    return None


def bad_operands(symbol: ast.AST, operands: Sequence[Any]) -> str:
    blank = ast.Name("")
    if isinstance(symbol, ast.cmpop):
        example: ast.expr = ast.Compare(blank, [symbol], [blank])
    elif isinstance(symbol, ast.unaryop):
        example = ast.UnaryOp(symbol, blank)
    else:
        assert isinstance(symbol, ast.operator)
        example = ast.BinOp(blank, symbol, blank)
    return f"`{ast.unparse(example).strip()}` is not defined on {' and '.join(map(show, operands))}"


def explain(error: Exception) -> str:
    """An exception from the language, or from Python's work on constants, as a message about the kernel."""
    if isinstance(error, RecursionError):
        return "the kernel is nested too deeply here"
    if isinstance(error, InvalidIR):
        return f"unsupported operands: {error}"
    if isinstance(error, KeyError):
        return f"there is no key {error}"
    if isinstance(error, OverflowError):
        return "this constant is too large"
    return re.sub(r"'NoneType'( object)?", "None", str(error)) or f"{type(error).__name__} was raised"
