"""Which machines a CPU binary runs on, and compiling for another one than this."""

from __future__ import annotations

import os
import re
from functools import cache

from .host import Processor

VARIABLE = "TILEWRIGHT_CPU"
# What a binary expects of runtime/loader.py: its entry point, the symbols that it imports, and the size of an arena.
# Bundles hold such binaries, so a change to any of these is a new convention, and the loader keeps serving the old.
CONVENTION = "CPU launch convention 1"

# The levels of the System V x86-64 psABI, section 3.1.1, each with what it adds to the one before.
_LEVELS = {
    "x86-64": "cmov cx8 fxsr mmx sse sse2",
    "x86-64-v2": "crc32 cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}
# Instructions for the system, for cryptography and for matrix tiles. LLVM emits them only for intrinsics that we never
# call, and virtual machines differ in which they show.
_NEVER_USED = re.compile(
    r"64bit|aes|amx-.*|cldemote|clflushopt|clwb|clzero|enqcmd|fsgsbase|hreset|invpcid|kl|lwp|movdir.*|mwaitx|pclmul"
    r"|pconfig|pku|ptwrite|rdpid|rdpru|rdrnd|rdseed|rtm|serialize|sgx|sha.*|shstk|sm[34]|tsxldtrk|uintr|usermsr|vaes"
    r"|vpclmulqdq|waitpkg|wbnoinvd|widekl|xsave.*"
)


def chosen_processor(host: Processor) -> Processor:
    name = os.environ.get(VARIABLE)
    if not name:
        return host
    if name not in _LEVELS or not host.is_x86:
        raise ValueError(f"{VARIABLE} takes one of {', '.join(_LEVELS)}, on an x86-64 machine; not {name!r}")
    levels = list(_LEVELS)[: list(_LEVELS).index(name) + 1]
    features = ",".join(f"+{feature}" for level in levels for feature in _LEVELS[level].split())
    processor = Processor(host.triple, name, features)
    if lacking := sorted(needs(processor) - needs(host)):
        raise ValueError(f"{VARIABLE} is {name}, but this processor lacks {', '.join(lacking)}")
    return processor


@cache
def needs(processor: Processor) -> frozenset[str]:
    """What code that is compiled for a processor may use, and so also what that processor offers."""
    architecture, _, system = processor.triple.split("-")[:3]
    features = [feature[1:] for feature in processor.features.split(",") if feature.startswith("+")]
    used = [feature for feature in features if not _NEVER_USED.fullmatch(feature)] or [f"processor {processor.name}"]
    return frozenset({CONVENTION, f"{system.rstrip('0123456789.')} on {architecture}", *used})
