"""A model that holds a kernel written for the real Triton, under `backend="tilewright"`."""

import pytest
import torch

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Dynamo knows Triton only where there is a GPU")


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def add_places(out_ptr, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(out_ptr + at) + at * step)


def test_tilewright_compiles_and_tunes_it(launches):
    def function(x):
        add_places[lambda meta: (256 // meta["BLOCK"],)](x, 3)
        return x + 1

    x = torch.zeros(256, dtype=torch.long, device="cuda")
    compiled = torch.compile(function, backend="tilewright", fullgraph=True)
    assert compiled(x).tolist() == [3 * n + 1 for n in range(256)]
    assert any(launch.kernel.__name__.startswith("add_places") for launch in launches(compiled, x))
