"""Links the object that LLVM emits into the shared object that ROCm loads, as `ld.lld -shared` would.

The formats are those of the System V ABI, and of "ELF Code Object" in LLVM's AMDGPU user guide.
"""

from __future__ import annotations

import struct
from dataclasses import astuple, dataclass, replace

from ....compiler.ir import InvalidIR
from ...elf import SECTION_HEADER, section_headers

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_SHARED_OBJECT, _PAGE, _ABSOLUTE, _GLOBAL = 3, 0x1000, 0xFFF1, 0x10
_SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 2, 3, 4, 5, 6, 7, 11  # types of section
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4  # flags of a section
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE = 1, 2, 4
_PERMISSIONS = {_ALLOC: 4, _ALLOC | _EXECUTE: 5, _ALLOC | _WRITE: 6}  # of the segment for sections with these flags
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
# R_AMDGPU_REL32, REL64, REL32_LO and REL32_HI: the bytes written, and the bits by which the distance is shifted.
_RELATIVE = {4: (4, 0), 5: (8, 0), 10: (4, 0), 11: (4, 32)}
_ADDRESSES = {3: 8, 6: 4}  # R_AMDGPU_ABS64 and ABS32, which only the line tables have: the bytes written


@dataclass(eq=False)
class _Section:
    name: bytes
    type: int
    flags: int
    data: bytearray
    alignment: int = 1
    entry_size: int = 0
    link: _Section | None = None
    info: int = 0
    address: int = 0  # also its offset in the file


@dataclass(frozen=True)
class _Symbol:
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


def _sections(data: bytes) -> list[_Section]:
    headers = section_headers(data)
    names = headers[_HEADER.unpack_from(data)[-1]].content(data)
    sections = []
    for each in headers:
        name, content = names[each.name : names.index(0, each.name)], bytearray(each.content(data))
        sections.append(_Section(name, each.type, each.flags, content, each.alignment, each.entry_size, info=each.info))
    for section, header in zip(sections, headers):
        section.link = sections[header.link] if header.link else None
    return sections


def _place(sections: list[_Section], start: int) -> None:
    """A section whose permissions differ from the last one's starts a page."""
    for before, section in zip([sections[0], *sections], sections):
        alignment = _PAGE if section.flags & _ALLOC and section.flags != before.flags else max(1, section.alignment)
        section.address = -(-start // alignment) * alignment
        start = section.address + len(section.data)


def _relocate(table: _Section, sections: list[_Section], symbols: list[_Symbol]) -> None:
    section = sections[table.info]
    for offset, kind, index, addend in _RELOCATION.iter_unpack(table.data):
        if kind in _ADDRESSES and not section.flags:
            size = _ADDRESSES[kind]
            section.data[offset : offset + size] = (symbols[index].value + addend).to_bytes(size, "little")
            continue
        if kind not in _RELATIVE or not symbols[index].section:
            raise InvalidIR(f"the object has a relocation of type {kind} that linking cannot resolve")
        (size, shift), distance = _RELATIVE[kind], symbols[index].value + addend - section.address - offset
        section.data[offset : offset + size] = ((distance >> shift) % (1 << 8 * size)).to_bytes(size, "little")


def _segment(type: int, sections: list[_Section], start: int, alignment: int) -> bytes:
    size = sections[-1].address + len(sections[-1].data) - start
    return _SEGMENT.pack(type, _PERMISSIONS[sections[0].flags], start, start, start, size, size, alignment)


def link(relocatable: bytes) -> bytes:
    old = _sections(relocatable)
    table = next(section for section in old if section.type == _SYMTAB)
    assert table.link
    symbols = [_Symbol(*fields) for fields in _SYMBOL.iter_unpack(table.data)]
    exported = [n for n, symbol in enumerate(symbols) if n == 0 or symbol.info >= _GLOBAL]

    names = _Section(b".dynstr", _STRTAB, _ALLOC, table.link.data)
    visible = _Section(b".dynsym", _DYNSYM, _ALLOC, bytearray(len(exported) * _SYMBOL.size), 8, _SYMBOL.size, names, 1)
    # One bucket, whose chain goes through every symbol.
    chain = [1, len(exported), len(exported) - 1, 0, *range(len(exported) - 1)]
    hashes = _Section(b".hash", _HASH, _ALLOC, bytearray(struct.pack(f"<{len(chain)}I", *chain)), 4, 4, visible)
    dynamic = _Section(b".dynamic", _DYNAMIC, _ALLOC | _WRITE, bytearray(6 * 16), 8, 16, names)
    for section in old:
        section.flags &= _WRITE | _ALLOC | _EXECUTE
    loaded = [section for section in (visible, hashes, names, *old, dynamic) if section.flags & _ALLOC]
    segments = [[section for section in loaded if section.flags == flags] for flags in _PERMISSIONS]
    titles = _Section(b".shstrtab", _STRTAB, 0, bytearray())
    tables = [section for section in old if section.name.startswith(b".debug_")]
    # The loader looks kernels up in .symtab, not in .dynsym.
    new = [*(section for segment in segments for section in segment), *tables, table, table.link, titles]
    titles.data += b"\0" + b"".join(section.name + b"\0" for section in new)
    _place(new, _HEADER.size + (len(segments) + 2) * _SEGMENT.size)

    for n, symbol in enumerate(symbols):
        if 0 < symbol.section < _ABSOLUTE:
            home = old[symbol.section]
            symbols[n] = replace(
                symbol, section=new.index(home) + 1, value=home.address * bool(home.flags) + symbol.value
            )
    for section in old:
        if section.type == _RELA and old[section.info] in new:
            _relocate(section, old, symbols)
    table.data[:] = b"".join(_SYMBOL.pack(*astuple(symbol)) for symbol in symbols)
    visible.data[:] = b"".join(_SYMBOL.pack(*astuple(symbols[n])) for n in exported)
    entries = (_DT_SYMTAB, visible.address, _DT_SYMENT, _SYMBOL.size, _DT_STRTAB, names.address)
    dynamic.data[:] = struct.pack("<12Q", *entries, _DT_STRSZ, len(names.data), _DT_HASH, hashes.address, 0, 0)

    notes = [section for section in new if section.type == _NOTE]
    program = [_segment(_PT_LOAD, segment, segment[0].address // _PAGE * _PAGE, _PAGE) for segment in segments]
    program += [_segment(_PT_DYNAMIC, [dynamic], dynamic.address, 8), _segment(_PT_NOTE, notes, notes[0].address, 4)]
    return _file(relocatable, program, new)


def _file(relocatable: bytes, program: list[bytes], sections: list[_Section]) -> bytes:
    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack_from(relocatable)
    start = -(-(sections[-1].address + len(sections[-1].data)) // 8) * 8
    sizes = _HEADER.size, _SEGMENT.size, len(program), SECTION_HEADER.size, len(sections) + 1, len(sections)
    header = _HEADER.pack(identity, _SHARED_OBJECT, machine, version, 0, _HEADER.size, start, flags, *sizes)
    image, name = bytearray((header + b"".join(program)).ljust(start + SECTION_HEADER.size, b"\0")), 1
    for section in sections:
        at, size = section.address, len(section.data)
        image[at : at + size] = section.data
        linked = sections.index(section.link) + 1 if section.link else 0
        place = at if section.flags else 0, at, size, linked, section.info
        image += SECTION_HEADER.pack(name, section.type, section.flags, *place, section.alignment, section.entry_size)
        name += len(section.name) + 1
    return bytes(image)
