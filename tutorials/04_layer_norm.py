"""Layer norm with its backward pass: kernels inside autograd, and sums that span programs.

For each row, with z = (x - mean) * scale and scale = 1 / sqrt(variance + eps), the result is z * weight + bias.
Given the result's gradient dy, and writing g = dy * weight,

    dx      = (g - mean(g) - z * mean(g * z)) * scale        along each row
    dweight = sum(dy * z),  dbias = sum(dy)                  down each column

The sums down the columns are the new problem, because no program sees every row. Atomic additions would work, but
they contend, and their order changes the rounding from run to run. Here each program adds up its own rows in
registers and writes one row of partial sums, and a second kernel adds those.
"""

import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, SIMULATED, compare_speed

import tilewright as tw
import tilewright.language as tl


@tw.jit
def load_row(pointer, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    return tl.load(pointer + j, mask=j < n, other=0.0).to(tl.float32)


@tw.jit
def forward_kernel(x, weight, bias, out, means, scales, n, eps, BLOCK: tl.constexpr):
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = load_row(x + row * n, n, BLOCK)
    mean = tl.sum(values) / n
    # The padding was zero, but would not be after the subtraction.
    centred = tl.where(j < n, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / n + eps)
    tl.store(out + row * n + j, centred * scale * load_row(weight, n, BLOCK) + load_row(bias, n, BLOCK), mask=j < n)
    # Two numbers a row let the backward pass rebuild z, which is cheaper than storing it.
    tl.store(means + row, mean)
    tl.store(scales + row, scale)


@tw.jit
def backward_kernel(dy, x, weight, means, scales, dx, partial_sums, rows, n, BLOCK: tl.constexpr):
    program, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weights = load_row(weight, n, BLOCK)
    for_weight, for_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    # There are fewer programs than rows, and each takes its turn.
    for row in range(program, rows, tl.num_programs(0)):
        scale = tl.load(scales + row)
        z = (load_row(x + row * n, n, BLOCK) - tl.load(means + row)) * scale
        upstream = load_row(dy + row * n, n, BLOCK)  # zero in the padding, which keeps it out of every sum
        g = upstream * weights
        tl.store(dx + row * n + j, (g - tl.sum(g) / n - z * (tl.sum(g * z) / n)) * scale, mask=j < n)
        for_weight += upstream * z
        for_bias += upstream
    tl.store(partial_sums + program * 2 * n + j, for_weight, mask=j < n)
    tl.store(partial_sums + program * 2 * n + n + j, for_bias, mask=j < n)


@tw.jit
def column_sum_kernel(x, out, rows, n, BLOCK: tl.constexpr):
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, rows, BLOCK):
        i = (start + tl.arange(0, BLOCK))[:, None]
        total += tl.load(x + i * n + j, mask=(i < rows) & (j < n), other=0.0)
    tl.store(out + j, tl.sum(total, axis=0), mask=j < n)


class LayerNorm(torch.autograd.Function):
    """Over the rows of a matrix. Launches need no wrapping to be used here, or under torch.compile."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        (rows, n), out = x.shape, torch.empty_like(x)
        means, scales = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
        forward_kernel[(rows,)](x, weight, bias, out, means, scales, n, eps, BLOCK=tw.next_power_of_2(n))
        ctx.save_for_backward(x, weight, means, scales)
        return out

    @staticmethod
    def backward(ctx, dy):  # pyright: ignore[reportIncompatibleMethodOverride]
        x, weight, means, scales = ctx.saved_tensors
        (rows, n), dx = x.shape, torch.empty_like(x)
        programs = min(rows, 512 if ON_GPU else 8)  # enough to fill the device, and no more
        partial_sums, sums = means.new_empty(programs, 2 * n), weight.new_empty(2, n)
        backward_kernel[(programs,)](
            dy.contiguous(), x, weight, means, scales, dx, partial_sums, rows, n, tw.next_power_of_2(n), num_warps=8
        )
        column_sum_kernel[(tw.cdiv(2 * n, 32),)](partial_sums, sums, programs, 2 * n, BLOCK=32)
        return dx, sums[0], sums[1], None


def main():
    rows, n = (16384, 4096) if ON_GPU else (19, 100) if SIMULATED else (2048, 1000)
    x, weight, bias = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(rows, n), (n,), (n,)])
    dy = torch.randn(rows, n, device=DEVICE)

    def with_gradients(out):
        return out, *torch.autograd.grad(out, (x, weight, bias), dy)

    def ours():
        return with_gradients(LayerNorm.apply(x, weight, bias, 1e-5))

    def theirs():
        return with_gradients(F.layer_norm(x, (n,), weight, bias, 1e-5))

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=2e-5 * rows**0.5)
    print("layer norm matches PyTorch, and so do its three gradients")
    compare_speed("forward and backward", ours, theirs, bytes_moved=5 * x.nbytes)


if __name__ == "__main__":
    main()
