"""The compiler decides what pinned/ says. After a change that is meant, run `python -m tests.corpus pin`."""

import pytest

from tilewright.compiler.optimisations import OPTIMISATIONS

from .cases import FAMILIES, Tensors, all_cases
from .decisions import decisions, pinned

PINNED = {target: pinned(target) for target in FAMILIES}
MATMUL, ATTENTION = "benchmark.matmul_2048x2048x2048_nt", "benchmark.attention_8192_d128_causal_one_loop"
SMALL = "simplification.smoothed_targets"
# An optimisation, and a target and a case whose decisions change without it: one for each place that implements it.
WITNESSES = [
    ("common-subexpressions", "sm_90a", SMALL),
    ("loop-invariant-motion", "sm_90a", SMALL),
    ("if-conversion", "sm_90a", SMALL),
    ("peepholes", "sm_90a", SMALL),
    ("broadcast-sinking", "sm_90a", SMALL),
    ("dot-accumulation", "sm_80", "products.split_k_by_atomics"),
    ("induction-variables", "sm_90a", MATMUL),
    ("mask-elision", "sm_80", ATTENTION),
    ("mask-elision", "cpu", "pointwise.concatenate"),
    ("small-grids", "sm_90a", "pointwise.split_heads"),
    ("fma-contraction", "sm_90a", "pointwise.adam"),
    ("scale-sinking", "sm_90a", ATTENTION),
    ("vectorisation", "sm_90a", "pointwise.split_heads"),
    ("load-hoisting", "sm_90a", "simplification.running_moments"),
    ("loop-peeling", "sm_90a", "simplification.running_moments"),
    ("mask-peeling", "sm_90a", "reductions.column_sums"),
    ("counted-loops", "sm_90a", "products.work_queue"),
    ("rendezvous", "sm_90a", "products.work_queue"),
    ("loop-unrolling", "sm_90a", "simplification.running_moments"),
    ("early-loads", "sm_90a", "reductions.layer_norm"),
    ("fewer-warps", "sm_90a", "pointwise.channel_bias_on_too_many_warps"),
    ("fewer-warps", "sm_90a", "simplification.padded_row_sums"),
    ("last-iteration", "sm_90a", "simplification.padded_row_sums"),
    ("periodic-tiles", "sm_90a", "simplification.flat_rotary"),
    ("pair-exchange", "sm_90a", "simplification.ordered_pairs"),
    ("comparison-chains", "sm_90a", "simplification.pooled_with_indices"),
    ("interleaved-loads", "sm_90a", "simplification.pooled_with_indices"),
    ("redundant-loads", "sm_90a", "products.int4_weights"),
    ("auxiliary-loads", "sm_90a", "products.fp8_block_scales"),
    ("auxiliary-warps", "sm_90a", "products.fp8_block_scales"),
    ("gather-batching", "sm_90a", "products.fp8_block_scales"),
    ("scale-folding", "sm_90a", "products.fp8_block_scales"),
    ("dot-pairing", "sm_90a", "products.fp16_partial_sums"),
    ("dot-waves", "sm_90a", "products.fp8_block_scales_on_tall_tiles"),
    ("ring-trimming", "sm_80", "attention.paged_decode"),
    ("ring-trimming", "sm_90a", "attention.gated_states"),
    ("register-prefetching", "sm_90a", "sequences.recurrent_attention"),
    ("load-lifting", "sm_80", "attention.block_sparse"),
    ("load-batching", "sm_90a", "attention.merge_splits"),
    ("cache-prefetching", "sm_90a", "sequences.recurrent_attention"),
    ("row-alignment", "sm_90a", "reductions.softmax_backward_odd_rows"),
    ("misaligned-vectors", "sm_90a", "products.odd_vocabulary"),
    ("modulo-elimination", "sm_90a", "benchmark.wrapped_4096x4096x4096_nt"),
    ("sign-versioning", "sm_90a", "products.tiles_from_a_table"),
    ("sign-versioning", "gfx942", "products.tiles_from_a_table"),
    ("matrix-instructions", "gfx942", "products.lora"),
    ("scaled-instructions", "gfx950", "products.microscaled"),
    ("software-pipelining", "sm_90a", MATMUL),
    ("software-pipelining", "gfx942", MATMUL),
    ("software-pipelining", "bmg", MATMUL),
    ("reduction-sinking", "sm_90a", "reductions.kl_divergence"),
    ("layout-costs", "sm_90a", "sequences.cumsum_down_chunks"),
    ("reduce-scatter", "sm_90a", "reductions.column_sums"),
    ("shuffle-conversions", "sm_90a", "products.mixture_of_experts"),
    ("dot-chaining", "sm_90a", "products.triangular_inverse"),
    ("barrier-elision", "sm_90a", "pointwise.swiglu_backward_in_place"),
    ("register-operands", "sm_90a", "attention.paged_decode_from_fp8"),
    ("register-operands", "gfx942", ATTENTION),
    ("operand-swap", "sm_90a", "products.int4_weights"),
    ("extra-warps", "sm_90a", "products.persistent"),
    ("asynchronous-copies", "sm_80", MATMUL),
    ("direct-copies", "sm_90a", "attention.linear_chunk_outputs"),
    ("program-packing", "sm_90a", "sequences.sort_and_cumsum"),
    ("lane-packing", "sm_90a", "reductions.norm_of_each_head"),
    ("uniform-loads", "sm_90a", "products.scales_for_groups_of_any_size"),
    ("warpgroup-dots", "sm_90a", MATMUL),
    ("tensor-memory", "sm_100", MATMUL),
    ("paired-dots", "sm_100", "products.tall_tiles"),
    ("scaled-instructions", "sm_100", "products.microscaled"),
    ("asynchronous-dots", "sm_90a", MATMUL),
    ("warp-specialisation", "sm_90a", MATMUL),
    ("tma", "sm_90a", MATMUL),
    ("multicast", "sm_90a", "benchmark.matmul_4096x4096x4104_nt"),
    ("persistent-programs", "sm_90a", MATMUL),
    ("sum-splitting", "sm_90a", "reductions.matrix_vector"),
    ("dependent-launch", "sm_90a", MATMUL),
    ("ring-deepening", "sm_90a", "products.thin_adapter"),
    ("half-sums", "sm_90a", "products.fp16_partial_sums"),
    ("bit-tricks", "sm_90a", "products.int4_weights"),
    ("longest-first", "sm_90a", ATTENTION),
    ("loop-rotation", "sm_90a", ATTENTION),
    ("loop-rotation", "sm_100", ATTENTION),
    ("ping-pong", "sm_90a", ATTENTION),
    ("ping-pong", "gfx950", MATMUL),
    ("asynchronous-copies", "gfx950", MATMUL),
    ("packed-atomics", "gfx942", "pointwise.bf16_gradient_sum"),
    ("buffer-addressing", "gfx942", "pointwise.split_heads"),
    ("register-transposition", "gfx942", "benchmark.matmul_2048x2048x2048_nn"),
    ("operand-swizzling", "gfx942", "benchmark.matmul_2048x2048x2048_nn"),
    ("whole-tiles", "gfx942", MATMUL),
    ("fence-narrowing", "gfx942", MATMUL),
    ("block-copies", "bmg", MATMUL),
    ("late-loads", "bmg", "attention.latent_decode"),
    ("accumulator-shrinking", "cpu", "reductions.matrix_vector"),
    ("loop-interchange", "cpu", MATMUL),
    ("program-merging", "cpu", "benchmark.add_2p27"),
    ("grid-blocking", "cpu", "products.int8_both_sides"),
    ("loop-trimming", "cpu", "reductions.layer_norm"),
    ("dot-trimming", "cpu", MATMUL),
    ("packed-operand-cache", "cpu", MATMUL),
    ("copy-elision", "cpu", "benchmark.transpose_8192x16384"),
    ("prefetching", "cpu", MATMUL),
    ("non-temporal-stores", "cpu", "benchmark.add_2p27"),
    ("reciprocal-division", "cpu", "benchmark.softmax_32768x4096_whole"),
]
QUICK = {(target, name) for _, target, name in WITNESSES} | {("sm_90a", name) for name in all_cases()}


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if (target, name) in QUICK else pytest.mark.slow)
        for target in FAMILIES
        for name in all_cases()
    ],
)
def test_the_decisions_are_the_pinned_ones(target, name):
    assert decisions(name, target) == PINNED[target].get(name), __doc__


def test_every_case_is_pinned_for_every_family():
    assert len({case(Tensors()).kernel for case in all_cases().values()}) >= 60
    assert all(list(entries) == list(all_cases()) for entries in PINNED.values())


@pytest.mark.parametrize(("optimisation", "target", "name"), WITNESSES)
def test_switching_an_optimisation_off_changes_a_case(optimisation, target, name):
    assert decisions(name, target, disable=(optimisation,)) != PINNED[target][name]


def test_every_optimisation_has_a_witness():
    decided_later = {"register-capping", "packed-arithmetic"}  # each has a test below
    decided_later.add("index-folding")  # tests/compiler/passes/test_elements.py counts its divisions
    assert {optimisation for optimisation, _, _ in WITNESSES} | decided_later == set(OPTIMISATIONS)


def test_arithmetic_is_packed_on_cdna():
    """This decision is made while LLVM's text is written."""
    launch = all_cases()["pointwise.adam"](Tensors())
    for disable in (None, "packed-arithmetic"):
        compiled = launch.kernel.compile(*launch.args, target="gfx942", **launch.meta, disable=disable)
        assert ("v_pk_fma_f32" in compiled.asm["amdgcn"]) == (disable is None)


def test_registers_are_capped_for_one_more_program():
    """This decision is made from what ptxas reports, so it is in no pinned file."""
    launch = all_cases()["benchmark.softmax_16384x12345_whole"](Tensors())
    capped, free = (
        launch.kernel.compile(*launch.args, target="sm_90a", **launch.meta, disable=disable)
        for disable in (None, "register-capping")
    )
    if not free.binary.startswith(b"\x7fELF"):
        pytest.skip("ptxas is not installed")
    assert capped.n_regs < free.n_regs


@pytest.mark.slow
@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("name", all_cases())
def test_what_fits_still_fits_with_everything_off(name, target):
    assert "does not fit" not in decisions(name, target, disable="all") or "does not fit" in PINNED[target][name]
