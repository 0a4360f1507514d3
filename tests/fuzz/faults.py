"""Wrong answers that the compiler has given, and for each an edit that takes its fix out again.

They measure the generator: `python -m tests.fuzz.faults` looks for the first seed that finds each.
"""

import inspect
import pkgutil
import re
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from tilewright.compiler.analysis.index.facts import DERIVED

from .generate import generate
from .workers import Worker

_SEEDS = range(400)
_BROKEN_EDIT = re.compile(r"(on the interpreter, )?(Attribute|Name|Type|UnboundLocal)Error")


def _codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@dataclass(frozen=True)
class Fault:
    kind: str  # of the kernels that find it
    target: str
    seed: int  # one that does
    function: str
    fix: str  # some of that function's text
    instead: str
    binary: bool = False  # whether it shows only in the machine code

    def bring_back(self):
        """For the rest of this process."""
        function, code = self.edited()
        function.__code__ = code
        DERIVED.clear()  # they were worked out with the fix

    def edited(self):
        """The function, and its code without the fix."""
        function = inspect.unwrap(pkgutil.resolve_name(f"tilewright.{self.function}"))
        code, (lines, first) = function.__code__, inspect.getsourcelines(function)
        if (text := "".join(lines)).count(self.fix) != 1:
            raise LookupError(f"{self.function} must have `{self.fix}` once: bring tests/fuzz/faults.py up to date")
        whole = Path(code.co_filename).read_text("utf-8").splitlines(keepends=True)
        whole[first - 1 : first - 1 + len(lines)] = [text.replace(self.fix, self.instead)]
        edited = _codes_in(compile("".join(whole), code.co_filename, "exec"))
        return function, next(each for each in edited if each.co_qualname == code.co_qualname)

    def first_found(self, seeds):
        """The first of the seeds whose kernel fails with the fault and not without it, and how it fails."""
        self.edited()  # in a worker, an edit that no longer fits would look like a crash, and so like a find
        faulty, sound = Worker(120, self.binary, prepare=self.bring_back), Worker(120, self.binary)
        with closing(faulty), closing(sound):
            for seed in seeds:
                case = generate(seed, kind=self.kind)[0]
                verdict = faulty.judge(case, self.target)
                if verdict.failed and not sound.judge(case, self.target).failed:
                    if _BROKEN_EDIT.match(verdict.detail):
                        raise LookupError(f"the edit of {self.function} no longer runs: {verdict.detail}")
                    return seed, verdict
        return None, None


_THROUGH_SHUFFLES = """self.facts)
        lines = {}
        for op in function.body.walk():
            if op.name == "arange" or op.name in ("reshape", "permute") and op.source in lines:
                lines[op.result] = op.result if op.name == "arange" else lines[op.source]
        reader = self.reader._reader
        reader._forms |= {tile: reader.form(line) for tile, line in lines.items() if tile.shape == line.shape}
"""
# fmt: off
FAULTS = {
    "huge scores, scaled after their maximum": Fault(
        "softmax", "sm_90a", 21, "compiler.passes.mask_elision:_MaskElider._maximum",
        "_LARGEST_FUSED", "float('inf')",
    ),
    "huge scores, fused into the subtraction": Fault(
        "softmax", "gfx942", 95, "compiler.passes.contraction:_Contractor.is_fusable",
        " and _only_feeds_sums(op.result, self.users)", "",
    ),
    "offsets that overflow when programs merge": Fault(
        "stream", "cpu", 4, "backends.cpu.transforms.merging:_Merger._build",
        "self._forbid_wrapping(value, own)", "pass",
    ),
    "an fp32 sum moved into an fp8 dot": Fault(
        "long", "sm_90a", 13, "compiler.passes.simplify:_BlockSimplifier.visit",
        ' and "imprecise_terms" not in dot.attrs', "",
    ),
    "max_num_imprecise_acc ignored": Fault(
        "long", "sm_90a", 23, "language.products:_most_imprecise",
        "return count", "return _NO_LIMIT",
    ),
    "a mask that wraps, taken for a straight line": Fault(
        "matmul", "sm_80", 32, "compiler.analysis.index.affine:FormReader._fits",
        "if form.is_uniform:", "if True:",
    ),
    "a result stored over its operand": Fault(
        "in-place", "bmg", 28, "runtime.launch.overlap:alias_groups",
        "if place in written or other in written:", "if False:",
    ),
    "the sign of a narrowed integer": Fault(
        "stream", "sm_90a", 333, "compiler.analysis.index.intervals:interval_of",
        "    rule = ",
        "    if op.name == 'cast' and op.source.dtype.is_int() and op.result.dtype.is_int() and operands[0].low >= 0:\n"
        "        return operands[0].within(*Interval.of_type(op.result.dtype))\n"
        "    rule = ",
    ),
    "a gate that overflows": Fault(
        "total", "sm_90a", 11, "compiler.analysis.running_totals:_is_decay",
        "power and difference and _is_at_least(difference.right, difference.left)", "power",
    ),
    "a load after a write to repeated addresses": Fault(
        "repeats", "sm_80", 6, "compiler.analysis.ownership:OwnershipAnalysis._addresses",
        " if contiguous else None", "",
    ),
    "wrapped rows under a shuffled mask": Fault(
        "matmul", "sm_80", 29, "compiler.passes.unwrap:_Unwrapper.__init__",
        "self.facts)\n", _THROUGH_SHUFFLES,
    ),
    "a rotated dot whose result the first one reads": Fault(
        "chain", "sm_90a", 56, "compiler.schedule.rotation:rotation",
        "any(totals.intersection(op.uses()) for op in too_early)", "False",
    ),
    "a rotated dot's load, moved behind a store": Fault(
        "chain", "sm_90a", 28, "compiler.schedule.rotation:rotation",
        "op.effect is Effect.NONE and ", "",
    ),
    "a dot moved behind its slot's release": Fault(
        "chain", "sm_90a", 108, "compiler.passes.simplify:_BlockSimplifier._may_move_here",
        ' and not any("ring" in op.attrs for op in passed)', "",
    ),
    "a TMA store that overtakes a plain one": Fault(
        "chain", "sm_90a", 14, "backends.nvidia.copies.tma:_TmaRewriter._emit",
        'op.name == "store" and op in self.repeated', "False",
    ),
    "a producer's table, filled for the consumers' warps": Fault(
        "large", "sm_90a", 63, "compiler.passes.assign_layouts:_Assigner._team_of",
        "self.teams.get(block, self.team)", "self.team",
    ),
    "a barrier at a loop's head that loses its wait": Fault(
        "matmul", "gfx942", 20, "backends.amd.codegen.thread_writer:write_barrier",
        "w.team.subgroups > 1", "False", binary=True,
    ),
    "an offset that wraps as it is narrowed": Fault(
        "repeats", "cpu", 3, "compiler.analysis.index.steps:Steps._own",
        '[op.result] if op.name == "cast" and op.result.dtype is int32 else ', "",
    ),
    "a store through a const pointer": Fault(
        "const", "sm_90a", 0, "compiler.frontend.read_only:check_read_only",
        "if read_only else ()", "if False else ()",
    ),
    "trials that write through a table, with only reset_to_zero": Fault(
        "tuned", "cpu", 1, "runtime.autotuning.tuning:Search._scratch_copies",
        "not (tuner.restore_value or tuner.post_hook)", "not (named or tuner.post_hook)",
    ),
    "0 - x taken for a negation": Fault(
        "zeros", "asm:gfx942", 4, "backends.amd.codegen.signed_zeros:with_zeros_kept",
        "if changes else", "if False else",
    ),
    "a search over more than 2**31 numbers": Fault(
        "limits", "cpu", 1, "compiler.frontend.loops:Loops._counted",
        "count = iterations if simple else", "count = iterations if True else",
    ),
    "a range of 2**31 numbers that runs nothing": Fault(
        "limits", "cpu", 5, "compiler.frontend.long_loops:widen_long_loops",
        "if loops else []", "if False else []",
    ),
    "an infinity, lost in the corrections of tf32x3": Fault(
        "split", "sm_80", 2, "language.products:_split_product",
        'where(primitive("abs", total) < float("inf"), total, 0)', "total",
    ),
    "the low bits of the largest floats, lost in tf32x3": Fault(
        "split", "sm_90a", 1002, "language.products:_pieces",
        "piece = cast(bits & -0x2000, t.float32, bitcast=True)",
        "piece = where(rounds_safely, cast(bits & -0x2000, t.float32, bitcast=True), x)",
    ),
    "a persistent kernel whose assembly reads its block's number": Fault(
        "assembly", "ptx:sm_90a", 133, "backends.nvidia.grid.assembly:with_assembly_respected",
        "_PLACE_IN_GRID.search(text)", "False",
    ),
}
# fmt: on


def main(words):
    """For the faults whose names have any of the words, or for all."""
    missed = 0
    for name, fault in FAULTS.items():
        if not words or any(word in name for word in words):
            seed, verdict = fault.first_found(_SEEDS)
            found = f"seed {seed}, {' '.join(verdict.detail.split())[:120]}" if verdict else "not found"
            print(f"{name} ({fault.kind}, {fault.target}): {found}", flush=True)
            missed += not verdict
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
