"""Stops in Python's debugger, in a frame that stands for a kernel's: its name, its line and its variables."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from typing import Any

from ..ir import Location

# Before Python 3.13 the debugger stops at the line after the call, so there the call is put one line early.
_CALL_IS_EARLY = sys.version_info < (3, 13)


def _on_line(statement: ast.stmt, line: int) -> ast.stmt:
    for node in ast.walk(statement):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return statement


def stop(location: Location, first_line: int, variables: Mapping[str, Any], namespace: dict[str, Any]) -> None:
    """Call `sys.breakpointhook`, as `breakpoint()` does. `first_line` is the `def`'s, and `namespace` its globals."""
    (definition,) = ast.parse(f"def stand_in({', '.join(variables)}): pass").body
    call, rest = ast.parse("breakpoint(); pass").body
    assert isinstance(definition, ast.FunctionDef)
    _on_line(definition, first_line)
    definition.name = location.function
    definition.body = [_on_line(call, location.line - _CALL_IS_EARLY), _on_line(rest, location.line)]
    defined: dict[str, Any] = {}
    exec(compile(ast.Module([definition], []), location.file, "exec"), namespace, defined)
    defined[location.function](*variables.values())
