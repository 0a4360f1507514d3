"""Deletes each barrier, fence and wait of a kernel's lane IR in turn: the simulator must notice."""

from dataclasses import replace
from itertools import takewhile

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.nvidia import variants


@tw.jit
def product(a, b, c, K, SIZE: tl.constexpr, CENTRED: tl.constexpr):
    i, top = tl.arange(0, SIZE), tl.program_id(0) * SIZE
    acc = tl.zeros((SIZE, SIZE), tl.float32)
    for k in range(0, K, SIZE):
        x = tl.load(a + (top + i[:, None]) * K + k + i[None, :])
        acc = tl.dot(x, tl.load(b + (k + i[:, None]) * SIZE + i[None, :]).to(x.dtype), acc)
    if CENTRED:  # this reuses the ring's shared memory, so the ring must have drained
        acc -= tl.max(acc)
    tl.store(c + (top + i[:, None]) * SIZE + i[None, :], acc)


@tw.jit
def centred_transpose(x, out, iterations, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    for iteration in range(iterations):
        tile = tl.load(x + iteration * SIZE * SIZE + offsets)
        tl.store(out + iteration * SIZE * SIZE + offsets, tl.trans(tile) - tl.sum(tile))


def product_case(stages, centred, stored=torch.float16):
    k = 256 if centred else 192  # so that a copy for an iteration past the end goes to the slot that is reused
    a, b, c = torch.randint(-3, 4, (320, k)).half(), torch.randint(-3, 4, (k, 64)).to(stored), torch.empty(320, 64)
    tiles = (a.float() @ b.float()).reshape(5, 64, 64)
    expected = (tiles - centred * tiles.amax((1, 2), keepdim=True)).reshape(320, 64)
    return lambda: product[(5,)](a, b, c, k, 64, centred, num_stages=stages), c, expected


def transpose_case():
    x, out = torch.randint(-3, 4, (3, 64, 64)).float(), torch.empty(3, 64, 64)
    return lambda: centred_transpose[(1,)](x, out, 3, 64), out, x.mT - x.sum((1, 2), keepdim=True)


def needed_synchronisation(function):
    """Leaves out the barriers within a subgroup, whose lanes are simulated in step; a proxy fence that another follows;
    and the one after mbarriers are initialised, which the simulator does not model."""
    ops, found = list(function.body.walk()), []
    for n, op in enumerate(ops):
        if op.name == "nv.proxy_fence":
            until_barrier = list(takewhile(lambda later: not later.name.endswith("barrier"), ops[n + 1 :]))
            if not any("writes" in earlier.attrs or earlier.name == "nv.wgmma" for earlier in ops[:n]) or any(
                later.name == op.name for later in until_barrier
            ):
                continue
        if op.name.endswith(("barrier", "fence", "wait", "arrive", "commit")) and op.name != "subgroup_barrier":
            found.append(op)
    return found


def is_missed(op, launch):
    """Whether the launch fails once the operation does nothing but hand on its registers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "name", "deleted")
        patch.setattr(op, "definition", replace(op.definition, evaluate=lambda op, *operands: operands))
        try:
            launch()
        except tw.ExecutionError:
            return True
    return False


@pytest.mark.parametrize(
    "target, case, settings",
    [
        ("sm_80", transpose_case, ()),
        ("sm_80", product_case, (3, True)),
        ("sm_90a", product_case, (1, False)),
        ("sm_90a", product_case, (2, False)),
        ("sm_90a", product_case, (2, False, torch.int8)),
    ],
)
def test_no_barrier_fence_or_wait_can_be_deleted(target, case, settings, monkeypatch):
    torch.manual_seed(0)
    launch, result, expected = case(*settings)
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: lowered.append(lower(*args)) or lowered[-1])
    with tw.target(target):
        launch()
        assert torch.equal(result, expected)
        ops = needed_synchronisation(lowered[-1].code.function)
        assert len(ops) >= 4
        assert [(n, op.name) for n, op in enumerate(ops) if not is_missed(op, launch)] == []
