"""Traces a kernel, with every call inlined, into a block-IR function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...language.semantics.source import SourceFunction
from ...language.semantics.tracing import ACTIVE, Tracer
from ...language.semantics.values import Composite, like, tensor, unwrap
from ..analysis.index.grid import most_programs
from ..ir import CompilationError, Function, Location, Op, Options, Parameter, Target, Value
from ..ir.types import Type
from .dependencies import Dependencies, Dependency
from .long_loops import widen_long_loops
from .polling import mark_polling_loads
from .read_only import check_read_only
from .statements import Call

MAX_CALL_DEPTH = 40
MAX_CALLS = 10_000
MAX_STEPS = 400_000  # syntax nodes visited and operations emitted, after inlining and unrolling
_TOO_LARGE = f"unrolled and inlined, the kernel passes the limit of {MAX_STEPS} steps: use range() for long loops"


@dataclass(frozen=True)
class Known:
    """A run-time argument whose value the specialisation fixes. Unlike a constexpr it keeps its type."""

    value: int
    type: Type


class KernelTracer(Tracer):
    def __init__(self, target: Target, options: Options) -> None:
        super().__init__(target, options)
        self.dependencies = Dependencies()
        self.parameters: list[Parameter] = []
        self.maybe_long_loops: set[Op] = set()  # see long_loops.py
        self.depth = self.calls = self.steps = 0

    def count_step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise ValueError(_TOO_LARGE)

    def unrolling(self, items: Sequence[Any]) -> Iterator[Any]:
        """The items of an unrolled loop. One that is on course to pass the limit by far is refused without waiting."""
        start = self.steps
        for done, item in enumerate(items):
            spent = self.steps - start
            if spent > MAX_STEPS // 16 and spent * len(items) > 4 * MAX_STEPS * done:
                raise ValueError(_TOO_LARGE)
            yield item

    def append(self, op: Op) -> Op:
        self.steps += 2
        return super().append(op)

    def call(self, function: SourceFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.inline(function, bound.arguments)

    def inline(self, function: SourceFunction, arguments: Mapping[str, Any]) -> Any:
        if self.depth >= MAX_CALL_DEPTH:
            raise CompilationError(f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}", self.location)
        if self.calls >= MAX_CALLS:
            raise CompilationError(f"inlined, the kernel passes the limit of {MAX_CALLS} calls", self.location)
        self.depth, self.calls = self.depth + 1, self.calls + (not function.in_library)
        result = Call(self, function, {name: unwrap(value) for name, value in arguments.items()}).result()
        self.depth -= 1
        return result

    def argument(self, description: Any) -> Any:
        if isinstance(description, Parameter):
            self.parameters.append(description)
            self.block.args.append(Value(description.type))
            return tensor(self.block.args[-1])
        if isinstance(description, Known):
            return tensor(self.constant(description.value, description.type))
        if isinstance(description, Composite):
            return description.__with_parts__([self.argument(part) for part in description.__parts__()])
        if isinstance(description, tuple | list):
            return like(description, [self.argument(item) for item in description])
        return description + 0.0 if isinstance(description, float) else description  # as in Triton, -0.0 is +0


def trace(
    kernel: SourceFunction, arguments: Mapping[str, Any], target: Target, options: Options
) -> tuple[Function, list[Dependency]]:
    """Each argument is a `Parameter`, a `Known`, a constexpr's value, or a tuple or composite of those."""
    tracer = KernelTracer(target, options)
    token = ACTIVE.set(tracer)
    try:
        tracer.inline(kernel, {name: tracer.argument(description) for name, description in arguments.items()})
    except CompilationError as error:
        # Its message has the kernel's own chain of calls; the tracer's frames would only bury that.
        error.__context__ = None
        raise error.with_traceback(None) from None
    finally:
        ACTIVE.reset(token)
    location = Location(kernel.file, kernel.tree.lineno, function=kernel.__name__)
    disabled = frozenset(options.disable) | (frozenset() if options.enable_fp_fusion else {"fma-contraction"})
    function = Function(kernel.__name__, tracer.parameters, tracer.block, location, disabled=disabled)
    check_read_only(function)
    mark_polling_loads(function)
    if function.allows("small-grids") and not options.large_grid:
        function.most_programs = most_programs(function)
    widen_long_loops(function, tracer.maybe_long_loops)
    return function, list(tracer.dependencies.found.values())
