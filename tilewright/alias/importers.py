"""Finds out from the call stack on whose behalf an import is made."""

from __future__ import annotations

import inspect

# Modules that import for their callers, and the wrapper with which Dynamo memoises its methods.
_GO_BETWEENS = (
    *("importlib.", "_frozen_importlib.", "importlib_metadata.", "pkgutil.", "unittest.mock.", f"{__package__}."),
    "torch.utils._functools.",
)
_DYNAMO = "torch._dynamo.symbolic_convert"


def asking_package() -> str:
    """The top-level package of the code that wants the module."""
    frame = inspect.currentframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == _DYNAMO and function == "IMPORT_NAME":
            # torch.compile is carrying out an import statement of the function that it traces.
            module = frame.f_locals["self"].f_globals.get("__name__", "")
        elif module == _DYNAMO and function in ("import_source", "_import_module"):
            module = None
        elif module == f"{__package__}.gluon_handover":
            module = "triton"  # it works for the real one
        # Code that is run by `exec` may have no name; it belongs to whoever runs it.
        if isinstance(module, str) and not f"{module}.".startswith(_GO_BETWEENS):
            return module.partition(".")[0]
        frame = frame.f_back
    return ""
