"""Every load in a loop has a remark that says how it is fetched ahead, or why not."""

import pytest

from tilewright.backends.nvidia import variants as nvidia

from .cases import all_cases
from .test_round_trip import GPUS, PINNED, build_of

QUICK = "products.int4_weights"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if name == QUICK else pytest.mark.slow)
        for target in (*GPUS, "cpu")
        for name in all_cases()
        if "does not fit" not in PINNED.get(target, {}).get(name, "")
    ],
)
def test_every_load_in_a_loop_has_a_remark(target, name):
    build = build_of(name, target)
    loops = [op for op in build.function.body.walk() if op.name in ("for", "while")]
    if loads := {op.location for loop in loops for op in loop.walk() if op.name == "load"}:
        if target.startswith("sm_"):  # its `stages` waits for ptxas
            remarks = nvidia.lower(build.function, build.target, build.options).planned.remarks
        elif target == "cpu":
            remarks = build.backend.compile(build.function, build.target, build.options).remarks
        else:
            remarks = build.backend.stages(build.function, build.target, build.options).functions["layouts"].remarks
        assert loads <= {remark.location for remark in remarks if remark.topic == "pipeline"}
