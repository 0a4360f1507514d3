"""Printing, assertions, barriers, and promises to the compiler."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from ..compiler.ir.errors import CompileTimeAssertionFailure
from .operators import logical_or, truth
from .semantics.promotion import broadcast_together, cast, to_tensor
from .semantics.tracing import tracer
from .semantics.values import known, known_int, sequence, tensor, unwrap


def static_assert(cond: Any, msg: str = "") -> None:
    """Fail the compilation, with `msg`, unless the constant `cond` is true."""
    if not known(cond, "static_assert's condition"):
        raise CompileTimeAssertionFailure(f"static assertion failed{f': {msg}' if msg else ''}", tracer().location)


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Print while the kernel compiles. A run-time value shows as its type."""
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
    """Wait until all the threads of this program get here, and see what they have written."""
    tracer().emit("barrier")


def assume(cond: Any) -> tensor | None:
    """A promise. The compiler makes use of `x >= 0` and `x > 0` on integers, and ignores the rest."""
    test = truth(cond).handle.made_by("le", "lt")
    if test is None or test.operands[0].constant != 0 or not test.operands[1].dtype.is_int_signed():
        return None
    subject = test.operands[1]
    return tensor(tracer().op("hint", subject, fact="non_negative", values=(1,) * max(1, len(subject.shape))))


def _hint(fact: str, input: Any, values: Any) -> Any:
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


def multiple_of(input: Any, values: Any) -> Any:
    """`input`, with a promise for each axis: each run of consecutive elements starts at a multiple of `values`."""
    return _hint("divisibility", input, values)


def max_contiguous(input: Any, values: Any) -> Any:
    """`input`, with a promise for each axis: it counts up by one in aligned runs of `values` elements."""
    return _hint("contiguity", input, values)


def max_constancy(input: Any, values: Any) -> Any:
    """`input`, with a promise for each axis: it is the same within aligned runs of `values` elements."""
    return _hint("constancy", input, values)
