"""Pointers that may come from a `tl.const` argument by a roundabout way. Writing through one must be refused."""

_PASSED = """
@tw.jit
def second(pair):
    return pair[1]
"""
_STEP, _MOST_STEPS = 16, 3


def _disguise(k, other, condition):
    """Changes `p`, and says whether it may now be `other`."""
    how = k.pick("moved", "passed", *([] if k.portable else ["chosen", "chosen", "branch", "for", "while"]))
    if how in ("moved", "passed"):
        k.say(f"p += {_STEP}" if how == "moved" else f"p = second(({other}, p))")
    elif how == "chosen":
        k.say(k.pick(f"p = tl.where({condition}, p, {other})", f"p = {other} if {condition} else p"))
    elif how == "branch":
        with k.block(f"if {condition}:"):
            k.say(f"p = {other}")
    else:  # it takes two iterations for one to become the other
        spare, count, trips = k.assign("q", "p"), k.assign("j", "0"), k.argument(k.pick(2, 0, 3))
        with k.block(f"for _ in range({trips}):" if how == "for" else f"while {count} < {trips}:"):
            k.say(f"p, {spare}, {count} = {spare}, {other}, {count} + 1")
    return how not in ("moved", "passed")


def _access(k, size, dtype, out):
    """Through `p`. Says whether it writes."""
    line, value = f"tl.arange(0, {size})", f"tl.arange(0, {size}).to(tl.{dtype})"
    block, described = (
        f"tl.make_block_ptr(p, [{size}], [1], [0], [{size}], [0])",
        f"tl.make_tensor_descriptor(p, [{size}], [1], [{size}])",
    )
    pointers = k.pick(f"p + {line}", f"p + {line}", f"tl.reshape(p + {line}[None, :], ({size},))")
    if k.chance(25):
        k.say(
            f"tl.store({out} + {line}, {k.pick(f'tl.load({pointers})', f'tl.load({block})', f'{described}.load([0])')})"
        )
        return False
    stores = [f"tl.store({pointers}, {value})", f"tl.store({pointers}, {value}, mask={line} < 3)", "tl.store(p, 1)"]
    atomics = [f"tl.atomic_{kind}({pointers}, {value})" for kind in ("add", "max", "xchg")]
    atomics += [f"tl.atomic_cas({pointers}, {value} * 0, {value})", f"{described}.atomic_add([0], {value})"]
    k.say(k.pick(*stores * 2, *atomics, f"tl.store({block}, {value})", f"{described}.store([0], {value})"))
    return True


def through_const(k):
    k.start((1,))
    size, dtype = k.pick(16, 64), k.pick("int32", "float32")
    extent = {"low": 0, "high": size + _STEP * _MOST_STEPS - 1, "aligned": True, "written": True}
    fixed, free, out = k.buffer(dtype, **extent, is_const=True), k.buffer(dtype, **extent), k.buffer(dtype, **extent)
    start = k.pick(fixed.name, fixed.name, free.name, free.name, f"{fixed.name}.to(tl.pointer_type(tl.{dtype}))")
    k.say(f"p = {start}")
    may_be_const, k.prelude = start == fixed.name, _PASSED
    for _ in range(_MOST_STEPS):
        with k.choices.scope():
            if k.chance(50):
                other = k.pick(free, free, fixed)
                may_be_const |= _disguise(k, other.name, f"{k.argument(k.pick(2, 0))} > 0") and other is fixed
    if _access(k, size, dtype, out.name) and may_be_const:
        k.refusal = "constant pointer"
