"""Writes the function that runs one program, an operation at a time.

Operations take effect in their order. Stored tiles may wait to share a loop nest, but never past a write, control flow,
or a read of them at another position. Nothing here takes two arguments to be apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ....compiler.analysis.index import IndexAnalysis, Steps
from ....compiler.analysis.index.views import is_view
from ....compiler.ir import Block, CompilationError, Function, Op, Value
from ....compiler.ir.effects import ACCESSES, CONTROL_FLOW
from ....compiler.ir.types import Shape, int64
from ....compiler.llvm.writer import Typed
from ...reports import describe
from ..analysis.extents import find_extents
from ..analysis.indexing import At
from ..analysis.plan import Plan, has_formula
from ..analysis.trimming import Bound, find_bounds, find_trims
from ..analysis.windows import Window, find_windows
from ..memory.non_temporal_stores import NonTemporalStores
from ..memory.operand_cache import ARENA, HINTS, OperandCaches
from ..runtime import system
from ..runtime.job import JOB, Job, spins
from ..transforms.merging import Merge
from ..transforms.reuse import keep_operands
from . import accesses, combining
from .dot import Product
from .elements import MERGED, Elements
from .history import HISTORY
from .scratch import SCRATCH, Buffer
from .sweep import copy, fill
from .transpose import transpose
from .writer import ZERO, Variable, VectorWriter, i64

PROGRAM_IDS = [Typed("i32", f"%program.{axis}") for axis in "xyz"]
GRID = [Typed("i32", f"%grid.{axis}") for axis in "xyz"]

Home = Buffer | Variable  # of a value that control flow carries


class ProgramWriter:
    def __init__(self, w: VectorWriter, function: Function, merge: Merge) -> None:
        steps = Steps(IndexAnalysis(function))  # what follows adds scalars and moves tiles, but changes no index
        self.extents = find_extents(function, steps)
        keep_operands(function)
        self.windows, bounds = find_windows(function, steps), find_bounds(function, steps)
        self.w, self.function, self.plan = w, function, Plan(function, steps)
        self.trims = find_trims(function, self.plan, bounds, w.lanes)
        self.elements = Elements(w, self.plan, merge)
        self.scalars, self.buffers, self.scratch = self.elements.scalars, self.elements.buffers, self.elements.scratch
        self.job = Job(w)
        self.non_temporal_stores = NonTemporalStores(w, function, self.scalars, merge.most)
        self.sites: list[dict[str, Any]] = []  # the prints and asserts, by number
        # Stored tiles wait here, so that neighbours of one shape and a reduction that follows them share one nest.
        self._pending: list[Value] = []
        self._needs_pending: set[Value] = set()
        self._borrowed: dict[Value, Buffer] = {}  # tiles that live in a loop's buffer, or in an operand cache
        self._spares: dict[Value, Buffer] = {}  # where a window's tile is copied if it is not whole

    def write(self, name: str) -> None:
        w, args = self.w, self.function.body.args
        self.scalars.update({arg: Typed(w.type(arg.dtype), f"%argument.{n}") for n, arg in enumerate(args)})
        parameters = [
            f"ptr noalias align 64 {SCRATCH.name}",
            f"ptr noalias {HISTORY.name}",
            f"ptr noalias {ARENA.name}",
            HINTS,
            JOB,
            *PROGRAM_IDS,
            *GRID,
            f"ptr noalias {MERGED.address}",
            *map(self.scalars.get, args),
        ]
        loops = sum(op.is_loop for op in self.function.body.walk())
        # Otherwise LLVM would optimise it twice: by itself, and again inside the loop over programs.
        with w.function("internal void", name, parameters, "alwaysinline", loops):
            self.operand_caches = OperandCaches(self.elements, self.function)
            self._block(self.function.body, ())
            w.line("ret void")

    def _block(self, block: Block, homes: Sequence[Home], iteration: Typed | None = None) -> None:
        """Runs a region and puts what it yields in `homes`."""
        with self.elements.prefetcher.inside(block, iteration):
            last_read: defaultdict[int, list[Value]] = defaultdict(list)
            finished: list[Value] = []
            part = len(self.w.lines)
            for position, op in enumerate(block.ops):
                with self.w.scope():
                    self._operation(op)
                for value in op.results:
                    if value is self.elements.merge.limit:
                        self.elements.merge_at_most(self.scalars[value])
                    if value in self.plan.stored and value not in self._borrowed:
                        last_read[max(position, self.plan.last_read(value, block))].append(value)
                finished += last_read.pop(position, ())
                if not self._pending:
                    self._release(finished)
                part = self.w.end_part(part)
            self._flush()
            with self.w.scope():
                self._assign(homes, block.yields)
            self._release(finished + last_read[len(block.ops)])

    def _release(self, values: list[Value]) -> None:
        while values:
            value = values.pop()
            self.scratch.free(self._spares.pop(value, self.buffers.pop(value)))

    def _buffer_for(self, value: Value) -> Buffer:
        # A reshape of a dense buffer is a plain copy.
        dense = value.made_by("reshape", "join") is not None
        return self._borrowed.get(value) or self.scratch.take(value.type, dense)

    def _take_pending(self) -> list[tuple[Buffer, Value]]:
        targets = [(self._buffer_for(value), value) for value in self._pending]
        self._pending.clear()
        self._needs_pending.clear()
        return targets

    def _nest_of(self, value: Value) -> tuple[Shape, Bound | None]:
        assert value.op
        return value.shape, self.trims.get(value.op)

    def _flush(self) -> None:
        if targets := self._take_pending():
            fill(self.elements, targets, self._nest_of(targets[0][1])[1])
            self.buffers.update({value: buffer for buffer, value in targets})

    def _operation(self, op: Op) -> None:
        w = self.w
        if op.name == "constant" and not op.result.shape:
            self.scalars[op.result] = w.constant(op.attrs["value"], op.result.dtype)
        elif op.name in ("program_id", "num_programs"):
            self.scalars[op.result] = (PROGRAM_IDS if op.name == "program_id" else GRID)[op.attrs["axis"]]
        elif op.definition.elementwise and not op.result.shape:
            self.scalars[op.result] = w.elementwise(op, [self.scalars[value] for value in op.operands])
        elif op in self.windows:
            self._look_through(self.windows[op], op)
        elif has_formula(op) and op.results[0].shape:
            self._formula(op)
        elif op.name == "reduce":
            self._reduce(op)
        else:
            self._flush()
            if op.name in CONTROL_FLOW:
                self._control(op)
            elif op.name == "clock":
                self.scalars[op.result] = system.nanoseconds(w)
            elif op.name == "keep":
                self._keep(op)
            else:
                results = [self._buffer_for(value) for value in op.results if value.shape]
                self._run(op, results)
                self.buffers.update(zip(op.results, results))

    def _look_through(self, window: Window, load: Op) -> None:
        w, whole = self.w, self.scalars[window.whole]
        self._flush()
        self.elements.prefetcher.note(load)
        spare = self._spares[load.result] = self.scratch.take(load.result.type)
        w.branch(w.negate(whole), lambda: fill(self.elements, [(spare, load.result)]))
        base = w.select(whole, self.scalars[window.origin], spare.address(w, ()))
        pitch = w.select(whole, self.scalars[window.pitch], i64(spare.strides[0]))
        self.buffers[load.result] = Buffer(0, spare.dtype, spare.shape, (pitch, 1), base)

    def _keep(self, op: Op) -> None:
        (region,), (tile,) = op.regions, op.regions[0].yields

        def make(slot: Buffer) -> None:
            if self.plan.is_transposition(region.ops[-1]):
                self._borrowed[tile] = slot
            self._block(region, [slot], self.elements.prefetcher.iteration)

        self.buffers[op.result] = self._borrowed[op.result] = self.operand_caches.of[op].fetch(make)

    def _formula(self, op: Op) -> None:
        aligned = op.definition.elementwise or op.name == "load"
        if not aligned and not self._needs_pending.isdisjoint(op.operands):
            self._flush()
        for value in op.results:
            if value in self.plan.stored and self.plan.is_transposition(op):
                target = self._buffer_for(value)
                transpose(self.elements, target, self.buffers[op.operands[0]].permuted(op.attrs["order"]))
                self.buffers[value] = target
            elif value in self.plan.stored:
                if self._pending and self._nest_of(self._pending[0]) != self._nest_of(value):
                    self._flush()
                self._pending.append(value)
                self._needs_pending.add(value)
            elif not self._needs_pending.isdisjoint(op.operands):
                self._needs_pending.add(value)

    def _reduce(self, op: Op) -> None:
        trim = self.trims.get(op)
        if self._pending and self._nest_of(self._pending[0]) != (op.operands[0].shape, trim):
            self._flush()
        also = self._take_pending()
        results = [self._buffer_for(value) for value in op.results if value.shape]
        self.scalars.update(zip(op.results, combining.reduce(self.elements, op, also, results, trim)))
        self.buffers.update([*zip(op.results, results), *((value, buffer) for buffer, value in also)])

    def _run(self, op: Op, results: list[Buffer]) -> None:
        """An operation that has its own loops."""
        w, elements = self.w, self.elements
        self.operand_caches.before_write(op)
        if op.name == "store" and op.operands[0].shape:
            accesses.store(elements, op, self.non_temporal_stores.for_store(op, GRID), self.trims.get(op))
        elif op.name in ACCESSES and results:
            accesses.one_by_one(elements, op, lambda at, found: results[0].write(w, at, found))
        elif op.name in ACCESSES:
            accesses.one_by_one(elements, op, lambda at, found: self.scalars.update({op.result: found}))
        elif op.name == "dot":
            Product(elements, op, self.extents[op], results[0]).emit()
        elif op.name == "scan":
            combining.scan(elements, op, results)
        elif op.name == "histogram":
            combining.histogram(elements, op, results[0])
        elif op.name == "join":
            fill(elements, [(results[0].half(n), value) for n, value in enumerate(op.operands)])
        elif op.name == "split":  # into scalars
            self.scalars.update(
                {r: elements.of(op.operands[0], At((Typed("i64", str(n)),))) for n, r in enumerate(op.results)}
            )
        elif is_view(op):  # of a tile of one element, as a scalar
            self.scalars[op.result] = elements.of(op.operands[0], At((ZERO,) * len(op.operands[0].shape)))
        elif op.name == "reshape":
            source = self.buffers.get(op.operands[0])
            if source and source.is_dense:
                copy(elements, results[0].reshaped((op.result.type.numel,)), source.reshaped((op.result.type.numel,)))
            else:
                fill(elements, [(results[0].reshaped(op.operands[0].shape), op.operands[0])])
        elif op.name == "barrier":
            w.line('fence syncscope("singlethread") seq_cst')
        elif op.name in ("print", "assert"):
            self._report(op)
        else:
            assert op.name == "inline_asm", op.name
            message = (
                "inline assembly is written for one GPU and cannot run on the CPU: give the kernel a branch without it"
            )
            raise CompilationError(message, op.location)

    def _report(self, op: Op) -> None:
        w, site = self.w, len(self.sites)
        self.sites.append(describe(op, len(op.operands[0].shape) if op.operands else 0, op.operands))
        with w.each_index(op.operands[0].shape if op.operands else ()) as index:
            values = [self.elements.of(value, At(index)) for value in op.operands]
            if op.name == "print":
                self.job.report(site, [*PROGRAM_IDS, *index, *values])
            else:
                w.branch(w.negate(values[0]), lambda: self.job.fail(site, PROGRAM_IDS))

    def _home(self, value: Value) -> Home:
        return (
            self.scratch.take(value.type) if value.shape else self.w.variable(Typed(self.w.type(value.dtype), "undef"))
        )

    def _bind(self, values: Sequence[Value], homes: Sequence[Home]) -> None:
        for value, home in zip(values, homes):
            if isinstance(home, Buffer):
                self.buffers[value] = home
            else:
                self.scalars[value] = self.w.get(home)

    def _assign(self, homes: Sequence[Home], values: Sequence[Value]) -> None:
        """All at once: a loop may hand its tiles to one another."""
        moves = [(home, value) for home, value in zip(homes, values) if self.buffers.get(value) != home]
        overwritten = [home for home, _ in moves]
        saved = {value: self.scratch.take(value.type) for _, value in moves if self.buffers.get(value) in overwritten}
        for value, buffer in saved.items():
            fill(self.elements, [(buffer, value)])
        for home, value in moves:
            if not isinstance(home, Buffer):
                self.w.set(home, self.scalars[value])
            elif value in saved:
                copy(self.elements, home, saved[value])
            else:
                fill(self.elements, [(home, value)])
        for buffer in saved.values():
            self.scratch.free(buffer)

    def _control(self, op: Op) -> None:
        w, homes = self.w, [self._home(value) for value in op.results]
        if op.name == "if":
            then, otherwise = op.regions
            w.branch(
                self.scalars[op.operands[0]], lambda: self._block(then, homes), lambda: self._block(otherwise, homes)
            )
        else:
            self._loop(op, homes)
        self._bind(op.results, homes)

    def _loop(self, op: Op, homes: list[Home]) -> None:
        w, body, first = self.w, op.regions[-1], len(op.operands) - len(op.results)
        self._assign(homes, op.operands[first:])
        for home, carried, final in zip(homes, body.args[first:], body.yields):
            if isinstance(home, Buffer) and self.plan.may_overwrite(carried, final, body):
                self._borrowed.setdefault(final, home)
        if op.name == "for":
            iterations = op.operands[0]
            with w.count(0, w.cast(self.scalars[iterations], iterations.dtype, int64)) as index:
                self.scalars[body.args[0]] = w.convert("trunc", index, w.type(iterations.dtype))
                self._bind(body.args[1:], homes)
                self._block(body, homes, index)
            return
        going_on, iterations_made = w.variable(Typed("i1", "undef")), w.variable(ZERO)

        def test() -> Typed:
            self._bind(op.regions[0].args, homes)
            self._block(op.regions[0], [going_on])
            return w.get(going_on)

        with w.repeat(test):
            self._bind(body.args, homes)
            self._block(body, homes)
            if spins(op):
                self.job.wait(iterations_made)
