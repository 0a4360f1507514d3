import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright import cli
from tilewright.backends import registry


def output_of(capsys, *arguments):
    assert cli.main(arguments) == 0
    return capsys.readouterr().out


def test_targets_says_what_is_present_and_what_is_simulated(capsys):
    table = output_of(capsys, "targets").split("\n\n")[0].splitlines()[1:]
    rows = {row[0]: row[1:] for row in (re.split(r"\s{2,}", line) for line in table)}
    assert list(rows) == registry.target_names()
    assert rows["cpu"][1] == "cpu" and rows["interpreter"][1] == "simulated"
    assert rows["gfx1100"][0] == "amd" and rows["gfx1100"][2] == "32" and "wmma" in rows["gfx1100"][3].split()


def test_targets_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setattr(cli, "_is_installed", lambda package: package != "hip-python")
    assert re.findall(r"pip install ([\w-]+)", output_of(capsys, "targets")) == ["hip-python"]


def test_cache_shows_and_clears_only_its_own_files(capsys, monkeypatch, tmp_path):
    @tw.jit
    def one(out):
        tl.store(out, 1)

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MAX_MB", "12")
    (tmp_path / "notes.kernel").write_text("not ours")
    one[(1,)](torch.zeros(1))
    shown = output_of(capsys, "cache")
    assert str(tmp_path) in shown and re.search(r"kernels +1\n", shown) and re.search(r"limit +12 MB", shown)
    assert "removed 1 " in output_of(capsys, "cache", "clear")
    assert re.search(r"kernels +0\n", output_of(capsys, "cache", "show"))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.kernel"]


def test_a_bad_limit_is_named(capsys, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MAX_MB", "lots")
    assert cli.main(["cache"]) == 2
    assert "TILEWRIGHT_CACHE_MAX_MB must be a number" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["target"], ["cache", "purge"]])
def test_a_wrong_command_prints_the_usage(python, tmp_path, arguments):
    run = python("-m", "tilewright", *arguments, cwd=tmp_path)
    assert run.returncode == 2 and run.stderr.startswith("usage: tilewright")
