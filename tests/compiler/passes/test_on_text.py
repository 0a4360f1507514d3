"""Each pass on a few lines of IR: the example in its docstring, and the cases that it must leave alone."""

import textwrap
from functools import partial

import pytest

from tilewright.backends.nvidia.matrix.atoms import NvidiaHardware
from tilewright.backends.nvidia.targets import TARGETS
from tilewright.compiler.ir import CompilationError, OutOfResources, to_text, verify
from tilewright.compiler.ir.types import bfloat16
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.parser import parse
from tilewright.compiler.passes import (
    allocate_shared,
    carried_offsets,
    contraction,
    dead_code,
    dot_operands,
    narrow_floats,
    padding,
    ragged_rows,
    tile_dots,
    unwrap,
)
from tilewright.compiler.passes.dead_code import remove_dead_code
from tilewright.compiler.passes.simplify import simplify

TEAM = Team(32, 4)
PLAIN, AMPERE, ADA = Hardware(TEAM), *(NvidiaHardware(TEAM, TARGETS[name], None) for name in ("sm_80", "sm_89"))
PASSES = {
    padding: padding.pad_to_powers_of_two,
    narrow_floats: lambda function: narrow_floats.widen_narrow_floats(function, lambda _, to, __: to is bfloat16),
    dead_code: remove_dead_code,
    carried_offsets: lambda function: remove_dead_code(carried_offsets.carry_offsets(function)),
    dot_operands: partial(dot_operands.widen_dot_operands, hardware=AMPERE),
    contraction: contraction.contract,
    ragged_rows: lambda function: simplify(ragged_rows.widen_ragged_rows(function, Team(32, 1))),
}


def examples(module):
    """The indented blocks of its docstring."""
    return [textwrap.dedent(text) for text in module.__doc__.split("\n\n") if text.startswith("    ")]


def edited(text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


def after(run, text):
    verify(function := parse(text))
    verify(result := run(function))
    return to_text(result)


def same(text):
    return to_text(parse(text))


def only(function, name):
    (op,) = (op for op in function.body.walk() if op.name == name)
    return op


@pytest.mark.parametrize("module", PASSES, ids=lambda module: module.__name__.rpartition(".")[2])
def test_a_pass_does_what_its_docstring_shows(module):
    before, expected = examples(module)
    assert after(PASSES[module], before) == same(expected) != same(before)


SUM_IS_STORED = "  store %out, %live, %power", "  store %out, %live, %power\n  store %out, %live, %unread"
PRODUCT_IS_STORED = "%live, %sum", "%live, %sum\n  global.store %out, %live, %product"
# A pass, and edits of its example after which it must change nothing.
LEFT_ALONE = {
    "a power of two": (padding, ("size=5", "size=8")),
    "fp32 arithmetic": (narrow_floats, ("bf16", "fp32")),
    "a choice between narrow floats": (
        narrow_floats,
        ("sqrt %x", "select %live, %x, %other"),
        ("):", ", %other: bf16):"),
    ),
    "a carried value that is stored": (dead_code, SUM_IS_STORED),
    "a carried value that another is made from": (dead_code, ("add %p, %p", "add %p, %sum")),
    "steps that differ": (carried_offsets, ("broadcast %step, shape=(64,)", "arange size=64")),
    "fp16 operands": (dot_operands, ("fp8e5", "fp16")),
    "an exact product": (contraction, ("mul %a, %b", "mul %a, %b, exact=True")),
    "an exact sum": (contraction, ("%product, %c", "%product, %c, exact=True")),
    "a product that is also stored": (contraction, PRODUCT_IS_STORED),
    "integers": (contraction, ("fp32", "int32")),
    "a row of whole vectors": (ragged_rows, ("divisor=4", "divisor=16"), ("250", "240")),
    "a row with one element for each thread": (ragged_rows, ("256", "32"), ("250", "30")),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_pass_leaves_alone(case):
    module, *changes = LEFT_ALONE[case]
    text = edited(examples(module)[0], *changes)
    assert after(PASSES[module], text) == same(text)


def test_padding_is_masked_out_of_an_access():
    before = """
        kernel fill(%base: pointer<int32>):
          %index = arange size=3
          %start = broadcast %base, shape=(3,)
          %pointers = offset %start, %index
          %all: int1[3] = constant value=True
          store %pointers, %all, %index
    """
    store = only(padding.pad_to_powers_of_two(parse(before)), "store")
    test = store.mask.made_by("lt")
    assert (store.pointer.shape, test.left.op.name, test.right.constant) == ((4,), "arange", 3)


def test_padding_refuses_assembly_with_side_effects():
    text = """
        kernel poke():
          %index = arange size=3
          %out: int32[3] = inline_asm %index, text='', constraints='=r,r', pack=1, volatile=True
    """
    with pytest.raises(CompilationError, match="powers of two"):
        padding.pad_to_powers_of_two(parse(text))


@pytest.mark.parametrize("flag, stays", [("", False), (", volatile=True", True)])
def test_an_unused_load_goes_unless_it_is_volatile(flag, stays):
    text = f"kernel peek(%x: pointer<fp32>, %live: int1, %other: fp32):\n  %value = load %x, %live, %other{flag}"
    assert ("load" in after(remove_dead_code, text)) == stays


def test_a_subtraction_fuses_with_an_exact_negation():
    fused = only(contraction.contract(parse(edited(examples(contraction)[0], ("add", "sub")))), "fma")
    negation = fused.c.made_by("sub")
    assert (repr(negation.left.constant), negation.attrs) == ("-0.0", {"exact": True})


def test_fp8_stays_where_an_instruction_takes_it():
    before, _ = examples(dot_operands)
    assert after(partial(dot_operands.widen_dot_operands, hardware=ADA), before) == same(before)


def test_a_dot_is_tiled_as_the_docstring_shows():
    before, expected = examples(tile_dots)
    function = tile_dots.tile_dots(parse(before), AMPERE)
    mma = only(function, "dot").attrs["mma"]
    assert (mma.mma_shape, mma.subgroup_tile) == ((16, 8, 16), (32, 32, 32))
    assert f"workgroup_tile={mma.workgroup_tile}, splits={mma.splits}" in expected


def test_a_dot_whose_rows_are_reduced_keeps_them_whole():
    reduction = "\n  %peak = reduce %d, axis=1\n    region(%x: fp32, %y: fp32):\n      %z = max %x, %y\n      yield %z"
    function = tile_dots.tile_dots(parse(examples(tile_dots)[0].rstrip() + reduction), AMPERE)
    assert only(function, "dot").attrs["mma"].subgroup_tile == (16, 64, 32)


def test_a_dot_with_no_instruction_says_so():
    function = tile_dots.tile_dots(parse(examples(tile_dots)[0]), PLAIN)
    assert only(function, "dot").attrs["mma"] is None and "scalar FMA" in function.remarks[0].text


def allocated(text, limit=8192, spare_bytes=0):
    function = parse(text)
    return allocate_shared.allocate_shared(function, limit, spare_bytes), to_text(function)


def test_buffers_are_placed_as_the_docstring_shows():
    before, buffers = examples(allocate_shared)
    assert allocated(before) == (6144, same(before[: before.index("\n#")] + "\n" + buffers))


def test_a_buffer_that_a_loop_reads_lives_through_all_of_it():
    text = """
        kernel scratch(%address: int32[1], %n: int32) {stage='lanes'}:
          %0 = shared.base buffer=#outer
          for %n
            region(%i: int32):
              %1: fp32[1] = shared.load %address, offsets=(0,), reads=(#outer,)
              %2 = shared.base buffer=#inner
              %3: fp32[1] = shared.load %address, offsets=(0,), reads=(#inner,)
        #outer = compiler.ir.lanes.Buffer(size=1024)
        #inner = compiler.ir.lanes.Buffer(size=1024)
    """
    assert allocated(text)[0] == 2048


def test_small_buffers_stay_apart_while_there_is_room():
    text = edited(examples(allocate_shared)[0], ("2048", "256"), ("1024", "128"))
    assert allocated(text, spare_bytes=512)[0] == 4096 + 256 + 128
    assert allocated(text, limit=4096 + 256, spare_bytes=512)[0] == 4096 + 256
    with pytest.raises(OutOfResources, match="shared memory"):
        allocated(text, limit=4096)


WRAPPED = """
    kernel k(%a: pointer<fp16>, %b: fp16[32, 32], %c: fp32[32, 32], %to: pointer<fp32>[32, 32], %M: int32, %N: int32):
      %line = arange size=32
      %rows = reshape %line, shape=(32, 1)
      %limit = broadcast %M, shape=(32, 1)
      %wrapped = rem %rows, %limit
      %offsets = broadcast %wrapped, shape=(32, 32)
      %start = broadcast %a, shape=(32, 32)
      %sources = offset %start, %offsets
      %all: int1[32, 32] = constant value=True
      %zeros: fp16[32, 32] = constant value=0.0
      %tile = load %sources, %all, %zeros
      %product = dot %tile, %b, %c, precision='ieee'
      %edge = broadcast %M, shape=(32, 1)
      %below = lt %rows, %edge
      %inside = broadcast %below, shape=(32, 32)
      store %to, %inside, %product
"""


def test_a_wrapped_index_becomes_the_stores_mask():
    function = simplify(unwrap.unwrap_indices(parse(WRAPPED)))
    assert only(function, "load").mask is only(function, "store").mask
    assert " rem " not in to_text(function)


@pytest.mark.parametrize(
    "change",
    [("%edge = broadcast %M", "%edge = broadcast %N"), ("%to, %inside", "%to, %all"), ("%tile, %b", "%b, %tile")],
    ids=["another bound", "no mask", "the rows are summed over"],
)
def test_a_wrapped_index_stays_if_its_rows_can_reach_memory(change):
    text = edited(WRAPPED, change)
    assert after(unwrap.unwrap_indices, text) == same(text)
