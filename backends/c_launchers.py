"""A back end's part of an exported C launcher, and the spellings that the back ends share."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CLauncher:
    """`source` defines three functions. Each returns 0, a driver's own error, which is positive, or a refusal.

        static int open_binary(loaded_kernel *kernel)
        static int start_grid(const loaded_kernel *kernel, <queue>, const int64_t grid[3], void **arguments)
        static int close_binary(loaded_kernel *kernel)

    The grid is within the limits and not empty, and `arguments` point to the checked values, of their `c_type`.
    """

    source: str
    fields: Sequence[str]  # of `loaded_kernel`
    queue: str  # the declaration of the parameter that says where a launch runs
    notes: Sequence[str]  # paragraphs for the header: how to build it, and what the caller must see to
    refusals: Sequence[str] = ()  # the messages of the codes -1, -2...
    most_along_x: int = 2**31 - 1  # programs, where that depends on the binary


def c_type(type: str) -> str:
    """Of a kernel's parameter. A float that is narrower than C's is passed as its bits."""
    if type.startswith("pointer"):
        return "void *"
    if type in ("fp32", "fp64"):
        return "float" if type == "fp32" else "double"
    if type == "int1" or type.startswith("fp8"):
        return "uint8_t"
    return "uint16_t" if type in ("fp16", "bf16") else f"{type}_t"


def c_string(text: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(escaped)}"'


def c_array(name: str, content: bytes) -> str:
    """As numbers, because compilers limit the length of a string."""
    rows = (",".join(map(str, content[start : start + 28])) + "," for start in range(0, len(content), 28))
    body = textwrap.indent("\n".join(rows), "    ")
    return f"static _Alignas(16) const unsigned char {name}[] = {{\n{body}\n}};"


def refuse_reports(sites: Sequence[object]) -> None:
    if sites:
        raise ValueError(
            "on this target a kernel's prints and assertions are reported by Python, so it cannot be exported with "
            "them: remove tl.device_print, and compile without `debug`"
        )
