"""How long a 256-cube matmul and a 256-token attention take on each simulated target, after compilation.

    python -m benchmarks.simulator [TARGET ...]

The time is the least CPU time of three launches, with the checker on. It fails if any passes 2 seconds.
"""

import argparse
import math
import sys
import time

import torch

import tilewright as tw
from tilewright.backends import registry

from .kernels import attention, matmul

SIZE, HEAD, LIMIT = 256, 64, 2.0


def matmul_case(dtype):
    a, b, c = (torch.randn(SIZE, SIZE).to(dtype) for _ in range(3))
    launch, strides = matmul.advanced[((SIZE // 64) ** 2,)], (*a.stride(), *b.stride(), SIZE)
    return lambda: launch(a, b, c, SIZE, SIZE, SIZE, *strides, BM=64, BN=64, BK=32), c, a.float() @ b.float()


def attention_case(dtype):
    q, k, v, out = (torch.randn(1, SIZE, HEAD).to(dtype) for _ in range(4))
    launch, scale = attention.one_loop[(SIZE // 64, 1)], math.log2(math.e) / math.sqrt(HEAD)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    return lambda: launch(q, k, v, out, SIZE * HEAD, HEAD, SIZE, scale, HEAD, False, 64, 64), out, expected


def seconds(launch, result, expected):
    launch()
    assert (result.float() - expected).norm() < 0.01 * expected.norm(), "wrong result"
    times = []
    for _ in range(3):
        start = time.process_time()
        launch()
        times.append(time.process_time() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=[name for name in registry.target_names() if name != "cpu"])
    dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    kernels = {"matmul": matmul_case, "attention": attention_case}
    cases = {f"{kernel} {name}": case(dtype) for kernel, case in kernels.items() for name, dtype in dtypes.items()}
    print(f"{'seconds':16}" + "".join(f"{name:>16}" for name in cases))
    slowest = 0.0
    for target in parser.parse_args().targets:
        with tw.target(target):
            times = [seconds(*case) for case in cases.values()]
        print(f"{target:16}" + "".join(f"{taken:16.2f}" for taken in times), flush=True)
        slowest = max(slowest, *times)
    print(f"slowest: {slowest:.2f} s, against a limit of {LIMIT:g}")
    return slowest > LIMIT


if __name__ == "__main__":
    torch.manual_seed(0)
    sys.exit(main())
