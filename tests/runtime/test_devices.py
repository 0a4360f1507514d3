"""Machines whose GPU is unsupported, or whose driver package is broken. PyTorch's answers are mocked."""

import importlib
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry
from tilewright.backends.interface import MissingDriver
from tilewright.runtime import driver, targets


@pytest.fixture
def install(monkeypatch):
    def pretend(kind, hip=None, **facts):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
        monkeypatch.setattr(getattr(torch, kind), "get_device_properties", lambda device: SimpleNamespace(**facts))

    monkeypatch.delenv(targets.VARIABLE, raising=False)
    monkeypatch.setattr(targets, "_can_run", targets._can_run.__wrapped__)
    monkeypatch.setattr(registry, "by_device", registry.by_device.__wrapped__)
    return pretend


@tw.jit
def fill(x):
    tl.store(x + tl.arange(0, 4), 1.0)


@pytest.mark.parametrize(
    "kind, facts, reason",
    [
        ("cuda", {}, "sm_70"),
        ("cuda", {"hip": "6.4", "gcnArchName": "gfx906"}, "gfx906"),
        ("xpu", {"name": "Arc A770", "has_subgroup_2d_block_io": False}, "Arc A770"),
    ],
)
def test_an_unsupported_gpu_leaves_cpu_work_alone(install, kind, facts, reason):
    install(kind, **facts)
    x = torch.zeros(4)
    assert fill[(1,)](x).n_regs == 1 and (x == 1).all()
    assert tw.testing.do_bench(lambda: fill[(1,)](x), 1, 1) > 0
    assert driver.active.get_current_target().backend == "cpu"
    for name in ("sm_80", "gfx942", "bmg"):
        with tw.target(name):
            assert targets.default_device() == targets.HOST
    with pytest.raises(ValueError, match=reason):
        targets.target_for(torch.device(kind, 0))


def test_work_that_never_touches_the_gpu_is_timed_on_the_clock(monkeypatch):
    monkeypatch.setattr(targets, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert tw.testing.do_bench(lambda: time.sleep(0.002), 1, 1) >= 2


def test_an_intel_gpus_multiprocessors_are_its_xe_cores(install):
    install("xpu", device_id=0x0BDA, gpu_subslice_count=56)
    assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 56


@pytest.mark.parametrize("vendor, package", [("nvidia", "cuda"), ("amd", "hip"), ("intel", "dpctl")])
@pytest.mark.parametrize(
    "failure", ["raise ImportError('libvendor')", "raise OSError('libvendor')", "import libvendor"]
)
def test_a_driver_package_that_does_not_load_says_why(monkeypatch, tmp_path, vendor, package, failure):
    api = importlib.import_module(f"tilewright.backends.{vendor}.driver")._api.__wrapped__
    (tmp_path / f"{package}.py").write_text(failure)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(MissingDriver, match=r"importing it failed.*libvendor"):
        api()
