"""A launch with few programs and long sums takes a second binary, which must not be compiled while serving."""

import runpy

import pytest

import tilewright as tw
from tilewright.runtime.build import Build

from .test_bundles import rewritten, with_main

SUMS = """
import torch
import tilewright as tw
import tilewright.language as tl

@tw.jit
def column_sums(x, out, rows):
    i, total = tl.arange(0, 4096), tl.zeros([4096], tl.float32)
    for row in range(rows):
        total += tl.load(x + row * 4096 + i)
    tl.store(out + i, total)

def run(rows, in_place=False):
    x = torch.ones(rows, 4096)
    out = x[0] if in_place else torch.zeros(4096)
    with tw.target("sm_90a"):
        compiled = column_sums[(1,)](x, out, rows)
    return compiled, out.unique().tolist()
"""
SHORT, LONG = 3, 21  # of one kind, on either side of the least sum that is split


def is_split(run, rows, **options):
    compiled, sums = run(rows, **options)
    assert sums == [rows]
    return compiled.metadata.split


@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_bundle_that_saw_only_short_sums_splits_long_ones(deployment, in_place):
    script = with_main(f"assert not run({SHORT}, {in_place})[0].build.is_in_memory", source=SUMS)  # it is put off
    assert deployment.build(script) == 0
    run = deployment.serve(SUMS)["run"]
    assert [is_split(run, rows, in_place=in_place) for rows in (SHORT, LONG)] == [False, True]

    def drop_splits(index):
        index["binaries"] = [each for each in index["binaries"] if not each["metadata"]["split"]]

    rewritten(deployment.file, drop_splits)
    assert not is_split(deployment.serve(SUMS)["run"], LONG, in_place=in_place)


def test_compile_only_caches_both_binaries(deployment, monkeypatch):
    with tw.compile_only():
        runpy.run_path(deployment.script(SUMS))["run"](SHORT)
    monkeypatch.setattr(Build, "compile", None)
    names = runpy.run_path(deployment.script(SUMS))
    split, sums = names["run"](LONG)
    assert split.metadata.split and sums == [LONG]
    x = names["torch"].ones(SHORT, 4096)
    assert not split[(1,)](x, x[0].clone(), SHORT).metadata.split  # each launch chooses anew


def test_what_was_only_warmed_up_serves_long_sums_where_compiling_is_forbidden(deployment, monkeypatch):
    run = runpy.run_path(deployment.script(SUMS))["run"]
    assert not is_split(run, SHORT)
    monkeypatch.setenv("TILEWRIGHT_NO_COMPILE", "1")
    assert not is_split(run, LONG)
