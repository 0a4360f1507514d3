"""A kernel's arguments as the bytes that a driver takes."""

from __future__ import annotations

import struct
from collections.abc import Sequence

_FORMATS = {"int1": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "fp32": "f", "fp64": "d"}
_FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


def is_narrow_float(type: str) -> bool:
    """Whether a parameter's number must be turned into its bits before it is packed."""
    return type not in _FORMATS and not type.startswith("pointer")


def format_of(type: str) -> str:
    """For `struct`. A driver reads only as many bytes as the parameter has, so 64 bits serve for a narrow float."""
    return _FORMATS.get(type, "Q")


def field_offsets(formats: Sequence[str], header: str = "") -> list[int]:
    return [struct.calcsize(header + "".join(formats[: n + 1])) - struct.calcsize(f) for n, f in enumerate(formats)]
