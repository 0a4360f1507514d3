"""A compiled kernel's machine code without line tables and paths, and the figures that say how good it is."""

import hashlib
import re
import struct

_SASS_INSTRUCTION = 16  # bytes
_LINE_TABLE = re.compile(
    r"\.(loc|file|cfi_\w+|ident)\b|(\$L__|\.L)(tmp|func_begin|func_end)\d+:|Op(Name|Line|Source)\b"
)
_SECTION = re.compile(r"\.(section|text|amdgpu_metadata)\b")


def _without_line_tables(listing):
    kept, is_debug_section = [], False
    for line in listing.splitlines():
        line = " ".join(re.sub(r"(^|\s)(//|; |# ).*", "", line).split())
        if _SECTION.match(line):
            is_debug_section = ".debug" in line
        if line and not is_debug_section and not _LINE_TABLE.match(line):
            kept.append(line)
    return kept


def _code_sections(elf):
    """The contents of a 64-bit ELF file's executable sections (System V ABI, "Sections")."""
    (table,), (entry_size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    headers = [struct.unpack_from("<8xQ8xQQ", elf, table + n * entry_size) for n in range(count)]
    return b"".join(elf[start : start + size] for flags, start, size in headers if flags & 4)


def machine_code(compiled):
    """`digest` tells whether the code changed. For NVIDIA it is of the SASS, where ptxas is installed, though the
    listing is PTX."""
    stage = next(stage for stage in ("ptx", "amdgcn", "spirv", "assembly") if stage in compiled.asm)
    lines = _without_line_tables(compiled.asm[stage])
    code = "\n".join(lines).encode()
    instructions = sum(not re.match(r"[.{}()-]|\S+:", line) for line in lines)
    if stage == "ptx" and compiled.binary.startswith(b"\x7fELF"):
        code = _code_sections(compiled.binary)
        instructions = len(code) // _SASS_INSTRUCTION
    names = {
        "registers": "n_regs",
        "spills": "n_spills",
        "shared": "shared",
        "threads": "threads",
        "scratch": "scratch",
    }
    figures = {
        word: value for word, name in names.items() if (value := getattr(compiled.metadata, name, None)) is not None
    }
    return {
        "digest": hashlib.sha256(code).hexdigest(),
        "figures": {"instructions": instructions, **figures},
        "listing": lines,
    }
