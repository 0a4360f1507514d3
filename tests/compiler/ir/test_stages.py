"""Operations fit their schemas and their stages, and the source misspells none of their names."""

import ast
import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest

import tilewright
from tilewright.compiler.ir import Builder, InvalidIR, Stage, compiler_pass, verify
from tilewright.compiler.ir.core import DEFINITIONS
from tilewright.compiler.ir.rules import Rules
from tilewright.compiler.ir.stages import LEGAL_IN
from tilewright.compiler.parser import parse

PACKAGE = Path(tilewright.__file__).parent
# Other things with names.
NO_OPERATIONS = re.compile(r"(type|scalar|target|backend|family|atom|parameter|mask|error)\.name$")
COPY = """
    kernel copy(%x: pointer<fp32>, %live: int1, %zero: fp32):
      %value = load %x, %live, %zero
      %old = atomic %x, %live, %value, kind='add', order='relaxed', scope='device'
      %line = arange size=4
      %square = reshape %line, shape=(2, 2)
"""


@pytest.mark.parametrize(
    "number, attrs, message",
    [
        (0, {"volatil": True}, "no attribute `volatil`.*did you mean `volatile`"),
        (0, {"width": True}, "`width` must be int, not True"),
        (0, {"layout": (1, 2)}, "`layout` must be Layout"),
        (1, {"kind": "sum", "order": "relaxed", "scope": "device"}, r"`kind` must be \('add', .*not 'sum'"),
        (1, {"kind": "add", "order": "relaxed"}, "needs the attribute `scope`"),
        (3, {"shape": [2, 2]}, "`shape` must be tuple"),
        (3, {"shape": (2, 2.0)}, "`shape` must be tuple"),
    ],
)
def test_an_attribute_must_fit_the_schema(number, attrs, message):
    verify(function := parse(COPY))
    function.body.ops[number].attrs = attrs
    with pytest.raises(InvalidIR, match=message):
        verify(function)


def test_operands_and_regions_have_names():
    load, atomic, *_ = (function := parse(COPY)).body.ops
    assert [load.pointer, load.mask, load.other, atomic.value] == [*function.body.args, load.result]
    with pytest.raises(InvalidIR, match="`load` has no operand `value`"):
        _ = load.value
    with pytest.raises(InvalidIR, match="`load` has no region `body`"):
        _ = load.body


def test_an_unknown_operation_can_be_neither_built_nor_given_a_rule():
    with pytest.raises(InvalidIR, match="did you mean `barrier`"):
        Builder().emit("barier")
    with pytest.raises(InvalidIR, match="did you mean `barrier`"):
        Rules().on("barier")(print)


ROWS, OTHER = "in <lanes 1 | subgroups >", "in <lanes 2 | subgroups >"
DOT = "%a: fp32[2, 2] = constant value=0.0\n%d = dot %a, %a, %a, precision='ieee'"
LOOP = f"%y: int32[4] {OTHER} = for %n, %x\n  region(%i: int32, %z: int32[4] {OTHER}):\n    yield %z"
# A body, a stage in which it is right (if there is one), one in which it is wrong, and why.
STAGED = [
    ("%x = arange size=3", "block", "prepared", "not a power of two"),
    ("%x = row.indices %n, size=4", "prepared", "block", "not legal"),
    (DOT, "prepared", "scheduled", "has not been given its `mma`"),
    ("%x = arange size=4", "scheduled", "layouts", "needs a layout"),
    (f"%x: int32[4] {ROWS} = arange size=4", "layouts", "scheduled", "has a layout"),
    (f"%x: int32[4] {ROWS} = arange size=4\n%y: int32[4] {OTHER} = convert %x", "layouts", "lanes", "not legal"),
    (f"%x: int32[4] {ROWS} = arange size=4\n%y: int32[4] {OTHER} = add %x, %x", None, "layouts", "mixes layouts"),
    (f"%x: int32[4] {ROWS} = arange size=4\n{LOOP}", None, "layouts", "mixes layouts"),
    ("%x = take %n, indices=(0, 0)", "lanes", "scheduled", "not legal"),
    ("%x = broadcast %n, shape=(2, 2)", "block", "lanes", "more than one axis"),
]


@pytest.mark.parametrize("body, right, wrong, message", STAGED)
def test_each_stage_has_its_rules(body, right, wrong, message):
    function = parse("kernel staged(%n: int32):\n  " + body.replace("\n", "\n  "))
    if right:
        verify(replace(function, stage=Stage(right)))
    with pytest.raises(InvalidIR, match=f"{message}.*`{wrong}`"):
        verify(replace(function, stage=Stage(wrong)))


@compiler_pass
def misspell(function):
    function.body.ops[0].attrs["volatil"] = True


@compiler_pass
def misspell_and_mend(function):
    misspell(function)
    function.body.ops[0].attrs.clear()
    return function


def test_the_pass_that_breaks_a_rule_is_named_only_when_that_is_asked_for(monkeypatch):
    misspell_and_mend(parse(COPY))
    with pytest.raises(InvalidIR, match="after misspell: load"):
        misspell(parse(COPY))
    monkeypatch.delenv("TILEWRIGHT_VERIFY")
    misspell(parse(COPY))


@pytest.fixture(scope="module")
def trees():
    """Of the source that handles IR. Every operation that it defines is defined afterwards."""
    found = {}
    for folder in ("compiler", "backends"):
        for path in sorted((PACKAGE / folder).resolve().rglob("*.py")):
            name = path.relative_to((PACKAGE / folder).resolve().parent).with_suffix("")
            found[str(name)] = ast.parse(source := path.read_text("utf-8"))
            if "define(" in source:
                importlib.import_module(".".join(["tilewright", *name.parts]))
    return found


def test_every_operation_has_a_schema_and_its_stages(trees):
    ours = DEFINITIONS.keys() & strings(node for tree in trees.values() for node in ast.walk(tree))
    assert "nv.wgmma" in ours and [name for name in ours if not DEFINITIONS[name].schema or name not in LEGAL_IN] == []


def is_attribute(node, *names):
    return isinstance(node, ast.Attribute) and node.attr in names


def spelt(node):
    """The expressions in a node that name an operation, and those that name an attribute."""
    if isinstance(node, ast.Compare) and is_attribute(node.left, "name"):
        return [] if NO_OPERATIONS.search(ast.unparse(node.left)) else node.comparators, []
    if isinstance(node, ast.Compare) and is_attribute(node.comparators[0], "attrs"):
        return [], [node.left]
    if isinstance(node, ast.Subscript) and is_attribute(node.value, "attrs"):
        return [], [node.slice]
    if isinstance(node, ast.Call) and is_attribute(node.func, "made_by"):
        return node.args, []
    if isinstance(node, ast.Call) and is_attribute(node.func, "get", "pop") and is_attribute(node.func.value, "attrs"):
        return [], node.args[:1]
    return [], []


def strings(nodes):
    items = (item for node in nodes for item in getattr(node, "elts", [node]))
    return {item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)}


def test_the_source_asks_only_for_names_that_exist(trees):
    """A misspelt name in a comparison or an `attrs.get` would otherwise just never match."""
    schemas = [definition.schema for definition in DEFINITIONS.values() if definition.schema]
    operations, attributes = set(DEFINITIONS), {name for schema in schemas for name in schema.attributes}
    unknown = [
        (module, node.lineno, name)
        for module, tree in trees.items()
        for node in ast.walk(tree)
        for nodes, known in zip(spelt(node), (operations, attributes))
        for name in strings(nodes) - known
    ]
    assert unknown == []
