"""Lane IR as LLVM for NVPTX: a kernel's own inline assembly."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ....compiler.ir import CompilationError, Op
from ....compiler.ir.rules import Rules
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from .ptx import CONSTRAINTS

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()


@RULES.on("inline_asm")
def write_inline_asm(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers | list[Registers]:
    pack, text = op.attrs["pack"], op.attrs["text"]
    constraints = [constraint.strip() for constraint in op.attrs["constraints"].split(",")]
    words = [w.word_type(value.dtype, pack) for value in op.results]
    types = [w.type(word) for word, v in zip(words, op.results) for _ in range(pack * v.dtype.bits // word.bits)]
    results: list[Registers] = [[] for _ in op.results]
    for start in range(0, op.results[0].type.numel, pack):
        shares = [(registers[start : start + pack], value.dtype) for registers, value in zip(operands, op.operands)]
        inputs = [word for share, dtype in shares for word in w.repacked(share, dtype, w.word_type(dtype, pack))]
        carriers = _carriers(op, constraints, types, [value.type for value in inputs])
        inputs = [_resized(w, value, type) for value, type in zip(inputs, carriers[len(types) :])]
        returned = w.assembly(
            w.aggregate(carriers[: len(types)]),
            text,
            ",".join(constraints),
            *inputs,
            pure=not op.attrs.get("volatile"),
        )
        outputs = iter(_resized(w, *pair) for pair in zip(w.fields(returned, carriers[: len(types)]), types))
        for found, word, value in zip(results, words, op.results):
            found += w.repacked([next(outputs) for _ in range(pack * value.dtype.bits // word.bits)], word, value.dtype)
    return results[0] if len(results) == 1 else results


def _resized(w: NvidiaWriter, value: Typed, to: str) -> Typed:
    """The same low bits in a register of another type."""
    if value.type == to:
        return value
    old, new = _bits(value.type), _bits(to)
    value = w.convert("ptrtoint" if value.type.startswith("ptr") else "bitcast", value, f"i{old}")
    value = w.convert("zext" if new > old else "trunc", value, f"i{new}")
    return w.convert("inttoptr" if to.startswith("ptr") else "bitcast", value, to)


def _bits(type: str) -> int:
    return int(type[1:]) if type[0] == "i" else 32 if type == "float" else 64


def _carriers(op: Op, constraints: list[str], outputs: list[str], inputs: list[str]) -> list[str]:
    """The register type that each constraint names. LLVM ends the process on a mistake here, so it is checked first."""
    type_of = {letter: type for type, letter in reversed(CONSTRAINTS.items())} | {"c": "i16"}
    named = [constraint for constraint in constraints if constraint != "~{memory}"]
    patterns = ["=&?[bchrlfd]"] * len(outputs) + [f"[bchrlfd]|[0-{min(9, len(outputs) - 1)}]"] * len(inputs)
    tied = [constraint for constraint in named if constraint.isdigit()]
    problem = None
    if len(named) != len(patterns) or named != constraints[: len(named)] or len(set(tied)) < len(tied):
        problem = f"needs constraints for {len(outputs)} output and {len(inputs)} input registers"
    elif wrong := [constraint for constraint, pattern in zip(named, patterns) if not re.fullmatch(pattern, constraint)]:
        problem = f"has the constraint {wrong[0]!r} where one of b, h, r, l, f or d (after = for an output) belongs"
    else:
        references = re.findall(r"\$(\$|\{\d+\}|\d+|.?)", op.attrs["text"], re.DOTALL)
        valid = {"$", *(form.format(n) for n in range(len(named)) for form in ("{}", "{{{}}}"))}
        problem = next(
            (f"mentions ${name}, which is not one of its operands" for name in references if name not in valid), None
        )
    if problem:
        raise CompilationError(f"this inline assembly {problem}", op.location)
    return [type_of[(named[int(c)] if c.isdigit() else c)[-1]] for c in named]
