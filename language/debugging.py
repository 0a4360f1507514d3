"""Printing, assertions, barriers, and promises to the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compiler.ir import types as t
from ..compiler.ir.errors import CompileTimeAssertionFailure
from .operators import logical_or, truth
from .semantics.promotion import broadcast_together, cast, to_tensor
from .semantics.tracing import tracer
from .semantics.values import known, known_int, sequence, tensor, unwrap


def static_assert(cond: Any, msg: str = "") -> None:
    if not known(cond, "static_assert's condition"):
        raise CompileTimeAssertionFailure(f"static assertion failed{f': {msg}' if msg else ''}", tracer().location)


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    print(*(v.type if isinstance(v, tensor) else v for v in values), sep=sep, end=end, file=file, flush=flush)


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Print `prefix` and the arguments at run time, a line for each element."""
    if not isinstance(unwrap(prefix), str):
        prefix, args = "", (prefix, *args)
    values = [to_tensor(arg) for arg in args]
    values = [cast(v, t.float32) if v.dtype.is_floating() and v.dtype.bits < 32 and not hex else v for v in values]
    together = len({value.shape for value in values} - {()}) == 1
    for group in [broadcast_together(*values)] if together else [[value] for value in values] or [[]]:
        tracer().emit("print", *(value.handle for value in group), prefix=unwrap(prefix), hex=bool(hex))


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Stop the launch if `cond` is false. It is checked only under `debug=True`."""
    holds = truth(cond) if unwrap(mask) is None else logical_or(cond, ~truth(mask))
    if tracer().options.debug:
        tracer().emit("assert", holds.handle, message=str(known(msg, "the message")))


def expect_zero(x: Any, mask: Any) -> Any:
    """`x` itself, which under `debug=True` is asserted to be zero where `mask` is true."""
    device_assert(to_tensor(x) == 0, "expect_zero found a value that is not zero", mask)
    return x


def debug_barrier() -> None:
    tracer().emit("barrier")


def assume(cond: Any) -> tensor | None:
    """A promise. The compiler makes use of `x >= 0` and `x > 0` on integers, and ignores the rest."""
    test = truth(cond).handle.made_by("le", "lt")
    if test is None or test.operands[0].constant != 0 or not test.operands[1].dtype.is_int_signed():
        return None
    subject = test.operands[1]
    return tensor(tracer().op("hint", subject, fact="non_negative", values=(1,) * max(1, len(subject.shape))))


def _hint(name: str, fact: str) -> Callable[[Any, Any], Any]:
    def hint(input: Any, values: Any) -> Any:
        input, values = unwrap((input, values))
        if not isinstance(input, tensor):
            return input
        sizes = [known_int(value, "a hint") for value in sequence(values)]
        if len(sizes) != max(1, len(input.shape)) or min(sizes) < 0:
            raise ValueError(f"a hint on {input.type} takes one positive value for each axis, not {sizes}")
        if input.handle.constant is not None:
            return input
        # Only the power of two in a size is of use; a run of 96 is three runs of 32.
        return tensor(tracer().op("hint", input.handle, fact=fact, values=tuple(size & -size or 1 for size in sizes)))

    hint.__name__ = hint.__qualname__ = name
    return hint


multiple_of = _hint("multiple_of", "divisibility")
max_contiguous = _hint("max_contiguous", "contiguity")
max_constancy = _hint("max_constancy", "constancy")
