"""Builds a kernel with Intel's GPU compiler, and reads the loops of its machine code."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Loop:
    """Counts of instructions."""

    length: int
    dpas: int
    block_loads: int
    spills: int  # stores to scratch memory, and loads from it


@dataclass(frozen=True)
class MachineCode:
    spill_bytes: int
    loops: list[Loop]  # those that have DPAS


def _loops(listing):
    instructions, labels, ends = [], {}, {}
    for line in listing.splitlines():
        if label := re.match(r"(\w+):", line):
            labels[label[1]] = len(instructions)
        elif line.strip() and not line.startswith("//"):
            instructions.append(line)
            if re.search(r"\b(jmpi|goto|while)\b", line):
                earlier = labels.keys() & re.findall(r"\w+", line.partition("//")[0])
                ends |= {labels[name]: len(instructions) for name in earlier}
    # A prefetch has no register. Spills are known by their comments, which differ between the chips.
    kinds = r"\bdpas\.", r"load_block2d\S* \S+ +r\d", r"//.* (spill|fill)\b"
    bodies = (instructions[first:end] for first, end in sorted(ends.items()))
    return [Loop(len(body), *(sum(bool(re.search(kind, line)) for line in body) for kind in kinds)) for body in bodies]


def build(compiled):
    """With the program that TILEWRIGHT_TEST_OCLOC names."""
    with tempfile.TemporaryDirectory() as name:
        folder, metadata = Path(name), compiled.metadata
        (folder / "kernel.spv").write_bytes(compiled.binary)
        command = [os.environ["TILEWRIGHT_TEST_OCLOC"], "compile", "-spirv_input", "-file", "kernel.spv"]
        command += ["-device", metadata.target.name, "-options", metadata.build_options]
        dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder / "dump")}
        outcome = subprocess.run(command, cwd=folder, env=os.environ | dumps, capture_output=True, text=True)
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        kept = re.search(rb"spill_size: +(\d+)", next(folder.glob("*.bin")).read_bytes())
        listings = [path.read_text() for path in sorted(folder.glob("dump/*.asm"))]
    # After a spill it compiles again in another way. The binary's figure tells which of the two it kept.
    spill_bytes = int(kept[1]) if kept else 0
    (listing, *_) = (
        text
        for text in listings
        if text.startswith(f"//.kernel {metadata.symbol}\n")
        and int([*re.findall(r"//\.spill size (\d+)", text), 0][0]) == spill_bytes
    )
    return MachineCode(spill_bytes, [loop for loop in _loops(listing) if loop.dpas])
