"""`tilewright selftest` passes what is right, survives what is not, and names the setting that avoids it."""

import re
import sys

import pytest
import torch

from tilewright import cli
from tilewright.compiler.optimisations import OPTIMISATIONS
from tilewright.selftest import report
from tilewright.selftest.checks import CHECKS, mismatch
from tilewright.selftest.child import MARK
from tilewright.selftest.diagnosis import fewest_to_disable

# It speaks as the real worker does, without the seconds that importing PyTorch takes.
STAND_IN = f"""
import json, os, sys, time
def reply(**fields): print({MARK!r} + json.dumps(fields), flush=True)
print("a library's chatter")
reply(target="sm_100", device="a card", is_simulated=False, software="versions", checks=["first", "second", "third"])
for request in map(json.loads, sys.stdin):
    failure = None
    if request["check"] == "second" and not {{"tma", "software-pipelining"}} & set(request["disabled"]):
        FAULT
    reply(problem="small", failure=failure, milliseconds=2, pytorch_milliseconds=3)
"""
# The real worker, with a compiler that forgets the accumulator of a dot where it folds an addition into it.
MISCOMPILING = """
from tilewright.compiler.passes.simplify import _BlockSimplifier
from tilewright.selftest import worker

def visit(self, op, sound=_BlockSimplifier.visit):
    results = sound(self, op)
    dot = results[0].made_by("dot") if op.name == "add" else None
    return [self.op("dot", dot.a, dot.b, self.op("sub", dot.c, dot.c), **dot.attrs)] if dot else results

_BlockSimplifier.visit = visit
worker.CHECKS = {name: worker.CHECKS[name] for name in ("softmax", "matmul, gathered")}
worker.main("cpu")
"""


@pytest.fixture
def selftest(monkeypatch, capsys, tmp_path, pytestconfig):
    monkeypatch.delenv("TILEWRIGHT_DISABLE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def run(*flags, worker=None):
        if worker:
            (tmp_path / "worker.py").write_text(worker)
            monkeypatch.setattr(report, "WORKER", [sys.executable, str(tmp_path / "worker.py")])
        status = cli.main(["selftest", *flags])
        return status, "".join(capsys.readouterr())

    return run


def test_the_report_has_each_time_beside_pytorchs(selftest):
    status, printed = selftest(worker=STAND_IN.replace("FAULT", "pass"))
    assert status == 0 and printed.startswith("versions\nsm_100 on a card\n") and "All 3 checks passed.\n" in printed
    assert re.search(r"second +small +ok +2.000 +3.000 +1.50\n", printed)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("failure = 'it is wrong'", "it is wrong"),
        ("print('a trap', flush=True); os._exit(7)", "the process ended with status 7: a trap"),
        pytest.param("time.sleep(600)", "it did not finish in 1 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_does_not_stop_the_rest_and_the_setting_is_named(selftest, fault, message):
    limit = "1" if "sleep" in fault else "60"
    status, printed = selftest("--time-limit", limit, worker=STAND_IN.replace("FAULT", fault))
    assert status == 1 and re.search(f"FAILED\n    {message}\nthird +small +ok", printed)
    assert "Every check passes on the older path. To use it, set\n\n    TILEWRIGHT_DISABLE=tma\n" in printed


def test_the_setting_keeps_what_was_already_off(selftest, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "peepholes")
    assert "    TILEWRIGHT_DISABLE=peepholes,tma\n" in selftest(worker=STAND_IN.replace("FAULT", "failure = 'no'"))[1]


@pytest.mark.parametrize(
    "failure, message",
    [("'always'", "No value of TILEWRIGHT_DISABLE"), ("'once' * (request['seed'] == 0)", "comes and goes")],
)
def test_no_setting_is_named_where_none_is_known_to_help(selftest, failure, message):
    worker = STAND_IN.replace("FAULT", "pass").replace("failure = None", f"failure = {failure}")
    status, printed = selftest(worker=worker)
    assert status == 1 and message in printed and "To use it" not in printed


@pytest.mark.parametrize(
    "flags, worker, message",
    [
        ([], "raise ImportError('no such module')", "did not start: the process ended with status 1: ImportError"),
        ([], STAND_IN.replace("FAULT", "reply(refusal='install a driver')"), "tilewright: install a driver"),
        (["--time-limit", "0"], None, "a positive number"),
        pytest.param(["--target", "sm90"], None, "did you mean 'sm_90a'", marks=pytest.mark.slow),
    ],
    ids=["no start", "no driver", "no time", "no target"],
)
def test_what_cannot_be_tested_is_no_failure_of_a_check(selftest, flags, worker, message):
    status, printed = selftest(*flags, worker=worker)
    assert status == 2 and message in printed and "FAILED" not in printed


def test_bisection_finds_any_one_optimisation_and_any_that_are_needed_together():
    names = list(OPTIMISATIONS)
    for needed in [*({name} for name in names), {names[0], names[-1]}, set(names[3:30:9])]:
        assert set(fewest_to_disable(names, needed.issubset)) == needed


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 0.0, 1.1])
def test_one_wrong_element_is_a_mismatch(wrong):
    expected, actual = torch.ones(4, 8), torch.ones(4, 8) + 1e-3
    assert mismatch(actual, [expected], 1e-2) is None and mismatch(actual, [expected], 0)
    actual[2, 5] = wrong
    assert mismatch(actual, [expected], 1e-2) == f"1 of 32 elements are wrong, such as {wrong:g} for 1 at [2, 5]"


@pytest.mark.slow
def test_every_check_passes(selftest, tw_target):
    status, printed = selftest("--target", tw_target.name, "--time-limit", "600")
    assert status == 0 and f"All {len(CHECKS)} checks passed." in printed, printed
    assert ("PyTorch ms" in printed) != tw_target.simulated


@pytest.mark.slow
def test_a_fault_in_the_compiler_is_traced_to_its_optimisation(selftest):
    status, printed = selftest("--time-limit", "600", worker=MISCOMPILING)
    assert status == 1 and re.search(r"softmax .* ok .*\nmatmul, gathered .* FAILED\n.* elements are wrong", printed)
    assert "To use it, set\n\n    TILEWRIGHT_DISABLE=dot-accumulation\n" in printed
