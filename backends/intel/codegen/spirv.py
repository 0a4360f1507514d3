"""Turns LLVM text into SPIR-V, and names the built-in functions that SPIR-V and the driver supply."""

from __future__ import annotations

import gc
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from ....compiler.ir import InvalidIR
from ....compiler.llvm.toolchain import binding

_TRIPLE = "spirv64-unknown-unknown"
_EXTENSIONS = "+SPV_EXT_shader_atomic_float_add"  # LLVM ends the process on one that is used and not listed
_CODES = {"i8": "c", "i16": "s", "i32": "i", "i64": "l", "half": "Dh", "float": "f", "double": "d"}


def code_of(type: str, unsigned: bool = False) -> str:
    """A scalar or vector type as the Itanium C++ ABI spells it."""
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type):
        return f"Dv{vector[1]}_{code_of(vector[2], unsigned)}"
    return _CODES[type].translate(str.maketrans("csil", "htjm")) if unsigned else _CODES[type]


def overloaded(name: str, codes: Sequence[str]) -> str:
    """The symbol of an OpenCL C built-in, in which a vector type that comes again is a reference to its first use."""
    vectors: list[str] = []
    spelt = []
    for code in codes:
        spelt.append(("S_", "S0_", "S1_")[vectors.index(code)] if code in vectors else code)
        vectors += [code] if code.startswith("Dv") and code not in vectors else []
    return f"_Z{len(name)}{name}{''.join(spelt) or 'v'}"


def _emit(module: Any, as_text: bool, parent: Connection) -> NoReturn:
    try:
        gc.disable()  # a collection could free the parent's GPU tensors, and a child may not touch the driver
        llvm = binding()
        llvm.set_option("tilewright", f"--spirv-ext={_EXTENSIONS}")
        machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0)
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        parent.send_bytes(machine.emit_assembly(module).encode() if as_text else machine.emit_object(module))
    finally:
        os._exit(0)


@contextmanager
def _writing(module: Any, as_text: bool) -> Iterator[Connection]:
    """Runs LLVM's SPIR-V writer in a forked child, which sends back what it wrote.

    The writer is sound only once in a process: it keeps the ids of basic blocks in a static table, by address, and so
    gives a later module some of an earlier one's. It also ends the process on anything that it dislikes.
    """
    receiver, sender = Pipe(duplex=False)
    # With llvmlite's lock held, no other thread is inside LLVM at the fork; and the child needs no other lock.
    with sender, binding().ffi.lib._lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (child := os.fork()) == 0:
            receiver.close()
            _emit(module, as_text, sender)
    try:
        with receiver:
            yield receiver
    finally:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)


def translate(text: str) -> tuple[bytes, str]:
    """The binary and its listing.

    LLVM's optimiser is left out. It invents types that SPIR-V lacks (i3, vectors of bools or of 32 elements), and the
    driver optimises the module anyway.
    """
    try:
        module = binding().parse_assembly(text, binding().create_context())
        module.verify()
    except RuntimeError as error:
        raise InvalidIR(str(error)) from None
    with _writing(module, as_text=False) as binary, _writing(module, as_text=True) as listing:
        try:
            return binary.recv_bytes(), listing.recv_bytes().decode()
        except EOFError:
            raise InvalidIR("LLVM's SPIR-V writer failed on this kernel; its own message is above") from None
