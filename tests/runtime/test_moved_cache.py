"""The same source in another folder finds its binaries and tuning results, and they name the new file."""

import re
import runpy
import shutil
import subprocess

import pytest
import torch

import tilewright as tw
from tilewright.runtime.build import Build

SOURCE = """
import tilewright as tw
import tilewright.language as tl

class Settings:
    BLOCK = 16

@tw.jit
def plain(x):
    i = tl.arange(0, 16)
    tl.device_assert(tl.load(x + i) >= 0, "negative")
    tl.store(x + i, tl.dot(tl.load(x + i[:, None] * 16 + i), tl.load(x + i + i[:, None])).sum(0))

@tw.jit
def traced(x):
    tl.device_assert(tl.load(x + tl.arange(0, Settings.BLOCK)) >= 0, "negative")
    tl.store(x, 2)

def timer(call, quantiles):
    timed.append(call)
    return -len(timed)

timed = []
tuned = tw.autotune([tw.Config({}, num_warps=n) for n in (1, 2)], key=[], do_bench=timer)(traced)
"""


@pytest.fixture
def deploy(tmp_path, cache_dir, monkeypatch):
    def deploy(path):
        path = tmp_path / path
        path.parent.mkdir(parents=True)
        path.write_text(SOURCE)
        return runpy.run_path(str(path)), str(path)

    deploy.compilations, compile = [], Build.compile
    monkeypatch.setattr(Build, "compile", lambda build: deploy.compilations.append(build) or compile(build))
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    with tw.target("cpu"):
        yield deploy


@pytest.mark.parametrize("kernel", ["plain", "traced"])
def test_an_assertion_names_the_file_where_it_is_now(deploy, kernel):
    for folder in "first", "second":
        names, path = deploy(f"{folder}/mine.py")
        with pytest.raises(tw.ExecutionError, match="tl.device_assert") as failure:
            names[kernel][(1,)](-torch.ones(256), debug=True)
        assert failure.value.location.user.file == path
    assert len(deploy.compilations) == 1


def test_a_tuning_result_moves(deploy):
    for folder, trials in ("first", 2), ("second", 0):
        names, _ = deploy(f"{folder}/mine.py")
        names["tuned"][(1,)](torch.ones(16))
        assert len(names["timed"]) == trials and names["tuned"].best_config.num_warps == 2


def read_elf(binary, folder, *what):
    (folder / "binary").write_bytes(binary)
    return subprocess.run(["readelf", "--wide", *what, folder / "binary"], capture_output=True, text=True).stdout


@pytest.mark.parametrize("target", ["sm_90a", "sm_100", "gfx942"])
def test_listings_remarks_and_line_tables_are_those_of_a_fresh_compilation(deploy, target, cache_dir, tmp_path):
    deploy("first/mine.py")[0]["plain"].compile(torch.float32, target=target)
    for path in "b/k.py", "a much longer folder/than before/renamed.py":
        names, _ = deploy(path)
        moved = names["plain"].compile(torch.float32, target=target)
    assert len(deploy.compilations) == 1 and b"first" not in moved.binary
    shutil.rmtree(cache_dir)
    fresh = tw.jit(names["plain"].fn).compile(torch.float32, target=target)
    assert moved.asm == fresh.asm and moved.remarks == fresh.remarks != []
    if not shutil.which("readelf") or not moved.binary.startswith(b"\x7fELF"):
        pytest.skip("needs readelf, and an assembler for the target")
    code = re.findall(r"\] (\.text\S*)", read_elf(fresh.binary, tmp_path, "--sections"))[0]
    what = "--debug-dump=decodedline,info", f"--hex-dump={code}"
    assert read_elf(moved.binary, tmp_path, *what) == read_elf(fresh.binary, tmp_path, *what)
    assert "than before" in read_elf(moved.binary, tmp_path, "--debug-dump=rawline")


def test_a_binary_with_a_path_among_its_data_is_compiled_again(deploy):
    for folder in "first", "second":
        names, path = deploy(f"{folder}/mine.py")
        assert path.encode() in names["traced"].compile(torch.float32, target="sm_80", debug=True).binary
