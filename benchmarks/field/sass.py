"""Reads a cubin with nvdisasm, and counts the instructions of its loops."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

SHORTEST_LOOP = 8  # shorter ones only wait for a barrier
_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*\w+\*/\s+(@\S+ )?([\w.]+)(.*);")
_WIDTH_MATTERS = re.compile(r"LD[GSL]|ST[GSL]")


def _nvdisasm() -> str:
    from_wheel = (str(path) for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm"))
    if found := shutil.which("nvdisasm") or next(from_wheel, None):
        return found
    raise FileNotFoundError("nvdisasm is not on the PATH: pip install nvidia-cuda-nvdisasm")


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([_nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True).stdout


def _counts(opcodes: Sequence[str]) -> str:
    def short(opcode: str) -> str:
        name, *modifiers = opcode.split(".")
        widths = [word for word in modifiers if re.fullmatch(r"[US]?\d+", word)] if _WIDTH_MATTERS.match(name) else []
        return ".".join([name, *widths])

    return " ".join(f"{name}:{count}" for name, count in Counter(map(short, opcodes)).most_common())


def loops(listing: str) -> Iterator[str]:
    """A line for the whole kernel, and one for each loop with those inside it, indented by its depth."""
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
    yield f"all {len(opcodes)}: {_counts(opcodes)}"
    spans = sorted((first, end) for first, end in ends.items() if end - first >= SHORTEST_LOOP)
    for first, end in spans:
        depth = sum(outer_first <= first and end <= outer_end for outer_first, outer_end in spans)
        yield f"{'  ' * depth}loop at {16 * first:04x}, {end - first}: {_counts(opcodes[first:end])}"
