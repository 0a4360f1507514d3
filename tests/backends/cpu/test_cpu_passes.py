"""Each of the CPU's own passes on a few lines of IR."""

from tests.compiler.on_text import PRODUCT, named, on_squares, outline, verified
from tilewright.backends.cpu.transforms.accumulators import shrink_accumulators
from tilewright.backends.cpu.transforms.merging import merge_programs
from tilewright.backends.cpu.transforms.orientation import drop_hints, orient
from tilewright.backends.cpu.transforms.reuse import keep_operands
from tilewright.compiler.passes.simplify import simplify


def test_hints_go_and_a_narrow_argument_comes_as_fp32():
    function = verified("""
        kernel k(%x: pointer<fp16>, %live: int1, %value: fp16):
          %aligned = hint %x, fact='divisibility', values=(16,)
          store %aligned, %live, %value
    """)
    plain = drop_hints(function)
    assert outline(plain, ".*") == "cast store" and str(plain.parameters[2].type) == "fp32"


def test_a_load_down_columns_becomes_one_along_rows():
    copy = "%x = tile %a, %zero\n%to = pointers %b, %zero\nstore %to, %all, %x"
    swapped = ("mul %rows, %pitch", "mul %columns, %pitch"), ("add %starts, %columns", "add %starts, %rows")
    assert not named(orient(on_squares(copy)), "permute")
    assert named(orient(on_squares(copy, *swapped)), "load")[0].pointer.made_by("permute")


def test_the_work_for_each_operand_is_kept_under_its_key():
    keep_operands(function := simplify(on_squares(PRODUCT)))
    assert outline(function, "load|dot") == "for(keep(load) keep(load) dot)"
    assert [len(keep.operands) for keep in named(function, "keep")] == [1, 1]


def test_a_tile_that_is_summed_afterwards_is_summed_in_each_iteration():
    function = verified("""
        kernel k(%terms: fp32[64], %n: int32, %out: pointer<fp32>, %live: int1):
          %zeros: fp32[64] = constant value=0.0
          %sums = for %n, %zeros
            region(%i: int32, %totals: fp32[64]):
              %more = add %totals, %terms
              yield %more
          %sum = reduce %sums, axis=0
            region(%x: fp32, %y: fp32):
              %z = add %x, %y
              yield %z
          store %out, %live, %sum
    """)
    assert outline(shrink_accumulators(function), "reduce|store") == "for(reduce) store"


def test_neighbouring_programs_share_a_longer_row():
    function = verified("""
        kernel k(%x: pointer<int32>) {most_programs=1024}:
          %program = program_id axis=0
          %size: int32 = constant value=64
          %first = mul %program, %size
          %start = broadcast %first, shape=(64,)
          %line = arange size=64
          %indices = add %start, %line
          %base = broadcast %x, shape=(64,)
          %at = offset %base, %indices
          %all: int1[64] = constant value=True
          store %at, %all, %indices
    """)
    merged, merge = merge_programs(function)
    assert merge.most > 1 and named(merged, "store")[0].value.shape == (64 * merge.most,)
