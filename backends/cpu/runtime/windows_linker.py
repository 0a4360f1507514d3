"""Links a kernel's object into this process on Windows.

llvmlite has no JITLink there. Its older linker ends the process if two sections land over 2 GiB apart, and so does its
allocator for keeping them together, on some small sections. A kernel needs little, so this does the job itself: it puts
the sections in one block of memory, with a jump to each outside function, and applies three kinds of relocation. The
structures and numbers are those of the System V ABI and its supplement for x86-64.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from ...elf import section_headers

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_R_X86_64_64, _R_X86_64_PC32, _R_X86_64_PLT32 = 1, 2, 4
_JUMP = struct.Struct("<6sQ2x")  # jmp [rip + 0], and then the address
_JUMP_CODE = b"\xff\x25\0\0\0\0"
_MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x3000, 0x04, 0x20


class _Symbol(NamedTuple):
    name: str
    section: int  # 0 if it is defined elsewhere
    value: int


class Layout:
    """Where an object's parts go: the jumps, the code and the constants, and then from a new page what is written."""

    def __init__(self, binary: bytes) -> None:
        self.binary, self.sections = binary, section_headers(binary)
        (symbols,) = (section for section in self.sections if section.type == _SHT_SYMTAB)
        names = self.sections[symbols.link].content(binary)
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), section, value)
            for name, section, value in struct.iter_unpack("<I2xHQ8x", symbols.content(binary))
        ]
        outside = [symbol.name for symbol in self.symbols if symbol.name and not symbol.section]
        self.jumps = {name: n * _JUMP.size for n, name in enumerate(outside)}
        self.starts: dict[int, int] = {}
        self.code_size = self._place(len(outside) * _JUMP.size, _SHF_ALLOC)
        self.size = self._place(self.code_size, _SHF_ALLOC | _SHF_WRITE)

    def _place(self, end: int, flags: int) -> int:
        for n, section in enumerate(self.sections):
            if section.flags & (_SHF_ALLOC | _SHF_WRITE) == flags:
                self.starts[n] = end + -end % max(1, section.alignment)
                end = self.starts[n] + section.size
        return end + -end % mmap.PAGESIZE

    def offset_of(self, name: str) -> int:
        return next(self.starts[symbol.section] + symbol.value for symbol in self.symbols if symbol.name == name)

    def image(self, base: int, address_of: Callable[[str], int]) -> bytes:
        """What the memory at `base` must hold."""
        image, outside = bytearray(self.size), {name: address_of(name) for name in self.jumps}
        for name, start in self.jumps.items():
            _JUMP.pack_into(image, start, _JUMP_CODE, outside[name])
        for n, start in self.starts.items():
            if self.sections[n].type != _SHT_NOBITS:
                image[start : start + self.sections[n].size] = self.sections[n].content(self.binary)
        for table in (section for section in self.sections if section.type == _SHT_RELA):
            for offset, kind, number, addend in struct.iter_unpack("<QIIq", table.content(self.binary)):
                place, (name, section, value) = self.starts[table.info] + offset, self.symbols[number]
                near = self.starts[section] + value if section else self.jumps[name]
                if kind == _R_X86_64_64:
                    struct.pack_into("<Q", image, place, (base + near if section else outside[name]) + addend)
                elif kind == _R_X86_64_PLT32 or (kind == _R_X86_64_PC32 and section):
                    struct.pack_into("<i", image, place, near + addend - place)
                else:
                    raise RuntimeError(f"a kernel's relocation of type {kind}, against {name!r}, cannot be linked")
        return bytes(image)


@cache
def _libraries() -> list[Any]:
    return [ctypes.pythonapi, *map(ctypes.CDLL, ("ucrtbase", "kernel32", "ntdll"))]


def _in_the_process(name: str) -> int:
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    raise RuntimeError(f"this kernel calls {name}, which Windows does not have")


def link(binary: bytes, symbols: Mapping[str, int], entry: str) -> int:
    """The address of `entry`. The memory is never freed."""
    if sys.platform != "win32":
        raise OSError("this linker is for Windows")
    layout, kernel32 = Layout(binary), ctypes.WinDLL("kernel32", use_last_error=True)
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    kernel32.VirtualAlloc.restype = pointer
    base = kernel32.VirtualAlloc(None, size(layout.size), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
    if not base:
        raise ctypes.WinError(ctypes.get_last_error())
    ctypes.memmove(base, layout.image(base, lambda name: symbols.get(name) or _in_the_process(name)), layout.size)
    before = ctypes.byref(ctypes.c_uint32())
    if not kernel32.VirtualProtect(pointer(base), size(layout.code_size), _PAGE_EXECUTE_READ, before):
        raise ctypes.WinError(ctypes.get_last_error())
    return base + layout.offset_of(entry)
