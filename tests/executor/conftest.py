"""Real Triton, in a child process. It comes from the folder $TRITON_SITE_PACKAGES, which `make test-executor` fills."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compile_by_triton(tmp_path_factory):
    """Takes the arguments of `compiled` in triton_kernels.py, and gives its result."""
    if not (folder := os.environ.get("TRITON_SITE_PACKAGES")):
        pytest.skip("it needs Triton: run make test-executor")
    environment = {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")), **os.environ, "PYTHONPATH": folder}
    command = [sys.executable, "-P", Path(__file__).with_name("triton_kernels.py")]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def compile(*request):
            print(json.dumps(request), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer

        yield compile
