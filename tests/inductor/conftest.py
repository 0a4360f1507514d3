"""Inductor with empty caches, no C++ compiler, and a record of what Tilewright launches."""

import pytest
import torch

from tilewright.runtime import hooks


@pytest.fixture(scope="session")
def inductor_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture(autouse=True)
def isolated_inductor(monkeypatch, inductor_cache):
    import tilewright.inductor  # noqa: F401

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(inductor_cache))
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        yield
    torch.compiler.reset()


@pytest.fixture
def launches():
    """`launches(function, *args)` lists the launches of one call, and does not make them."""

    def record(function, *args):
        seen = []
        with hooks.intercept(lambda launch, proceed: seen.append(launch)):
            function(*args)
        return seen

    return record
