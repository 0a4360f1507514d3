"""What a `for` can run over."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .semantics.values import known, known_int, unwrap

MAX_UNROLLED_ITERATIONS = 4096


def check_unrolling(iterations: int) -> None:
    if iterations > MAX_UNROLLED_ITERATIONS:
        raise ValueError(
            f"the limit for an unrolled loop is {MAX_UNROLLED_ITERATIONS} iterations: use range() for a longer one"
        )


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, Any, Any]:
    first, second, step = unwrap((first, second, step))
    start, end = (0, first) if second is None else (first, second)
    return start, end, 1 if step is None else step


class range:
    """A loop at run time. `num_stages` sets the depth of its software pipelining, and on a GPU `loop_unroll_factor`
    unrolls it, unless it can leave early. The compiler makes the other choices itself."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        self.start, self.end, self.step = _bounds(arg1, arg2, step)
        self.num_stages = None if known(num_stages, "num_stages") is None else known_int(num_stages, "num_stages")
        factor = known(loop_unroll_factor, "loop_unroll_factor")
        self.unroll = 1 if factor is None else known_int(factor, "loop_unroll_factor")
        check_unrolling(self.unroll)

    def unrolled(self) -> builtins.range:
        """The values of the loop's variable, for a loop whose bounds are constants."""
        start, end, step = (known_int(x, "an unrolled loop's bound") for x in (self.start, self.end, self.step))
        if step == 0:
            raise ValueError("range's step must not be zero")
        check_unrolling((end - start) // step)
        return builtins.range(start, end, step)

    def __repr__(self) -> str:
        return "a range"

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...


class static_range:
    """A loop that is unrolled, so that its variable is a constexpr."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        self.values = range(arg1, arg2, step).unrolled()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __repr__(self) -> str:
        return "a static_range"

    def __len__(self) -> int:
        return len(self.values)


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """The test of a `while`, with a hint that the compiler does not need."""
    return arg1
