"""Loops of dots after a barrier, a counter, a lock or a flag, which no load of an operand may overtake.

A program that draws a ticket takes it for its number, so the result does not depend on which program came first. It
waits only for one that has already drawn its own, and so is running.
"""

from ..expressions import product
from ..kernel import Tile
from .matrices import Matrix, axis_of, limit_work, write
from .walks import walk

_REFILLED = 512


def _word(k):
    return k.buffer("int32", 0, 0, values=(0, 0), written=True).name


def _refill(k, matrix, sharers=1):
    """Overwrites elements from all over a matrix. With several `sharers`, each program writes others."""
    (low, high), matrix.buffer.written = matrix.span, True
    place = f"tl.arange(0, {_REFILLED})" + f" * {sharers} + pid" * (sharers > 1)
    i = k.assign("i", f"{low} + ({place}) * {(high - low) // (_REFILLED * sharers) | 1}")
    k.say(f"tl.store({matrix.base} + {i}, ((({i} + pid) & 3) - 1).to(tl.{matrix.dtype}), mask={i} <= {high})")


def _spin(k, condition):
    with k.block(f"while {condition}:"):
        pass


def _in_turn(k, b, multiply, is_locked):
    """Each program multiplies by what the one before it left in `b`."""
    word, turns = _word(k), _word(k)
    if is_locked:
        _spin(k, k.pick(f"tl.atomic_cas({word}, 0, 1) == 1", f"tl.atomic_xchg({word}, 1) != 0"))
    k.say(f"pid = tl.atomic_add({turns}, 1)")
    if not is_locked:
        _spin(k, k.pick(f"tl.atomic_add({word}, 0) < pid", f'tl.atomic_cas({word}, -1, -1, sem="acquire") != pid'))
    multiply()
    k.say("tl.debug_barrier()")
    _refill(k, b)
    k.say("tl.debug_barrier()")
    k.say(f"tl.atomic_xchg({word}, {0 if is_locked else 'pid + 1'})")


def _before(k, how, b):
    if how == "counter":
        k.say(f"pid = tl.atomic_add({_word(k)}, 1, sem={k.pick('acq_rel', 'relaxed')!r})")
    elif how == "brief lock":
        lock, count = _word(k), _word(k)
        _spin(k, f"tl.atomic_cas({lock}, 0, 1) == 1")
        k.say(f"pid = tl.load({count})")
        k.say("tl.debug_barrier()")
        k.say(f"tl.store({count}, pid + 1)")
        k.say("tl.debug_barrier()")
        k.say(f"tl.atomic_xchg({lock}, 0)")
    else:
        if k.chance(70):
            _refill(k, b)
        k.say("tl.debug_barrier()")


def handshake(k):
    how = k.pick("barrier", "barrier", "counter", "queue", "lock", "lock", "brief lock", "flag", "last")
    k.habits = {k.pick(None, None, None, None, "while")} - {None}
    k.keep_regular(75)
    dtype = k.pick("float16", "float16", "float16", "bfloat16", "float32", "int8")
    rows, columns = axis_of(k, k.pick(64, 64, 128, 32), k.pick(2, 3, 1)), axis_of(k, k.pick(64, 32, 128), 1)
    depth, shape = axis_of(k, k.pick(32, 64), k.pick(3, 2, 4, 1)), (rows.block, columns.block)
    limit_work(k, rows.block * columns.block)
    k.start((rows.tiles,))
    b = Matrix(k, dtype, columns, "0", depth, True, batched=how == "barrier")
    origin = k.assign("q", b.handle) if b.style in ("advanced", "block pointer") else None

    def multiply():
        first, total = k.assign("m", f"pid * {rows.block}"), "int32" if dtype == "int8" else "float32"
        a, acc = Matrix(k, dtype, rows, first, depth, False), k.assign("acc", f"tl.zeros({shape}, tl.{total})")
        b.handle = k.assign("q", origin) if origin else b.handle
        with walk(k, depth) as at:
            k.say(f"{acc} = {product(k, a.load(at), b.load(at), acc)}")
            a.advance()
            b.advance()
        write(k, Tile(acc, shape, total, 2**12), rows, first, columns, "0")

    if how in ("lock", "flag"):
        _in_turn(k, b, multiply, is_locked=how == "lock")
    elif how == "last":  # the last program to arrive uses what all have written
        _refill(k, b, rows.tiles)
        k.say("tl.debug_barrier()")
        with k.block(f"if tl.atomic_add({_word(k)}, 1) == {rows.tiles - 1}:"):
            k.say("pid = pid * 0")
            multiply()
    elif how == "queue":
        k.say(draw := f"pid = tl.atomic_add({_word(k)}, 1)")
        with k.block(f"while pid < {k.number(rows.tiles)}:", rows.tiles):
            multiply()
            k.say(draw)
        k.grid = (k.pick(2, 1, 4),)
    else:
        _before(k, how, b)
        multiply()
