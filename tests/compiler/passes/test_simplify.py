"""simplify and carry_offsets keep the interpreter's results, and do their jobs."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.compiler.analysis.random_indices import ANY, SHAPE, Indices, values_of
from tilewright.compiler.ir import to_text, verify
from tilewright.compiler.passes.carried_offsets import carry_offsets
from tilewright.compiler.passes.simplify import simplify


def keep(b, *tiles):
    """Uses the tiles in a branch that never runs, so that they are computed and stay alive."""
    b.branch(b.eq(b.numbers[0], 0), lambda: b.emit("print", *tiles, prefix="", hex=False).results)


def kept(function, arguments):
    values = values_of(function, arguments)
    (use,) = (op for op in function.body.walk() if op.name == "print")
    return [values[value] for value in use.operands]


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(200, 4000, 200))])
def test_results_are_kept(first):
    for seed in range(first, first + 200):
        b = Indices(seed, (*ANY, "loop", "loop", "branch"))
        pointers = b.offset(b.broadcast(b.pointer, SHAPE), b.tile(seed % 3))

        def advance(index, tile, b=b):
            moved = b.offset(tile, b.random.choice([b.scalar(), index, b.tile(0)]))
            return b.branch(b.lt(index, b.scalar()), lambda: [b.offset(moved, b.scalar())], lambda: [moved])

        keep(b, b.tile(1 + seed % 4), b.mask(seed % 3), *b.loop(b.rem(b.scalar(), 4), [pointers], advance))
        simple = simplify(b.function)
        carried = carry_offsets(simple)
        stages = [simple, carried, simplify(carried)]
        for arguments in b.arguments(), b.arguments():
            expected = kept(b.function, arguments)
            for stage in stages:
                verify(stage)
                same = all(map(np.array_equal, kept(stage, arguments), expected))
                assert same, f"seed {seed}\n{to_text(b.function)}\n{to_text(stage)}"


def test_a_tile_that_moves_as_one_is_carried_as_a_scalar_and_its_step_is_hoisted():
    b = Indices(0)
    start, (iterations, pitch, *_) = b.offset(b.broadcast(b.pointer, SHAPE), b.indices(SHAPE, 1)), b.numbers
    keep(b, *b.loop(iterations, [start], lambda _, tile: [b.offset(tile, b.add(b.mul(pitch, 3), b.mul(3, pitch)))]))
    function = simplify(carry_offsets(simplify(b.function)))
    (loop,) = (op for op in function.body.walk() if op.name == "for")
    assert [result.shape for result in loop.results] == [()]
    assert [op.name for op in loop.regions[0].ops] == ["add"]
    assert sum(op.name == "mul" for op in function.body.walk()) == 1


@tw.jit
def walk(x, out, step, STEPS: tl.constexpr):
    pointers = x + tl.arange(0, 16)
    for n in tl.static_range(STEPS):
        pointers += step if n % 3 else -1
    tl.store(out + tl.arange(0, 16), tl.load(pointers))


def test_pointers_that_an_unrolled_loop_moves_are_moved_once(tw_target):
    x, out = torch.arange(2000.0, device=tw_target.device), torch.empty(16, device=tw_target.device)
    compiled = walk.compile(x, out, 5, 300, target="sm_80")
    assert compiled.asm["layouts"].count("= offset") < 8
    walk[(1,)](x, out, 5, 300)
    assert torch.equal(out.cpu(), 200 * 5 - 100 + torch.arange(16.0))
