"""Reads a cubin with nvdisasm, and counts the instructions of its loops."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.explanation.machine_code import find_nvdisasm

SHORTEST_LOOP = 8  # shorter ones only wait for a barrier
_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*\w+\*/\s+(@\S+ )?([\w.]+)(.*);")
_WIDTH_MATTERS = re.compile(r"LD[GSL]|ST[GSL]")


def disassemble(cubin: bytes, only_code: bool = True) -> str:
    if not (program := find_nvdisasm()):
        raise FileNotFoundError("nvdisasm is not on the PATH: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [program, *["-c"] * only_code, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _counts(opcodes: Sequence[str]) -> str:
    def short(opcode: str) -> str:
        name, *modifiers = opcode.split(".")
        widths = [word for word in modifiers if re.fullmatch(r"[US]?\d+", word)] if _WIDTH_MATTERS.match(name) else []
        return ".".join([name, *widths])

    return " ".join(f"{name}:{count}" for name, count in Counter(map(short, opcodes)).most_common())


def opcodes_and_loops(listing: str) -> tuple[list[str], list[tuple[int, int]]]:
    """A loop is the place of its first instruction, and the place after its last."""
    opcodes, labels, ends = [], {}, {}
    for text in listing.splitlines():
        if label := _LABEL.match(text):
            labels[label[1]] = len(opcodes)
        elif found := _INSTRUCTION.match(text):
            # A wait that failed is retried out of line, after the kernel's end, and jumps back: that is no loop.
            is_retry = not found[1] and "TRYWAIT" in " ".join(opcodes[-2:])
            opcodes.append(found[2])
            back = re.search(r"\.L_x_\d+", found[3])
            if found[2].startswith("BRA") and back and back[0] in labels and not is_retry:
                ends[labels[back[0]]] = len(opcodes)
    return opcodes, sorted((first, end) for first, end in ends.items() if end - first >= SHORTEST_LOOP)


def loops(listing: str) -> Iterator[str]:
    """A line for the whole kernel, and one for each loop with those inside it, indented by its depth."""
    opcodes, spans = opcodes_and_loops(listing)
    yield f"all {len(opcodes)}: {_counts(opcodes)}"
    for first, end in spans:
        depth = sum(outer_first <= first and end <= outer_end for outer_first, outer_end in spans)
        yield f"{'  ' * depth}loop at {16 * first:04x}, {end - first}: {_counts(opcodes[first:end])}"
