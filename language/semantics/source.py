"""A `@jit` function as source. Kernels can call it; the runtime's subclass can also be launched."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any

from ...compiler.ir import CompilationError, Location
from .tracing import tracer
from .values import F, unwrap

_LANGUAGE = __name__.partition("semantics.")[0]  # the start of the name of each module of the language


class SourceFunction:
    __name__: str
    __iter__ = None  # or Python would iterate for ever through a subclass's `kernel[grid]`

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not inspect.isfunction(fn):
            raise TypeError(f"@jit takes a function defined with `def`, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        fn = inspect.unwrap(fn, stop=lambda wrapper: not inspect.isfunction(vars(wrapper)["__wrapped__"]))
        self.fn, self.signature = fn, inspect.signature(fn)
        self.file = fn.__code__.co_filename
        self.in_library = (fn.__module__ or "").startswith(_LANGUAGE)
        # Read now, because the file may be edited before the first launch.
        # For bare code, `inspect` searches every module. For a function it does not, but it follows a wrapper.
        is_plain = os.path.isfile(self.file) and not hasattr(fn, "__wrapped__")
        try:
            lines, self.first_line = inspect.getsourcelines(fn if is_plain else fn.__code__)
        except OSError:
            lines, self.first_line = [], fn.__code__.co_firstlineno
        self.src = "".join(lines)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition's syntax, with the line and column numbers of its file."""
        where = Location(self.file, self.first_line, function=self.__name__)
        if not self.src:
            message = f"the source of {self.__name__} cannot be read: define it in a file or a notebook cell"
            raise CompilationError(message, where)
        if self.fn.__code__.co_name == "<lambda>" or inspect.iscoroutinefunction(self.fn):
            raise CompilationError("a @jit function must be defined with a plain `def`", where)
        # Dedenting would shift the columns and break multi-line strings, so an indented definition gets a parent.
        indented = self.src[0] in " \t"
        module = ast.parse("\n" * (self.first_line - 1 - indented) + "if 1:\n" * indented + self.src)
        definition = next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)
        code = self.fn.__code__
        if definition is None or definition.name not in (code.co_name, code.co_qualname.rpartition(".")[2]):
            message = f"the file of {self.__name__} has been edited since it was imported: import it again"
            raise CompilationError(message, where)
        return definition

    def get_capture_scope(self) -> dict[str, Any]:
        """The globals and the closure's variables."""
        return self.fn.__globals__ | dict(inspect.getclosurevars(self.fn).nonlocals)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return tracer().call(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<jit function {self.__name__}>"


def with_source(fn: Callable[..., Any], text: str) -> Callable[..., Any]:
    """The function that `text` defines, with the globals of `fn`. Decorators in the text are left out."""
    text = textwrap.dedent(text)
    text = text[re.search(r"^def |\Z", text, re.MULTILINE).start() :]  # type: ignore[union-attr]
    file = f"<source {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    defined: dict[str, Any] = {}
    exec(compile(text, file, "exec", dont_inherit=True), fn.__globals__, defined)
    if len(defined) != 1:
        raise ValueError("a kernel's source must define one function")
    return defined.popitem()[1]


def jit(fn: Callable[..., Any]) -> SourceFunction:
    """For library code written in the language. Code with no run-time control flow can be a plain function."""
    return SourceFunction(fn)


def constexpr_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Plain Python on constants, which kernels call while they compile and which the host can call too."""

    @functools.wraps(fn)
    def on_constants(*args: Any, **kwargs: Any) -> Any:
        return fn(*unwrap(args), **{name: unwrap(value) for name, value in kwargs.items()})

    vars(on_constants)["fn"] = fn
    return builtin(on_constants)


def builtin(fn: F) -> F:
    """Let kernels pass run-time values to a plain Python function, which then extends the language."""
    vars(fn)["extends_language"] = True
    return fn


def must_use_result(fn: Any, advice: str | bool = True) -> Any:
    """Make it an error for a kernel to call `fn` and discard the result. `@must_use_result("...")` adds advice."""
    if isinstance(fn, str):
        return functools.partial(must_use_result, advice=fn)
    fn._must_use_result = advice
    return fn
