"""The script that made version_1.bundle, with `TILEWRIGHT_CPU=x86-64-v2` and `--target cpu sm_90a gfx942 bmg`.

Neither file may ever change: they stand for the bundles that users have, which every later release must serve.
"""

# fmt: off
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.tools.tensor_descriptor import TensorDescriptor

SHIFT = tl.constexpr(0.5)


@tw.constexpr_function
def twice(number):
    return 2 * number


@tw.jit
def shifted(x):
    return x + twice(SHIFT)


@tw.autotune([tw.Config({"BLOCK": 64}, num_warps=2), tw.Config({"BLOCK": 128})], key=["n"])
@tw.jit(debug=True)
def apply(pair, n, step, scale, nothing, FUNCTION: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.device_assert(scale > 0, "scale must be positive")
    tl.store(pair[1] + i, FUNCTION(tl.load(pair[0] + i * step, i < n)).to(TYPE) * scale, i < n)


@tw.jit
def product(a, b, c, K):
    m, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        total += tl.dot(tl.load(a + m[:, None] * K + start + k), b.load([start, 0]))
    tl.store(c + m[:, None] * 64 + tl.arange(0, 64), total)


def run(device="cpu", scale=3.0):
    x, y = torch.arange(100.0, device=device), torch.zeros(100, device=device)
    expected = (x + 1) * scale
    for out in y, x:
        apply[lambda args: (tw.cdiv(100, args["BLOCK"]),)]((x, out), 100, 1, scale, None, shifted, tl.float32)
        assert torch.equal(out, expected)
    a = (torch.arange(128 * 64, device=device).view(128, 64) % 5).half()
    c = torch.zeros(128, 64, device=device)
    product[(2,)](a, TensorDescriptor.from_tensor(a, [32, 64]), c, 64)
    assert torch.equal(c, a.float() @ a[:64].float())


if __name__ == "__main__":
    run()
