"""The fixture `tw_target` runs a test once on each target in `--tw-targets`."""

from dataclasses import dataclass

import pytest
import torch

import tilewright as tw
from tilewright.backends import registry


@dataclass(frozen=True)
class TestTarget:
    name: str
    vendor: str
    device: torch.device
    subgroup_size: int
    capabilities: frozenset


def pytest_addoption(parser):
    parser.addoption("--tw-targets", default="interpreter")


def pytest_generate_tests(metafunc):
    if "tw_target" in metafunc.fixturenames:
        metafunc.parametrize("tw_target", metafunc.config.getoption("--tw-targets").split(","), indirect=True)


@pytest.fixture
def tw_target(request):
    _, target = registry.by_name(request.param)
    on_card = target.vendor == "nvidia" and torch.cuda.is_available()
    with tw.target(target.name):
        device = torch.device("cuda" if on_card else "cpu")
        yield TestTarget(target.name, target.vendor, device, target.subgroup_size, target.capabilities)
