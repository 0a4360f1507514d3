"""The parser reads all that the printer writes, and names the line of whatever it cannot read."""

import math

import pytest

from tilewright.compiler.ir import Builder, Function, InvalidIR, Parameter, Stage, Value, to_text
from tilewright.compiler.ir import types as t
from tilewright.compiler.ir.lanes import Buffer
from tilewright.compiler.layout.registers import Layout
from tilewright.compiler.layout.shared import SharedLayout
from tilewright.compiler.parser import parse


def read_back(b, parameters=(), **settings):
    return parse(to_text(Function("kernel", list(parameters), b.block, **settings)))


@pytest.mark.parametrize("number", [0.0, -0.0, 5e-324, 1e300, 0.1, math.inf, -math.inf, math.nan])
def test_a_float_keeps_its_value(number):
    b = Builder()
    b.constant(number, t.float64.with_shape((2, 3)))
    (op,) = read_back(b).body.ops
    assert (repr(op.result.constant), op.result.type) == (repr(number), t.float64.with_shape((2, 3)))


@pytest.mark.parametrize("text", ["", 'it\'s "so"', "a\nb\0\\", "; %x, #0{}", "größe\u2028", "long " * 50, "#" * 200])
def test_text_stays_text(text):
    b = Builder()
    b.emit("print", prefix=text, hex=False)
    assert read_back(b).body.ops[0].attrs == {"prefix": text, "hex": False}


def test_a_long_attribute_loses_nothing():
    b = Builder()
    b.emit("literal", values=tuple(range(500)), dtype=t.int32)
    assert read_back(b).body.ops[0].attrs["values"] == tuple(range(500))


def test_buffers_keep_their_identity():
    b, first, second = Builder(), Buffer(64), Buffer(64)
    b.emit("barrier", reads=(first, second), writes=(first,))
    attrs = read_back(b).body.ops[0].attrs
    assert attrs["reads"][0] is attrs["writes"][0] is not attrs["reads"][1]
    assert vars(attrs["reads"][1]) == vars(second)


@pytest.mark.parametrize(
    "layout", [Layout((4, 8), (1, 0, 16), (4,)), Layout((4, 8), (), ()), SharedLayout((4, 8), (1, 2, 4, 9, 18))]
)
def test_a_layout_is_read_back(layout):
    b = Builder()
    b.constant(1, t.int32.with_shape((4, 8))).layout = layout
    assert read_back(b).body.ops[0].result.layout == layout


def test_the_header_has_the_promises_and_the_stage():
    parameters = [
        Parameter("x.base[0]", t.PointerType(t.float16), 16, alias_group=0),
        Parameter("n", t.int32, 1, True, 7),
    ]
    b, settings = Builder(), {"disabled": frozenset({"tma", "peepholes"}), "most_programs": 99, "stage": Stage.LANES}
    b.block.args = [Value(parameter.type) for parameter in parameters]
    function = read_back(b, parameters, **settings)
    assert function.parameters == parameters
    assert {name: getattr(function, name) for name in settings} == settings


@pytest.mark.parametrize(
    "line, message",
    [
        ("%y = addd %n, %n", "no operation `addd`; did you mean `add`"),
        ("%y = add %n, %m", "%m is not defined"),
        ("%y = add %n", r"takes the operands \(left, right\)"),
        ("%y = add %n, %n, exakt=True", "no attribute `exakt`.*did you mean `exact`"),
        ("%y: int64 = add %n, %n", r"gives \(int32\)"),
        ("%y, %z = add %n, %n", r"gives \(int32\)"),
        ("%y = constant value=1", "need their types"),
        ("%y: int33 = constant value=1", "unknown dtype"),
        ("%y = arange", "needs the attribute `size`"),
        ("%y = arange size=(4", "expected a comma"),
        ("%y = shared.base buffer=#0", "#0 is not defined"),
        ("#0 = compiler.parser.parse(text='')", "not a kind of attribute"),
        ("#0 = compiler.ir.lanes.Buffer(bytes=4)", "bytes"),
        ("for %n", r"takes the regions \(body\)"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, message):
    with pytest.raises(InvalidIR, match=f"line 3: .*{message}"):
        parse(f"kernel wrong(%n: int32):\n  ; a comment\n  {line}")


@pytest.mark.parametrize(
    "text", ["", "kernel f(", "kernel f(%n):", "kernel f() {stage='last'}:", "kernel f():\nbarrier"]
)
def test_text_that_is_no_kernel_is_refused(text):
    with pytest.raises(InvalidIR, match=r"line \d"):
        parse(text)
