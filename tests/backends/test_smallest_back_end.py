"""The passes that docs/adding-a-back-end.md lists make a whole back end, here for a GPU unlike any real one."""

import numpy as np
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.interface import Stages
from tilewright.compiler import gpu
from tilewright.compiler.evaluate.banks import counting_bank_conflicts
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.evaluate.simulator import Simulator
from tilewright.compiler.ir import Target
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.lowering import Lowering
from tilewright.compiler.passes.assign_layouts import assign_layouts

TARGET, BANKS = Target("small", "nobody", 8, shared_memory_limit=16384), 8


class SmallHardware(Hardware):
    bank_row, cache_line, sector, tile_alignment = 4 * BANKS, 64, 64, 16


class SmallSimulator(Simulator):
    def bank_phases(self, size, reads):
        return np.arange(self.lanes).reshape(-1, 4 * BANKS // max(size, 4)), BANKS


@tw.jit
def transpose(x, out, SQUARE: tl.constexpr):
    offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.trans(tl.dot(tile, tile) if SQUARE else tile))


def simulated(x, square):
    source = transpose.compile(torch.float32, torch.float32, square, target="interpreter").function
    hardware = SmallHardware(Team(TARGET.subgroup_size, 2))
    function = assign_layouts(gpu.choose_atoms(gpu.prepare(source, hardware.team), hardware), hardware)
    code = gpu.finish(Lowering(function, hardware).run(), hardware.team, TARGET, lambda *_: False)
    out = torch.empty_like(x)
    buffers = [Buffer(name, tensor.data_ptr(), tensor.nbytes) for name, tensor in (("x", x), ("out", out))]
    simulate = Stages.of_gpu(source, function, code, simulator=SmallSimulator).simulation()
    simulate((1, 1, 1), [buffer.address for buffer in buffers], Memory(buffers))
    return out


def test_a_dot_needs_no_matrix_instruction():
    x = (torch.arange(1024.0) * 7 % 11).view(32, 32)
    assert torch.equal(simulated(x, square=True), (x @ x).T)


def test_a_conversion_is_swizzled_for_the_hardwares_own_banks():
    x = torch.arange(1024.0).view(32, 32)
    with counting_bank_conflicts() as lost:
        assert torch.equal(simulated(x, square=False), x.T)
    assert lost and lost.total() == 0
