"""Finds the user's own words for a part of the kernel."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache

from ...compiler.ir import Location
from ...compiler.ir.errors import quoted


@lru_cache(maxsize=8)
def _nodes_of(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed, or is a notebook's cell with magic in it
        return []


def _nodes(site: Location) -> list[ast.AST]:
    return _nodes_of("".join(linecache.getlines(site.file)))


def _quoted(node: ast.AST | None, otherwise: str) -> str:
    return quoted(ast.unparse(node), otherwise) if node else otherwise


def argument(site: Location, place: int, keyword: str, otherwise: str) -> str:
    """Of the call at `site`. In `tl.load(p).to(t)` two calls start at one place, and only one ends at the other."""
    for node in _nodes(site):
        if isinstance(node, ast.Call) and (node.lineno, node.col_offset) == (site.line, site.column):
            if site.end_column == (node.end_col_offset if node.end_lineno == node.lineno else 0):
                by_name = (each.value for each in node.keywords if each.arg == keyword)
                return _quoted(next(by_name, node.args[place] if place < len(node.args) else None), otherwise)
    return otherwise


def variable(site: Location, otherwise: str) -> str:
    """That the statement at `site` assigns to."""
    for node in _nodes(site):
        if isinstance(node, ast.Assign | ast.AugAssign) and node.lineno <= site.line <= (node.end_lineno or 0):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            return _quoted(target if isinstance(target, ast.Name) else None, otherwise)
    return otherwise


def by(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) if len(shape) > 1 else f"{shape[0]:,}"
