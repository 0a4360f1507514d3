import builtins
import importlib.util
import sys

import pytest

import tilewright as tw


@pytest.fixture(scope="module")
def alias():
    """`tw.alias_triton()`, taken back afterwards, since other tests in this process want the real Triton or none."""
    had_triton = importlib.util.find_spec("triton") is not None
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (
            (builtins, "__import__"),
            (importlib.util, "find_spec"),
            (importlib._bootstrap, "_gcd_import"),
        ):
            patch.setattr(owner, name, getattr(owner, name))
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        tw.alias_triton.__wrapped__()
        yield
    if not had_triton:
        for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
            del sys.modules[name]
