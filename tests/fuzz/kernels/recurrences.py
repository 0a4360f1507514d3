"""Loops over time, whose loads a compiler wants to start early: also those under an `if`, and those that must not."""

from . import accesses, statements
from .kernel import Tile, cast, tamed

_OUTPUT_BOUND = 60
_NOWHERE = -(2**24)  # a table's entry for no row at all


class _Series:
    """Tensors with a row for each program and each step. The kernel has the names `t`, `steps` and `i`."""

    def __init__(self, k, size, count, dtype):
        self.k, self.size, self.count, self.dtype = k, size, count, dtype
        self.width = size - k.pick(0, 0, 0, 1, size // 4)
        self.pitch, self.rows = self.width + k.pick(0, 0, -self.width % 16), k.grid[0] * count
        self.stride = k.number(self.pitch, 0)
        self.masks = [f"(i < {k.number(self.width, 0)})"] * (self.width < size)

    def tensor(self, dtype, **contents):
        return self.k.buffer(dtype, 0, (max(self.rows, 1) - 1) * self.pitch + self.width - 1, **contents)

    def table(self, dtype, **contents):
        return f"tl.load({self.k.buffer(dtype, 0, self.rows - 1, **contents).name} + pid * steps + t)"

    def load(self, buffer, row="(pid * steps + t)", masks=(), place="i"):
        masks = " & ".join([*self.masks, *masks])
        masked = f", mask={masks}, other=0" if masks else ""
        text = f"tl.load({buffer.name} + {row} * {self.stride} + {place}{masked})"
        return cast(Tile(text, (self.size,), buffer.dtype, _OUTPUT_BOUND), self.dtype)


def _term(k, series, out):
    """A tile to add, and the condition, if any, without which its load would leave its tensor."""
    kind = k.pick("plain", "plain", "scaled", "invariant", "indirect", "paged", "next", "written")
    dtype = k.pick("float32", "float16", "bfloat16", "int32")
    if kind == "written":
        distance, place = k.pick(1, 1, 2, 0, -1, 5), k.pick("i", "i", f"({series.width - 1} - i)")
        row, is_there = f"(pid * steps + t - {distance})", f"(t >= {distance}) & (t - {distance} < steps)"
        source, is_masked = k.twin(out) if k.chance(40) else out, k.chance(50)
        accesses.order_lanes(k)
        return series.load(source, row, [is_there] * is_masked, place), None if is_masked else is_there
    source = series.tensor(dtype)
    if kind == "paged":
        entries = (_NOWHERE, _NOWHERE, 0, series.rows // 2, max(series.rows - 1, 0))
        page = k.assign("n", series.table("int32", values=entries, data="listed"))
        return series.load(source, f"{page}.to(tl.int64)"), f"{page} >= 0"
    if kind == "indirect":
        return series.load(source, series.table("int32", values=(0, max(series.rows - 1, 0)))), None
    if kind == "next":
        return series.load(source, "(pid * steps + t + 1)"), "t + 1 < steps"
    x = series.load(source, "(pid * steps)") if kind == "invariant" else series.load(source)
    return f"{x} * {series.table(series.dtype)}" if kind == "scaled" else x, None


def _add_a_term(k, series, out):
    term, needed = _term(k, series, out)
    line = "state = " + k.pick("state + {}", "{} - state", "tl.maximum(state, {})").format(term)
    conditions = [needed] * bool(needed)
    if k.chance(30):
        conditions.append(k.pick(statements.some_iterations(k, "t", series.count), "j == 0", "j != 0"))
    if not conditions:
        return k.say(line)
    with k.block(f"if {' and '.join(f'({condition})' for condition in conditions)}:"):
        k.say(line)
    if k.chance(30):
        with k.block("else:"):
            k.say(f"state = state - {series.load(series.tensor('float32'))}")


def recurrence(k):
    size, count = k.pick(64, 128, 32, 256, 16, 1024, 4096), k.pick(5, 9, 3, 12, 20, 2, 1, 0)
    count = min(count, 6) if size > 256 else count
    k.start((k.pick(1, 2, 3),))
    series = _Series(k, size, count, k.pick("float32", "float32", "int32"))
    out = series.tensor(k.pick("float32", "float16", "int32"), written=True)
    k.say(f"steps, i = {k.number(count, 20)}, tl.arange(0, {size})")
    k.say(f"state, shift = tl.zeros(({size},), tl.{series.dtype}), pid")
    settings = f", num_stages={k.between(1, 4)}" * k.chance(35) + f", loop_unroll_factor={k.pick(2, 3)}" * k.chance(20)
    state = Tile("state", (size,), series.dtype, 2**20)
    with k.block(f"for j in tl.range(0, steps{settings}):", count):
        k.say(f"t = {k.pick('j', 'j', 'steps - 1 - j')}")
        for percent in (100, 70, 40):
            with k.choices.scope():
                if k.chance(percent):
                    _add_a_term(k, series, out)
        if k.chance(25):
            with k.block(f"if {statements.some_iterations(k, 't', count)}:"):
                k.say("shift += t")
            k.say("state += shift % 5")
        if k.chance(20):
            k.say(f"state += tl.max({cast(state, 'int32')}, 0) % 7")
        if k.chance(15) and not k.portable:
            with k.block(f"if not ({statements.some_iterations(k, 't', count)}):"):
                k.say(k.pick("continue", "break"))
        if k.chance(70):
            accesses.order_lanes(k)
            pointers, masked = f"{out.name} + (pid * steps + t) * {series.stride} + i", ", mask=" * bool(series.masks)
            k.say(
                f"tl.store({pointers}, {cast(tamed(state, _OUTPUT_BOUND), out.dtype)}{masked}{''.join(series.masks)})"
            )
    accesses.store(k, state)
