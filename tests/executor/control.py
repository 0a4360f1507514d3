"""Branches, and calls of the functions that the driver supplies."""

import ctypes
import re
import struct
import sys

from .accesses import LOCAL_WINDOW
from .decoding import LANE, chosen, rule

_EXIT = sys.maxsize
_FIELD = re.compile(r"%(\d*)(ll)?([dufx%])")


@rule("bra")
def branch(d):
    target = d.lookup(d.operands[0])
    d.allow("uni")
    return lambda warp, lanes: target


@rule("brx.idx")
def branch_by_index(d):
    index, targets = d.uniform(d.operands[0], "u32"), list(map(d.lookup, d.lookup(d.operands[1])))
    d.allow("uni")
    return lambda warp, lanes: targets[index(warp, lanes)]


@rule("ret", "exit")
def leave(d):
    return lambda warp, lanes: _EXIT


@rule("trap")
def trap(d):
    def run(warp, lanes):
        raise d.fault("the kernel traps")

    return run


def _text_at(address):
    return ctypes.string_at(int(address)).decode(errors="replace")


def _formatted(form, record):
    offset = 0

    def field(match):
        nonlocal offset
        width, is_long, kind = match.groups()
        if kind == "%":
            return "%"
        code = "d" if kind == "f" else ("iq" if kind == "d" else "IQ")[bool(is_long)]
        start = offset + -offset % struct.calcsize(code)
        offset = start + struct.calcsize(code)
        return f"%{width}{kind}" % struct.unpack_from(code, record, start)

    return _FIELD.sub(field, form)


@rule("call")
def call(d):
    d.allow("uni")
    name, arguments = d.operands[-2], d.vector(d.operands[-1], "u64")

    def vprintf(warp, lanes):
        for lane in chosen(LANE, lanes):
            form, record = arguments(warp)[:, lane].tolist()
            print(end=_formatted(_text_at(form), warp.local[lane, record - LOCAL_WINDOW :].tobytes()))

    def assertfail(warp, lanes):
        message = _text_at(chosen(arguments(warp)[0], lanes)[0])
        raise d.fault(f"assertion failed in program {warp.block.place}: {message}")

    return {"vprintf": vprintf, "__assertfail": assertfail}.get(name) or d.refuse("there is no model of this function")
