"""Blocks of random statements, with loops, branches and early exits."""

from dataclasses import replace

from . import accesses, elementwise, expressions
from .expressions import operand, some
from .kernel import Index, Tile, cast, tamed

_VARIABLE_BOUND = 60


def _condition(k):
    with k.choices.scope():
        kind, index = k.pick("index", "index", "parity", "data", "argument"), k.pick(*k.indices[::-1])
        if kind == "data":
            return f"tl.sum({cast(some(k, (1, 2)), 'int32')}) % 2 == 0"
        if kind == "argument":
            return f"pid * 0 + {k.number(k.between(0, 2), 30)} > 0"
        return f"{index} % 2 == 0" if kind == "parity" else f"{index} {k.pick('>', '==', '<')} {k.between(0, 2)}"


def some_iterations(k, iteration, count):
    """A condition that holds in some of a loop's `count` iterations, which are numbered from 0."""
    with k.choices.scope():
        kind = k.pick("but one", "parity", "table", "table", "argument", "program")
        if kind == "table":
            return f"tl.load({k.buffer('int32', 0, count, values=(0, 2)).name} + {iteration}) != 0"
        if kind == "argument":
            return f"{k.argument(k.pick(2, 2, 0))} > 0"
        tests = {
            "but one": f"!= {k.pick(1, 0, count - 1)}",
            "parity": f"% 2 == {k.pick(0, 1)}",
            "program": "<= pid + 1",
        }
        return f"{iteration} {tests[kind]}"


def _declare(k):
    """Variables for a loop or a branch to change."""
    for _ in range(2):
        with k.choices.scope():
            if k.chance(60):
                x = tamed(some(k), _VARIABLE_BOUND)
                k.variables.append(k.let(replace(x, bound=1 if x.dtype == "int1" else _VARIABLE_BOUND)))


def _reassign(k):
    if k.variables:
        x = k.choices.among(k.variables)
        y = tamed(operand(k, x.shape, x.dtype), x.bound)
        if k.chance(60) and x.dtype != "int1":
            y = tamed(replace(x, text=f"({x} + {y})", bound=x.bound + y.bound), x.bound)
        k.say(f"{x} = {y}")


def _branch(k):
    _declare(k)
    with k.block(f"if {_condition(k)}:"):
        body(k, 2)
    if k.chance(50):
        with k.block("else:"):
            body(k, 2)


def _leave(k):
    ways = ["break", "continue"] * (k.in_loop and not k.portable)
    ways += ["return"] * (k.depth == 1 or not k.portable)
    if ways:
        with k.block(f"if {_condition(k)}:"):
            k.say(k.pick(*ways))


def _loop_header(k):
    """Its text, a first line for its body, its counter, and the most iterations that it runs."""
    kind, counter, iterations = (
        k.pick("range", "range", "tl.range", "static", "while"),
        k.name("j"),
        k.pick(2, 3, 4, 1, 0, 5),
    )
    start, step = k.pick(0, 0, 0, 1, -2), k.pick(1, 1, 1, 2, 3, -1, -2)
    if kind == "static":
        iterations = min(iterations, 2)
        return (
            f"for {counter} in tl.static_range({iterations}):",
            None,
            Index(f"({counter} + pid * 0)", 0, iterations),
            iterations,
        )
    if kind == "while":
        k.say(f"{counter} = pid * 0")
        return (
            f"while {counter} < {k.number(iterations, 30)}:",
            f"{counter} += 1",
            Index(counter, 0, iterations),
            iterations,
        )
    stop = start + iterations * step - k.between(0, abs(step) - 1) * (1 if step > 0 else -1)
    end = k.number(stop, 25) + (f" - pid % 3 * {step}" if k.chance(30) else "")
    stride = step if k.portable and step < 0 else k.number(step)
    settings = f", num_stages={k.between(1, 4)}" * k.chance(70) + f", loop_unroll_factor={k.pick(2, 3)}" * k.chance(40)
    settings *= kind == "tl.range"
    index = Index(counter, *sorted((start, start + iterations * step)))
    return f"for {counter} in {kind}({k.number(start)}, {end}, {stride}{settings}):", None, index, iterations


def _loop(k):
    _declare(k)
    shape, dtype, step = k.shape(), k.dtype(), k.pick(16, 64, 1, 8, -16, 3)
    streaming, summing = k.chance(50), k.chance(60)
    with k.choices.scope():
        if streaming:
            stream = accesses.view(k, shape, dtype, travel=5 * step)
            stream, step = replace(stream, pointers=k.assign("q", stream.pointers)), k.number(step)
            stream = replace(stream, mask=stream.mask and k.assign("m", stream.mask))
    total_type = k.pick("float32", "int32")
    total = summing and k.assign("s", f"tl.zeros({shape}, tl.{total_type})")
    with k.choices.scope():
        header, first, counter, iterations = _loop_header(k)
    with k.block(header, iterations, in_loop="static" not in header):
        if first:
            k.say(first)
        k.indices += [counter] * 2
        with k.choices.scope():
            if streaming:
                k.let(accesses.load_from(k, stream, shape))
                k.say(f"{stream.pointers} += {step}")
        body(k, 3, lambda: summing and k.say(f"{total} += {tamed(operand(k, shape, total_type), 1000)}"))
    if summing:
        k.let(Tile(total, shape, total_type, 1000 * max(iterations, 1)))


def _on_some(access):
    return lambda k: access(k, some(k))


_STRAIGHT = [
    *[expressions.arithmetic] * 7,
    *[expressions.reduce, expressions.rearrange] * 4,
    *[expressions.broadcast, expressions.scan, expressions.dot, _reassign] * 2,
    *map(_on_some, [accesses.store, accesses.shared_atomic, accesses.private_atomic]),
    *map(_on_some, [accesses.update_in_place, accesses.through_scratch, accesses.through_repeats]),
    *[expressions.convert, expressions.scramble, expressions.overwrite, elementwise.extremes, _leave],
]
_FOCUSED = {
    "order": [_on_some(accesses.through_repeats)] * 2,
    "overlap": [expressions.overwrite, _on_some(accesses.through_scratch)],
}


def body(k, length, finish=lambda: None):
    """Up to `length` statements. What they compute and nothing reads is stored, so that all of it is checked."""
    outer = set(k.tiles) if k.depth > 1 else set()
    for _ in range(length):
        with k.choices.scope():
            if k.chance(75):
                k.pick(
                    *_STRAIGHT,
                    *_FOCUSED.get(k.focus, []) * 4,
                    *[_loop, _loop, _loop, _branch, _branch] * max(3 - k.depth, 0),
                )(k)
    with k.choices.scope():
        finish()
    with k.choices.scope():
        if k.depth > 1 and k.chance(80):
            _reassign(k)
    for x in list(k.tiles):
        with k.choices.scope(x.place):
            if x in k.unused and x not in outer and k.chance(95):
                accesses.store(k, x)
