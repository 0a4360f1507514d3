"""Moves parts of a very long function into functions of their own, since LLVM's time grows faster than a function does.

A part is a range of lines that control enters only at the top, and leaves only at the bottom. There are no `phi`s, and
a stack slot that only one part uses is set there before it is read.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LONGEST_FUNCTION, SHORTEST_PART = 8000, 1000  # lines
MOST_LOOPS = 32  # of the kernel's own: LLVM follows a scalar through all that hand it on, in about cubic time

_NAME = re.compile(r"%[\w.]+")


@dataclass(frozen=True)
class Outlined:
    call: list[str]  # what takes the part's place
    slots: list[str]  # the caller's new stack slots, through which results return
    parameters: list[str]
    body: list[str]


def mentions(lines: Sequence[str]) -> Counter[str]:
    return Counter(_NAME.findall("\n".join(lines)))


def outline(
    name: str, part: Sequence[str], everywhere: Counter[str], slots: Mapping[str, str], types: Mapping[str, str]
) -> Outlined:
    """`everywhere` counts the mentions in all the function's lines, and `slots` has the line that makes each slot."""
    inside = mentions(part)
    defined = dict.fromkeys(line.split()[0] for line in part if line.startswith("  %"))
    own = {
        slot: slots[slot] for slot in inside if " alloca " in slots.get(slot, "") and inside[slot] == everywhere[slot]
    }
    inputs = [value for value in inside if value in types and value not in defined and value not in own]
    results = {value: f"{value}.result" for value in defined if inside[value] < everywhere[value]}
    parameters = [*(f"{types[value]} {value}" for value in inputs), *(f"ptr {slot}" for slot in results.values())]
    saves = [f"  store {types[value]} {value}, ptr {slot}" for value, slot in results.items()]
    loads = [f"  {value} = load {types[value]}, ptr {slot}" for value, slot in results.items()]
    return Outlined(
        call=[f"  call void @{name}({', '.join(parameters)})", *loads],
        slots=[f"  {slot} = alloca {types[value]}" for value, slot in results.items()],
        parameters=parameters,
        body=[*own.values(), *part, *saves, "  ret void"],
    )
