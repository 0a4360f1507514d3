"""Inline PTX, in helpers that say the same in the language for the interpreter and for other vendors' targets."""

import re

from . import accesses
from .kernel import LIMITS, Tile

_HELPER = """
@tw.jit
def {name}:
    if PLAIN:
        return {plain}
    else:
        return tl.inline_asm_elementwise({assembly}, is_pure={is_pure}, pack={pack})

"""
_COPIED = """
@tw.jit
def copied(x):
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    is_pure: tl.constexpr = {} or x.numel & (x.numel - 1) != 0  # a padded tile allows no side effects
    if PLAIN or bits < 8:
        return x
    elif bits == 64:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [x], x.dtype, is_pure=is_pure, pack=1)
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=is_pure, pack=32 // bits)

"""
# By the type of the operands: the result in the language and in PTX, and how many elements the PTX takes at once.
_OPERATIONS = {
    "int32": ("x & ~y", '"lop3.b32 $0, $1, $2, 0, 0x30;", "=r,r,r", [x, y], tl.int32', 1),
    "int8": ("x ^ y", '"xor.b32 $0, $1, $2;", "=r,r,r", [x, y], tl.int8', 4),
    "float16": ("x - y", '"sub.f16x2 $0, $1, $2;", "=r,r,r", [x, y], tl.float16', 2),
    "float32": ("x - y", '"sub.f32 $0, $2, $4; sub.f32 $1, $3, $5;", "=&f,=f,f,f,f,f", [x, y], tl.float32', 2),
    "int64": (
        "x + y, x - y",
        '"add.s64 $0, $2, $3; sub.s64 $1, $2, $3;", "=&l,=l,l,l", [x, y], (tl.int64, tl.int64)',
        1,
    ),
}
_NAMED_TILE = re.compile(r"( +[vi]\d+ = )(.*)")


def _define(k, name, plain, assembly, pack):
    k.prelude += _HELPER.format(name=name, plain=plain, assembly=assembly, is_pure=k.chance(70), pack=pack)


def use_assembly(k):
    """Passes some tiles and indices through a move, may read the program's number from its register, and adds a
    statement that computes in assembly."""
    k.prelude, k.only_on = _COPIED.format(k.chance(70)), ("sm_", "cuda", "triton")
    with k.choices.scope():
        percent = k.pick(0, 15, 40)
        k.lines = [_NAMED_TILE.sub(r"\1copied(\2)", line) if k.chance(percent) else line for line in k.lines]
    if k.chance(60):
        _define(k, "block_number()", "tl.program_id(0)", '"mov.u32 $0, %ctaid.x;", "=r", [], tl.int32', 1)
        k.lines = [line.replace("tl.program_id(0)", "block_number()") for line in k.lines]
    if k.chance(60):
        k.sizes, k.tiles, dtype = (16, 64, 8, 128), [], k.pick(*_OPERATIONS)
        _define(k, "combined(x, y)", *_OPERATIONS[dtype])
        shape = k.shape(k.pick(1, 2))
        both = k.assign("t", f"combined({accesses.load(k, shape, dtype)}, {accesses.load(k, shape, dtype)})")
        for text in (f"{both}[0]", f"{both}[1]") if dtype == "int64" else (both,):
            accesses.store(k, Tile(text, shape, dtype, min(8, LIMITS[dtype])))
