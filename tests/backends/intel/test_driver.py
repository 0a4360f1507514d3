"""Choosing a target for an XPU, and passing arguments to a kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.intel import BACKEND, driver
from tilewright.backends.interface import MissingDriver


def target_for(monkeypatch, name, sizes, block_copies, **more):
    properties = SimpleNamespace(name=name, sub_group_sizes=sizes, has_subgroup_2d_block_io=block_copies, **more)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    return BACKEND.device_target(torch.device("xpu", 0)).name


def test_a_device_gets_its_target_or_a_reason(monkeypatch):
    assert BACKEND.device_target(torch.device("cpu")) is None
    assert target_for(monkeypatch, "Intel(R) Data Center GPU Max 1550", [16, 32], True) == "pvc"
    assert target_for(monkeypatch, "Intel(R) Arc(TM) B580 Graphics", [16, 32], True) == "bmg"
    with pytest.raises(ValueError, match="A770 Graphics has no 2D block copies"):
        target_for(monkeypatch, "Intel(R) Arc(TM) A770 Graphics", [8, 16, 32], False)


@pytest.mark.parametrize(
    "identity, name",
    [
        ({"device_id": 0xE20B}, "bmg"),
        ({"device_id": 0x64A0}, "bmg"),
        ({"device_id": 0x0BDA}, "pvc"),
        ({"device_id": 1, "architecture": 0x30F000700}, "pvc"),
        ({"device_id": 1, "architecture": 0x500400400}, "bmg"),
    ],
)
def test_a_card_that_reports_no_features_is_known_by_what_it_is(monkeypatch, identity, name):
    assert target_for(monkeypatch, "Intel(R) Graphics", [16, 32], False, **identity) == name


@pytest.mark.parametrize("architecture", [0x30DC00800, 0x99 << 56], ids=["Arc A770", "unknown"])
def test_other_architectures_are_refused(monkeypatch, architecture):
    with pytest.raises(ValueError, match="no 2D block copies"):
        target_for(monkeypatch, "Intel(R) Graphics", [8, 16, 32], False, device_id=0x56A0, architecture=architecture)


@tw.jit
def echo(out, flag, byte: tl.int8, wide, single, double: tl.float64, half: tl.float16, brain: tl.bfloat16):
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    values = (flag, byte, wide, single, double, half, brain, tl.program_id(0), tl.program_id(1), tl.program_id(2))
    for n in tl.static_range(10):
        tl.store(out + program * 10 + n, values[n].to(tl.float64))


@pytest.mark.parametrize("tw_target", ["bmg"], indirect=True)
def test_every_kind_of_scalar_reaches_every_program(tw_target):
    out, numbers = (
        torch.zeros(4, 3, 2, 10, dtype=torch.float64, device=tw_target.device),
        [True, -5, -(2**40), 0.25, 0.1, -1.5, 3.0],
    )
    echo[2, 3, 4](out, *numbers)
    assert out.tolist() == [[[[*numbers, x, y, z] for x in range(2)] for y in range(3)] for z in range(4)]


def test_without_dpctl_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpctl.program", None)
    with pytest.raises(MissingDriver, match=r"tilewright\[intel\]"):
        driver._api.__wrapped__()
