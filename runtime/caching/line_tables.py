"""Renames the source files in a 64-bit ELF file's line table, which profilers and sanitisers read.

The names are in the header of `.debug_line` (DWARF 4, section 6.2.4), and the rest refers to them by number. So the
header is written anew, and what follows it in the file moves down. No code or data changes.
"""

from __future__ import annotations

import posixpath
import re
import struct
from collections.abc import Callable, Mapping

from ...backends.elf import SECTION_HEADER, SectionHeader, section_headers

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_TABLE_OFFSETS, _TABLE_SIZES = 0x20, 0x36  # in the file's header: e_phoff and e_shoff; e_phentsize to e_shstrndx
_SEGMENT_OFFSET = 8  # of p_offset
_GAP = 4096  # what follows a section moves by a multiple of this, and so stays aligned
_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"  # LEB128
_FOLDER = re.compile(rb"([^\0]+)\0")
_FILE = re.compile(rb"([^\0]+)\0(%b)%b%b" % (_NUMBER, _NUMBER, _NUMBER))  # its name, folder, time and size


class _Elf:
    def __init__(self, binary: bytes) -> None:
        self.data = bytearray(binary)
        self.segment_table, self.section_table = struct.unpack_from("<QQ", binary, _TABLE_OFFSETS)
        self.segment_size, self.segment_count, names = struct.unpack_from("<HH4xH", binary, _TABLE_SIZES)
        self.sections = section_headers(binary)
        strings = self.read(self.sections[names])
        self.names = [strings[section.name : strings.index(0, section.name)] for section in self.sections]

    def read(self, section: SectionHeader) -> bytes:
        return section.content(self.data)

    def replace(self, section: SectionHeader, content: bytes) -> None:
        end = section.offset + section.size
        gap = -(-max(0, len(content) - section.size) // _GAP) * _GAP
        self.data[section.offset : end] = content.ljust(section.size + gap, b"\0")
        section.size = len(content)

        def moved(offset: int) -> int:
            return offset + gap if offset >= end else offset

        self.segment_table, self.section_table = moved(self.segment_table), moved(self.section_table)
        struct.pack_into("<QQ", self.data, _TABLE_OFFSETS, self.segment_table, self.section_table)
        for n in range(self.segment_count):
            self.change_word(self.segment_table + n * self.segment_size + _SEGMENT_OFFSET, moved)
        for n, each in enumerate(self.sections):
            each.offset = moved(each.offset)
            SECTION_HEADER.pack_into(self.data, self.section_table + n * SECTION_HEADER.size, *vars(each).values())

    def change_word(self, at: int, change: Callable[[int], int]) -> None:
        struct.pack_into("<Q", self.data, at, change(*struct.unpack_from("<Q", self.data, at)))


def _leb128(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _leb128(number >> 7)


def _renamed_table(table: bytes, names: Mapping[str, str]) -> bytes:
    length, version, header_length = struct.unpack_from("<IHI", table)
    if version > 4 or length + 4 != len(table):  # no back end writes a later version, or several tables
        return table
    opcode_base = 15 if version == 4 else 14
    at = start = opcode_base + table[opcode_base]
    folders, paths = [b""], []
    while folder := _FOLDER.match(table, at):
        folders.append(folder[1])
        at = folder.end()
    at += 1
    while file := _FILE.match(table, at):
        number = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(file[2]))
        path = posixpath.join(folders[number], file[1]).decode()
        paths.append(posixpath.split(names.get(path, path).encode()))
        at = file.end()
    folders = list(dict.fromkeys([b"", *(folder for folder, _ in paths)]))
    lists = b"".join(folder + b"\0" for folder in folders[1:]) + b"\0"
    lists += b"".join(name + b"\0" + _leb128(folders.index(folder)) + b"\0\0" for folder, name in paths)
    growth = len(lists) - (at - start)
    return struct.pack("<IHI", length + growth, version, header_length + growth) + table[10:start] + lists + table[at:]


def with_renamed_files(binary: bytes, names: Mapping[str, str]) -> bytes:
    """Any other kind of binary comes back as it is."""
    if not binary.startswith(_ELF64_LITTLE_ENDIAN):
        return binary
    elf = _Elf(binary)
    for name, section in zip(elf.names, elf.sections):
        if name.endswith(b".debug_line") and section.size:
            table = _renamed_table(elf.read(section), names)
            growth = len(table) - section.size
            elf.replace(section, table)
            for other_name, relocations in zip(elf.names, elf.sections):
                if other_name.endswith((b".rel.debug_line", b".rela.debug_line")):
                    if elf.sections[relocations.info] is section:
                        for at in range(0, relocations.size, relocations.entry_size):
                            elf.change_word(relocations.offset + at, growth.__add__)
        elif name == b".debug_str" and section.size:
            # The name of the compilation unit comes last, so no other string moves.
            before, separator, path = elf.read(section)[:-1].rpartition(b"\0")
            if new := names.get(path.decode(errors="replace")):
                elf.replace(section, before + separator + new.encode() + b"\0")
    return bytes(elf.data)
