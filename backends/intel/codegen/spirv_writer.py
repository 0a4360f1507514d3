"""Runs LLVM's SPIR-V writer, in a process that ends afterwards.

The writer is sound only once in a process: it keeps the ids of basic blocks in a static table, by address, and so gives
a later module some of an earlier one's. It also ends the process on anything that it dislikes. Where there is no fork,
this file is run as a script, so it imports nothing of ours.
"""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

_TRIPLE = "spirv64-unknown-unknown"
_EXTENSIONS = "+SPV_EXT_shader_atomic_float_add"  # LLVM ends the process on one that is used and not listed
_FORMS = ("binary", "listing")


def _emit(llvm: Any, module: Any, form: str) -> bytes:
    llvm.set_option("tilewright", f"--spirv-ext={_EXTENSIONS}")
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0, codemodel="large")  # see toolchain.py
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    return machine.emit_assembly(module).encode() if form == "listing" else machine.emit_object(module)


def _serve(llvm: Any, module: Any, form: str, parent: Connection) -> NoReturn:
    try:
        gc.disable()  # a collection could free the parent's GPU tensors, and a child may not touch the driver
        parent.send_bytes(_emit(llvm, module, form))
    finally:
        os._exit(0)


@contextmanager
def _forked(llvm: Any, module: Any, form: str) -> Iterator[Connection]:
    receiver, sender = Pipe(duplex=False)
    # With llvmlite's lock held, no other thread is inside LLVM at the fork; and the child needs no other lock.
    with sender, llvm.ffi.lib._lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (child := os.fork()) == 0:
            receiver.close()
            _serve(llvm, module, form, sender)
    try:
        with receiver:
            yield receiver
    finally:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)


def _in_a_new_python(text: str, form: str) -> bytes:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # so that it finds the same llvmlite
    command = [sys.executable, "-P", __file__, form]
    child = subprocess.run(command, input=text.encode(), capture_output=True, env=environment)
    if child.returncode:
        print(child.stderr.decode(errors="replace"), file=sys.stderr)
        raise EOFError
    return child.stdout


def write(llvm: Any, module: Any, text: str) -> list[bytes]:
    """The binary and the listing of `module`, which was parsed from `text`. If the writer fails, an EOFError."""
    if hasattr(os, "fork"):
        with _forked(llvm, module, "binary") as binary, _forked(llvm, module, "listing") as listing:
            return [binary.recv_bytes(), listing.recv_bytes()]
    with ThreadPoolExecutor(len(_FORMS)) as threads:
        return list(threads.map(lambda form: _in_a_new_python(text, form), _FORMS))


if __name__ == "__main__":
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    sys.stdout.buffer.write(_emit(binding, binding.parse_assembly(sys.stdin.buffer.read().decode()), sys.argv[1]))
