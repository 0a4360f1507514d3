"""The GPU benchmarks, at tiny sizes and untimed: their kernels are right, and their checks catch one that is not."""

import dataclasses
import os
import sys

import pytest
import torch

import tilewright as tw
from benchmarks import training
from benchmarks.cases import Goal, Inputs, attention, matmul, memory, serving
from benchmarks.compilers import TILEWRIGHT
from benchmarks.harness import measure
from benchmarks.processes import Child

TABLES = memory, matmul, attention, serving
ROWS = {row.name: row for table in TABLES for row in table.rows(tiny=True)}


def trials(name, spoil=lambda case: case):
    row = dataclasses.replace(ROWS[name], configs=ROWS[name].configs[:1])
    torch.manual_seed(0)
    with tw.target("interpreter"):
        case = dataclasses.replace(row.build(Inputs("cpu", 2)), peers={})
        return measure(row, spoil(case), [TILEWRIGHT], {}, announce=lambda key: None).trials


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_each_row_is_right(name):
    assert [trial.note for trial in trials(name)] == [""]


def test_a_kernel_that_leaves_a_tile_out_gets_no_time():
    def spoil(case):
        return dataclasses.replace(case, launches=lambda c: [dataclasses.replace(case.launches(c)[0], grid=(1,))])

    (right,), (wrong,) = trials("matmul 4096x4096x4104 nt"), trials("matmul 4096x4096x4104 nt", spoil)
    assert right.seconds and wrong.seconds is None and "WRONG" in wrong.note


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_dies_is_reported():
    with Child(lambda send: os._exit(3), patience=60) as child, pytest.raises(ChildProcessError, match="status 3"):
        child.receive()


def test_a_goal_is_undecided_while_a_peer_that_matters_is_missing():
    both, either = Goal({"a": 1, "b": 1}), Goal({"a": 1, "b": 1}, either=True)
    ratios = [{"a": 2}, {"a": 0}, {"a": 2, "b": 2}, {"a": 0, "b": 0}]
    assert [both.met(r) for r in ratios] == [None, False, True, False]
    assert [either.met(r) for r in ratios] == [True, None, True, False]


@pytest.mark.slow
def test_the_llama_models_gradients_match_pytorchs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["training", "--tiny"])
    training.main()
    assert "gradients within" in capsys.readouterr().out
