"""Every stage of every case prints as text that parses back to the same function."""

import pytest

from tilewright.compiler.analysis.index import IndexAnalysis
from tilewright.compiler.ir import Stage, to_text, verify
from tilewright.compiler.parser import parse

from .cases import FAMILIES, Tensors, all_cases
from .decisions import pinned

GPUS = [target for target in FAMILIES if target != "cpu"]
PINNED = {target: pinned(target) for target in GPUS}
MATMUL = "benchmark.matmul_2048x2048x2048_nt"
QUICK = {(target, MATMUL) for target in GPUS} | {("sm_90a", "reductions.softmax_backward_odd_rows")}


def build_of(name, target):
    launch = all_cases()[name](Tensors())
    return launch.kernel._prepare(launch.args, launch.meta, target).build


def later_stages(source, build):
    stages = build.backend.stages(source, build.target, build.options)
    return stages.functions["layouts"], stages.code.function


def read_back(function):
    text = to_text(function)
    verify(parsed := parse(text))
    assert to_text(parsed) == text
    for old, new in zip(function.body.walk(), parsed.body.walk(), strict=True):
        assert [value.layout for value in old.results] == [value.layout for value in new.results]
        assert old.attrs.keys() == new.attrs.keys() and old.attrs.get("mma") == new.attrs.get("mma")
    return parsed


@pytest.mark.parametrize("name", all_cases())
def test_the_front_ends_ir_parses(name):
    assert read_back(build_of(name, "sm_90a").function).stage is Stage.BLOCK


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if (target, name) in QUICK else pytest.mark.slow)
        for target in GPUS
        for name in all_cases()
        if "does not fit" not in PINNED[target].get(name, "")
    ],
)
def test_later_stages_parse_and_come_the_same_from_text(target, name):
    build = build_of(name, target)
    planned, lanes = later_stages(build.function, build)
    assert (read_back(planned).stage, read_back(lanes).stage) == (Stage.LAYOUTS, Stage.LANES)
    _, from_text = later_stages(parse(to_text(build.function)), build)
    assert to_text(from_text) == to_text(lanes)


@pytest.mark.parametrize("name", ["attention.block_sparse", "reductions.layer_norm", "products.persistent"])
@pytest.mark.parametrize("order", [list, reversed])
def test_facts_are_the_same_whenever_they_are_asked_for(name, order):
    launch = all_cases()[name](Tensors())
    function = launch.kernel._prepare(launch.args, launch.meta, "sm_80").build.function
    eager, lazy = IndexAnalysis(function), IndexAnalysis(function, lazily=True)
    values = list(order([value for op in function.body.walk() for value in op.results]))
    assert [lazy[value] for value in values] == [eager[value] for value in values]
