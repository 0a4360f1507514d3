"""Links a compiled kernel into this process, and makes its entry point a Python builtin."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from ....compiler.llvm.toolchain import binding
from ...interface import Artifact, Launch
from . import windows_linker
from .reports import Reporter
from .threads import OPENMP

ENTRY = "tilewright_launch"
# All that a kernel's source may call, with those in system.py. The Python functions are part of the stable ABI.
EXTERNALS = (
    *("PyErr_BadArgument", "PyErr_NoMemory", "PyErr_Occurred", "PyEval_RestoreThread", "PyEval_SaveThread"),
    *("PyFloat_AsDouble", "PyLong_AsUnsignedLongLongMask", "PyObject_CallNoArgs", "PyThread_get_thread_ident"),
    *("Py_BuildValue", "Py_DecRef", "tilewright_report"),
)
ARENAS = (ctypes.c_void_p * 256)()  # see arenas.py
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_numbers = itertools.count()
_loaded: list[Any] = []  # as with extension modules, code is never unloaded: a builtin does not own its definition


@cache
def _linker() -> Any:
    # JITLink keeps an object's sections together. The older linker maps each by itself, and ends the process when they
    # land over 2 GiB apart, as they can once a GPU's driver has reserved its addresses.
    return None if sys.platform == "win32" else binding().create_lljit_compiler(use_jit_link=True)


def _link(binary: bytes, symbols: Mapping[str, Any]) -> tuple[Any, int]:
    """What owns the code, and the address of its entry."""
    if sys.platform == "win32":
        return None, windows_linker.link(binary, symbols, ENTRY)
    library = binding().JITLibraryBuilder().add_object_img(binary).add_current_process().export_symbol(ENTRY)
    for name, address in symbols.items():
        library.import_symbol(name, address)
    linked = library.link(_linker(), f"kernel{next(_numbers)}")
    return linked, linked[ENTRY]


def load(artifact: Artifact) -> Launch:
    symbols: dict[str, Any] = {"tilewright_openmp": ctypes.addressof(OPENMP)}
    symbols["tilewright_arenas"] = ctypes.addressof(ARENAS)
    reporter = Reporter(artifact.metadata["sites"]) if artifact.metadata["sites"] else None
    if reporter:
        symbols["tilewright_report"] = ctypes.cast(reporter.callback, ctypes.c_void_p).value
    linked, entry = _link(artifact.binary, symbols)
    definition = _MethodDef(b"launch", entry, _METH_FASTCALL, None)
    _loaded.append((linked, definition))
    launch = _new_builtin(definition, torch.get_num_threads, None)
    return reporter.checked(launch) if reporter else launch
