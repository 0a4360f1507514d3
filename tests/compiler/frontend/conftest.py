"""The fixture `load` turns text into a module, by way of a real file."""

import importlib.util
import itertools
import textwrap

import pytest

PREAMBLE = "import tilewright as tw\nimport tilewright.language as tl\n"


@pytest.fixture
def load(tmp_path):
    paths = (tmp_path / f"kernels_{number}.py" for number in itertools.count())

    def load(source):
        """Text gets the usual two imports in front of it; bytes are saved as they are."""
        path = next(paths)
        path.write_bytes(source if isinstance(source, bytes) else (PREAMBLE + textwrap.dedent(source)).encode())
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load
