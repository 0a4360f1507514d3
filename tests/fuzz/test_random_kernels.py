"""A few random kernels on every target, and the fuzzer's own tools."""

import runpy
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf

import numpy as np
import pytest

from tests.fuzz.__main__ import main
from tests.fuzz.compare import judge, run
from tests.fuzz.faults import FAULTS
from tests.fuzz.generate import generate
from tests.fuzz.kernels.references import GatedSum
from tests.fuzz.reach import reached
from tests.fuzz.script import script
from tests.fuzz.shrink import shrink
from tests.fuzz.sweep import dealt
from tests.fuzz.switches import blame, some_of_them
from tests.fuzz.workers import Worker

_SEEDS_PER_TARGET = 6


def _check(seed, tw_target):
    case, _ = generate(seed)
    case = case.without(some_of_them(seed)) if seed % 5 == 0 else case
    verdict = judge(case, tw_target.name, run(case, "interpreter"), tw_target.device)
    assert not verdict.failed, f"{verdict.detail}\n{case}"
    if verdict.kind == "too big":
        pytest.skip(verdict.detail)


@pytest.mark.parametrize("number", range(_SEEDS_PER_TARGET))
def test_a_target_agrees_with_the_interpreter(tw_target, number):
    _check(sum(tw_target.name.encode()) * _SEEDS_PER_TARGET + number, tw_target)  # each target has its own kernels


@pytest.mark.parametrize(
    "fault",
    [pytest.param(fault, id=name, marks=[pytest.mark.slow] * (":" in fault.target)) for name, fault in FAULTS.items()],
)
def test_a_kernel_that_was_once_wrong(fault):
    case, _ = generate(fault.seed, kind=fault.kind)
    verdict = judge(case, fault.target, run(case, "interpreter"), binary=fault.binary)
    assert verdict.kind == "agrees", f"{verdict.detail}\n{case}"


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_it_is_wrong_again_without_its_fix(fault):
    assert fault.first_found([fault.seed])[1], "`python -m tests.fuzz.faults` looks for another seed"


@pytest.mark.slow
def test_an_edit_that_no_longer_runs_is_not_taken_for_a_find():
    stale = replace(FAULTS["a store through a const pointer"], instead="if function.renamed_since else ()")
    with pytest.raises(LookupError, match="no longer runs"):
        stale.first_found([stale.seed])


def test_an_optimisation_is_reached_if_the_code_changes_without_it():
    case, names = generate(0, kind="long")[0], ["matrix-instructions", "program-merging", "loop-peeling"]
    assert reached(case, "sm_80", names) == ["matrix-instructions"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_a_longer_sweep(tw_target, seed):
    _check(seed, tw_target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_idioms_of_generated_code(tw_target, seed):
    case, _ = generate(seed, kind="patterns")
    verdict = judge(case, tw_target.name, run(case, "interpreter"), tw_target.device)
    assert not verdict.failed, f"{verdict.detail}\n{case}"


def test_a_seed_always_gives_the_same_kernel():
    sources = [str(generate(seed)[0]) for seed in range(50)]
    assert sources == [str(generate(seed)[0]) for seed in range(50)]
    assert len({source.split("# seed")[0] for source in sources}) == 50


def test_a_wrong_result_is_noticed():
    case, _ = generate(0, kind="matmul")
    wrong = replace(case, body=case.body.replace("tl.dot(", "-tl.dot("))
    assert judge(wrong, "interpreter", run(case, "interpreter")).kind == "differs"


@pytest.mark.parametrize("kind", ["total", "softmax", "long", "sort"])
def test_an_inexact_result_is_held_to_its_reference_and_not_to_the_interpreter(kind):
    case, _ = generate(0, kind=kind)
    assert judge(case, "interpreter", run(case, "interpreter")).kind == "agrees"
    for factor in ("1.5", 'float("nan")'):
        wrong = replace(case, body=f"{case.body[:-1]} * {factor})")
        assert judge(wrong, "interpreter", run(wrong, "interpreter")).kind == "differs"


def _verdicts(kind, right, wrong, count):
    """On the first kernels that have some text, with another in its place."""
    cases = (case for seed in range(300) if right in (case := generate(seed, kind=kind)[0]).body)
    return {
        judge(replace(case, body=case.body.replace(right, wrong)), "interpreter", run(case, "interpreter")).kind
        for case in islice(cases, count)
    }


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("maths", ".sin(x)", ".sin(x) * 1.000001"),
        ("split", '"tf32x3")', '"tf32x3") * 1.0001'),
        ("rescaled", "part * r * c", "part * r * c * 1.00001"),
        ("limits", "j.to(tl.int64) >> 32", "(j.to(tl.int64) >> 32) + 1"),
    ],
)
def test_a_reference_allows_little_more_than_rounding(kind, right, wrong):
    assert _verdicts(kind, right, right, 3) == {"agrees"}
    assert "differs" in _verdicts(kind, right, wrong, 3)


def test_regrouped_scales_are_noticed_only_where_they_leave_the_range():
    assert _verdicts("rescaled", "part * r * c", "part * (r * c)", 12) == {"agrees", "differs"}


def test_the_sign_of_a_zero_is_noticed():
    case = generate(0, kind="zeros")[0]
    expected = run(case, "interpreter")
    assert judge(case, "interpreter", expected).kind == "agrees"
    assert judge(case, "interpreter", {name: x + 0 for name, x in expected.items()}).kind == "differs"


@pytest.mark.parametrize(
    ("exponents", "terms", "unfused", "only_fused"),
    [
        ((60, 60), (1, -inf), {"nan"}, {"-inf"}),  # the product overflows only if it is rounded
        ((60, 60), (1, inf), {"inf"}, set()),
        ((60, 60), (1, 1), {"inf"}, set()),
        ((0, 200), (1, -inf), {"nan"}, set()),  # the gate itself is infinite
        ((60, 60, -200), (1, 1, 1), {"nan"}, set()),  # a fused sum is rounded too
        ((0, 200), (-5, 1), {"inf", "-inf", "nan"}, set()),  # 5 - 5 may have rounded to either side of 0
        ((0, 0), (1, 2), {"8.0"}, set()),
    ],
)
def test_a_gated_sum_may_be_just_what_rounding_and_fusing_give(exponents, terms, unfused, only_fused):
    reference = GatedSum("x", (1, len(terms)), 1, "exp", 5.0, "gates")
    inputs = {"x": np.array(terms, float), "gates": np.array(exponents, float)}
    with np.errstate(all="ignore"):
        for may_fuse, allowed in ((False, unfused), (True, unfused | only_fused)):
            assert {str(values[0]) for values, _ in reference(inputs, may_fuse)} == allowed


def test_a_failure_is_traced_to_the_optimisations_that_it_depends_on():
    case = generate(0)[0]

    def off(case):
        return set(case.options.get("disable", ()))

    assert blame(case, lambda case: "tma" not in off(case)) == "right without tma"
    assert blame(case, lambda case: True) == "also with every optimisation off"
    some = case.without(["peepholes", "vectorisation", "tma"])
    assert blame(some, lambda case: {"peepholes", "tma"} <= off(case)) == "only without peepholes, tma"


@pytest.mark.parametrize("kind", ["in-place", "tuned", "const"])
def test_a_saved_script_runs_by_itself(kind, tmp_path):
    (tmp_path / "saved.py").write_text(script(generate(0, kind=kind)[0], "cpu", "two\nlines"))
    runpy.run_path(str(tmp_path / "saved.py"))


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


def test_targets_are_dealt_by_their_weights():
    turns = list(islice(dealt({"cpu": 200, "sm_90a": 600, "bmg": 200}), 1000))
    assert Counter(target for (target,) in turns) == {"cpu": 200, "sm_90a": 600, "bmg": 200}
    assert {target for (target,) in turns[:5]} == {"cpu", "sm_90a", "bmg"}  # a sweep that stops early is fair too


def test_a_sweep_stops_at_its_time_limit_and_says_what_it_left(capsys):
    assert main(["--seeds", "5:9", "--targets", "cpu", "--seconds", "0.2"]) == 0  # a worker takes longer to start
    summary = capsys.readouterr().out.splitlines()
    assert summary[1:4] == ["cpu: 1 unfinished (5)", "not started in time: 3 seeds, from 6", "skipped seeds: 5"]


def test_a_sweep_goes_on_after_a_hang_and_names_the_seeds(capsys):
    assert main(["--seeds", "5:7", "--rotate", "cpu", "--timeout", "0", "--brief"]) == 1
    assert capsys.readouterr().out.endswith("cpu: 2 crash (5,6)\nskipped seeds: none\nfailing seeds: 5,6\n")
