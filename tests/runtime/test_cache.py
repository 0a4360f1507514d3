"""The caches in memory and on disk never give a stale or a damaged kernel."""

import functools
import gc
import os
import sys
import types

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.runtime import cache
from tilewright.runtime.build import Build
from tilewright.runtime.caching.source_fingerprint import SourceFingerprint

OFFSET = tl.constexpr(1)
SHIFT = 0
settings = types.ModuleType("settings")
settings.STEP = 0


@tw.jit
def callee(x):
    return x * 2


@tw.jit
def other_callee(x):
    return x * 3


@tw.constexpr_function
def shift():
    return SHIFT


@tw.constexpr_function
def from_environment():
    return int(os.environ["AMOUNT"])


def fill(out_ptr, VALUE: tl.constexpr):
    tl.store(out_ptr, VALUE)


def launch_afresh(value=5):
    out = torch.zeros(1)
    compiled = tw.jit(fill)[(1,)](out, value)
    assert out.item() == value
    return compiled


@pytest.fixture
def compilations(monkeypatch, cache_dir):
    made, compile = [], Build.compile
    monkeypatch.setattr(Build, "compile", lambda build: made.append(build) or compile(build))
    return made


def test_whatever_a_kernel_captured_may_change_between_launches(tw_target, monkeypatch):
    factor, out, here = 1, torch.zeros(1, dtype=torch.int32, device=tw_target.device), sys.modules[__name__]

    @tw.jit
    def kernel(out_ptr):
        tl.store(out_ptr, (callee(10) + OFFSET + settings.STEP + shift()) * factor)

    def results():
        return {(kernel[(1,)](out), out.item())[1] for _ in range(2)}

    assert results() == {21}
    monkeypatch.setattr(here, "OFFSET", tl.constexpr(2))
    assert results() == {22}
    monkeypatch.setattr(OFFSET, "value", 3)
    assert results() == {23}
    monkeypatch.setattr(here, "callee", other_callee)
    assert results() == {33}
    monkeypatch.setattr(settings, "STEP", 100)
    assert results() == {133}
    monkeypatch.setattr(here, "SHIFT", 1000)
    assert results() == {1133}
    factor = -1
    assert results() == {-1133}
    monkeypatch.delattr(here, "OFFSET")
    with pytest.raises(tw.CompilationError, match="OFFSET"):
        results()


def test_the_disk_serves_a_new_function_of_the_same_text(compilations):
    first, second = launch_afresh(), launch_afresh()
    assert len(compilations) == 1 and first.build.artifact == second.build.artifact
    launch_afresh(6)
    assert len(compilations) == cache.usage().kernels == 2


def test_a_warm_launch_traces_only_what_its_source_does_not_fix(compilations, monkeypatch):
    def plain(out_ptr):
        tl.store(out_ptr, callee(10) + OFFSET + settings.STEP)

    def opaque(out_ptr):
        tl.store(out_ptr, from_environment())

    def launch(fn):
        out, kernel = torch.zeros(1), tw.jit(fn)
        kernel[(1,)](out)
        return out.item(), "tree" in vars(kernel)

    assert [launch(plain), launch(plain)] == [(21, True), (21, False)]
    warm, out = tw.jit(plain), torch.zeros(1)
    warm[(1,)](out)
    monkeypatch.setattr(settings, "STEP", 100)
    warm[(1,)](out)
    assert out.item() == 121 and launch(plain) == (121, False)
    for value in (1, 2, 1):
        monkeypatch.setenv("AMOUNT", str(value))
        assert launch(opaque) == (value, True)
    assert len(compilations) == 4


def test_what_is_assigned_into_the_language_or_onto_a_callee_is_noticed(cache_dir, monkeypatch):
    def patched(out_ptr):
        tl.store(out_ptr, tl.math.abs(tl.load(out_ptr)))

    def attribute(out_ptr):
        tl.store(out_ptr, callee.size)

    def launch(kernel):
        out = torch.ones(1)
        kernel[(1,)](out)
        return out.item()

    assert launch(tw.jit(patched)) == 1
    kept = tw.jit(patched), tw.jit(attribute)
    for function, factor in (callee, 2), (other_callee, 3):
        monkeypatch.setattr(tl.math, "abs", function)
        monkeypatch.setattr(callee, "size", factor, raising=False)
        assert [launch(kernel) for kernel in (*kept, tw.jit(patched), tw.jit(attribute))] == [factor] * 4


def test_a_constexpr_function_may_be_memoised():
    seven = tw.constexpr_function(functools.cache(lambda: 7))

    @tw.jit
    def kernel(out_ptr):
        tl.store(out_ptr, seven())

    kernel[(1,)](out := torch.zeros(1))
    assert out.item() == 7


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped", "folder"])
def test_a_damaged_entry_is_compiled_again(compilations, cache_dir, damage):
    path, other = (cache_dir / f"{launch_afresh(value).hash}.kernel" for value in (5, 6))
    data = path.read_bytes()
    path.unlink()
    if damage == "folder":
        path.mkdir()
    else:
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes(
            {"empty": b"", "truncated": data[:-1], "flipped": flipped, "swapped": other.read_bytes()}[damage]
        )
    launch_afresh(5)
    assert len(compilations) == 3 and len(list(cache_dir.iterdir())) == 2


def test_a_folder_that_cannot_be_written(cache_dir):
    cache_dir.write_text("a file where the folder should be")
    launch_afresh()
    assert cache.usage().kernels == cache.clear() == 0


def test_eviction_takes_the_least_recently_used_and_only_our_own(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MAX_MB", "1")
    cache_dir.mkdir()
    foreign = [cache_dir / "notes.kernel", cache_dir / f"{0:064x}.txt"]
    for path in foreign:
        path.write_bytes(bytes(2 << 20))
    keys = [f"{n:064x}" for n in range(12)]
    for age, key in enumerate(keys):
        cache.write(key, cache.KERNEL, bytes(200_000))
        os.utime(cache_dir / f"{key}.kernel", (age, age))
        assert cache.read(keys[0], cache.KERNEL) and cache.usage().size <= 1 << 20
    assert cache.read(keys[-1], cache.KERNEL) and not cache.read(keys[1], cache.KERNEL)
    assert cache.clear() and sorted(cache_dir.iterdir()) == sorted(foreign)


def test_processes_race_on_one_cache_and_see_an_edited_callee(python, tmp_path):
    (tmp_path / "main.py").write_text(
        "import torch, tilewright as tw, tilewright.language as tl, helper\n"
        "@tw.jit\n"
        "def kernel(out_ptr, N: tl.constexpr):\n"
        "    tl.store(out_ptr + N, helper.change(N))\n"
        "out = torch.zeros(4, dtype=torch.int32)\n"
        "for n in range(4): kernel[(1,)](out, n)\n"
        "print(out.tolist())\n"
    )
    helper = "import tilewright as tw\n@tw.jit\ndef change(x):\n    return x {} 2\n"
    (tmp_path / "helper.py").write_text(helper.format("+"))
    assert all(out.startswith("[2, 3, 4, 5]") for out, _ in python("-B", "main.py", copies=2))
    assert len(cache.entries()) == 4
    (tmp_path / "helper.py").write_text(helper.format("*"))
    assert python("-B", "main.py")[0][0].startswith("[0, 2, 4, 6]")


def test_the_fingerprints_of_our_functions_are_those_that_saved_programs_hold():
    named = [tl.cast, tl.constexpr, tl.constexpr_function, tl.load, tl.maximum, tw.cdiv]
    assert SourceFingerprint(named).text[:16] == "9d046f1e58069c38"


def test_our_epilogues_keep_the_fingerprints_that_saved_programs_hold():
    from tilewright.ops import epilogues

    names = "gelu gelu_tanh relu residual scale_and_add silu".split()
    assert SourceFingerprint([getattr(epilogues, name) for name in names]).text[:16] == "27fc2b137c8e590e"


@pytest.mark.parametrize("threshold", [0, 700])
def test_compiling_leaves_the_garbage_collector_as_it_was(threshold, monkeypatch, tmp_path):
    @tw.jit
    def fill(out):
        tl.store(out, 1)

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    usual = gc.get_threshold()
    gc.set_threshold(threshold, 11, 12)
    try:
        fill.compile(torch.int32, target="gfx942")
        assert gc.get_threshold() == (threshold, 11, 12)
    finally:
        gc.set_threshold(*usual)
