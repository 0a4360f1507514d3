"""A long kernel gives IR that is as long, and no deeper, so that no later stage recurses or rescans."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry
from tilewright.compiler import ir
from tilewright.compiler.frontend import trace

SHAPES = {
    "statements": lambda count: [f"x = (x * 3 + {n}) % 1009" for n in range(count)],
    "one_sum": lambda count: ["x = " + " + ".join(f"(x ^ {n})" for n in range(count))],
    "branches": lambda count: [f"v{n} = x\nif x % 3 == {n % 3}:\n    x += {n}" for n in range(count)],
    "returns": lambda count: [f"if x == {5 * n}:\n    return {-n}\nx += 1" for n in range(count)],
    "elifs": lambda count: [f"{'el' * (n > 0)}if x <= {3 * n}:\n    x = {-n}" for n in range(count)],
    "breaks": lambda count: (
        ["for i in range(3):\n    x += 1"]
        + [f"    if x == {2 * n}:\n        {'break' if n % 2 else 'continue'}" for n in range(count)]
    ),
}


def function_of(load, shape, count):
    lines = "\n".join([*SHAPES[shape](count), "return x"]).splitlines()
    return load("def function(x):\n" + "".join(f"    {line}\n" for line in lines)).function


def depth(block):
    return 1 + max((depth(region) for op in block.ops for region in op.regions), default=0)


@tw.jit
def apply(out, function: tl.constexpr):
    tl.store(out + tl.program_id(0), function(tl.program_id(0) * 37))


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_source_is_ten_times_the_work(load, shape):
    target, sizes = registry.by_name("interpreter")[1], []
    for count in (40, 400):
        arguments = {"x": ir.Parameter("x", tl.int32)}
        function, _ = trace(tw.jit(python := function_of(load, shape, count)), arguments, target, ir.Options())
        sizes.append(sum(len(op.operands) + len(op.results) for op in function.body.walk()))
        assert depth(function.body) < 24
    assert sizes[1] < 12 * sizes[0]
    with tw.target("interpreter"):
        apply[(12,)](out := torch.zeros(12, dtype=torch.int32), tw.jit(python))
    assert out.tolist() == [python(37 * n) for n in range(12)]
