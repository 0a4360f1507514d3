"""Loops whose bounds and steps reach the limits of their type. Python's own `range` says what they must count."""

from .integers import range_of, typed
from .references import Listed

_MOST_TRIPS, _WIDTH = 12, 64
_MISCOUNTED = """
@tw.jit
def miscounted(start, stop, STEP: tl.constexpr, expected_count, expected_last):
    if PLAIN:
        return 0
    else:
        count, last = tl.zeros((), tl.int64), start
        for j in range(start, stop, STEP):
            count, last = count + 1, j
        return (count != expected_count) + 2 * (last != expected_last)
"""


def _range(k, dtype):
    """It may have more numbers than its type can count."""
    (low, high), trips = range_of(dtype), k.pick(3, 1, 2, 5, 9, 0)
    step = k.pick(1, 1, 1, 3, 64, min((high - low) // max(trips, 1), high), high)
    length = max(trips * step - k.pick(0, step - 1, step // 2), 0)
    last = max(high - length, low), high
    start, stop = k.pick(last, last, (low, min(low + length, high)), (low, high), (max(low, -3), high), (high, low))
    return range(-1 - start, -1 - stop, -step) if low and k.chance(35) else range(start, stop, step)


def _count_to_the_end(k):
    """A loop of 2^30 to 2^32 iterations, on the targets where LLVM works out its result without looping. For a
    card it does so only for some, and a loop that really runs takes minutes on one that is shared."""
    dtype, step = k.pick("int32", "int32", "int32", "uint32", "int64"), k.pick(1, 1, 2, 3)
    low, high = range_of("int32" if dtype == "int64" else dtype)
    start, stop = k.pick(low, max(low, -5), max(low, -1), 0, 1), high - k.pick(0, 0, 1, 7)
    numbers = range(-1 - start, -1 - stop, -step) if low and k.chance(35) else range(start, stop, step)
    bounds = f"{typed(k, numbers.start, dtype)}, {typed(k, numbers.stop, dtype)}, {numbers.step}"
    expected = f"{typed(k, len(numbers), 'int64')}, {typed(k, numbers[-1], dtype)}"
    suits_a_card = dtype == "int32" and len(numbers) >= 2**31 and step == 1
    k.prelude, k.only_on = _MISCOUNTED, ("cpu", "cuda") if suits_a_card else ("cpu",)
    k.say(f"tl.store({k.buffer('int32', 0, 0, written=True).name}, miscounted({bounds}, {expected}))")


def near_the_limits(k):
    """A loop that would be long leaves after a few iterations, as a search does."""
    k.start((1,))
    dtype = k.pick("int32", "int32", "int32", "uint32", "uint32", "int64", "int16", "uint8")
    numbers, left_after = _range(k, dtype), k.pick(3, 1, 7)
    is_search = (k.chance(20) or bool(numbers[_MOST_TRIPS:])) and not k.portable
    numbers = numbers if is_search or not numbers[_MOST_TRIPS:] else numbers[:left_after]
    seen = list(numbers[:left_after] if is_search else numbers)
    start, stop, step = (k.assign("n", typed(k, n, dtype)) for n in (numbers.start, numbers.stop, numbers.step))
    step = numbers.step if abs(numbers.step) < 100 and (k.chance(60) or k.portable) else step
    log, x = k.buffer("int64", 0, 2 * _MOST_TRIPS, written=True).name, k.buffer("int32", 0, len(seen) * _WIDTH - 1).name
    k.say(f"count, i, total = 0, tl.arange(0, {_WIDTH}), tl.zeros(({_WIDTH},), tl.int32)")
    settings = f", num_stages={k.between(1, 4)}" * k.chance(40) + f", loop_unroll_factor={k.pick(2, 3)}" * k.chance(30)
    with k.block(f"for j in tl.range({start}, {stop}, {step}{settings}):"):
        if is_search:
            with k.block(f"if count == {k.number(left_after)}:"):
                k.say("break")
        k.say(f"tl.store({log} + 2 * count + 1, j.to(tl.int64) >> 32)")
        k.say(f"tl.store({log} + 2 * count + 2, j.to(tl.int64) & 0xFFFFFFFF)")
        tests = f"j + i < {stop}", f"j + {step} > j", f"i < {stop} - j", "j + i >= 0", f"j == {start}", "j - i < j"
        k.say(f"total = total * 3 + tl.load({x} + count * {_WIDTH} + i, mask={k.pick(*tests)}, other=5)")
        k.say(f"total += tl.where({k.pick(*tests)}, j % 7, j // 5).to(tl.int32)")
        k.say("count += 1")
    k.say(f"tl.store({log}, count)")
    k.say(f"tl.store({k.buffer('int32', 0, _WIDTH - 1, written=True).name} + i, total)")
    k.references[log] = Listed((len(seen), *(half for j in seen for half in divmod(j, 2**32))))
    if k.chance(50) and not k.portable:
        _count_to_the_end(k)
