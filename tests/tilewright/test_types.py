"""What editors and type checkers see: every public name, each with a docstring, and no name that is not there."""

import ast
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODULES = [
    "tilewright",
    *(f"tilewright.{name}" for name in "language ops ops.epilogues runtime runtime.errors testing".split()),
    *(f"tilewright.language.{name}" for name in "core math standard target_info extra.cuda extra.libdevice".split()),
    "tilewright.tools.tensor_descriptor",
]
INCIDENTAL = ["ACTIVE", "Target", "known_int", "method"]  # what modules with no `__all__` import for their own use


def public_names():
    for module in map(importlib.import_module, MODULES):
        imported = [name for name, value in vars(module).items() if inspect.ismodule(value)] + INCIDENTAL
        for name in getattr(module, "__all__", None) or [name for name in vars(module) if name not in imported]:
            value = getattr(module, name)
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "tilewright")
            if not name.startswith("_") and home.startswith("tilewright"):
                yield module, name, value


def documented_variables():
    """The names that are assigned just above a string, which is how an editor finds a variable's docstring."""
    for path in (ROOT / "language").rglob("*.py"):
        body = ast.parse(path.read_text("utf-8")).body
        for statement, following in zip(body, body[1:]):
            if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                yield from (node.id for node in ast.walk(statement) if isinstance(getattr(node, "ctx", 0), ast.Store))


def has_docstring(value):
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")  # a dataclass makes one up


def test_every_public_name_has_a_docstring():
    variables, missing = set(documented_variables()), set()
    for module, name, value in public_names():
        is_defined = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if not (name in variables or has_docstring(value) and (is_defined or hasattr(value, "fn"))):
            missing.add(f"{module.__name__}.{name}")
    assert missing == set()


def test_a_functions_docstring_is_in_the_source():
    """An editor runs nothing, so a function that another one made needs a docstring of the variable's."""
    variables = set(documented_variables())
    made = {
        name
        for _, name, value in public_names()
        if inspect.isfunction(value) and "<" in inspect.unwrap(value).__code__.co_qualname and name not in variables
    }
    assert {name for name in made if not re.search("_r[nzdu]$", name)} == set()  # libdevice.py declares those


KERNEL = """
import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

SCALE: tl.constexpr = tl.constexpr(2.0)


@tw.autotune([tw.Config({"BLOCK": 64})], key=["n"])
@tw.jit
def kernel(x: tl.const, out, n: tl.int64, DTYPE: tl.constexpr = tl.float32, BLOCK: tl.constexpr = 64):
    total = tl.zeros((BLOCK // 2, 2), DTYPE)
    for start in tl.range(0, n, BLOCK, num_stages=BLOCK // 32):
        for step in tl.static_range(2):
            total += libdevice.mul_rz(tl.load(x + start + step + tl.arange(0, BLOCK)).reshape(BLOCK // 2, 2), SCALE)
    left, right = tl.split(total)
    best, where = tl.max(-left, 0, return_indices=True)
    if DTYPE == tl.float16 and BLOCK > 32:
        tl.atomic_add(out + where, best + right.sum(), sem="relaxed")
"""
MISTAKES = ["tl.laod", "tl.float33", "tl.math.epx", "libdevice.tahn", "tw.autotnue", "tl.atomic_add(1, 2, msk=3)"]


def mypy(paths, folder):
    options = ["--check-untyped-defs", "--no-implicit-reexport", "--follow-imports=silent", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={ROOT / '.mypy_cache' / 'users'}"]
    run = subprocess.run([*command, *options, *paths], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr
    return [(name, int(line), text) for name, line, text in re.findall(r"(\S+):(\d+): error: (.*)", run.stdout)]


def pyright(paths, folder):
    if not shutil.which("pyright"):
        pytest.skip("needs pyright, which `make test-types` installs")
    command = ["pyright", "--outputjson", "--pythonpath", sys.executable, *paths]
    found = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)["generalDiagnostics"]
    errors = [each for each in found if each["severity"] == "error"]
    return [(Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"]) for each in errors]


@pytest.mark.slow
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_accepts_kernels_and_catches_mistakes(check, tmp_path, monkeypatch):
    # As if it were installed, since the checkers then hold a package to the rules for `py.typed`.
    shutil.copytree(ROOT / "tilewright", tmp_path / "site" / "tilewright", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    project = shutil.copytree(ROOT / "tutorials", tmp_path / "project")
    uses = [f"_{n} = {module.__name__}.{name}" for n, (module, name, _) in enumerate(public_names())]
    (project / "names.py").write_text("\n".join([f"import {', '.join(MODULES)}", *uses]))
    (project / "kernel.py").write_text(KERNEL + "".join(f"{mistake}\n" for mistake in MISTAKES))

    errors = check(sorted(path.name for path in project.glob("*.py")), project)

    first = KERNEL.count("\n") + 1
    expected = {("kernel.py", first + n) for n in range(len(MISTAKES))}
    assert [error for error in errors if error[:2] not in expected] == []
    assert {error[:2] for error in errors} == expected
