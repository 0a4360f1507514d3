"""Reads off a kernel's IR the decisions that make it fast, and keeps them in pinned/<target>.txt.

Only this module of the corpus knows the compiler's insides. It stops short of LLVM, which takes most of the time.
"""

import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from tilewright import OutOfResources
from tilewright.backends.amd.codegen.fences import lds_only_barriers
from tilewright.backends.amd.codegen.waits import DIRECT_LOADS
from tilewright.backends.cpu import pipeline as cpu
from tilewright.backends.cpu.host import Processor
from tilewright.backends.cpu.runtime.order import choose_order
from tilewright.backends.nvidia import variants as nvidia
from tilewright.compiler.layout.shared import SharedLayout
from tilewright.compiler.layout.tensor_memory import TensorLayout

from .cases import Tensors, all_cases

_PINNED = Path(__file__).parent / "pinned"
_HEADER = "# Written by `python -m tests.corpus pin`. docs/developing.md says how to read it."
# Not this machine's, so that every machine reads the same decisions.
_PROCESSOR = Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+f16c,+fma,+avx512f,+avx512bw")
# Counts of arithmetic move with every small change, so only the kernels that are about such changes have them.
_COUNTED = "simplification."
# Lane operations, under the words that the files use.
_COPIES = {
    "nv.bulk_load": "TMA load",
    "nv.bulk_store": "TMA store",
    "xe.block_read": "block load",
    "xe.block_write": "block store",
    "xe.block_prefetch": "block prefetch",
}
_MATRIX_COPIES = {"nv.ldmatrix": "ldmatrix", "nv.stmatrix": "stmatrix", "amd.read_transposed": "transposing load"}
_HOMES = {SharedLayout: "shared", TensorLayout: "tensor memory"}
_SHUFFLES = ("shuffle", "shuffle_xor", "amd.dpp", "amd.swizzle", "amd.bpermute", "amd.readlane")


def _named(ops, *names):
    return [op for op in ops if op.name in names]


def _in_loops(function):
    """The operations inside the kernel's own loops, which a persistent loop over programs is not."""
    loops = [op for op in _named(function.body.walk(), "for", "while") if not op.attrs.get("over_programs")]
    return list(dict.fromkeys(op for loop in loops for region in loop.regions for op in region.walk()))


def _tally(words):
    return [f"{count} x {word}" if count > 1 else word for word, count in sorted(Counter(words).items())]


def _flags(conditions):
    return [word for word, holds in conditions.items() if holds]


def _counts(groups):
    return [f"{word} {len(group)}" for word, group in groups.items() if group]


def _bytes_each(values, addresses):
    return values.type.numel * max(1, values.dtype.bits // 8) // addresses.type.numel


def _global_access(op):
    if op.name == "global.prefetch":
        return "prefetch"
    if op.name in ("global.load", "global.store", "global.atomic"):
        return f"{op.name.removeprefix('global.')} {_bytes_each(op.operands[2], op.operands[0])} B"
    if op.name == "amd.buffer_load":
        return f"buffer load {_bytes_each(op.result, op.operands[2])} B"
    if op.name == "amd.buffer_store":
        return f"buffer store {_bytes_each(op.operands[3], op.operands[2])} B"
    if op.name in DIRECT_LOADS:
        return f"direct load {op.attrs['size']} B"
    if op.name == "nv.cp_async":
        return f"cp.async {op.attrs['size']} B"
    return _COPIES[op.name] + " multicast" * bool(op.attrs.get("multicast")) if op.name in _COPIES else None


def _shared_access(op):
    if op.name == "shared.load":
        return f"load {_bytes_each(op.result, op.operands[0])} B"
    if op.name == "shared.store":
        return f"store {_bytes_each(op.operands[1], op.operands[0])} B"
    return _MATRIX_COPIES.get(op.name)


def _dot(op):
    if not (mma := op.attrs["mma"]):
        return "FMA"
    sources = [_HOMES.get(type(tile.layout), "registers") for tile in op.operands[:2]]
    atom = re.sub(r"\.(mma_async|sync|aligned|row|col|cta_group::1)\b", "", mma.atom.name)
    text = f"{atom} on {'x'.join(map(str, mma.subgroup_tile))} from {' and '.join(dict.fromkeys(sources))}"
    accumulates = (
        op.operand("accumulates").constant is not False if op.name == "nv.tensor_mma" else op.c.constant is None
    )
    return text + " accumulating" * accumulates


def _arithmetic(function):
    ops, looped = list(function.body.walk()), set(_in_loops(function))
    elements = Counter()
    for op in (op for op in ops if op.definition.elementwise):
        elements[f"{op.result.dtype.bits}-bit {'in' if op in looped else 'outside'} loops"] += op.result.type.numel
    return [f"{count} {where}" for where, count in sorted(elements.items())] + _counts({"branches": _named(ops, "if")})


def _fetching_warps(partitions):
    """Those of each partition that copies tiles."""
    shares = zip(partitions.attrs["subgroups"], partitions.regions)
    return "+".join(str(warps) for warps, each in shares if _named(each.walk(), "ring.async_copy", "nv.tma_load"))


def _gpu_decisions(build):
    source, has_long_sum = build.function, False
    if build.target.name.startswith("sm_"):  # its `stages` do not say whether a sum may be split
        lowered = nvidia.lower(source, build.target, build.options)
        planned, code, has_long_sum = lowered.planned, lowered.code, lowered.has_long_sum
    else:
        stages = build.backend.stages(source, build.target, build.options)
        planned, code = stages.functions["layouts"], stages.code
    blocks, lanes, looped = list(planned.body.walk()), list(code.function.body.walk()), _in_loops(code.function)
    remarks = [remark.text for remark in planned.remarks]
    persistent = any(op.attrs.get("over_programs") for op in blocks)
    asks_for_grid = (
        _named(blocks, "partitions")
        and _named(blocks, "num_programs")
        and not _named(source.body.walk(), "num_programs")
    )
    narrow = lds_only_barriers(code.function) if build.target.name.startswith("gfx") else set()
    stage_counts = [found[1] for text in remarks if (found := re.search(r"(?:through|in) (\d+) stages", text))]
    return planned, {
        "program": [
            f"{code.team.size} threads",
            *(f"{_fetching_warps(op)} producer warps" for op in _named(blocks, "partitions")),
            *_flags({f"{-(-code.shared_bytes // 1024)} KiB shared": code.shared_bytes, "persistent": persistent}),
            *(f"{op.attrs['columns']} columns of tensor memory" for op in _named(lanes, "nv.tcgen05_alloc")),
            *_flags({"longest first": asks_for_grid and not persistent}),
            *_flags({"fused multiply-adds": _named(lanes, "fma"), "bit tricks": _named(lanes, "nv.digit")}),
            *_flags({"folded scales": any("multiplied together first" in text for text in remarks)}),
            *_flags({"batched gathers": _named(lanes, "nv.load_around")}),
            *_flags({"starts early": _named(lanes, "nv.grid_wait"), "may split its sum": has_long_sum}),
        ],
        "dots": _tally(map(_dot, _named(blocks, "dot", "nv.tensor_mma"))),
        "overlap": [
            *_tally(f"load through {count} stages" for count in stage_counts),
            *_flags({"first dots early": any("first dots start early" in text for text in remarks)}),
            *sorted({f"wait leaving {op.attrs['pending']} dots" for op in _named(blocks, "dot.wait")}),
            *_flags({"ping-pong": _named(lanes, "nv.ping_pong_wait", "amd.set_priority")}),
            *_flags({"dots in waves": any(" waves, since" in text for text in remarks)}),
            *_flags({"early loads": any("together with an earlier load" in text for text in remarks)}),
            *_flags({"masks peeled": any("need no masks" in text for text in remarks)}),
            *_flags({"operands swapped": any("computed transposed" in text for text in remarks)}),
        ],
        "global": sorted(set(filter(None, map(_global_access, lanes)))),
        "shared": sorted(set(filter(None, map(_shared_access, lanes)))),
        "whole kernel": _counts({"barriers": _named(lanes, "barrier"), "conversions": _named(blocks, "convert")}),
        "in loops": _counts(
            {
                "barriers": [op for op in _named(looped, "barrier") if op not in narrow],
                "shared-only barriers": [op for op in looped if op in narrow],
                "shuffles": _named(looped, *_SHUFFLES),
                "conversions": _named(_in_loops(planned), "convert"),
                "branches on tiles": [
                    op for op in _named(_in_loops(planned), "if") if any(r.shape for r in op.results)
                ],
            }
        ),
    }


def _cpu_decisions(build):
    prepared, merge = cpu.merge_programs(cpu.prepare(build.function, _PROCESSOR))
    writer = cpu.VectorWriter(build.options, _PROCESSOR)
    program = cpu.ProgramWriter(writer, prepared, merge)
    program.write("kernel")
    ops, text = list(prepared.body.walk()), writer.text()
    carried = [value for loop in _named(ops, "for", "while") for value in loop.results if value.shape]
    extents = [(each.rows, each.columns, each.depth) for each in program.extents.values()]
    accesses = re.findall(r"= (load) <(\d+) x|  (store) <(\d+) x|call .*@llvm\.(masked\.\w+)\.v(\d+)", text)
    return prepared, {
        "program": [
            *_flags({f"{merge.most} merged": merge.most > 1, "in bands": choose_order(prepared, merge).band}),
            f"{-(-program.scratch.size // 1024)} KiB scratch",
        ],
        "dots": _counts(
            {
                "products": extents,
                "trimmed axes": [count for each in extents for count in each if count],
                "cached operands": _named(ops, "keep"),
            }
        ),
        "tiles": _counts(
            {
                "carried": carried,
                "read in place": program.windows,
                "trimmed": program.trims,
                "transposed": list(filter(program.plan.is_transposition, ops)),
            }
        ),
        "vectors": sorted({" x".join(filter(None, found)).replace(".", " ") for found in accesses}),
        "uses": _flags(
            {
                "prefetches": "llvm.prefetch" in text,
                "non-temporal stores": "!nontemporal" in text,
                "reciprocals": re.search(r"fneg <.*\n.*llvm\.fma.*\n.*llvm\.fma", text),
            }
        ),
    }


def decisions(name, target, disable=None):
    """A case's entry in the target's file."""
    launch = all_cases()[name](Tensors())
    build = launch.kernel._prepare(launch.args, launch.meta | {"disable": disable}, target).build
    try:
        function, found = (_cpu_decisions if target == "cpu" else _gpu_decisions)(build)
    except OutOfResources as error:
        return f"{name}\n  does not fit: {error.name}"
    if name.startswith(_COUNTED):
        found["arithmetic"] = _arithmetic(function)
    return "\n".join([name, *(f"  {topic}: {', '.join(words)}" for topic, words in found.items() if words)])


def pinned(target):
    path = _PINNED / f"{target}.txt"
    entries = path.read_text("utf-8").strip().split("\n\n")[1:] if path.exists() else []
    return {entry.partition("\n")[0]: entry for entry in entries}


def pin(names, targets, jobs):
    """Rewrites these cases' entries, and drops those of cases that are gone."""
    pairs = list(product(names, targets))
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        found = dict(zip(pairs, pool.map(decisions, *zip(*pairs))))
    for target in targets:
        entries = pinned(target) | {name: found[name, target] for name in names}
        kept = [entries[name] for name in all_cases() if name in entries]
        (_PINNED / f"{target}.txt").write_text("\n\n".join([_HEADER, *kept]) + "\n", "utf-8")
