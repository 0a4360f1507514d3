"""Loops over the tiles of an axis: counted or `while`, and with counters that come near their limits or wrap."""

from contextlib import contextmanager

from .. import accesses
from ..integers import range_of, typed, wrapped
from .matrices import is_small


def _counted(k, counter, axis, end, unroll):
    stages = k.pick(None, None, None, 1 + k.is_regular, 2, 3, 4)
    unroll = max(unroll, 1 + k.chance(5))
    settings = f", num_stages={stages}" * bool(stages) + f", loop_unroll_factor={unroll}" * (unroll > 1)
    loop, k.loop_start = f"tl.range({{}}{settings})" if settings else "range({})", (counter, 0)
    if axis.tiles == 1 and k.chance(60):
        return f"for {counter} in range(1):", f"{counter} * {axis.block}", []
    if k.chance(50):
        return f"for {counter} in {loop.format(f'0, {end}, {axis.block}')}:", counter, []
    return f"for {counter} in {loop.format(f'tl.cdiv({end}, {axis.block})')}:", f"{counter} * {axis.block}", []


def _far(k, counter, axis, end, longest):
    """A range that ends at its type's limit, which one more step would pass."""
    dtype, direction = k.pick(("int32", 1), ("int32", 1), ("int32", -1), ("int64", 1), ("uint32", 1))
    low, high = range_of(dtype)
    start = k.assign("n", typed(k, high - longest if direction > 0 else low + longest, dtype))
    stop, distance = (
        (f"{start} + ({end})", f"{counter} - {start}")
        if direction > 0
        else (f"{start} - ({end})", f"{start} - {counter}")
    )
    k.loop_start = counter, start
    return f"for {counter} in range({start}, {stop}, {direction * axis.block}):", f"({distance}).to(tl.int32)", []


def _wrapping(k, counter, axis):
    """A counter that only decides when the loop ends, which is after the last tile at the latest."""
    dtype, test = k.pick("int32", "int32", "int32", "int64", "uint32", "int16"), k.pick("<", "<", "<=", "!=", ">")
    low, high = range_of(dtype)
    step = k.pick((high - low) // 5 * 2, (high - low) // 9 * 4, axis.block) if "<" in test else axis.block
    last = {"!=": high + k.pick(1, 2) * step, ">": high + 1}.get(test) or high - k.pick(0, 1, 15)
    limit = typed(k, {"<=": last - 1, ">": 0}.get(test, last), dtype)
    k.say(f"{counter} = {typed(k, wrapped(last - axis.tiles * step, dtype), dtype)}")
    at, step = k.assign("j", "0"), typed(k, step, dtype)
    k.loop_start = at, 0
    return f"while {counter} {test} {limit}:", at, [f"{counter} += {step}", f"{at} += {axis.block}"]


def _while(k, counter, axis, end, longest):
    form = k.pick(*["positions"] * 4, "tiles", "left", "far", "wrapping", "wrapping", "wrapping")
    if form == "wrapping":
        return _wrapping(k, counter, axis)
    end, block = k.assign("n", f"pid * 0 + {end}" if end.isdigit() else end), axis.block
    first, at, step, tests = "0", counter, block, ["{j} < {end}"] * 3 + ["{j} <= {end} - 1", "{end} > {j}"]
    if form == "tiles":
        at, step, tests = f"{counter} * {block}", 1, ["{j} < tl.cdiv({end}, {block})", "{j} != tl.cdiv({end}, {block})"]
    elif form == "left":
        first, at, step, tests = end, f"({end} - {counter})", -block, ["{j} > 0", "{j} >= 1"]
    elif form == "far":  # from the largest int32, the bound wraps and nothing runs
        first = k.assign("n", typed(k, 2**31 - 1 - k.pick(*[-(-longest // block) * block] * 3, 0), "int32"))
        at, tests = f"({counter} - {first})", [f"{{j}} < {first} + {{end}}"]
    k.say(f"{counter} = {first}")
    k.loop_start = counter, first
    step = k.number(step) if k.chance(20) else step
    return f"while {k.pick(*tests).format(j=counter, end=end, block=block)}:", at, [f"{counter} += {step}"]


@contextmanager
def walk(k, axis, end=None, beyond=0, unroll=1):
    """A loop that gives the position of each tile up to `end`, and may go on for `beyond` more."""
    with k.choices.scope():
        counter, longest = k.name("j"), axis.length + beyond * axis.block
        end = (end or axis.size) + f" + {beyond * axis.block}" * bool(beyond)
        if "while" in k.habits:
            header, at, steps = _while(k, counter, axis, end, longest)
        elif "far" in k.habits:
            header, at, steps = _far(k, counter, axis, end, longest)
        else:
            header, at, steps = _counted(k, counter, axis, end, unroll)
        if "first" in k.habits and k.chance(25):  # a flag tells the first iteration from the rest
            k.loop_start = k.assign("f", "1"), 1
            steps.append(f"{k.loop_start[0]} = 0")
    with k.block(header, axis.tiles):
        yield at
        for step in steps:
            k.say(step)


def first_iteration(k):
    counter, start = k.loop_start
    tests = ["{0} == {1}", "{0} == {1}", "{1} == {0}", "not ({0} != {1})"] + ["{0} < 1", "not ({0} > 0)"] * (start == 0)
    return k.pick(*tests).format(counter, start)


def treat_the_first_apart(k, total):
    """If that is the kernel's habit. `total` is what the loop's dots add to."""
    if "first" not in k.habits:
        return
    with k.choices.scope():
        how = k.pick("started", "started", "rescaled", "chosen", "stored" if is_small(k) else "chosen")
        if how == "chosen":
            return k.say(f"{total} = tl.where({first_iteration(k)}, 1, {total})")
        with k.block("if {} != {}:".format(*k.loop_start) if how == "rescaled" else f"if {first_iteration(k)}:"):
            row = accesses.load(k, total.shape[1:], total.dtype)
            if how == "stored":
                accesses.store(k, row)
            k.say(f"{total} = -{total}" if how == "rescaled" else f"{total} += {row}[None, :]")
        if k.chance(25):
            with k.block("else:"):
                k.say(f"{total} = 1 - {total}")
