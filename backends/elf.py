"""The table of sections in a 64-bit, little-endian ELF file, as the System V ABI lays it out."""

from __future__ import annotations

import struct
from dataclasses import dataclass

SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_TABLE = struct.Struct("<40xQ10xHH")  # in the file's header: e_shoff, e_shentsize and e_shnum


@dataclass
class SectionHeader:
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def content(self, binary: bytes | bytearray) -> bytes:
        return bytes(binary[self.offset : self.offset + self.size])


def section_headers(binary: bytes) -> list[SectionHeader]:
    table, size, count = _TABLE.unpack_from(binary)
    return [SectionHeader(*SECTION_HEADER.unpack_from(binary, table + n * size)) for n in range(count)]
