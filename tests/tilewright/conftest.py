import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def python(pytestconfig):
    """Runs a new interpreter that finds Tilewright in the checkout, and knows nothing of this test run."""

    def run(*arguments, cwd, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GITHUB_"))}
        path = [str(pytestconfig.rootpath), *filter(None, [os.environ.get("PYTHONPATH"), variables.pop("path", None)])]
        environment = {**inherited, "PYTHONPATH": os.pathsep.join(map(str, path)), "COLUMNS": "200", **variables}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)

    return run
