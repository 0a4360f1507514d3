"""An early return hides nothing from the analyses: tiles that are made after it pass through no branch."""

import textwrap

import pytest
import torch

from tilewright.backends import registry
from tilewright.compiler import ir
from tilewright.compiler.frontend import trace

RETURNS = {
    "plain": "if n == {0}:\n    return",
    "under a constexpr": "if CHECK:\n    if n == {0}:\n        return",
    "in a constexpr's else": "if not CHECK:\n    pass\nelif n == {0}:\n    return",
    "under a branch": "if n > 0:\n    if n == {0}:\n        return",
    "in an else": "if n != {0}:\n    pass\nelse:\n    return",
    "in an elif": "if n == -1:\n    return\nelif n == {0}:\n    return",
    "in a loop": "for i in range(2):\n    if n + 100 * i == {0}:\n        return",
    "in an unrolled loop": "for i in tl.static_range(2):\n    if n + 100 * i == {0}:\n        return",
}


@pytest.mark.parametrize("form", RETURNS)
def test_tiles_made_between_returns_stay_plain(load, form):
    steps = [f"{RETURNS[form].format(n)}\nrow{n} = out + {4 * n} + tl.arange(0, 4)" for n in range(1, 5)]
    body = "\n".join([*steps, *(f"tl.store(row{n}, {n})" for n in range(1, 5))])
    kernel = load("@tw.jit\ndef kernel(out, n, CHECK: tl.constexpr):\n" + textwrap.indent(body, "    ")).kernel
    pointer, number = ir.Parameter("out", ir.types.PointerType(ir.types.int32)), ir.Parameter("n", ir.types.int32)
    function, _ = trace(kernel, {"out": pointer, "n": number, "CHECK": True}, registry.by_name("cpu")[1], ir.Options())
    assert [op.operands[0].op.name for op in function.body.walk() if op.name == "store"] == ["offset"] * 4
    for n in range(6):
        out = torch.zeros(5, 4, dtype=torch.int32)
        kernel[(1,)](out, n, True)
        assert out[:, 0].tolist() == ([0] * 5 if 1 <= n <= 4 else [0, 1, 2, 3, 4])
