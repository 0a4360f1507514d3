"""The parts of benchmarks/field that need neither a card nor the libraries."""

import json

import numpy as np
import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.field import launches, report, results, sass
from tilewright.runtime import hooks


@tw.jit
def copy(source, out, sizes, DTYPE: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(source + at, at < sizes[0]).to(DTYPE))


def test_a_recorded_launch_keeps_its_alignment_and_overlap():
    x, seen = torch.zeros(200), []
    with tw.target("interpreter"), hooks.intercept(lambda launch, proceed: seen.append(launch)):
        copy[(1,)](x[1:65], x[32:96], (48, 1), tl.float16, num_warps=2)
    recorded = json.loads(json.dumps(launches.record(seen[0])))
    with tw.target("interpreter"):
        assert copy.compile(**launches.arguments(recorded, {})) is seen[0].compiled


def test_only_a_right_result_has_a_ratio_and_earlier_times_are_marked(tmp_path):
    def measured(micros, sample):
        return results.Measurement(micros={"kernel": micros}, samples=[sample])

    values = np.arange(1000.0)
    results.write(tmp_path, {"case": results.compared(measured(4, values), measured(2, values))})
    earlier = results.read(tmp_path)["case"].triton
    right, wrong = (results.compared(measured(1, sample), earlier) for sample in (values, values[::-1]))
    assert (right.ratio, wrong.ratio) == (2, None)
    assert "*" in report.line("case", right) and "DIFFERS" in report.line("case", wrong)


def test_a_loop_runs_from_its_label_to_the_branch_back():
    body = ["LDG.E.128 R4, desc[UR4][R2.64]", *["FFMA R0, R4, R5, R0"] * 7, "@P0 BRA `(.L_x_0)"]
    lines = [f"        /*0000*/  {text} ;" for text in ["MOV R1, R2", *body, "EXIT"]]
    listing = "\n".join([lines[0], ".L_x_0:", *lines[1:]])
    assert [*sass.loops(listing)][1:] == ["  loop at 0010, 9: FFMA:7 LDG.128:1 BRA:1"]
