"""A kernel links wherever the process has free addresses left."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import ctypes, mmap, torch
import tilewright as tw, tilewright.language as tl

@tw.jit
def decay(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(at, tl.exp(tl.load(at)))

x = torch.zeros(128)
decay[(1,)](x.clone(), 64)
decay.compile(x, 128, target="cpu")

# As a GPU's driver may leave things: single free pages, each gigabytes from the next.
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
reserved = reserve(64 << 30)
for size in (1 << 24, 1 << 20, 1 << 16, mmap.PAGESIZE):
    while reserve(size) > reserved:
        pass
for gap in range(1, 16):
    libc.munmap(reserved + gap * (4 << 30), mmap.PAGESIZE)

decay[(1,)](x, 128)
assert x.tolist() == [1.0] * 128
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lays out the address space as Linux does")
def test_with_free_pages_far_apart(tmp_path):
    (script := tmp_path / "fragmented.py").write_text(f"import sys\nsys.path[0] = {str(Path.cwd())!r}\n{SCRIPT}")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
