"""Tensor parallelism and FSDP2, in processes that talk over the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("ranks, part", [(2, "two"), (2, "compiled"), (4, "four")])
def test_under_torchrun(ranks, part):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, f"--nproc-per-node={ranks}", Path(__file__).with_name("on_ranks.py"), part]
    settings = {"TILEWRIGHT_TARGET": "interpreter", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
