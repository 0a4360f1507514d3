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
    "loop-invariant-motion": "moves loop-invariant computations out of the loop",
    "if-conversion": "turns a cheap `if` on scalars into a select",
    "peepholes": "rewrites comparisons, selects and chains of pointer additions into cheaper forms",
    "broadcast-sinking": "computes on a row or a column before it is broadcast",
    "dot-accumulation": "turns `acc + tl.dot(a, b)` into `tl.dot(a, b, acc)`",
    "induction-variables": "carries one offset through a loop in place of a tile of pointers",
    "fma-contraction": "fuses a multiply and an add into an FMA; `enable_fp_fusion=False` also switches it off",
    "mask-elision": "drops a mask for the tiles in which a run-time test finds it all true",
    "small-grids": "assumes that indices made from `program_id` do not overflow, and recompiles for a larger grid",
    # GPUs.
    "vectorisation": "moves up to 16 bytes of global memory in one instruction",
    "load-hoisting": "moves loop-invariant loads out of the loop",
    "early-loads": "starts a load above the reductions, branches and stores that precede it",
    "redundant-loads": "loads once the elements that a tile repeats, such as a group's scale",
    "uniform-loads": "loads a block's scale as a scalar, if a run-time test finds that the whole tile shares it",
    "index-folding": "computes a quotient or a comparison of indices once for all the neighbours that share it",
    "periodic-tiles": "computes one period of a tile that repeats itself, such as `cos(load(p + i % 32))`",
    "pair-exchange": "turns the sums that pick elements in a hand-written sorting network into one shuffle",
    "comparison-chains": "writes logic on the comparisons of two floats, such as an order for NaN, with fewer of them",
    "interleaved-loads": "merges loads of neighbouring fields, such as `p + 2 * i` and `p + 2 * i + 1`",
    "last-iteration": "peels a loop's last iteration, if only that needs the mask that keeps its accesses narrow",
    "loop-peeling": "peels a loop's first iteration, if the body tests for it",
    "mask-peeling": "runs the iterations whose masks are all true in a loop of their own, without the masks",
    "counted-loops": "turns a `while` that counts up or down to a bound into a `for`",
    "loop-unrolling": "unrolls a loop by its `loop_unroll_factor`",
    "row-alignment": "shifts a misaligned row within its tile, so that it moves in aligned vectors",
    "misaligned-vectors": "loads a dot's misaligned operand as aligned vectors, and shifts them into place",
    "modulo-elimination": "turns `rows % M` in the address of a dot's operand into a mask",
    "sign-versioning": "branches on the sign of `i` in `i % N`, to load vectors when it is not negative",
    "matrix-instructions": "does a dot on the matrix units, and not by scalar FMA",
    "scaled-instructions": "gives `dot_scaled`'s operands to the matrix units as they are, without decoding them first",
    "software-pipelining": "fetches a loop's tiles some iterations ahead",
    "auxiliary-loads": "pipelines a loop's scales and gates together with its dots' operands",
    "ring-deepening": "pipelines tiny tiles through four stages in place of two, if that costs no occupancy",
    "ring-trimming": "uses fewer pipeline stages if more programs then fit on a multiprocessor",
    "register-prefetching": "starts a loop's other loads an iteration early, in registers",
    "load-lifting": "turns a load under an `if` in a loop into a masked load, so that it can be pipelined",
    "load-batching": "unrolls a short loop of small loads, so that several iterations' loads are under way at once",
    "cache-prefetching": "asks the cache for a recurrence's small loads several iterations ahead",
    "reduction-sinking": "reduces a running total across threads once after the loop, not in every iteration",
    "layout-costs": "chooses a tile's layout for its reductions, scans and broadcasts, not only its accesses",
    "reduce-scatter": "reduces several rows at once with fewer shuffles, by leaving each result in different lanes",
    "shuffle-conversions": "changes a tile's layout by shuffles, and not through shared memory",
    "whole-tiles": "puts a whole tile in shared memory for a dot, a gather or a conversion, not a part at a time",
    "dot-chaining": "permutes K in a tf32 dot, so that another dot's result feeds it with no change of layout",
    "barrier-elision": "omits the barrier between two accesses if the same thread touches each address in both",
    "register-operands": "keeps a dot's loop-invariant operand in registers",
    "operand-swap": "computes the transposed product where the right operand must pass through registers",
    "half-sums": "accumulates in fp16 if a dot of fp16 operands asks for an fp16 result",
    "bit-tricks": "turns small integers into 16-bit floats two at a time, with no conversion instruction",
    "scale-folding": "multiplies a dot's scales together first, if a run-time test finds that nothing can overflow",
    "dot-waves": "splits a scaled dot by rows, if registers cannot hold both its result and the accumulator",
    "extra-warps": "doubles `num_warps` where the accumulators would crowd the registers",
    "fewer-warps": "lowers `num_warps` where a kernel without dots has threads with less than a vector each",
    "asynchronous-copies": "copies from global to shared memory without passing through registers",
    "direct-copies": "copies a dot's operand straight to shared memory even if it is not pipelined",
    "warpgroup-dots": "lets four warps multiply together from shared memory, and not each by itself from registers",
    "tensor-memory": "uses tcgen05, with accumulators in tensor memory, in place of mma.sync",
    "asynchronous-dots": "waits for a dot only where its result is needed",
    "warp-specialisation": "gives the fetching of tiles to producer warps",
    "auxiliary-warps": "fetches scales and gates with other producer warps than the dots' operands",
    "gather-batching": "loads four iterations' scales at once, if each row's are adjacent in memory",
    "rendezvous": "lets producer warps wait for a lock, a counter or a store that comes before their loop",
    "tma": "moves tiles with the tensor memory accelerator",
    "multicast": "pairs programs in a cluster, and loads a tile that both need once, by TMA multicast",
    "paired-dots": "shares a program with tall dots between two multiprocessors (`cta_group::2`)",
    "persistent-programs": "makes the kernel persistent: a fixed number of blocks run the programs in turn",
    "program-packing": "runs several tiny programs in one block, a warp each",
    "lane-packing": "runs several of the tiniest programs in one warp, a few lanes each",
    "sum-splitting": "does split-K: shares a long sum among several multiprocessors, if the grid is small",
    "dependent-launch": "uses programmatic dependent launch, to start while the previous kernel is ending",
    "longest-first": "starts the programs with the most iterations first",
    "loop-rotation": "delays a loop's last dots or sums by one iteration, to overlap them with other work",
    "dot-pairing": "starts two iterations' dots together, in a loop that scales its dot or unpacks its operand",
    "scale-sinking": "applies softmax's scale after the maximum is taken, in the FMA that subtracts the maximum",
    "ping-pong": "makes two warpgroups, or two groups of waves, take turns at the matrix units",
    "register-capping": "limits registers if one more program then fits on a multiprocessor",
    "buffer-addressing": "uses buffer instructions, with 32-bit offsets and the hardware's range check as the mask",
    "packed-arithmetic": "adds or multiplies two neighbouring fp32 registers in one instruction",
    "packed-atomics": "adds two neighbouring 16-bit floats in one atomic instruction",
    "register-transposition": "transposes a dot's operand in registers on its way to shared memory",
    "operand-swizzling": "fits the swizzle of a dot's operand to the lanes that write and read it",
    "fence-narrowing": "makes a barrier order only shared memory, if global memory needs no ordering",
    "late-loads": "loads a dot's operands again for each dot, and a block at a time, to save registers",
    "block-copies": "moves a dot's tiles by 2D block loads and stores",
    # The CPU.
    "accumulator-shrinking": "reduces in each iteration, instead of accumulating a tile and reducing it afterwards",
    "loop-interchange": "vectorises an access along the axis that is contiguous in memory",
    "program-merging": "runs neighbouring programs of an elementwise kernel as one",
    "grid-blocking": "runs the grid in bands, which keep both operands of a dot in the cache",
    "loop-trimming": "stops a loop over a row where its mask ends",
    "dot-trimming": "skips the part of a dot that lies beyond the edge of a matrix",
    "packed-operand-cache": "keeps a dot's packed operands for later programs",
    "copy-elision": "reads a tile directly from the tensor, without copying it first",
    "prefetching": "asks the cache for what the next iteration or program will touch",
    "non-temporal-stores": "writes a large output with stores that bypass the cache",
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
