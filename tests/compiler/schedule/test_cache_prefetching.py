"""A recurrence's loads are prefetched into the cache, which must change no result and stay inside the tensors."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.nvidia.simulation.hopper_simulator import HopperSimulator

on_hopper = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)


@tw.jit
def smooth(rows, gates, length, width, BLOCK: tl.constexpr):
    """Each step overwrites the row that the next one reads, so nothing of `rows` may be loaded early."""
    columns = tl.arange(0, BLOCK)
    row, state = rows + columns, tl.zeros((BLOCK,), tl.int32)
    for step in range(length):
        state = state * tl.load(gates + step) + tl.load(row, mask=columns < width)
        row += width
        tl.store(row, state, mask=columns < width)


def _inputs(length, width, device):
    generator = torch.Generator().manual_seed(length)
    return (torch.randint(-3, 4, shape, generator=generator).int().to(device) for shape in [(length + 1, width), (40,)])


@on_hopper
@pytest.mark.parametrize("length", [0, 2, 7, 9, 21])
def test_a_recurrence_is_right_at_any_length(tw_target, length):
    rows, gates = _inputs(length, 48, tw_target.device)
    expected, state = rows.clone(), 0
    for step in range(length):
        expected[step + 1] = state = state * gates[step] + expected[step]
    compiled = smooth[(1,)](rows, gates, length, 48, 64)
    assert torch.equal(rows, expected) and "prefetch.global.L2" in compiled.asm["ptx"]


def test_only_what_will_be_loaded_is_prefetched(monkeypatch):
    asked = set()

    def prefetch(simulator, op, pointers, masks):
        pointers, masks = torch.broadcast_tensors(torch.tensor(pointers.astype("int64")), torch.tensor(masks))
        asked.update(pointers[masks].tolist())

    monkeypatch.setattr(HopperSimulator, "do_global_prefetch", prefetch)
    rows, gates = _inputs(11, 48, "cpu")
    with tw.target("sm_90a"):
        smooth[(1,)](rows, gates, 11, 48, 64)
    of_rows = {rows.data_ptr() + 4 * n for n in range(11 * 48)}
    assert of_rows <= asked <= of_rows | {gates.data_ptr() + 4 * n for n in range(11)}


@tw.jit
def total(x, out, length, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for step in range(length):
        sums += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), sums)


def test_large_tiles_are_left_alone():
    compiled = total.compile(torch.empty(16), torch.empty(16), 100, 8192, target="sm_90a")
    assert "prefetch.global" not in compiled.asm["ptx"]


def test_a_grid_that_keeps_memory_busy_prefetches_nothing(monkeypatch):
    asked = []
    monkeypatch.setattr(HopperSimulator, "do_global_prefetch", lambda *operands: asked.append(operands))
    monkeypatch.setattr("tilewright.compiler.cost.chip.Chip.bytes_in_flight", 4 * 1024)
    for grid, prefetches in [((2,), True), ((1, 1, 3), False)]:
        asked.clear()
        with tw.target("sm_90a"):
            total[grid](torch.zeros(2 * 256), torch.empty(256), 2, 256, disable="load-batching")
        assert bool(asked) == prefetches
