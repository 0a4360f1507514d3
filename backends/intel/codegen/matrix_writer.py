"""DPAS and the 2D block copies as calls of Intel's OpenCL built-ins, which the driver supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Function, Op
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import Type
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed
from .spirv import code_of

if TYPE_CHECKING:
    from .writer import XeWriter

RULES = Rules()


@RULES.on("xe.dpas")
def write_xe_dpas(w: XeWriter, op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
    atom, results = op.attrs["atom"], []
    count = len(c) // atom.shape[0]
    words: tuple[Type, ...] = atom.dtypes if atom.dtypes[0] is t.float32 else (t.int16, t.int32, atom.dtypes[2])
    for shares in zip(*(chunks(registers, count) for registers in (a, b, c))):
        vectors = [w.vector(w.repacked(*each)) for each in zip(shares, atom.dtypes, words)]
        codes = [code_of(vector.type, dtype.is_int_unsigned()) for vector, dtype in zip(vectors, atom.dtypes)]
        total = w.builtin(vectors[2].type, f"intel_sub_group_{atom.detail}", *vectors, codes=codes)
        results += w.elements(total, c[0].type, atom.shape[0])
    return results


def carried_fragments(function: Function) -> dict[Type, list[list[int]]]:
    """For the type of each accumulator that a loop carries, the registers that each of its instructions has."""
    fragments = {}
    for loop in (op for op in function.body.walk() if op.is_loop):
        for value in loop.body.yields:
            take = value.made_by("take") if value.shape else None
            products = [part.made_by("xe.dpas") for part in (take.operands if take else [value])]
            places = take.attrs["indices"] if take else range(value.type.numel)
            if products[0] and all(products) and sorted(places) == list(range(len(places))):
                order, rows = sorted(range(len(places)), key=places.__getitem__), products[0].attrs["atom"].shape[0]
                if len(order) % rows == 0 and value.dtype.bits == 32:
                    fragments[value.type] = [order[first : first + rows] for first in range(0, len(order), rows)]
    return fragments


def _block_copy(
    w: XeWriter, name: str, operands: Sequence[Registers], array: Typed | None = None, item: str = ""
) -> None:
    base, width, height, pitch, x, y = (registers[0] for registers in operands)
    arguments = [w.pointer(base), width, height, pitch, w.vector([x, y]), *filter(None, [array])]
    codes = ["PU3AS1v", *"iii", "Dv2_i", *([f"P{code_of(item, unsigned=True)}"] if array else [])]
    w.builtin("void", f"intel_sub_group_2d_block_{name}", *arguments, codes=codes)


def _items(w: XeWriter, item: str, count: int) -> Registers:
    """Pointers into a new private array, which the driver's compiler turns into registers."""
    type = f"[{count} x {item}]"
    array = w.variable(type)
    return [w.effect("ptr", f"getelementptr inbounds {type}, {array}, i32 0, i32 {n}") for n in range(count)]


@RULES.on("xe.block_read")
def write_xe_block_read(w: XeWriter, op: Op, *operands: Registers) -> Registers:
    atom = op.attrs["atom"]
    word = t.integer(8 * atom.word)
    item = w.type(word)
    items = _items(w, item, op.result.type.numel * atom.itemsize // atom.word)
    _block_copy(w, atom.name, operands, items[0], item)
    return w.repacked([w.effect(item, f"load {item}, {pointer}") for pointer in items], word, op.result.dtype)


@RULES.on("xe.block_write")
def write_xe_block_write(w: XeWriter, op: Op, *operands: Registers) -> None:
    atom = op.attrs["atom"]
    words = w.repacked(operands[-1], op.value.dtype, t.integer(8 * atom.word))
    items = _items(w, words[0].type, len(words))
    for word, pointer in zip(words, items):
        w.line(f"store {word}, {pointer}")
    _block_copy(w, atom.name, operands[:-1], items[0], words[0].type)


@RULES.on("xe.block_prefetch")
def write_xe_block_prefetch(w: XeWriter, op: Op, *operands: Registers) -> None:
    _block_copy(w, op.attrs["builtin"], operands)
