"""A remark's cause reaches it from where it is found, and survives being stored."""

import dataclasses
import json

import pytest

from tilewright.compiler.ir import Remark
from tilewright.compiler.ir.remarks import Cause, because, pipelined, reason


def stored(remark, **changes):
    return Remark.from_dict(json.loads(json.dumps(dataclasses.asdict(remark))) | changes)


def test_an_outcome_keeps_the_cause_of_its_reason():
    remark = Remark.saying("pipeline", because("not pipelined", reason(Cause.ONE_STAGE, "one")), None)
    assert remark == Remark("pipeline", "not pipelined: one", None, Cause.ONE_STAGE)
    assert stored(remark).cause is Cause.ONE_STAGE
    assert Remark.saying("tma", because("not TMA", "why"), None).cause is Cause.OTHER
    assert stored(Remark.saying("pipeline", pipelined("ahead"), None)) == Remark("pipeline", "ahead", None, None, True)


@pytest.mark.parametrize("reword", [lambda why: f"slow: {why}", lambda why: "slow: " + why, lambda why: why + "!"])
def test_no_test_can_drop_a_cause_unnoticed(reword):
    with pytest.raises(TypeError, match="use `because`"):
        reword(reason(Cause.ONE_STAGE, "one"))


def test_the_remarks_of_other_releases_are_read():
    assert Remark.from_dict({"topic": "dot", "text": "old", "location": None}) == Remark("dot", "old", None)
    assert stored(Remark("dot", "new", None), cause="not_invented_yet").cause is Cause.OTHER
