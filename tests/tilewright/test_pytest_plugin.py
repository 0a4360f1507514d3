"""The plugin as another project meets it: each run here is a pytest of its own, outside the checkout."""

import re
from types import SimpleNamespace

import pytest
import torch

from tilewright import hardware
from tilewright.backends import registry
from tilewright.pytest_plugin.requirements import unmet

PYTEST = ("-m", "pytest", "-p", "tilewright.pytest_plugin", "-p", "no:cacheprovider")

SUITE = """
import pytest, threading, torch
import tilewright as tw, tilewright.language as tl

@tw.jit
def which(out):
    tl.store(out, 1 + tl.target_info.is_hip())

def test_runs_the_targets_code(tw_target):
    out = torch.zeros(1, dtype=torch.int32, device=tw_target.device)
    thread = threading.Thread(target=which[(1,)], args=[out])
    thread.start()
    thread.join()
    assert out.item() == (2 if tw_target.vendor == "amd" else 1)

@pytest.mark.tw_requires("mma")
def test_nvidia_layout(tw_target):
    assert tw_target.wave_size == 32

@pytest.mark.tw_requires(vendor="amd")
@pytest.mark.parametrize("size", [32, 64])
def test_amd_wave(tw_target, size):
    assert tw_target.wave_size == size

@pytest.mark.tw_requires("wgma")
def test_misspelt(tw_target):
    pass

@pytest.mark.parametrize("tw_target", ["interpreter"], indirect=True)
def test_own_list(tw_target):
    assert tw_target.name == "interpreter"

def test_plain():
    pass
"""


def table_of(text, separator):
    rows = [re.split(separator, line.strip("| ")) for line in text.strip().splitlines()]
    return {row[0].removeprefix("test_suite.py::"): row[1:] for row in rows}


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_run_ends_with_a_table_of_tests_by_target(python, tmp_path, workers):
    (tmp_path / "test_suite.py").write_text(SUITE)
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier step.\n")
    options = ["--tw-targets=cpu,sm_80,gfx1100,cpu", "-rs", f"-n{workers}"]
    run = python(*PYTEST, *options, cwd=tmp_path, GITHUB_STEP_SUMMARY=str(summary), CUDA_VISIBLE_DEVICES="")

    assert "1 failed, 7 passed, 6 skipped" in run.stdout and "3 errors" in run.stdout, run.stdout + run.stderr
    assert "needs mma, which gfx1100 lacks" in run.stdout
    assert "unknown capability 'wgma'; did you mean 'wgmma'?" in run.stdout
    rows = {
        "test_amd_wave": ["2 skipped", "1 failed, 1 passed", "-", "2 skipped"],
        "test_misspelt": ["1 error", "1 error", "-", "1 error"],
        "test_nvidia_layout": ["1 skipped", "1 skipped", "-", "1 passed"],
        "test_own_list": ["-", "-", "1 passed", "-"],
        "test_runs_the_targets_code": ["1 passed", "1 passed", "-", "1 passed"],
        "total": [
            "1 error, 3 skipped, 1 passed",
            "1 error, 1 failed, 1 skipped, 2 passed",
            "1 passed",
            "1 error, 2 skipped, 2 passed",
        ],
    }
    targets, modes = ["cpu", "gfx1100", "interpreter", "sm_80"], ["hardware", "simulated", "simulated", "simulated"]
    terminal = re.search(r"= tests by target =+\n(.*?)\n=", run.stdout, re.DOTALL)[1]
    assert table_of(terminal, r"\s{2,}") == {"test": targets, "ran on": modes, **rows}
    earlier, markdown = summary.read_text().split("\n### Tests by target\n")
    head = [f"{target} ({mode})" for target, mode in zip(targets, modes)]
    assert earlier == "An earlier step.\n"
    assert table_of(markdown, r" \| ") == {"test": head, "---": ["---"] * 4, **rows}


def test_inert_until_used(python, tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test_imports():\n    assert not {'torch', 'llvmlite', 'numpy'} & set(sys.modules)\n"
    )
    summary = tmp_path / "summary.md"
    run = python(*PYTEST, cwd=tmp_path, GITHUB_STEP_SUMMARY=str(summary), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert run.returncode == 0, run.stdout
    assert "by target" not in run.stdout and not summary.exists()


@pytest.mark.parametrize("options", [[], ["--tw-targets=all"]])
def test_native_is_the_default_and_all_is_every_target(python, tmp_path, options):
    (tmp_path / "test_suite.py").write_text("def test_it(tw_target): pass")
    run = python(*PYTEST, "--collect-only", "-q", *options, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert re.findall(r"test_it\[(.*)\]", run.stdout) == (registry.target_names() if options else ["cpu"])


def test_an_unknown_target_stops_the_run(python, tmp_path):
    run = python(*PYTEST, "--tw-targets=cpu,gfx924", cwd=tmp_path)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "unknown target 'gfx924'; did you mean" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("capabilities", "vendor", "expected"),
    [
        (["mma"], (), "sm_80 sm_90a"),
        (["wgmma", "tma"], (), "sm_90a"),
        (["mfma"], (), "gfx942"),
        (["wmma"], (), "gfx1100 gfx1100:wave64"),
        (["dpas"], (), "bmg"),
        ([], "amd", "gfx942 gfx1100 gfx1100:wave64"),
        (["fp8"], "amd", "gfx942"),
        ([], ("intel", "nvidia"), "sm_80 sm_90a bmg"),
    ],
)
def test_the_gate_is_capability_or_vendor_and_never_wave_size(capabilities, vendor, expected):
    assert hardware.place("gfx1100").wave_size == hardware.place("sm_80").wave_size == 32
    mark = pytest.mark.tw_requires(*capabilities, vendor=vendor).mark
    names = "interpreter cpu sm_80 sm_90a gfx942 gfx1100 gfx1100:wave64 bmg".split()
    assert [name for name in names if unmet(mark, hardware.place(name)) is None] == expected.split()


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (pytest.mark.tw_requires("mma", "MFMA"), "unknown capability 'MFMA'; did you mean 'mfma'"),
        (pytest.mark.tw_requires(vendor="nvdia"), "unknown vendor 'nvdia'; did you mean 'nvidia'"),
        (pytest.mark.tw_requires(wave_size=32), "unknown keyword 'wave_size'"),
        (pytest.mark.tw_requires(["mma"]), "unknown capability"),
        (pytest.mark.tw_requires(), "name a capability"),
        (pytest.mark.tw_requires("mma"), "must take the fixture tw_target"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_marker_is_an_error(marker, message):
    with pytest.raises(ValueError, match=message):
        unmet(marker.mark, None)


def test_a_target_runs_on_the_first_device_that_can_run_it(monkeypatch):
    cards = [torch.device("cuda", 0), torch.device("cuda", 1)]
    backend, target = registry.by_name("gfx942")
    second_card_only = SimpleNamespace(runs_on=lambda target, device: device == cards[1])
    monkeypatch.setattr(hardware, "native_targets", lambda: dict(zip(cards, ["gfx1100", "gfx942"])))
    monkeypatch.setattr(registry, "by_name", lambda name: (second_card_only, target))
    placement = hardware.place("gfx942")
    assert (placement.device, placement.simulated) == (cards[1], False)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)
def test_hopper_runs_its_own_and_older_targets():
    real = [name for name in registry.target_names() if hardware.place(name).device.type == "cuda"]
    assert sorted(real) == ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a"]


def test_the_tutorial(python, pytestconfig, tmp_path):
    run = python(pytestconfig.rootpath / "tutorials" / "07_testing_across_hardware.py", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"test_nvidia_uses_its_tensor_cores( +1 skipped){4} +1 passed", run.stdout)
