"""A kernel's arguments as the bytes that a driver takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

_FORMATS = {"int1": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "fp32": "f", "fp64": "d"}
_FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


def is_narrow_float(type: str) -> bool:
    """Whether a parameter's number must be turned into its bits before it is packed."""
    return type not in _FORMATS and not type.startswith("pointer")


def format_of(type: str) -> str:
    """For `struct`. A driver reads only as many bytes as the parameter has, so 64 bits serve for a narrow float."""
    return _FORMATS.get(type, "Q")


def new_buffer(formats: Sequence[str], header: str = "") -> tuple[Any, Any]:
    """Memory to pack a header and the arguments into, and the array of pointers to each argument."""
    ends = [struct.calcsize(header + "".join(formats[:count])) for count in range(len(formats) + 1)]
    buffer = (ctypes.c_uint64 * (ends[-1] // 8 + 1))()
    starts = (ctypes.addressof(buffer) + end - struct.calcsize(format) for format, end in zip(formats, ends[1:]))
    return buffer, (ctypes.c_void_p * len(formats))(*starts)
