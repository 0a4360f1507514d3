"""What test_distributed.py runs under torchrun: the operators on DTensors, against PyTorch's on whole tensors."""

import copy
import itertools
import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from tilewright import ops

R, S = Replicate(), Shard
rand = partial(torch.randn, dtype=torch.float64)


def placed(x, mesh, placement):
    if placement == Partial():
        return DTensor.from_local(x * (0.25, 0.75)[dist.get_rank()], mesh, [placement]).detach()
    return x.clone() if placement is None else distribute_tensor(x, mesh, [placement], src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check(mesh, ours, theirs, tensors, placements, local=None, fixed=()):
    """With `local`, the result must be placed so with no communication. Tensors numbered in `fixed` get no gradient."""
    shards = [placed(x, mesh, placement) for x, placement in zip(tensors, placements, strict=True)]
    tensors = [x.clone() for x in tensors]
    leaves = [[x.requires_grad_() for n, x in enumerate(xs) if n not in fixed] for xs in (shards, tensors)]
    with CommDebugMode() as communication:
        found = ours(*shards)
    wanted = theirs(*tensors)
    assert local is None or (found.placements, communication.get_total_counts()) == ((local,), 0), found.placements
    torch.testing.assert_close(found.full_tensor(), wanted)
    upstream = rand(wanted.shape)
    gradients = torch.autograd.grad(found, leaves[0], placed(upstream, mesh, Partial()))
    torch.testing.assert_close([*map(whole, gradients)], [*torch.autograd.grad(wanted, leaves[1], upstream)])


def operators(mesh):
    """Odd sizes, so that the shards are uneven."""
    run = partial(check, mesh)
    x, w, b = rand(3, 5, 7), rand(9, 7), rand(9)
    run(ops.linear, F.linear, [x, w, b], [R, S(0), S(0)], S(2))
    run(ops.linear, F.linear, [x, w, b], [S(2), S(1), R], Partial())
    run(ops.linear, F.linear, [x, w, b], [S(1), R, None], S(1))
    run(ops.linear, F.linear, [x, w, b], [Partial(), S(0), R])
    gelu = partial(ops.linear, epilogue=ops.epilogues.gelu), lambda *xs: F.gelu(F.linear(*xs))
    run(*gelu, [x, w, b], [R, S(0), S(0)], S(2))
    run(*gelu, [x, w, b], [S(2), S(1), R])

    def residual(x, w, skip):
        return ops.linear(x, w, epilogue=ops.epilogues.residual, epilogue_args=(skip,))

    run(residual, F.linear, [x, w, rand(3, 5, 9)], [S(2), S(1), R], Partial())
    for placements in itertools.product([S(0), S(1), S(2)], [R, S(1), S(2)]):
        run(ops.matmul, torch.matmul, [x, rand(1, 7, 3)], placements)
    run(ops.matmul, torch.matmul, [rand(7), x.mT], [R, S(0)], S(0))
    for placement, local in (S(0), S(0)), (S(1), None):
        run(partial(ops.softmax, dim=-2), partial(F.softmax, dim=-2), [x], [placement], local)
    for placement, local in (S(1), S(1)), (S(2), None):
        for pair in (ops.rms_norm, F.rms_norm), (ops.layer_norm, F.layer_norm):
            run(*[lambda x, w, norm=norm: norm(x, (7,), w) for norm in pair], [x, rand(7)], [placement, R], local)
    run(ops.swiglu, lambda gate, up: F.silu(gate) * up, [x, rand(5, 7)], [S(2), S(1)], S(2))
    run(ops.swiglu, lambda x: F.silu(x[:, :4]) * x[:, 4:], [rand(3, 8)], [S(1)])

    def rope(x, cos, sin):
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

    run(ops.rope, rope, [rand(3, 5, 8), rand(5, 8), rand(5, 8)], [S(1), None, R], S(1), fixed=(1, 2))
    for key_heads, causal, placements, local in [
        (2, True, [S(1)] * 3, S(1)),
        (1, True, [S(1), R, R], S(1)),
        (3, False, [S(1)] * 3, None),  # a group would straddle the ranks
        (2, False, [S(2), R, R], S(2)),
        (2, True, [S(2), S(2), S(3)], None),
    ]:
        pair = [partial(m.scaled_dot_product_attention, is_causal=causal, enable_gqa=True) for m in (ops, F)]
        run(*pair, [rand(1, 6, 5, 8), *rand(2, 1, key_heads, 5, 8)], placements, local)
    labels, weight = torch.tensor([1, -100, -100, 6, 0]), rand(7).abs()
    for reduction, placement in ("mean", S(0)), ("mean", S(1)), ("sum", S(0)), ("none", S(0)):
        pair = [partial(m.cross_entropy, reduction=reduction) for m in (ops, F)]
        run(*pair, [x[0], labels, weight], [placement, None, R], fixed=(1, 2))
    run(ops.cross_entropy, F.cross_entropy, [x[0], labels], [S(0), S(0)], fixed=(1,))
    q, identity = placed(rand(1, 2, 16, 16) / 4, mesh, S(1)), torch.eye(16, dtype=torch.float64)
    weights = ops.scaled_dot_product_attention(q, q, identity, dropout_p=0.5)
    assert weights.placements == (S(1),) and 200 < weights.full_tensor().count_nonzero() < 312


class Linear(nn.Linear):
    def forward(self, x):
        return self.library.linear(x, self.weight, self.bias)


class Norm(nn.RMSNorm):
    def forward(self, x):
        return self.library.rms_norm(x, self.normalized_shape, self.weight)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.v, self.o = Norm(16), *(Linear(16, 16) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (part(h).unflatten(-1, (-1, 4)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.o(self.library.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def training(data_ranks, tensor_ranks, compiled=False):
    """Sequence and tensor parallelism, inside FSDP2."""
    mesh = init_device_mesh("cpu", (data_ranks, tensor_ranks), mesh_dim_names=("data", "tensor"))
    theirs = Layer().double()
    ours = copy.deepcopy(theirs)
    for model, library in (ours, ops), (theirs, F):
        for module in model.modules():
            module.library = library
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallelize_module(ours, mesh["tensor"], plan | {"norm": SequenceParallel(), "o": RowwiseParallel()})
    if not compiled:
        fully_shard(ours, mesh=mesh["data"])
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    for _ in range(2):
        x = rand(2, 6, 16)
        mine = x.chunk(data_ranks)[mesh["data"].get_local_rank()].chunk(tensor_ranks, 1)
        forward(mine[mesh["tensor"].get_local_rank()]).square().mean().backward()
        theirs(x).square().mean().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close([x.full_tensor() for x in ours.parameters()], [*theirs.parameters()])


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    if sys.argv[1] == "two":
        operators(init_device_mesh("cpu", (2,)))
        training(1, 2)
        training(2, 1)
    elif sys.argv[1] == "compiled":
        training(1, 2, compiled=True)
    else:
        training(2, 2)
    dist.barrier()
    dist.destroy_process_group()
