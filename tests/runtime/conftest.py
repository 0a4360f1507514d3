"""A cache of its own for a test, and scripts that run in fresh processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.backends.cpu import CpuBackend


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def alias_groups_on_the_cpu(monkeypatch):
    """The CPU then stands in for a GPU, whose launches and C launchers need a device to run."""
    monkeypatch.setattr(CpuBackend, "needs_alias_groups", True)


@pytest.fixture
def python(tmp_path, cache_dir):
    """`python(*arguments, copies=n)` runs that many at once in `tmp_path`, and returns their (stdout, stderr)."""

    def run(*arguments, copies=1, **variables):
        paths = [str(Path(tw.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TILEWRIGHT_TARGET": "", **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *arguments]
        children = [subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) for _ in range(copies)]
        try:
            outputs = [child.communicate(timeout=300) for child in children]
        finally:
            for child in children:
                child.kill()
        assert not any(child.returncode for child in children), outputs
        return outputs

    return run
