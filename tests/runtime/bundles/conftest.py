"""Making bundles, and serving from them, inside the tests' own process."""

import itertools
import runpy
import shutil

import pytest

import tilewright as tw
from tilewright import cli
from tilewright.runtime.bundles import loaded


class Deployment:
    def __init__(self, folder, cache_dir, monkeypatch):
        self.folder, self.cache_dir, self.monkeypatch, self.count = folder, cache_dir, monkeypatch, itertools.count()
        self.file = folder / "model.bundle"

    def script(self, source):
        path = self.folder / f"folder{next(self.count)}" / "model.py"
        path.parent.mkdir()
        path.write_text(source)
        return str(path)

    def build(self, source, *flags):
        with self.monkeypatch.context() as patch:
            patch.setenv("TILEWRIGHT_TARGET", "cpu")  # the command changes it
            return cli.main(["bundle", self.script(source), "-o", str(self.file), *flags])

    def serve(self, source, file=None):
        """The script's globals, in another folder, with an empty cache and compiling forbidden."""
        shutil.rmtree(self.cache_dir, ignore_errors=True)
        self.monkeypatch.setenv("TILEWRIGHT_NO_COMPILE", "1")
        loaded.clear()
        self.bundle = tw.load_bundle(file or self.file)
        return runpy.run_path(self.script(source))


@pytest.fixture
def deployment(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    yield Deployment(tmp_path, cache_dir, monkeypatch)
    loaded.clear()
