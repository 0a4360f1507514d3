"""Reads AMDGPU assembly that has one kernel, as LLVM prints it."""

import re
from dataclasses import dataclass, field

from tilewright.compiler.ir import Location

from ..parser import Unsupported

_TOKEN = re.compile(r"((?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+)(,?)")
_ARGUMENT = re.compile(r"\.offset: +(\d+)\n\s+\.size: +(\d+)\n\s+\.value_kind: +(\w+)")
_SIZES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


@dataclass(frozen=True)
class Instruction:
    text: str
    line: int
    location: Location | None

    @property
    def name(self):
        return self.text.split()[0]


@dataclass
class Kernel:
    chip: str
    directives: dict  # of its descriptor, without `.amdhsa_`
    arguments: list  # the offset, the size and the kind of each, hidden ones too
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)  # the index of the instruction after each
    variables: dict = field(default_factory=dict)  # the bytes of each


def fields_of(text):
    """An instruction's name, its operands, and its modifiers by name."""
    (name, _), *tokens = _TOKEN.findall(text)
    count = next((n + 1 for n, (_, comma) in enumerate(tokens) if not comma), 0)
    modifiers = dict(token.partition(":")[::2] for token, _ in tokens[count:])
    return name, [token for token, _ in tokens[:count]], modifiers


def _contents(assembly, name):
    data = b""
    for directive, value in re.findall(r"(\S+)\s+(\S+).*", re.split(rf"(?m)^{name}:.*|\.size\s+{name},", assembly)[1]):
        if directive == ".zero":
            data += bytes(int(value))
        elif size := _SIZES.get(directive):
            data += (int(value, 0) % 256**size).to_bytes(size, "little")
        else:
            raise Unsupported(f"there is no model of {directive}, in {name}")
    return data


def parse(assembly):
    directives = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)}
    arguments = [(int(offset), int(size), kind) for offset, size, kind in _ARGUMENT.findall(assembly)]
    kernel = Kernel(re.search(r"\.amdgcn_target .*-(gfx\w+)", assembly)[1], directives, arguments)
    files = {n: f"{folder}/{name}" for n, folder, name in re.findall(r'\.file\s+(\d+) "(.*?)" "(.*?)"', assembly)}
    location = None
    for number, line in enumerate(assembly[: assembly.index(".amdhsa_kernel")].splitlines(), 1):
        text = line.partition(";")[0].strip()
        if text.endswith(":"):
            kernel.labels[text[:-1]] = len(kernel.instructions)
        elif text.startswith(".loc"):
            file, row = text.split()[1:3]
            location = Location(files[file], int(row)) if int(row) and file in files else location
        elif text and not text.startswith("."):
            kernel.instructions.append(Instruction(text, number, location))
    for name in set(re.findall(r"([\w.]+)@rel32@lo", assembly)):
        kernel.variables[name] = _contents(assembly, re.escape(name))
    return kernel
