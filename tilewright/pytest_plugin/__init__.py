"""The pytest plugin: the fixture `tw_target`, the marker `tw_requires`, and the table of tests by target.

pytest imports this into every run in the environment, so PyTorch and the compiler are imported only once a test or
an option asks for a target.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from .summary import Summary, label

if TYPE_CHECKING:
    from ..hardware import Placement

_PLACEMENTS = pytest.StashKey[dict[str, "Placement"]]()
_TARGETS_HELP = "targets for the fixture tw_target: all, native (the default), or names such as sm_90a,gfx942"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilewright")
    group.addoption("--tw-targets", metavar="TARGETS", help=_TARGETS_HELP)
    group.addoption(
        "--tw-summary",
        metavar="FILE",
        default=os.environ.get("GITHUB_STEP_SUMMARY"),
        help="append the table of tests by target to this file as Markdown (default: $GITHUB_STEP_SUMMARY)",
    )
    parser.addini("tw_targets", _TARGETS_HELP, default="native")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "tw_requires(*capabilities, vendor=None): skip the Tilewright targets that lack any of these"
    )
    if config.getoption("tw_targets") is not None:
        _placements(config)  # a misspelt target stops the run before collection
    if not hasattr(config, "workerinput"):  # under xdist, the controller hears every worker's reports
        config.pluginmanager.register(Summary(config.getoption("tw_summary")))


def _placements(config: pytest.Config) -> dict[str, Placement]:
    if _PLACEMENTS not in config.stash:
        from ..backends import registry
        from ..hardware import native_targets, place

        asked = config.getoption("tw_targets")
        words = (config.getini("tw_targets") if asked is None else asked).replace(",", " ").split()
        if not words:
            raise pytest.UsageError("--tw-targets is empty: give all, native, or names such as sm_90a,gfx942")
        groups = {"all": registry.target_names, "native": lambda: list(native_targets().values())}
        names = [name for word in words for name in (groups[word]() if word in groups else [word])]
        try:
            config.stash[_PLACEMENTS] = {name: place(name) for name in names}
        except ValueError as error:
            raise pytest.UsageError(f"--tw-targets: {error}") from None
    return config.stash[_PLACEMENTS]


def _placement_of(item: pytest.Item) -> Placement | None:
    name = item.callspec.params.get("tw_target") if hasattr(item, "callspec") else None
    if name is None:
        return None
    from ..hardware import place

    return item.config.stash.get(_PLACEMENTS, {}).get(name) or place(name)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "tw_target" not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "tw_target" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return  # the test lists its own targets
    metafunc.parametrize("tw_target", list(_placements(metafunc.config)), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in list(item.iter_markers("tw_requires")):
        from .requirements import unmet

        try:
            reason = unmet(mark, _placement_of(item))
        except ValueError as error:
            raise pytest.fail.Exception(f"tw_requires: {error}", pytrace=False) from None
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    try:
        if placement := _placement_of(item):
            label(report, item, placement)
    except ValueError:
        pass  # a test that lists an unknown target has already failed with that error
    return report


@pytest.fixture
def tw_target(request: pytest.FixtureRequest) -> Iterator[Placement]:
    """Runs the test once for each target in --tw-targets. Put tensors on `tw_target.device`."""
    from ..runtime.targets import VARIABLE, target

    placement = _placement_of(request.node)
    if placement is None:
        pytest.fail("tw_target must be an argument of the test or of one of its fixtures", pytrace=False)
    with target(placement.name), pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, placement.name)  # for other threads, such as the one on which autograd drives a GPU
        yield placement
