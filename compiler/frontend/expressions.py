"""Evaluates a kernel's expressions. Constants are plain Python values, and tensors emit IR through their operators."""

from __future__ import annotations

import ast
import builtins
import difflib
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ...language import debugging, loops, math, operators
from ...language.promotion import cast, is_number, to_tensor
from ...language.source import SourceFunction
from ...language.values import constexpr, known, known_int, tensor, unwrap
from ..ir import CompilationError, InvalidIR, Location
from ..ir import types as t
from .structures import Undefined

if TYPE_CHECKING:
    from .kernel import KernelTracer

MAX_UNROLLED_TRIPS = 4096
_LONGEST_CONSTANT_BITS = 4096

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items},
    ast.Not: lambda value: operator.invert(operators.truth(value)) if isinstance(value, tensor) else not value,
}


def _on_tensors(python: Callable[..., Any], run_time: Callable[..., Any]) -> Callable[..., Any]:
    """A builtin that follows Python on constants."""
    return lambda *args, **kwargs: (run_time if any(isinstance(a, tensor) for a in args) else python)(*args, **kwargs)


def _isinstance(value: Any, kind: Any) -> bool:
    return not isinstance(value, tensor) if kind is constexpr else isinstance(value, kind)


_BUILTINS: dict[str, Any] = {
    **{name: getattr(builtins, name) for name in "len list tuple int float bool str getattr hasattr".split()},
    **{name: getattr(builtins, name) for name in "zip enumerate reversed sorted sum all any round divmod".split()},
    **{name: getattr(builtins, name) for name in "ValueError TypeError RuntimeError NotImplementedError".split()},
    "isinstance": _isinstance,
    "range": loops.range,
    "print": debugging.device_print,
    "abs": _on_tensors(abs, math.abs),
    "min": _on_tensors(min, lambda *args, **kw: functools.reduce(lambda x, y: operators.minimum(x, y, **kw), args)),
    "max": _on_tensors(max, lambda *args, **kw: functools.reduce(lambda x, y: operators.maximum(x, y, **kw), args)),
}
_CONVERSIONS = {int: t.int32, float: t.float32, bool: t.int1}
# A global of any other kind could change in place, where no launch would notice.
_IMMUTABLE_GLOBALS = (int, float, str, tuple, type(None), enum.Enum, t.Type, types.ModuleType, constexpr)


def _suggestion(name: str, candidates: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, [other for other in candidates if not other.startswith("_")], n=1)
    return f"; did you mean `{close[0]}`?" if close else ""


class Expressions:
    """One call of a `@jit` function, as far as expressions go."""

    def __init__(self, tracer: KernelTracer, function: SourceFunction, scope: dict[str, Any]) -> None:
        self.tracer, self.function, self.scope = tracer, function, scope
        self.caller = tracer.location

    def visit(self, node: Any, *context: Any) -> Any:
        """Trace one node, and turn whatever goes wrong into an error on its line."""
        tracer, outer = self.tracer, self.tracer.location
        handler = getattr(self, f"on_{type(node).__name__}", None)
        end = node.end_col_offset if node.end_lineno == node.lineno else 0
        function = self.function
        tracer.location = where = Location(
            function.file, node.lineno, node.col_offset, end, function.__name__, self.caller, function.in_library
        )
        try:
            if handler is None:
                raise CompilationError(f"Python's {type(node).__name__} is not supported in a kernel", where)
            tracer.count_step()
            return handler(node, *context)
        except CompilationError:
            raise
        except RecursionError:
            raise CompilationError("the kernel is nested too deeply here", where) from None
        except Exception as error:
            prefix = "unsupported operands: " if isinstance(error, InvalidIR) else ""
            raise CompilationError(f"{prefix}{error}" or type(error).__name__, where) from None
        finally:
            tracer.location = outer

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        name, fn = node.id, self.function.fn
        if name in self.scope:
            value = self.scope[name]
            if isinstance(value, Undefined):
                raise NameError(f"`{name}` is not defined here: {value.reason}")
            return value
        if name in fn.__code__.co_freevars:
            cell = (fn.__closure__ or ())[fn.__code__.co_freevars.index(name)]
            return self._captured(name, self.tracer.depend_on(cell, name))
        if name in fn.__globals__:
            return self._captured(name, self.tracer.depend_on(fn.__globals__, name))
        if name in _BUILTINS:
            return _BUILTINS[name]
        if hasattr(builtins, name):
            raise NameError(f"Python's `{name}` is not available in a kernel")
        raise NameError(f"`{name}` is not defined{_suggestion(name, [*self.scope, *fn.__globals__, *_BUILTINS])}")

    def _captured(self, name: str, value: Any) -> Any:
        if not (isinstance(value, _IMMUTABLE_GLOBALS) or callable(value)):
            kind = type(value).__name__
            raise TypeError(f"the global `{name}` is a {kind}: pass it as an argument, or wrap it in tl.constexpr()")
        return unwrap(value)

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        if not hasattr(owner, name):
            if name == "value" and not isinstance(owner, types.ModuleType):
                return known(owner, "the owner of .value")
            if is_number(owner) and hasattr(tensor, name):
                return getattr(to_tensor(owner), name)
            what = f"`{ast.unparse(node.value)}`" + ("" if isinstance(owner, types.ModuleType) else f", {owner!r},")
            raise AttributeError(f"{what} has no attribute `{name}`{_suggestion(name, dir(owner))}")
        if isinstance(owner, types.ModuleType | type) and name in vars(owner):
            self.tracer.depend_on(vars(owner), name)
        return unwrap(getattr(owner, name))

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(owner, tuple | list) and not isinstance(index, slice):
            index = known_int(index, "an index into a tuple")
        return unwrap(owner[index])

    def on_Slice(self, node: ast.Slice) -> slice:
        parts = (node.lower, node.upper, node.step)
        return slice(*(part and known(self.visit(part), "a slice's bound") for part in parts))

    def items(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += self.unrolled(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]
        return found

    def unrolled(self, iterable: Any) -> list[Any]:
        items = iterable.unrolled() if isinstance(iterable, loops.range) else iterable
        found = [item for _, item in zip(range(MAX_UNROLLED_TRIPS + 1), items)]
        if len(found) > MAX_UNROLLED_TRIPS:
            raise ValueError(f"a loop is unrolled at most {MAX_UNROLLED_TRIPS} times: use range() for a longer one")
        return found

    def on_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.items(node.elts))

    def on_List(self, node: ast.List) -> tuple[Any, ...]:
        # A list that could change in place would leak values out of branches and loops.
        return tuple(self.items(node.elts))

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        outer, self.scope, found = self.scope, dict(self.scope), []

        def expand(clauses: list[ast.comprehension]) -> None:
            if not clauses:
                found.append(self.visit(node.elt))
                return
            for item in self.unrolled(self.visit(clauses[0].iter)):
                self.bind(clauses[0].target, item)
                if all(known(self.visit(test), "a comprehension's condition") for test in clauses[0].ifs):
                    expand(clauses[1:])

        expand(node.generators)
        self.scope = outer
        return tuple(found)

    on_GeneratorExp = on_ListComp

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            parts = self.unrolled(value)
            if len(parts) != len(target.elts):
                raise ValueError(f"cannot unpack {len(parts)} values into {len(target.elts)} names")
            for inner, part in zip(target.elts, parts):
                self.bind(inner, part)
        else:
            raise TypeError(f"cannot assign to `{ast.unparse(target)}`: tiles and tuples never change; use tl.where")

    def on_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(self.visit(part) for part in node.values)

    def on_FormattedValue(self, node: ast.FormattedValue) -> str:
        value = known(self.visit(node.value), "a value in an f-string")
        value = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion, unwrap)(value)
        return format(value, self.visit(node.format_spec) if node.format_spec else "")

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _OPERATORS[type(node.op)](self.visit(node.operand))

    def on_BinOp(self, node: ast.BinOp) -> Any:
        return self.binary(node.op, self.visit(node.left), self.visit(node.right))

    def binary(self, op: ast.operator, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and abs(left) > isinstance(op, ast.Pow):
            growth = {ast.Pow: left.bit_length() * right, ast.LShift: right, ast.Mult: left.bit_length()}
            if growth.get(type(op), 0) > _LONGEST_CONSTANT_BITS:
                raise OverflowError("this constant is too large")
        return _OPERATORS[type(op)](left, right)

    def on_Compare(self, node: ast.Compare) -> Any:
        def comparisons() -> Iterable[Any]:
            left = self.visit(node.left)
            for op, comparator in zip(node.ops, node.comparators):
                right = self.visit(comparator)
                yield _OPERATORS[type(op)](left, right)
                left = right

        return self._logic(comparisons(), conjunction=True)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._logic(map(self.visit, node.values), isinstance(node.op, ast.And))

    def _logic(self, operands: Iterable[Any], conjunction: bool) -> Any:
        """Constants short-circuit as in Python; tensors combine elementwise."""
        tensors, last = [], None
        for last in operands:
            if isinstance(last, tensor):
                tensors.append(last)
            elif bool(last) != conjunction:
                return last
        combine = operators.logical_and if conjunction else operators.logical_or
        return functools.reduce(combine, tensors) if tensors else last

    def on_Call(self, node: ast.Call) -> Any:
        callee, args, kwargs = self.visit(node.func), self.items(node.args), {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            kwargs.update({keyword.arg: value} if keyword.arg else value)
        if not callable(callee):
            raise TypeError(f"`{ast.unparse(node.func)}` is {callee!r}, which cannot be called")
        if callee in (list, tuple, zip, enumerate, reversed):
            args = [self.unrolled(arg) if isinstance(arg, loops.range) else arg for arg in args]
            return tuple(self.unrolled(callee(*args, **kwargs)))
        if isinstance(callee, type) and callee in _CONVERSIONS and len(args) == 1 and isinstance(args[0], tensor):
            return args[0] if callee is int and args[0].dtype.is_int64() else cast(args[0], _CONVERSIONS[callee])
        return unwrap(callee(*args, **kwargs))
