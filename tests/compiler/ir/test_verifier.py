"""Ill-typed operations cannot be built, and the verifier finds what a pass breaks afterwards."""

from types import SimpleNamespace

import pytest

from tilewright.compiler.ir import Builder, Function, InvalidIR, Parameter, Value, verify
from tilewright.compiler.ir import types as t


@pytest.fixture
def ir():
    b, parameters = Builder(), [Parameter("out", t.PointerType(t.int32)), Parameter("n", t.int32)]
    out, n = b.block.args = [Value(parameter.type) for parameter in parameters]
    tile, true = b.op("arange", size=8), b.constant(True, t.int1)
    (total,) = b.loop(n, [n], lambda index, carried: [b.add(carried, index)])
    (chosen,) = b.branch(b.lt(total, n), lambda: [b.mul(total, n)], lambda: [b.sub(total, n)])
    store, function = b.emit("store", out, true, chosen), Function("kernel", parameters, b.block)
    verify(function)
    loop, branch = total.op, chosen.op
    return SimpleNamespace(**locals(), body=loop.regions[0])


def put(items, index, item):
    items[index] = item


BREAKAGES = {
    "a use before its definition": (lambda ir: ir.b.block.ops.reverse(), "not defined"),
    "a value from nowhere": (lambda ir: put(ir.store.operands, 2, Value(t.int32)), "not defined"),
    "a value that escapes its loop": (lambda ir: put(ir.store.operands, 2, ir.body.yields[0]), "not defined"),
    "a loop's index used after it": (lambda ir: put(ir.store.operands, 2, ir.body.args[0]), "not defined"),
    "a loop that uses its own result": (lambda ir: put(ir.body.ops[0].operands, 0, ir.total), "not defined"),
    "a yield from the other branch": (
        lambda ir: put(ir.branch.regions[1].yields, 0, ir.branch.regions[0].yields[0]),
        "yields a value",
    ),
    "an operation listed twice": (lambda ir: ir.b.append(ir.tile.op), "twice"),
    "a stale result": (lambda ir: ir.tile.op.attrs.update(size=16), "stale"),
    "a loop that yields another type": (lambda ir: put(ir.body.yields, 0, ir.tile), "carried types"),
    "branches that disagree": (lambda ir: ir.branch.regions[0].yields.clear(), "mismatched"),
    "a store of the wrong type": (lambda ir: put(ir.store.operands, 2, ir.true), "pointee"),
    "a missing parameter": (lambda ir: ir.parameters.pop(), "parameters"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_broken_ir_is_rejected(ir, name):
    breakage, message = BREAKAGES[name]
    breakage(ir)
    with pytest.raises(InvalidIR, match=message):
        verify(ir.function)


@pytest.mark.parametrize(
    "name, operands, attrs",
    [
        ("add", "n tile", {}),
        ("add", "n true", {}),
        ("select", "n n n", {}),
        ("offset", "n n", {}),
        ("load", "n true n", {}),
        ("load", "out n n", {}),
        ("broadcast", "tile", {"shape": (16,)}),
        ("reshape", "tile", {"shape": (3, 3)}),
        ("permute", "tile", {"order": (1,)}),
    ],
)
def test_an_ill_typed_operation_cannot_be_built(ir, name, operands, attrs):
    with pytest.raises(InvalidIR, match=name):
        ir.b.emit(name, *(getattr(ir, operand) for operand in operands.split()), **attrs)
