"""The promise that later releases serve today's bundles, and the guide's examples."""

import dataclasses
import hashlib
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.backends.cpu.memory.operand_cache import ARENA_BYTES
from tilewright.backends.cpu.runtime.loader import ARENAS
from tilewright.compiler.ir import Parameter
from tilewright.hardware import place

STORED = Path(__file__).with_name("version_1.bundle")
SOURCE = STORED.with_suffix(".py").read_text()
GUIDE = (Path(__file__).parents[3] / "docs" / "guides" / "deploying.md").read_text("utf-8")


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942", "bmg"])
def test_the_stored_bundle_is_served(deployment, target):
    assert hashlib.sha256(STORED.read_bytes()).hexdigest().startswith("a074dee43cfc2d2e"), (
        "it must never be built again"
    )
    if target == "cpu" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("its CPU binaries are for Linux on x86-64")
    run = deployment.serve(SOURCE, STORED)["run"]
    with tw.target(target):
        run(place(target).device)
        if target == "cpu":
            with pytest.raises(tw.ExecutionError, match=r"(?s)must be positive.*folder0.*tl.device_assert\(scale"):
                run(scale=-1.0)


def test_what_stored_binaries_rely_on_has_not_changed():
    """A new fact about an argument needs words in bundles/identity.py and a test in c_export/signature.py. Old and new
    CPU binaries share arenas, so another size needs another table, and a new `CONVENTION`."""
    facts = ["name", "type", "divisor", "non_negative", "largest", "alias_group"]
    assert [field.name for field in dataclasses.fields(Parameter)] == facts
    assert (ARENA_BYTES, len(ARENAS)) == (40 << 20, 256)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.S | re.M)


def shell(command, folder):
    paths = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": paths, "PYTHONPATH": str(Path(tw.__file__).parents[1])}
    command = re.sub("^tilewright", "python -m tilewright", command, flags=re.M)
    done = subprocess.run(["sh", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_the_guides_bundle_covers_every_size(deployment):
    assert deployment.build(blocks("python")[0].replace("torch.cuda.is_available()", "False")) == 0
    names = deployment.serve(blocks("python")[0].replace("torch.cuda.is_available()", "False"))
    assert all(names["step"](n).eq(2).all() for n in [*range(1, 35), 1000, 100_001])
    with pytest.raises(tw.NotCompiled) as miss:
        names["double"][(1,)](torch.ones(17)[1:], 16)
    assert re.sub(r" in .*:\n", " in ...:\n", str(miss.value)) in GUIDE


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
def test_the_guides_commands(tmp_path, cache_dir):
    (tmp_path / "model.py").write_text(blocks("python")[0])
    shell(blocks("sh")[0].replace("\n", f"\nrm -r '{cache_dir}'\n", 1), tmp_path)
    assert re.search(r"gfx942 +1 +6.*\nsm_90a +1 +6", shell(blocks("sh")[1], tmp_path))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_the_guides_c_program(deployment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(deployment.script("\n".join(blocks("python"))))
    (tmp_path / "main.c").write_text(blocks("c")[0])
    assert f"```\n{shell(blocks('sh')[2], tmp_path)}```" in GUIDE
