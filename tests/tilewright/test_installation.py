"""Installed outside the checkout, the package has all its parts, and the README's example runs."""

import importlib.util
import shutil
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright.runtime.caching.fingerprints import OWN_CODE

SOURCES = "pyproject.toml setup.py README.md tilewright language compiler backends runtime".split()


@pytest.fixture
def project(pytestconfig, tmp_path):
    """A copy, since a build leaves files behind. Other folders come too, to show that they are not installed."""
    if not all(map(importlib.util.find_spec, ["pip", "setuptools"])):
        pytest.skip("needs pip and setuptools")
    copy = tmp_path / "project"
    copy.mkdir()
    for name in [*SOURCES, "benchmarks", "tutorials"]:
        source = pytestconfig.rootpath / name
        if source.is_dir():
            shutil.copytree(source, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, copy)
    return copy


def pip(command, *arguments):
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", command, *offline, *arguments], check=True)


def as_a_wheel(project):
    pip("wheel", "--wheel-dir", project.parent, project)
    return project.parent / f"tilewright-{tw.__version__}-py3-none-any.whl"


def without_links(project):
    """As Git checks it out on Windows: in place of each link, a file that holds its path."""
    for name in SOURCES[4:]:
        (project / "tilewright" / name).unlink()
        (project / "tilewright" / name).write_text(f"../{name}")
    return project


def as_a_wheel_without_links(project):
    return as_a_wheel(without_links(project))


def as_a_git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Copy"]:
        subprocess.run([*git, *command], check=True)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize(
    "offer", [as_a_wheel_without_links, *(pytest.param(f, marks=pytest.mark.slow) for f in (as_a_wheel, as_a_git_url))]
)
def test_installed(python, project, examples_of, tmp_path, offer):
    site, example = tmp_path / "site", examples_of("README.md")
    pip("install", "--no-compile", "--target", site, offer(project))
    modules = {path.relative_to(project) for name in SOURCES[4:] for path in (project / name).rglob("*.py")}
    shutil.rmtree(project)
    assert {path.name for path in site.iterdir()} == {"bin", "tilewright", f"tilewright-{tw.__version__}.dist-info"}
    assert [module for module in modules if not (site / "tilewright" / module).is_file()] == []
    assert (site / "tilewright" / "py.typed").is_file()

    (tmp_path / "test_user.py").write_text(
        "import runpy, tilewright\n"
        "def test_example(tw_target):\n"
        f"    assert tilewright.__file__.startswith({str(site)!r})\n"
        f"    runpy.run_path({str(example)!r})\n"
    )
    # The plugin comes through its entry point, and naming it as well does no harm.
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p tilewright.pytest_plugin" * (offer is as_a_git_url))
    run = python("-m", "pytest", "-s", "test_user.py", cwd=tmp_path, PYTHONPATH=str(site), CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 0 and "softmax agrees with PyTorch on cpu" in run.stdout, run.stdout + run.stderr
    version = python(site / "bin" / "tilewright", "--version", cwd=tmp_path, PYTHONPATH=str(site))
    assert version.stdout == f"tilewright {tw.__version__}\n"


@pytest.mark.parametrize("editable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkout_without_links_runs_in_place(python, project, examples_of, tmp_path, editable):
    path, example = without_links(project), examples_of("README.md")
    if editable:
        pip("install", "--target", path := tmp_path / "site", "--editable", project)
    script = (
        f"import runpy, site, sys; sys.meta_path[:] = [f for f in sys.meta_path if 'Editable' not in repr(f)]\n"
        f"site.addsitedir({str(path)!r}); runpy.run_path({str(example)!r})\n"
        "from tilewright.runtime.caching import fingerprints; print(fingerprints.__file__, fingerprints.OWN_CODE)"
    )
    run = python("-c", script, cwd=tmp_path, PYTHONPATH=str(path), CUDA_VISIBLE_DEVICES="")
    # The same hash of the compiler, so it shares a cache with any other installation.
    assert f"{project / 'runtime' / 'caching' / 'fingerprints.py'} {OWN_CODE}" in run.stdout, run.stdout + run.stderr
