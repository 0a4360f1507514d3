"""The replay sees a change of machine code, and nothing else."""

import shutil
from types import SimpleNamespace

import pytest

from .cases import Tensors, all_cases
from .compile_time import compare_times
from .machine_code import machine_code
from .replay import ROOT, find_tree, replay


@pytest.mark.parametrize(("target", "stage"), [("sm_90a", "ptx"), ("gfx942", "amdgcn")])
def test_line_tables_and_paths_do_not_count(target, stage):
    launch = all_cases()["pointwise.write_kv_cache"](Tensors())
    compiled, narrow = (
        launch.kernel.compile(*launch.args, target=target, **launch.meta, disable=disable)
        for disable in ((), "vectorisation")
    )
    text = compiled.asm[stage].replace("pointwise", "elsewhere").replace(".loc\t1 ", ".loc\t1 9")
    assert text != compiled.asm[stage]
    moved = SimpleNamespace(asm={stage: text}, binary=compiled.binary, metadata=compiled.metadata)
    assert machine_code(moved) == machine_code(compiled)
    assert machine_code(narrow)["digest"] != machine_code(compiled)["digest"]
    assert machine_code(narrow)["figures"]["instructions"] > machine_code(compiled)["figures"]["instructions"]


def test_an_unknown_revision_is_refused():
    with pytest.raises(SystemExit, match="neither a git revision nor a folder"):
        find_tree("no such thing")


@pytest.mark.slow
def test_only_the_kernels_that_another_tree_compiles_differently_are_listed(tmp_path, capsys):
    other = tmp_path / "other"
    for folder in ("backends", "compiler", "language", "runtime", "tilewright"):
        shutil.copytree(ROOT / folder, other / folder, symlinks=True)
    with (other / "tilewright" / "__init__.py").open("a") as source:
        source.write('\nimport os\nos.environ["TILEWRIGHT_DISABLE"] = "reduction-sinking"\n')
    launches = [(name, case(Tensors())) for name, case in all_cases("kl_divergence|write_kv_cache").items()]
    for compiled in (2, 0):
        assert replay(str(other), launches, ["sm_80"], store=tmp_path) == 1
        printed = capsys.readouterr()
        assert printed.out.startswith("sm_80 reductions.kl_divergence: instructions ")
        assert printed.err.count(f": {compiled} to compile") == 2


@pytest.mark.slow
def test_a_tree_that_compiles_slowly_is_seen_to(tmp_path, capsys):
    for folder in ("backends", "compiler", "language", "runtime", "tilewright"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    with (tmp_path / "runtime" / "build.py").open("a") as source:
        source.write("\n_quick = _encode\n_encode = lambda *args: sum(range(10**8)) and _quick(*args)\n")
    compare_times(str(tmp_path), ["reductions.kl_divergence"], ["sm_80"])
    assert float(capsys.readouterr().out.splitlines()[0].split()[-1]) < 0.7
