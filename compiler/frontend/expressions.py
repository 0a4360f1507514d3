"""Evaluates a kernel's expressions. Constants are plain Python values, and tensors emit IR through their operators."""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ...language import operators
from ...language.dtypes import type_of
from ...language.semantics.aggregates import Aggregate
from ...language.semantics.promotion import is_number, to_tensor
from ...language.semantics.source import SourceFunction
from ...language.semantics.values import constexpr, known, known_int, show, tensor, unwrap
from ..ir import CompilationError, Location
from ..ir import types as t
from .callbacks import Field, FormattedText, is_interpreted, kernel_breakpoint, kernel_print
from .dependencies import is_ours
from .lists import Lists
from .python_builtins import BUILTINS, call_marked_builtin, construct, unrolled
from .python_operators import operate
from .structures import Undefined, handles
from .wording import explain, misfit, suggestion, unsupported

if TYPE_CHECKING:
    from .kernel import KernelTracer

# A global of any other kind could change in place, where no launch would notice.
_IMMUTABLE_GLOBALS = (types.ModuleType, constexpr, numbers.Real, str, tuple, type(None), enum.Enum, t.Type)
# These emit next to nothing, and are most of a kernel's nodes: they get a location only if they go wrong.
_QUIET_NODES = frozenset({ast.Name, ast.Constant, ast.Attribute, ast.Tuple, ast.List, ast.Slice})
_ABSENT = object()


def named_inside(*nodes: ast.AST) -> list[str]:
    """The variables that `:=` sets there."""
    return [part.target.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.NamedExpr)]


class Expressions:
    """One call of a `@jit` function, as far as expressions go."""

    def __init__(self, tracer: KernelTracer, function: SourceFunction, scope: dict[str, Any]) -> None:
        self.tracer, self.function, self.scope = tracer, function, scope
        self.caller = tracer.location
        self.discarded: ast.expr | None = None  # the expression that is a statement by itself
        self.lists = Lists()

    def locate(self, node: Any) -> Location:
        function, end = self.function, node.end_col_offset if node.end_lineno == node.lineno else 0
        return Location(
            function.file, node.lineno, node.col_offset, end, function.__name__, self.caller, function.in_library
        )

    def visit(self, node: Any, *context: Any) -> Any:
        """Trace one node, and turn whatever goes wrong into an error on its line."""
        tracer, outer = self.tracer, self.tracer.location
        if node.__class__ not in _QUIET_NODES:
            tracer.location = self.locate(node)
        try:
            tracer.count_step()
            handler = getattr(self, "on_" + node.__class__.__name__, None)
            if handler is None:
                raise SyntaxError(unsupported(node))
            return handler(node, *context)
        except CompilationError:
            raise
        except Exception as error:
            raise CompilationError(explain(error), self.locate(node)) from None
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
            return self._captured(name, (fn.__closure__ or ())[fn.__code__.co_freevars.index(name)])
        if name in fn.__globals__:
            return self._captured(name, fn.__globals__)
        if name in BUILTINS:
            return BUILTINS[name]
        if hasattr(builtins, name):
            raise NameError(f"Python's `{name}` is not available in a kernel")
        near = suggestion(name, [*self.scope, *fn.__code__.co_freevars, *fn.__globals__, *BUILTINS])
        raise NameError(f"`{name}` is not defined{near}")

    def _captured(self, name: str, namespace: Any) -> Any:
        if self.function.in_library and isinstance(namespace, dict):
            return unwrap(namespace[name])
        value = self.tracer.dependencies.read(namespace, name)
        if not (isinstance(value, _IMMUTABLE_GLOBALS) or callable(value)):
            kind = type(value).__name__
            raise TypeError(f"the global `{name}` is a {kind}: pass it as an argument, or wrap it in tl.constexpr()")
        return unwrap(value)

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        value = getattr(owner, name, _ABSENT)
        if value is _ABSENT:
            return self._borrowed_attribute(node, owner)
        self.tracer.dependencies.note_attribute(owner, name)
        # A @jit function binds as a method only here: on the host, `self.kernel[grid](...)` must find the kernel.
        if isinstance(value, SourceFunction) and not isinstance(owner, type):
            if name not in getattr(owner, "__dict__", ()) and inspect.getattr_static(owner, name, None) is value:
                return types.MethodType(value, owner)
        return unwrap(value)

    def _borrowed_attribute(self, node: ast.Attribute, owner: Any) -> Any:
        """Constants are plain Python values here, so what Triton's wrappers of them have is supplied on demand."""
        name, what = node.attr, f"`{ast.unparse(node.value)}`"
        if not isinstance(owner, types.ModuleType):
            what += f", which is {show(owner)},"
            if name == "value" or name == "values" and isinstance(owner, tuple):
                return known(owner, "the owner of .value")
            if name == "type":
                return type_of(owner)
            if is_number(owner) and hasattr(tensor, name):
                return getattr(to_tensor(owner), name)
            if isinstance(owner, tuple) and hasattr(list, name):
                return self._list_method(ast.unparse(node.value), name)
        raise AttributeError(f"{what} has no attribute `{name}`{suggestion(name, dir(owner))}")

    def _list_method(self, variable: str, name: str) -> Callable[..., Any]:
        if not self.lists.may_change(variable, self.tracer.block):
            raise TypeError(
                "this list cannot change in place: make a new one, as in `items += [item]`. A list can change only "
                "through the variable that made it, while no other holds it, and not inside a run-time loop or branch"
            )

        def change(*args: Any, **kwargs: Any) -> Any:
            items = list(self.scope[variable])
            result = getattr(items, name)(*args, **kwargs)
            self.scope[variable] = unrolled(items)
            return result

        return change

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(owner, tuple | str) and not isinstance(index, slice):
            index = known_int(index, "an index into a tuple")
            if not -len(owner) <= index < len(owner):
                is_shape = not owner and isinstance(node.value, ast.Attribute) and node.value.attr == "shape"
                advice = ": a scalar or a pointer has no axes; pass a tensor's sizes as arguments" if is_shape else ""
                raise IndexError(f"index {index} is out of range for {show(owner)}{advice}")
        elif isinstance(owner, SourceFunction):
            raise TypeError(f"a kernel cannot launch another: call it, as in {owner.__name__}(...)")
        elif not hasattr(owner, "__getitem__"):
            raise TypeError(f"{show(owner)} cannot be indexed")
        return unwrap(owner[index])

    def on_Slice(self, node: ast.Slice) -> slice:
        parts = [part and self.visit(part) for part in (node.lower, node.upper, node.step)]
        return slice(*[part if part is None else known_int(part, "a slice's bound") for part in parts])

    def items(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += unrolled(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]
        return found

    def on_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.items(node.elts))

    def on_List(self, node: ast.List) -> tuple[Any, ...]:
        # A list that could change in place would leak values out of branches and loops.
        return tuple(self.items(node.elts))

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        if named_inside(node):
            raise SyntaxError("`:=` is not supported in a comprehension: write a loop over tl.static_range")
        outer, self.scope, found = self.scope, dict(self.scope), []

        def expand(clauses: list[ast.comprehension]) -> None:
            if not clauses:
                found.append(self.visit(node.elt))
                return
            for item in self.tracer.unrolling(unrolled(self.visit(clauses[0].iter))):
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
            self.lists.forget(target.id)
        elif isinstance(target, ast.Subscript) and isinstance(self.scope.get(ast.unparse(target.value)), tuple):
            self._list_method(ast.unparse(target.value), "__setitem__")(self.visit(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            parts = unrolled(value)
            if any(isinstance(inner, ast.Starred) for inner in target.elts):
                raise SyntaxError("`*` on the left of an assignment is not supported in a kernel: slice the tuple")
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
        return operate(node.op, self.visit(node.operand))

    def on_BinOp(self, node: ast.BinOp) -> Any:
        # `a + b + c + ...` is as deep as it is long, so the left side is walked and not recursed into.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.visit(chain[-1].left)
        for link in reversed(chain):
            right = self.visit(link.right)
            self.tracer.location = where = self.locate(link)
            try:
                value = operate(link.op, value, right)
            except Exception as error:
                raise CompilationError(explain(error), where) from None
        return value

    def on_Compare(self, node: ast.Compare) -> Any:
        def comparisons() -> Iterable[Any]:
            left = self.visit(node.left)
            for op, comparator in zip(node.ops, node.comparators):
                right = self.visit(comparator)
                yield operate(op, left, right)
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

    def _printed(self, node: ast.expr) -> list[Any]:
        """An argument of the interpreter's `print`, where an f-string may have run-time values in it."""
        if not isinstance(node, ast.JoinedStr):
            return self.items([node])
        parts = [
            Field(self.visit(part.value), part.conversion, self.visit(part.format_spec) if part.format_spec else "")
            if isinstance(part, ast.FormattedValue)
            else self.visit(part)
            for part in node.values
        ]
        return [FormattedText(tuple(parts))]

    def on_Call(self, node: ast.Call) -> Any:
        callee = self.visit(node.func)
        if callee is builtins.breakpoint:
            if node.args or node.keywords:
                raise TypeError("breakpoint() takes no arguments in a kernel")
            return kernel_breakpoint(self.function, self.scope)
        if callee is kernel_print and is_interpreted() and all(keyword.arg != "hex" for keyword in node.keywords):
            args = [value for argument in node.args for value in self._printed(argument)]
        else:
            args = self.items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            if not keyword.arg and not isinstance(value, dict):
                raise TypeError(f"`**` takes a dict, not {show(value)}")
            kwargs.update({keyword.arg: value} if keyword.arg else value)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("append", "insert"):
            self.lists.share(node)
        if not callable(callee):
            raise TypeError(f"`{ast.unparse(node.func)}` is {show(callee)}, which cannot be called")
        if node is self.discarded and (advice := getattr(callee, "_must_use_result", False)):
            message = f"the result of `{ast.unparse(node.func)}` is not used"
            raise ValueError(message if advice is True else f"{message}. {advice}")
        if getattr(callee, "__triton_builtin__", False) is True:
            self.tracer.dependencies.note_call(callee)
            return call_marked_builtin(callee, args, kwargs)
        if isinstance(callee, types.FunctionType | types.MethodType) and not is_ours(callee.__module__):
            self._check_plain_python(callee, (*args, *kwargs.values()))
        elif isinstance(callee, type) and issubclass(callee, Aggregate):
            self.tracer.dependencies.note_call(callee.__init__)
        try:
            return unwrap(construct(callee, args, kwargs) if isinstance(callee, type) else callee(*args, **kwargs))
        except TypeError:
            if inspect.isbuiltin(callee) and callee.__module__ != "builtins" and handles(args):
                raise TypeError(f"`{ast.unparse(node.func)}` cannot take run-time values: use tl's functions") from None
            if problem := misfit(callee, args, kwargs):
                raise TypeError(f"in the call of `{ast.unparse(node.func)}`: {problem}") from None
            raise

    def _check_plain_python(self, callee: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if isinstance(callee, types.FunctionType) and handles(arguments) and not hasattr(callee, "extends_language"):
            raise TypeError(f"`{callee.__name__}` is plain Python and cannot take run-time values: give it @tw.jit")
        if not isinstance(getattr(callee, "__func__", None), SourceFunction):
            self.tracer.dependencies.note_call(callee)
