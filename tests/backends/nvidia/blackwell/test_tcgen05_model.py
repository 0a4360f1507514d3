"""The model of tensor memory enforces the manual's rules."""

from types import SimpleNamespace

import numpy as np
import pytest

from tilewright.backends.nvidia.simulation.matrices import SHARED_WINDOW
from tilewright.backends.nvidia.simulation.tcgen05 import TensorCore
from tilewright.backends.nvidia.simulation.warps import Mbarrier, ThreadBlock, Warp
from tilewright.compiler.evaluate.shared_memory import Clock, SharedMemory
from tilewright.compiler.ir import ExecutionError

OP = SimpleNamespace(name="instruction", location=None)
N, A_AT, B_AT, SLOT = 32, 0, 4096, 8192
F16_TO_F32 = 1 << 4 | N // 8 << 17


def new_cores(programs=1):
    cluster, everyone = {}, 4 * programs
    blocks = [ThreadBlock(SharedMemory(SLOT + 16, everyone), rank, cluster) for rank in range(programs)]
    return [TensorCore(Warp(blocks[n // 4], n % 4, Clock(n, everyone), None)) for n in range(everyone)]


def synchronise(cores):
    told = np.max([core.warp.clock.release() for core in cores], 0)
    for core in cores:
        core.warp.clock.acquire(told)


def put(core, at, matrix):
    """Rows of 16 halves with no swizzle: each 8 rows are two blocks of 8 × 16 bytes. Returns the descriptor."""
    data = np.ascontiguousarray(matrix.astype("f2").reshape(-1, 8, 2, 8).transpose(0, 2, 1, 3)).view("u1")
    core.warp.shared.store(OP, core.warp.clock, at + np.arange(0, data.size, 16), data.reshape(-1, 16))
    return (SHARED_WINDOW + at) >> 4 | 128 >> 4 << 16 | 256 >> 4 << 32 | 1 << 46


def two_products(leave_out=None, programs=1):
    """Warp 0 multiplies, everyone reads the result, and then warp 0 writes over it."""

    def step(name, action, *args):
        if name != leave_out:
            for _ in action(*args) or ():
                pass

    cores, random = new_cores(programs), np.random.default_rng(0)
    a, b = random.integers(-4, 5, (128 * programs, 16)), random.integers(-4, 5, (N, 16))
    for first, rows, columns in zip(cores[::4], np.split(a, programs), np.split(b, programs)):
        first.alloc(OP, SLOT, N, programs)
        operands = put(first, A_AT, rows), put(first, B_AT, columns)
        step("proxy fence", first.warp.proxy_fence)
    synchronise(cores)
    d, done = int(cores[0].warp.shared.bytes[SLOT : SLOT + 4].view("u4")[0]), Mbarrier(1, 1)
    product = (OP, "f16", d, *operands, F16_TO_F32 | 8 * programs << 24, False)
    cores[0].mma(*product, cta_group=programs)
    cores[0].commit(OP, [done], programs)
    rows = []
    for core in cores:
        step("mbarrier", core.warp.wait, OP, done, 0)
        step("fence after the mbarrier", core.fence_after)
        rows.append(core.load(OP, d | 32 * core.warp.index << 16, "32x32b", N).view("f4").T)
        step("wait::ld", core.wait_for_loads)
        step("fence before", core.fence_before)
    step("barrier", synchronise, cores)
    step("fence after the barrier", cores[0].fence_after)
    cores[0].mma(*product, cta_group=programs)
    cores[0].commit(OP, [done], programs)
    for first in cores[::4]:
        step("last mbarrier", first.warp.wait, OP, done, 1)
        step("dealloc", first.dealloc, OP, d, N, programs)
    for core in cores:
        core.exit()
    return np.concatenate(rows), a @ b.T


@pytest.mark.parametrize("programs", [1, 2])
def test_the_manuals_pattern_gives_the_product(programs):
    np.testing.assert_array_equal(*two_products(programs=programs))


@pytest.mark.parametrize(
    "step, message",
    {
        "proxy fence": "no proxy fence",
        "mbarrier": "mbarrier of its commit",
        "fence after the mbarrier": "fence::after_thread_sync",
        "wait::ld": "wait::ld",
        "fence before": "fence::before_thread_sync",
        "barrier": "and a signal",
        "fence after the barrier": "fence::after_thread_sync",
        "last mbarrier": "mbarrier of its commit",
        "dealloc": "has not freed",
    }.items(),
)
def test_every_step_of_it_is_needed(step, message):
    with pytest.raises(ExecutionError, match=message):
        two_products(step)


WORDS = np.zeros((4, 32), "u4")


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda core, d: core.alloc(OP, SLOT, 48), "power of two"),
        (lambda core, d: core.alloc(OP, SLOT, 128), "more columns than an earlier"),
        (lambda core, d: (core.relinquish(OP), core.alloc(OP, SLOT, 32)), "relinquished"),
        (lambda core, d: [core.alloc(OP, SLOT, 64) for _ in range(8)], "for ever"),
        (lambda core, d: core.alloc(OP, SLOT, 32, cta_group=2), "same cta_group"),
        (lambda core, d: core.dealloc(OP, d, 32), "not an allocation"),
        (lambda core, d: core.load(OP, 0, "32x32b", 4), "not allocated"),
        (lambda core, d: core.load(OP, d | 32 << 16, "32x32b", 4), "only lanes 0 to 31"),
        (lambda core, d: (core.store(OP, d, "32x32b", WORDS), core.load(OP, d, "16x256b", 4)), "wait::st"),
        (lambda core, d: core.mma(OP, "f16", d, 0, 0, F16_TO_F32 | 8 << 24, False), "fixed bits"),
        (lambda core, d: core.mma(OP, "f16", d, 0, 0, F16_TO_F32 | 2 << 24, False), "shape 32 × 32"),
        (lambda core, d: core.mma(OP, "tf32", d, 0, 0, F16_TO_F32 | 8 << 24, False), "invalid type"),
    ],
)
def test_a_broken_rule_is_named(mistake, message):
    core = new_cores()[0]
    core.alloc(OP, SLOT, 64)
    with pytest.raises(ExecutionError, match=message):
        mistake(core, *core.memory.allocations)


def test_an_operand_is_held_until_the_commit_is_waited_for():
    core, ones = new_cores()[0], np.ones((128, 16))
    core.alloc(OP, SLOT, N)
    operands, done = (put(core, A_AT, ones), put(core, B_AT, ones[:N])), Mbarrier(1, 1)
    core.warp.proxy_fence()
    core.mma(OP, "f16", *core.memory.allocations, *operands, F16_TO_F32 | 8 << 24, False)
    core.commit(OP, [done])
    with pytest.raises(ExecutionError, match="has not finished"):
        put(core, A_AT, ones)
    list(core.warp.wait(OP, done, 0))
    put(core, A_AT, ones)


def test_scales_must_be_in_every_quarter_of_the_lanes():
    cores = new_cores()
    cores[0].alloc(OP, SLOT, 64)
    (d,), operand = cores[0].memory.allocations, put(cores[0], A_AT, np.zeros((128, 16)))
    cores[0].warp.proxy_fence()
    cores[0].store(OP, d + N, "32x32b", WORDS)
    cores[0].wait_for_stores()
    with pytest.raises(ExecutionError, match="all four quarters"):
        cores[0].mma(OP, "mxf8f6f4", d, operand, operand, N // 8 << 17 | 1 << 23 | 1 << 27, False, scales=(d + N,) * 2)
