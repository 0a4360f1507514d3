"""What the whole suite shares: the plugin, a cold cache, the option that runs slow tests, and the manual's examples."""

import os
import re
import tempfile

import pytest

# Where Tilewright is installed its entry point has this same name, so pytest registers the plugin once.
pytest_plugins = ["tilewright.pytest_plugin"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    os.environ.setdefault("TILEWRIGHT_VERIFY", "1")  # the IR is verified after every pass
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the controller's folder
        folder = tempfile.TemporaryDirectory(prefix="tilewright-cache-", ignore_cleanup_errors=True)
        patch = pytest.MonkeyPatch()
        patch.setenv("TILEWRIGHT_CACHE_DIR", folder.name)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def causes_are_never_dropped():
    """A `Reason` is a str, so an f-string or a `+` would keep its words and lose its cause."""
    from tilewright.compiler.ir.remarks import Reason

    def refuse(reason, other):
        raise TypeError(f"this would drop the cause of {reason!r}; use `because`")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__format__", "__add__", "__radd__"):
            patch.setattr(Reason, name, refuse, raising=False)
        yield


@pytest.fixture
def examples_of(pytestconfig, tmp_path):
    """Saves a page's Python blocks as one script."""

    def save(page):
        blocks = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text("utf-8"), re.DOTALL)
        (tmp_path / "example.py").write_text("\n".join(blocks), "utf-8")
        return tmp_path / "example.py"

    return save
