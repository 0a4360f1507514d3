"""A back end may give its rules in a table or as methods, as docs/adding-a-back-end.md says."""

import llvmlite.binding as llvm
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler import gpu
from tilewright.compiler.ir import CompilationError, Options, Target
from tilewright.compiler.layout.hardware import Hardware
from tilewright.compiler.layout.registers import Team
from tilewright.compiler.llvm.lanes import LaneWriter
from tilewright.compiler.lowering import Lowering, dots, memory
from tilewright.compiler.lowering.stepwise_dots import StepwiseDots
from tilewright.compiler.passes.assign_layouts import assign_layouts

HARDWARE = Hardware(Team(8, 2))


@tw.jit
def square(x, out):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.dot(tile, tile))


@pytest.fixture(scope="module")
def planned():
    source = square.compile(torch.float32, torch.float32, target="interpreter").function
    return assign_layouts(gpu.choose_atoms(gpu.prepare(source, HARDWARE.team), HARDWARE), HARDWARE)


def names(function):
    return [op.name for op in function.body.walk()]


def store_then_barrier(ctx, op, *operands):
    memory.lower_store(ctx, op, *operands)
    ctx.emit("barrier")


class ByTable(Lowering):
    rules = {**Lowering.rules, "store": store_then_barrier}


class ByMethod(StepwiseDots):
    def lower_store(self, op, *operands):
        super().lower_store(op, *operands)
        self.emit("barrier")


class ByHook(Lowering):
    def access(self, name, *operands, **rest):
        result = super().access(name, *operands, **rest)
        if name == "global.store":
            self.emit("barrier")
        return result


@pytest.mark.parametrize("lowering", [ByTable, ByMethod, ByHook])
def test_a_back_end_wraps_a_common_rule(planned, lowering):
    assert names(lowering(planned, HARDWARE).run()) == [*names(Lowering(planned, HARDWARE).run()), "barrier"]


def test_an_entry_replaces_one_that_is_inherited(planned):
    class Plain(StepwiseDots):
        rules = {**StepwiseDots.rules, **dots.RULES}

    assert Plain(planned, HARDWARE).rules["dot"] is dots.lower_dot


class Incomplete(LaneWriter):
    def header(self, parameters):
        return f"define void @{self.symbol}({', '.join(map(str, parameters))})"

    def write_thread_id(self, op):
        return [self.call("i32", "thread_id", pure=True)]


class Complete(Incomplete):
    def write_barrier(self, op):
        self.call("void", "barrier")

    def write_global_store(self, op, *operands):
        super().write_global_store(op, *operands)
        self.call("void", "flush")

    def masked_load(self, op, pointer, mask, other):
        self.call("void", "touch", pointer)
        return super().masked_load(op, pointer, mask, other)


def written(writer, planned):
    target = Target("small", "nobody", 8, shared_memory_limit=16384)
    code = gpu.finish(Lowering(planned, HARDWARE).run(), HARDWARE.team, target, lambda *_: False)
    return writer(code.function, Options(), code.shared_bytes).text()


def test_a_writers_methods_are_its_rules_and_hooks(planned):
    text = written(Complete, planned)
    llvm.parse_assembly(text).verify()
    assert text.index("call void @touch") < text.index("call void @barrier") < text.index("call void @flush")


def test_an_operation_with_no_rule_is_refused(planned):
    with pytest.raises(CompilationError, match="this target cannot do `barrier`"):
        written(Incomplete, planned)
