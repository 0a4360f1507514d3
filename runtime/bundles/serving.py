"""`tw.load_bundle`."""

from __future__ import annotations

import gc
import importlib
import os
from pathlib import Path

from ...backends import registry
from ..build import COMPILING
from ..jit import JITFunction
from ..launch.kernels import KERNELS
from . import file_format, loaded
from .file_format import Bundle
from .identity import PortableFingerprint
from .recording import RECORDINGS


def _read_ahead(kernel: JITFunction) -> None:
    """What a first launch needs of the kernel's signature and code. The fingerprint itself is not kept, because the
    globals in it may change before then; what it learns of each function is."""
    _ = kernel.params, PortableFingerprint(kernel)


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Serve launches from a file that `tilewright bundle` wrote. What it lacks is compiled as usual, unless
    TILEWRIGHT_NO_COMPILE=1. A damaged file raises `tw.BundleError`. No GPU is touched until a launch.

    While `tilewright bundle` runs a script this loads nothing, so one script can both make a bundle and use it.
    """
    path = Path(path).absolute()
    if RECORDINGS:
        return Bundle(path, "", [], [])
    bundle = file_format.read(path)
    # A first launch should not wait for an import.
    importlib.import_module("..caching.relocation", __package__)
    for backend in registry.backends():
        if any(map(backend.target, bundle.targets)):
            backend.warm_up()
    names = set(bundle.kernels)
    with COMPILING:
        loaded.add(bundle)
        for kernel in list(KERNELS.values()):
            if isinstance(kernel, JITFunction):
                kernel._forget_unbuilt()
                if kernel.__name__ in names:
                    _read_ahead(kernel)
    gc.collect(1)  # or a first launch pays for it: some milliseconds, after so many new objects
    return bundle
