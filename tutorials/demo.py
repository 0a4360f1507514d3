"""Runs the tutorials' softmax, matmul and attention on the best device here, checks them, and times them."""

from importlib import import_module

import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, SIMULATED, TARGET, compare_speed

softmax = import_module("02_fused_softmax").softmax
matmul = import_module("03_matmul").matmul
attention = import_module("05_flash_attention").attention

DTYPE = torch.float16 if ON_GPU or SIMULATED else torch.float32


def show(name, ours, theirs, shapes, **work):
    tensors = [torch.randn(shape, device=DEVICE, dtype=DTYPE) for shape in shapes]
    found, wanted = ours(*tensors).float(), theirs(*[x.float() for x in tensors])
    rounding = 4e-3 if DTYPE == torch.float16 else 1e-4
    torch.testing.assert_close(found, wanted, rtol=rounding, atol=4 * rounding * wanted.std().item())
    compare_speed(name, lambda: ours(*tensors), lambda: theirs(*tensors), **work)


def main():
    where = torch.get_device_module(DEVICE).get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"Target {TARGET.name} on {where}, in {str(DTYPE).removeprefix('torch.')}")
    rows, n = (32768, 4096) if ON_GPU else (4, 256) if SIMULATED else (1024, 4096)
    moved = 2 * rows * n * DTYPE.itemsize
    show(f"softmax, {rows} x {n}", softmax, lambda x: torch.softmax(x, 1), [(rows, n)], bytes_moved=moved)
    n = 4096 if ON_GPU else 96 if SIMULATED else 1024
    show(f"matmul, {n} x {n} x {n}", matmul, torch.matmul, [(n, n)] * 2, flops=2 * n**3)
    heads, length, d = (32, 4096, 128) if ON_GPU else (2, 100, 32) if SIMULATED else (8, 1024, 64)
    show(
        f"causal attention, {heads} heads of {length} x {d}",
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(1, heads, length, d)] * 3,
        flops=2 * heads * length**2 * d,
    )
    print("Every result matches PyTorch.")


if __name__ == "__main__":
    main()
