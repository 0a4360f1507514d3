"""Compiles the corpus with this tree and with another, and shows whose machine code differs.

Both compile this tree's kernels. Each tree works in processes of its own, which import this module before they know
which Tilewright is theirs: so it imports none.
"""

import difflib
import hashlib
import importlib
import importlib.metadata
import io
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import machine_code

ROOT = Path(__file__).resolve().parents[2]
STORE = ROOT / "build" / "replay"
_SOURCE = ("backends", "compiler", "language", "runtime", "tilewright")
_TOOLS = ("llvmlite", "nvidia-cuda-nvrtc", "cuda-bindings")


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def find_tree(against, store=STORE):
    """A folder as it is; or a revision, unpacked once."""
    if (Path(against) / "tilewright" / "__init__.py").is_file():
        return Path(against).resolve()
    git = ["git", "-C", str(ROOT)]
    found = subprocess.run(
        [*git, "rev-parse", "--verify", "--end-of-options", f"{against}^{{commit}}"], capture_output=True, text=True
    )
    if found.returncode:
        raise SystemExit(f"{against!r} is neither a git revision nor a folder that holds Tilewright")
    tree = store / "trees" / found.stdout.strip()
    if not tree.exists():
        archive = subprocess.run([*git, "archive", tree.name, *_SOURCE], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(unfinished := tree.with_suffix(".part"), filter="data")
        unfinished.rename(tree)
    return tree


def _compiler_digest(tree):
    """Of all that decides a result besides the case. A commit and its checkout have the same one."""
    files = sorted({path.resolve() for folder in _SOURCE for path in (tree / folder).rglob("*.py")})
    tools = [found.version for name in _TOOLS for found in importlib.metadata.distributions(name=name)]
    sources = [(str(path.relative_to(tree.resolve())), path.read_bytes()) for path in files]
    reader = Path(machine_code.__file__).read_bytes()
    return _digest(sources, tools, reader, platform.node(), os.environ.get("TILEWRIGHT_DISABLE"))


def adopt(tree, cache):
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache
    sys.path.insert(0, str(tree))
    package = importlib.import_module("tilewright")
    sys.path.remove(str(tree))  # the corpus and the benchmarks' kernels are this tree's
    assert Path(package.__file__).is_relative_to(tree), package.__file__


def _compile(name, target, path):
    from .cases import Tensors, all_cases

    launch = all_cases(every_config=True)[name](Tensors())
    try:
        compiled = launch.kernel.compile(*launch.args, target=target, **launch.meta)
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"}
    else:
        result = machine_code.machine_code(compiled)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(result), "utf-8")
    unfinished.replace(path)


def _results(tree, fingerprints, targets, jobs, store):
    """The file of each case and target. Only those that no earlier replay has left are compiled."""
    folder = store / "results" / _compiler_digest(tree)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {
        (name, target): folder / f"{name}.{target}.{fingerprint}.json"
        for target in targets
        for name, fingerprint in fingerprints.items()
    }
    missing = [(*key, path) for key, path in paths.items() if not path.exists()]
    print(f"{tree}: {len(missing)} to compile, {len(paths) - len(missing)} kept", file=sys.stderr)
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, context, adopt, (tree, cache)) as pool:
            list(pool.map(_compile, *zip(*missing)))
    return paths


def _change(old, new):
    """In words, or None if there is none."""
    if "error" in old or "error" in new:
        before, after = (result.get("error", "compiles") for result in (old, new))
        return None if before == after else f"{before} -> {after}"
    if (old["digest"], old["figures"]) == (new["digest"], new["figures"]):
        return None
    pairs = {word: (old["figures"].get(word), after) for word, after in new["figures"].items()}
    return ", ".join(f"{word} {a}" + f" -> {b}" * (a != b) for word, (a, b) in pairs.items())


def replay(against, launches, targets, jobs=1, show_diff=False, store=STORE):
    """Prints a line for each change, and returns how many there are."""
    fingerprints = {name: _digest(launch.specialisation(), launch.source()) for name, launch in launches}
    before = _results(find_tree(against, store), fingerprints, targets, jobs, store)
    after = _results(ROOT, fingerprints, targets, jobs, store)
    changed = refused = 0
    for name, target in after:
        old, new = (json.loads(paths[name, target].read_text("utf-8")) for paths in (before, after))
        if change := _change(old, new):
            changed += 1
            print(f"{target} {name}: {change}")
            listings = (result.get("listing", []) for result in (old, new))
            for line in difflib.unified_diff(*listings, against, "this tree", lineterm="") if show_diff else ():
                print(line)
        elif "error" in new:
            refused += 1
            print(f"{target} {name}: neither tree compiles it ({new['error']})")
    print(f"{changed} changed, {len(after) - changed - refused} the same, {refused} refused by both")
    return changed
