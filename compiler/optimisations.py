"""The optimisations that can be switched off, by name.

A pass asks `function.allows("name")`. A kernel is right with any of them off, though its floats may round differently.
docs/debugging.md lists this table for users, and tests/corpus has a kernel that each entry changes.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable

VARIABLE = "TILEWRIGHT_DISABLE"

OPTIMISATIONS = {
    # Every target.
    "common-subexpressions": "computes equal expressions once",
    "loop-invariant-motion": "moves out of a loop what is the same in every iteration",
    "if-conversion": "turns a cheap `if` on scalars into a select",
    "peepholes": "rewrites comparisons, selects and chains of pointer additions into cheaper forms",
    "broadcast-sinking": "computes on a row or a column before it is broadcast",
    "dot-accumulation": "adds inside the dot in `acc + tl.dot(a, b)`",
    "induction-variables": "carries one offset through a loop in place of a tile of pointers",
    "fma-contraction": "fuses a product into the sum that uses it; `enable_fp_fusion=False` also switches it off",
    "mask-elision": "skips a mask where a test at run time finds it true throughout",
    "small-grids": "compiles for the grids in which no index made from `program_id` wraps, and again for larger ones",
    # GPUs.
    "vectorisation": "moves up to 16 bytes of global memory in one instruction",
    "load-hoisting": "loads before a loop what is the same in every iteration",
    "early-loads": "starts a load above the reductions, branches and stores that precede it",
    "redundant-loads": "loads once the elements that a tile repeats, such as a group's scale",
    "uniform-loads": "loads one scale for a block of a product, where a test at run time finds that the tile shares it",
    "loop-peeling": "runs a loop's first iteration apart, where the body tests for it",
    "loop-unrolling": "unrolls a loop by its `loop_unroll_factor`",
    "row-alignment": "shifts a row that starts or ends anywhere, so that it moves in aligned vectors",
    "misaligned-vectors": "shifts aligned vectors together, for a dot's operand whose rows start anywhere",
    "modulo-elimination": "turns `rows % M` in the address of a dot's operand into a mask",
    "sign-versioning": "branches on the sign of a wrapped index, to load vectors where it is not negative",
    "matrix-instructions": "does a dot on the matrix units, and not by scalar FMA",
    "scaled-instructions": "gives `dot_scaled`'s operands to the matrix units as they are, without decoding them first",
    "software-pipelining": "fetches a loop's tiles some iterations ahead",
    "auxiliary-loads": "fetches a loop's scales and gates through the ring of its dots' operands",
    "ring-deepening": "gives a ring of tiny tiles four slots in place of two, where that keeps no program out",
    "ring-trimming": "gives a ring fewer slots where that fits more programs on a multiprocessor",
    "register-prefetching": "starts a loop's other loads an iteration early, in registers",
    "load-lifting": "masks a load that is under an `if` in a loop by the condition, so that it can be fetched ahead",
    "load-batching": "unrolls a short loop of small loads, so that several iterations' loads are under way at once",
    "cache-prefetching": "asks the cache for a recurrence's small loads several iterations ahead",
    "reduction-sinking": "combines the threads' shares of a running total once, after the loop",
    "layout-costs": "weighs a tile's reductions, scans and broadcast operands in its layout, beside its accesses",
    "reduce-scatter": "shares a reduction's results out among the lanes as they combine them, which saves shuffles",
    "shuffle-conversions": "changes a tile's layout by shuffles, and not through shared memory",
    "whole-tiles": "puts a whole tile in shared memory for a dot, a gather or a conversion, and not a part at a time",
    "dot-chaining": "orders a tf32 dot's terms so that another dot's result is its left operand as it lies",
    "barrier-elision": "leaves out the barrier between two accesses in which each address has one thread",
    "register-operands": "keeps a dot's loop-invariant operand in registers",
    "operand-swap": "computes the transposed product where the right operand must pass through registers",
    "half-sums": "adds in fp16 where a dot of fp16 asks for an fp16 result",
    "bit-tricks": "turns small integers into 16-bit floats two at a time, with no conversion instruction",
    "extra-warps": "doubles `num_warps` where the accumulators would crowd the registers",
    "fewer-warps": "lowers `num_warps` where a short kernel's threads would each have less than a vector",
    "asynchronous-copies": "copies from global to shared memory without passing through registers",
    "direct-copies": "copies a dot's operand that no ring takes straight to shared memory",
    "warpgroup-dots": "lets four warps multiply together from shared memory, and not each by itself from registers",
    "tensor-memory": "keeps accumulators in tensor memory, where one warp multiplies for all, and not in registers",
    "asynchronous-dots": "waits for a dot only where its result is needed",
    "warp-specialisation": "gives the fetching of tiles to producer warps",
    "tma": "moves tiles with the tensor memory accelerator",
    "multicast": "pairs programs in a cluster, which fetches a tile that both want once",
    "paired-dots": "shares a program with tall dots between two multiprocessors, which each load half of the operands",
    "persistent-programs": "runs many programs in one resident workgroup",
    "program-packing": "runs several tiny programs in one workgroup, a subgroup each",
    "lane-packing": "runs several of the tiniest programs in one subgroup, a few lanes each",
    "sum-splitting": "shares a long sum among several multiprocessors, where the grid leaves most of them idle",
    "dependent-launch": "starts a kernel while the one before it is ending",
    "longest-first": "starts the programs with the most iterations first",
    "loop-rotation": "moves a loop's last dots into the next iteration, to overlap them with other work",
    "scale-sinking": "scales a dot's result after its maximum is taken, in the FMA that subtracts it",
    "ping-pong": "makes two warpgroups, or two groups of waves, take turns at the matrix units",
    "register-capping": "asks for fewer registers where that fits one more program on a multiprocessor",
    "buffer-addressing": "addresses a tensor by 32-bit offsets, and masks by the hardware's range check",
    "packed-arithmetic": "adds or multiplies two neighbouring fp32 registers in one instruction",
    "packed-atomics": "adds two neighbouring 16-bit floats in one atomic instruction",
    "register-transposition": "transposes a dot's operand in registers on its way to shared memory",
    "operand-swizzling": "fits the swizzle of a dot's operand to the lanes that write and read it",
    "fence-narrowing": "lets a barrier order shared memory alone, where global memory needs no order",
    "late-loads": "loads a dot's operands again for each dot, and a block at a time, to save registers",
    "block-copies": "moves a dot's tiles by 2D block loads and stores",
    # The CPU.
    "accumulator-shrinking": "reduces in each iteration, in place of carrying a tile that is reduced afterwards",
    "loop-interchange": "runs the vectors of an access along the axis that is contiguous in memory",
    "program-merging": "runs neighbouring programs of an elementwise kernel as one",
    "grid-blocking": "runs the grid in bands, which keep both operands of a dot in the cache",
    "loop-trimming": "stops a loop over a row where its mask ends",
    "dot-trimming": "skips the part of a dot that lies beyond the edge of a matrix",
    "packed-operand-cache": "keeps a dot's packed operands for later programs",
    "copy-elision": "reads a whole tile where it lies in memory, without a copy",
    "prefetching": "asks the cache for what the next iteration or program will touch",
    "non-temporal-stores": "writes a large output past the cache",
    "reciprocal-division": "divides a vector by one number with a reciprocal and a correction",
}


def parse_names(names: str | Iterable[str], origin: str) -> tuple[str, ...]:
    """The table's names, in its order, from a sequence or from text with commas. `origin` says who gave them."""
    given = list(names) if isinstance(names, tuple | list | set | frozenset) else [names]
    if not all(isinstance(name, str) for name in given):
        raise TypeError(f"{origin} must be names of optimisations, such as ('tma',), not {names!r}")
    chosen = {name.strip() for text in given for name in str(text).split(",")} - {""}
    if unknown := sorted(chosen - {"all", *OPTIMISATIONS}):
        close = difflib.get_close_matches(unknown[0].lower(), ["all", *OPTIMISATIONS], n=1)
        advice = f"did you mean `{close[0]}`?" if close else f"the names are all, {', '.join(OPTIMISATIONS)}"
        raise ValueError(f"{origin} names `{unknown[0]}`, which is not an optimisation; {advice}")
    return tuple(name for name in OPTIMISATIONS if name in chosen or "all" in chosen)
