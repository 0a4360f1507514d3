"""A tile is loaded in one random layout and stored from another, in the simulator, which also looks for races."""

import math
import random

import numpy as np
import pytest

from tilewright.backends.nvidia import ops  # noqa: F401 (importing it defines the matrix copies)
from tilewright.backends.nvidia.codegen.lowering import NvidiaLowering
from tilewright.backends.nvidia.matrix.atoms import NvidiaHardware
from tilewright.backends.nvidia.simulation.simulator import MatrixSimulator
from tilewright.backends.nvidia.targets import TARGETS
from tilewright.compiler import gpu
from tilewright.compiler.evaluate.banks import counting_bank_conflicts
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.evaluate.simulator import Machine, Simulator
from tilewright.compiler.ir import Builder, Function, Parameter, Value
from tilewright.compiler.ir import types as t
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Layout, Team
from tilewright.compiler.lowering import Lowering
from tilewright.compiler.passes.assign_layouts import assign_layouts


def copy_through(source, target, dtype, team, matrix_copies=False):
    """Checks the copy, and returns the names of its lane operations."""
    b, shape, size = Builder(), source.shape, math.prod(source.shape)
    parameters = [Parameter(name, t.PointerType(dtype), 16) for name in "xy"]
    b.block.args = [Value(parameter.type) for parameter in parameters]
    x, y = (b.offset(pointer, b.reshape(b.op("arange", size=size), shape)) for pointer in b.block.args)
    true = b.constant(True, t.int1.with_shape(shape))
    b.emit(
        "store", y, true, b.op("load", x, true, b.constant(0, dtype.with_shape(shape)), layout=source), layout=target
    )

    hardware = NvidiaHardware(team, TARGETS["sm_90a"]) if matrix_copies else Hardware(team)
    lowering, simulator = (NvidiaLowering, MatrixSimulator) if matrix_copies else (Lowering, Simulator)
    planned = assign_layouts(Function("copy", parameters, b.block), hardware)
    code = gpu.finish(lowering(planned, hardware).run(), team, TARGETS["sm_90a"], lambda *_: True)
    arrays = np.random.default_rng(0).integers(0, 256, (2, size * dtype.itemsize), np.uint8)
    expected, buffers = arrays[0].copy(), [Buffer(name, a.ctypes.data, a.nbytes) for name, a in zip("xy", arrays)]
    Machine(code, (1, 1, 1), [buffer.address for buffer in buffers], Memory(buffers)).run(simulator)
    assert np.array_equal(arrays[1], expected), (source, target, dtype)
    return {op.name for op in code.function.body.walk()}


def random_layout(rng, shape, team, like=None):
    """With `like`, one that differs from it in a few places, as the layouts of real kernels do."""
    lanes, threads = team.subgroup_size.bit_length() - 1, team.size.bit_length() - 1
    if like:
        bits = [*like.threads, *like.registers, 0]
        for _ in range(rng.randint(1, 3)):
            first, second = rng.randrange(threads), rng.randrange(len(bits))
            bits[first], bits[second] = bits[second], bits[first]
    else:
        bits = [1 << n for n in range(math.prod(shape).bit_length() - 1)] + [0] * rng.choice((0, 0, 2))
        bits += [0] * (threads - len(bits))
        rng.shuffle(bits)
    return Layout(shape, tuple(bits[:lanes]), tuple(bits[lanes:threads]))


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 400, 40))])
@pytest.mark.parametrize("lanes", [16, 32, 64])
def test_random_conversions(lanes, first):
    used = set()
    for seed in range(first, first + 40):
        rng = random.Random(seed * lanes)
        team, shape = Team(lanes, rng.choice((1, 2, 4))), rng.choice(((8,), (256,), (16, 16), (32, 64), (4, 8, 16)))
        source = random_layout(rng, shape, team)
        target = random_layout(rng, shape, team, rng.choice((source, None)))
        used |= copy_through(source, target, rng.choice((t.int8, t.int16, t.int32, t.int64)), team)
    assert {"shuffle", "shared.load"} <= used


@pytest.mark.parametrize("dtype", [t.int16, t.int32], ids=str)
def test_fragments_move_by_matrix_copies(dtype):
    team, shape, packed, used = Team(32, 4), (64, 32), 4 // dtype.itemsize, set()
    fragment = Layout(shape, (packed, 2 * packed, 32, 64, 128), (512, 1024))
    for axis in 0, 1:
        rows = team.coalesced(shape, axis, 16 // dtype.itemsize)
        used |= copy_through(rows, fragment, dtype, team, True) | copy_through(fragment, rows, dtype, team, True)
    assert {"nv.ldmatrix", "nv.stmatrix"} <= used


@pytest.mark.parametrize("dtype", [t.int16, t.int32, t.int64], ids=str)
@pytest.mark.parametrize("shape", [(64, 64), (32, 256)], ids=str)
def test_a_transposition_has_no_bank_conflicts(shape, dtype):
    team = Team(32, 4)
    with counting_bank_conflicts() as lost:
        copy_through(*(team.coalesced(shape, axis, 16 // dtype.itemsize) for axis in (0, 1)), dtype, team)
    assert lost and not sum(lost.values())
