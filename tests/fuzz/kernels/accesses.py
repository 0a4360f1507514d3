"""Loads, stores and atomics through random views: any strides, alignment and masks."""

import math
import re
from dataclasses import dataclass, replace

from . import integers
from .kernel import DATA_BOUND, LIMITS, Buffer, Index, Tile, along, cast, finite, is_float, tamed

_LONGEST_AXIS = 2**24


@dataclass(frozen=True)
class View:
    buffer: Buffer
    pointers: str
    mask: str | None
    terms: tuple = ()  # whose sum is the offset

    def through(self, twin):
        return replace(self, buffer=twin, pointers=re.sub(rf"\b{self.buffer.name}\b", twin.name, self.pointers))

    @property
    def masked(self):
        return f", mask={self.mask}" if self.mask else ""


def _positions(k, size, distinct, repeating):
    """The indices along one axis."""
    line = Index(f"tl.arange(0, {size})", 0, size - 1)
    kinds = ["plain"] * 5 + ["moved"] * 4 + ["reversed", "wide", "permuted"]
    kind = k.pick(*kinds, *([] if distinct else ["wrapped", "wrapped", "divided", "gathered", "gathered", "hashed"]))
    kind = "plain" if k.is_tidy and k.chance(60) else kind
    kind = k.pick("gathered", "divided", "wrapped", "hashed", kind) if repeating else kind
    if k.chance(20 if repeating else 2) and not distinct:
        return integers.narrowed_far(k, size)
    if kind in ("permuted", "hashed"):
        return (integers.permutation if kind == "permuted" else integers.in_range)(k, size)
    if kind in ("moved", "wrapped", "divided"):
        by, step, start = k.pick(*k.indices), k.pick(size, size, 1, 4, 16), k.pick(0, 0, 0, 1, 8, -3, -size // 2)
        text = f"({by} * {step} + {line}{f' + {k.number(start)}' if start else ''})"
        line = Index(text, by.low * step + start, by.high * step + start + size - 1)
    if kind == "wrapped":
        modulus = k.pick(size, max(size // 2, 1), size + 16, 16, 7)
        return Index(f"({line} % {k.number(modulus)})", max(min(line.low, 0), 1 - modulus), modulus - 1)
    if kind == "divided":
        divisor = k.pick(2, 3, 4, 16)
        return Index(f"({line} // {divisor})", int(line.low / divisor), int(line.high / divisor))
    if kind == "gathered":
        dtype = k.pick("int32", "int64")
        return Index(f"tl.load({k.buffer(dtype, 0, size - 1, values=(0, size + 2)).name} + {line})", 0, size + 2)
    return replace(
        line, text={"reversed": f"({size - 1} - {line})", "wide": f"{line}.to(tl.int64)"}.get(kind, line.text)
    )


def _restricted(k, line):
    """A mask on one axis, if any, and the indices that are left."""
    if line.high - line.low > _LONGEST_AXIS:
        return f"(({line} >= 0) & ({line} < 16))", Index(line.text, 0, 15)
    kind = k.pick(None, None, None, None, "below", "below", "below", "below", "between", "holes")
    kind = kind and ("holes" if line.narrow else kind)
    if kind is None or kind == "holes":
        return kind and f"({line} % 3 != 1)", line
    end = k.pick(line.high + 1, line.high, (line.high + 1) // 16 * 16, k.between(line.low, line.high), line.high - 3)
    end = max(end, line.low + k.pick(*[1] * 9, 0))
    start = k.between(line.low, (line.low + line.high) // 2) if kind == "between" else line.low
    mask = f"({line} < {k.number(end)})" + (f" & ({line} >= {k.number(start)})" if kind == "between" else "")
    return f"({mask})", Index(line.text, start, max(start, min(line.high, end - 1)))


def view(k, shape, dtype, distinct=False, written=False, travel=0, repeating=False):
    """Pointers into a new buffer, which may move by `travel`. If `distinct`, no two lanes or programs share one. If
    `repeating`, lanes are likely to, but programs do not."""
    terms, masks, low, high, extent, is_narrow = [], [], min(travel, 0), max(travel, 0), 1, False
    with k.choices.scope():
        for axis in reversed(k.choices.order(len(shape))) if k.chance(30) else reversed(range(len(shape))):
            with k.choices.scope():
                if k.leans("strides", 4) and k.chance(25):
                    line = along(f"tl.arange(0, {shape[axis]})", axis, len(shape))
                    terms.append(f"{line} * {k.number(integers.far_stride(k))}")
                    masks.append(f"({line} < {k.number(1, 30)})")
                    continue
                line = _positions(k, shape[axis], distinct, repeating)
                line = replace(line, text=along(k.assign("i", line), axis, len(shape)))
                mask, line = _restricted(k, line)
                multiple = k.pick(1, 1, 16, 16, 8, 3) if terms else k.pick(*[1] * 9, 2, 3)
                multiple = (16 if terms else 1) if k.is_tidy else multiple
                stride = -(-extent // multiple) * multiple * k.pick(*[1] * 12, -1, 1 if distinct else 0)
                extent = max(extent, abs(stride) * (line.high - line.low + 1))
                is_bare, wide = stride == 1 and k.chance(70), f"{line}.to(tl.int32)" if line.narrow else line
                terms.append(f"{line}" if is_bare else f"{wide} * {k.number(stride, 3)}")
                is_narrow |= is_bare and line.narrow
                masks += [mask] if mask else []
                ends = line.low * stride, line.high * stride
                low, high = low + min(ends), high + max(ends)
        if k.chance(50) or distinct or repeating:
            stride = -(-extent // 16) * 16 + k.pick(0, 0, 0, 1, 4) * (not k.is_tidy)
            terms.append(f"pid * {k.number(stride)}")
            high += stride * (math.prod(k.grid) - 1)
        if k.chance(8):
            masks.append(f"({k.pick(*k.indices)} != 1)")
        if k.chance(10) and (alike := [x for x in k.tiles if x.shape == shape]):
            masks.append(cast(k.choices.among(alike), "int1").text)
        if k.leans("masks", 8) and k.chance(40) and shape:
            masks.append(integers.mask(k, shape))
        buffer, offsets = k.buffer(dtype, low, high, written=written), " + ".join(reversed(terms)) or "0"
        pointers = f"{buffer.name} + ({offsets})" if k.chance(30) and not is_narrow else f"{buffer.name} + {offsets}"
        if k.leans("strides", 4) and k.chance(40) and not is_narrow:
            pointers = integers.moved_back(k, buffer.name, offsets, high)
    return View(buffer, pointers, " & ".join(masks) or None, tuple(terms))


def load_from(k, source, shape):
    dtype = source.buffer.dtype
    other = k.pick(0, 0, 0, 1, 2, *([] if dtype[0] == "u" else [-3]))
    hint = k.pick(*[""] * 12, ', eviction_policy="evict_last"', ', cache_modifier=".cg"')
    filled = f", other={float(other) if is_float(dtype) else other}" if source.mask else ""
    return Tile(f"tl.load({source.pointers}{source.masked}{filled}{hint})", shape, dtype, DATA_BOUND)


def load(k, shape, dtype):
    if dtype == "int1":
        return cast(load(k, shape, "int8"), dtype)
    return k.let(load_from(k, view(k, shape, dtype), shape))


def order_lanes(k):
    if k.portable:  # Triton does not order one lane's store with another's access
        k.say("tl.debug_barrier()")


def store(k, x):
    with k.choices.scope():
        k.unused.discard(x)
        x = cast(x, k.dtype() if k.chance(25) or x.dtype == "int1" else x.dtype)
        target = view(k, x.shape, x.dtype, distinct=True, written=True)
        if k.repeats > 1:
            order_lanes(k)
        k.say(f"tl.store({target.pointers}, {x}{target.masked})")


def shared_atomic(k, x):
    """Lanes and programs meet at the same addresses, in any order."""
    dtype = k.pick("int32", "int32", "float32", "float32", "int64", "uint32", "float16", "float64")
    kinds = ["add", "add"] + ["max", "min"] * (dtype != "float16") + ["and", "or", "xor"] * (not is_float(dtype))
    kind, turns = k.pick(*kinds), math.prod(x.shape) * math.prod(k.grid) * k.repeats
    crowded = is_float(dtype) and kind == "add" and LIMITS[dtype] // turns < 3
    if crowded and LIMITS[dtype] // k.repeats < 3:
        return
    x = cast(x, dtype) if kind == "add" else finite(cast(x, dtype))
    if is_float(dtype) and kind == "add":
        x = tamed(x, LIMITS[dtype] // (k.repeats if crowded else turns) - 1 >> 1 or 1)
    target = view(k, x.shape, dtype, distinct=crowded, written=True)
    order = k.pick("", ', sem="relaxed"')
    k.say(f"tl.atomic_{kind}({target.pointers}, {x}{target.masked}{order})")


def private_atomic(k, x):
    """Each lane has its own address, so that the old value is known."""
    x = finite(tamed(cast(x, k.pick("int32", "float32", "int64")), 100))
    kind = k.pick("add", "max", "min", *([] if is_float(x.dtype) else ["xchg"]))
    target = view(k, x.shape, x.dtype, distinct=True, written=True)
    order_lanes(k)
    old = f"tl.atomic_{kind}({target.pointers}, {x}{target.masked})"
    old = f"tl.where({target.mask}, {old}, 0)" if target.mask else old
    k.let(Tile(old, x.shape, x.dtype, DATA_BOUND + 100 * k.repeats))


def update_in_place(k, x):
    x = tamed(cast(x, k.pick("int32", "float32", "int64")), 100)
    target = view(k, x.shape, x.dtype, distinct=True, written=True)
    order_lanes(k)
    old = k.let(replace(load_from(k, target, x.shape), bound=DATA_BOUND + 100 * k.repeats))
    order_lanes(k)
    target = target.through(k.twin(target.buffer)) if k.chance(40) else target
    k.say(f"tl.store({target.pointers}, {old} {k.pick('+', '-')} {x}{target.masked})")


def through_repeats(k, x):
    """Writes and loads through one tile of pointers, several of which are the same. What memory then holds does not
    depend on which lane came first."""
    x, dtype = cast(x, "int32"), k.pick("int32", "int64")
    shared = view(k, x.shape, dtype, written=True, repeating=True)
    shared = replace(shared, pointers=k.assign("q", shared.pointers))
    address = " + ".join(f"tl.cast({term}, tl.{dtype})" for term in shared.terms)
    for step in k.pick(("write", "load"), ("load", "write", "load"), ("write", "write", "load"), ("increment",)):
        with k.choices.scope():
            order_lanes(k)
            kind = k.pick("store", "store", "atomic_add", "atomic_add", "atomic_max", "atomic_xor", "atomic_xchg")
            if step == "load":
                k.let(replace(load_from(k, shared, x.shape), bound=LIMITS[dtype]))
                continue
            if step == "increment":  # every lane loads before any stores, so an address gains only 1
                old = k.assign("v", load_from(k, shared, x.shape))
                order_lanes(k)
                k.say(f"tl.store({shared.pointers}, {old} + 1{shared.masked})")
                continue
            overwrites = kind in ("store", "atomic_xchg")  # so all lanes with one address bring one value
            value = f"{address} + {k.pick(*k.indices)} + {k.between(5, 9)}" if overwrites else cast(x, dtype)
            masks = [shared.mask] * bool(shared.mask) + [cast(x, "int1").text] * (overwrites or k.chance(30))
            order = k.pick(', sem="relaxed"', "") * (kind != "store")
            k.say(f"tl.{kind}({shared.pointers}, {value}{', mask=' * bool(masks)}{' & '.join(masks)}{order})")


_SCRATCH_ELEMENTS, _SCRATCH_BOUND = 8192 + 64, 60


def _scratch_pointers(k, buffer, shape):
    shift = k.pick(0, 0, 1, 16, f"{k.pick(*k.indices)} % 4 + 4")
    terms, stride = [f"{buffer.name} + pid * {_SCRATCH_ELEMENTS} + {shift}"], 1
    for axis in reversed(k.choices.order(len(shape))):
        line = k.pick("{}", "{}", f"({shape[axis] - 1} - {{}})").format(f"tl.arange(0, {shape[axis]})")
        terms.append(f"{along(line, axis, len(shape))} * {stride}")
        stride *= shape[axis]
    return " + ".join(terms)


def through_scratch(k, x):
    """Stores and loads of one tensor, in which a lane reads what others wrote."""
    if not k.scratch:
        dtype = k.pick("int32", "float32", "float16", "int8")
        k.scratch.append(k.buffer(dtype, 0, _SCRATCH_ELEMENTS * math.prod(k.grid), written=True))
        if k.chance(50):
            k.scratch.append(k.twin(k.scratch[0], k.pick(0, 0, 1, 16)))
    for step in k.pick(("store", "load"), ("load", "store"), ("store",), ("load",), ("store", "store")):
        with k.choices.scope():
            order_lanes(k)
            buffer = k.scratch[k.pick(0, -1)]
            pointers = _scratch_pointers(k, buffer, x.shape)
            if step == "load":
                x = k.let(Tile(f"tl.load({pointers})", x.shape, buffer.dtype, _SCRATCH_BOUND))
            else:
                k.say(f"tl.store({pointers}, {tamed(cast(x, buffer.dtype), _SCRATCH_BOUND)})")
