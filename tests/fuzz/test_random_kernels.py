"""A few random kernels on every target, and the fuzzer's own tools."""

from dataclasses import replace
from functools import partial

import pytest

from tests.fuzz.compare import judge, run
from tests.fuzz.generate import generate
from tests.fuzz.shrink import shrink
from tests.fuzz.workers import Worker

_SEEDS_PER_TARGET = 8


def _check(seed, tw_target):
    case, _ = generate(seed)
    verdict = judge(case, tw_target.name, run(case, "interpreter"), tw_target.device)
    assert not verdict.failed, f"{verdict.detail}\n{case}"
    if verdict.kind == "too big":
        pytest.skip(verdict.detail)


@pytest.mark.parametrize("number", range(_SEEDS_PER_TARGET))
def test_a_target_agrees_with_the_interpreter(tw_target, number):
    _check(sum(tw_target.name.encode()) * _SEEDS_PER_TARGET + number, tw_target)  # each target has its own kernels


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_a_longer_sweep(tw_target, seed):
    _check(seed, tw_target)


def test_a_seed_always_gives_the_same_kernel():
    sources = [str(generate(seed)[0]) for seed in range(50)]
    assert sources == [str(generate(seed)[0]) for seed in range(50)]
    assert len({source.split("# seed")[0] for source in sources}) == 50


def test_a_wrong_result_is_noticed():
    case, _ = generate(1)
    wrong = replace(case, body=case.body.replace("tl.dot(", "-tl.dot("))
    assert judge(wrong, "interpreter", run(case, "interpreter")).kind == "differs"


def test_shrinking_keeps_the_fault_and_little_else():
    seed = next(seed for seed in range(100) if "cumsum" in (body := generate(seed)[0].body) and body.count("\n") > 30)
    small = shrink(partial(generate, seed), lambda case: "cumsum" in case.body)
    assert "cumsum" in small.body and small.body.count("\n") < 10


def test_a_sweep_outlives_its_worker():
    case, worker = generate(1)[0], Worker(timeout=0)
    assert worker.judge(case, "interpreter").kind == "crash"
    worker.timeout = 300
    assert worker.judge(case, "interpreter").kind == "agrees"
    worker.process.kill()
    assert worker.judge(case, "interpreter").kind == "crash"
