"""Kernels as Inductor writes them: one flat index, taken apart by `//` and `%`, for cat, pad, pooling and views."""

import math
from itertools import product

from .kernel import is_float


class _Output:
    """The kernel has the names `xindex` and `xmask`, and `x0`, `x1` and `x2` from the fastest axis to the slowest."""

    def __init__(self, k):
        self.k, self.dtype = k, k.pick("float32", "float32", "float16", "bfloat16", "int32", "int8", "int64")
        self.sizes = [
            k.pick(16, 8, 32, 48, 64, 12, 20, 7, 14, 34, 96, 130, 3),
            k.pick(4, 3, 8, 7, 2, 10),
            k.pick(2, 3, 5, 1),
        ]
        self.count, block = math.prod(self.sizes), k.pick(256, 128, 512, 1024, 64)
        k.start((-(-self.count // block),))
        wide = ".to(tl.int64)" * k.chance(12)
        k.say(f"xindex = pid{wide} * {block} + tl.arange(0, {block})[:]{wide}")
        is_whole = self.count % block == 0 and k.chance(80)
        k.say(
            f"xmask = tl.full([{block}], True, tl.int1)" if is_whole else f"xmask = xindex < {k.number(self.count, 0)}"
        )
        width, height = (k.argument(size) if k.chance(8) else size for size in self.sizes[:2])
        k.say(f"x0 = xindex % {width}")
        k.say(k.pick(f"x1 = xindex // {width} % {height}", f"x1 = xindex % ({width} * {height}) // {width}"))
        k.say(k.pick(f"x2 = xindex // ({width} * {height})", f"x2 = xindex // {width} // {height}"))

    def tensor(self, sizes):
        """Its name and its strides, which are those of a slice or a permutation now and then."""
        k, strides, extent = self.k, [0] * 3, 1
        for axis in k.choices.order(3) if k.chance(15) else range(3):
            strides[axis], extent = extent, extent * (sizes[axis] + k.pick(*[0] * 8, 1, 8))
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides))
        return k.buffer(self.dtype, 0, last).name, strides

    def compared(self, place, test, bound):
        k = self.k
        return k.assign("m", f"{place} {test} {k.pick(f'tl.full([1], {bound}, tl.int64)', bound)}")

    def load(self, tensor, places, masks=()):
        (name, strides), k = tensor, self.k
        terms = [f"{stride} * {place}" for stride, place in zip(strides, places) if place]
        if places[1:] == ["x1", "x2"] and strides[2] == strides[1] * self.sizes[1] and k.chance(70):
            terms[-2:] = [f"{strides[1]} * (xindex // {self.sizes[0]})"]
        other = k.pick(0, 0, 1) * (1.0 if is_float(self.dtype) else 1)
        hint = k.pick("", ', eviction_policy="evict_last"')
        text = f"tl.load({name} + ({' + '.join(terms)}), {' & '.join([*masks, 'xmask'])}, other={other}{hint})"
        return k.assign("v", text + ".to(tl.float32)" * is_float(self.dtype))


_PLACES = ("x0", "x1", "x2")


def _with(items, axis, item):
    return [*items[:axis], item, *items[axis + 1 :]]


def _cat(k, out):
    axis = k.pick(0, 0, 1)
    size, place, joined = out.sizes[axis], _PLACES[axis], None
    cuts = sorted({0, size, *(k.pick(size // 2, size // 4, size // 16 * 8, k.between(1, size)) for _ in range(2))})
    for start, stop in reversed(list(zip(cuts, cuts[1:]))):
        below = [out.compared(place, "<", stop)] * (stop < size or k.chance(30))
        masks = [out.compared(place, ">=", start)] * (start > 0 or k.chance(30)) + below
        piece = out.load(
            out.tensor(_with(out.sizes, axis, stop - start)), _with(_PLACES, axis, f"(({-start}) + {place})"), masks
        )
        joined = k.assign("v", f"tl.where({below[0]}, {piece}, {joined})") if joined else piece
    return joined


def _windows(k, out, strides, windows, pads):
    """A tile for each place in a window, masked where that may lie outside the source."""
    spans = zip(out.sizes, strides, windows, pads)
    sizes = [max((size - 1) * stride + window - pad - k.pick(pad, pad, 0, 1), 1) for size, stride, window, pad in spans]
    tensor = out.tensor([*sizes, out.sizes[2]])
    for shifts in product(*(range(-pad, window - pad) for window, pad in zip(windows, pads))):
        places, masks = [], []
        for axis, (shift, stride, size) in enumerate(zip(shifts, strides, sizes)):
            places.append(f"(({shift}) + {stride} * x{axis})" if shift or stride > 1 else f"x{axis}")
            masks += [out.compared(places[-1], ">=", 0)] if shift < 0 else []
            masks += [out.compared(places[-1], "<", size)] if (out.sizes[axis] - 1) * stride + shift >= size else []
        yield out.load(tensor, [*places, "x2"], masks)


def _pad(k, out):
    return next(_windows(k, out, (1, 1), (1, 1), (k.pick(1, 2, 4, 8, 0), k.pick(0, 1, 2))))


def _pool(k, out):
    stride, windows, pad = k.pick(2, 2, 1, 3), k.pick((2, 2), (2, 1), (3, 1), (3, 2), (4, 1)), k.pick(0, 0, 1)
    (pooled, *rest), combined = (
        _windows(k, out, (stride, stride), windows, (pad, pad)),
        k.pick("{} + {}", "tl.maximum({}, {})"),
    )
    for tile in rest:
        pooled = k.assign("v", combined.format(pooled, tile))
    return pooled


def _view(k, out):
    """Upsampled, repeated, rolled, flipped, reflected, strided or broadcast along one axis."""
    axis, factor = k.pick(0, 0, 1), k.pick(2, 4, 3, 8)
    size, x = out.sizes[axis], _PLACES[axis]
    place, extent = k.pick(
        (f"({x} // {factor})", -(-size // factor)),
        (f"({x} % {factor})", factor),
        (f"(({x} + {factor}) % {size})", size),
        (f"({size - 1} + (-1) * {x})", size),
        (f"tl.abs({x} - {factor})", max(size, factor + 1)),
        (f"({factor} * {x} + 1)", factor * size),
        (f"(({x} - {factor}) // 2 + {factor})", size + factor),  # a negative number's quotient rounds up
        (None, 1),
    )
    return out.load(out.tensor(_with(out.sizes, axis, extent)), _with(_PLACES, axis, place))


def flat(k):
    out, terms = _Output(k), []
    for percent in (100, 35):
        with k.choices.scope():
            if k.chance(percent):
                terms.append(k.pick(_cat, _cat, _pad, _pool, _view)(k, out))
    gap = k.pick(0, 0, 0, 0, 8, 3)  # as when it writes its part of a cat
    target = k.buffer(out.dtype, 0, out.count // out.sizes[0] * (out.sizes[0] + gap) - 1, written=True).name
    place = f"x0 + {out.sizes[0] + gap} * (xindex // {out.sizes[0]})" if gap else "xindex"
    k.say(f"tl.store({target} + ({place}), {' - '.join(terms)}, xmask)")
