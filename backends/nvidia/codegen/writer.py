"""Lane IR as LLVM for NVPTX: the context, its table and its hooks. What LLVM has no good form for is inline PTX."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ....compiler.ir import Op, Options, Value
from ....compiler.ir import types as t
from ....compiler.lane_program import LaneProgram
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..copies import gathers, misaligned
from ..copies.tensor_maps import MAP_BYTES
from ..grid.instructions import WRITING_RULES
from ..targets import TILE_ALIGNMENT, NvidiaTarget
from . import float_writer, hopper_writer, inline_assembly, matrix_writer, memory_writer, tcgen05_writer, thread_writer
from .ptx import CONSTRAINTS

EXTERNALS = ("vprintf", "__assertfail")  # the driver supplies these


class NvidiaWriter(LaneWriter):
    rules = {
        **LaneWriter.rules,
        **WRITING_RULES,
        **misaligned.RULES,
        **gathers.RULES,
        **thread_writer.RULES,
        **float_writer.RULES,
        **memory_writer.RULES,
        **inline_assembly.RULES,
        **matrix_writer.RULES,
        **hopper_writer.RULES,
        **tcgen05_writer.RULES,
    }

    sync_scopes = {"program": "block", "device": "device"}
    has_inline_assembly = True
    launch_sizes_shared, shared_alignment = True, TILE_ALIGNMENT
    line_emission = "DebugDirectivesOnly"  # ptxas builds the table from `.loc`

    warp: Typed  # this warp's number, inside `partitions`

    def __init__(self, code: LaneProgram, target: NvidiaTarget, options: Options) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team, self.target = code.team, target
        self.attributes: dict[str, object] = {"nvvm.reqntid": code.team.size}
        if options.maxnreg:
            self.attributes["nvvm.maxnreg"] = options.maxnreg
        self.extra_parameters: list[str] = []
        self.barrier = "bar.sync 0;"
        self.maps: list[Typed] = []
        self.wgmma_chain: list[tuple[Op, Registers]] = []  # those not yet written, each with its inputs

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        return self.function.body.users()

    @cached_property
    def continued_wgmmas(self) -> set[Op]:
        return matrix_writer.continued_wgmmas(self.function, self.users)

    def allow_fewer_threads(self) -> None:
        self.attributes["nvvm.maxntid"] = self.attributes.pop("nvvm.reqntid")

    def add_tensor_maps(self, count: int) -> None:
        self.maps = [Typed("ptr", f"%map{n}") for n in range(count)]
        passing = f'byval([{MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
        self.extra_parameters += [f"ptr {passing} {tensor_map.name}" for tensor_map in self.maps]

    def ptx(
        self,
        text: str,
        *inputs: Typed,
        outputs: Sequence[str] = (),
        updated: Sequence[Typed] = (),
        pure: bool = False,
        writes_early: bool = False,
    ) -> Registers:
        """One instruction. Its operands are numbered `outputs` (types), `updated` (read and written), inputs.
        Several instructions need `writes_early` if one of them reads an input after another has written."""
        types = [*outputs, *(register.type for register in updated)]
        written = "=&" if writes_early else "="
        constraints = [written + CONSTRAINTS[type] for type in types] + [CONSTRAINTS[value.type] for value in inputs]
        constraints += [str(n) for n in range(len(outputs), len(types))] + ["~{memory}"] * (not pure)
        result = self.assembly(self.aggregate(types), text, ",".join(constraints), *inputs, *updated, pure=pure)
        return self.fields(result, types) if types else []

    def special_register(self, name: str) -> Registers:
        return [self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}", pure=True)]

    # Hooks.

    load_vector = memory_writer.load_vector
    masked_load = memory_writer.masked_load
    masked_store = memory_writer.masked_store
    masked_atomic = memory_writer.masked_atomic

    def header(self, parameters: Sequence[Typed]) -> str:
        attributes = " ".join(f'"{name}"="{value}"' for name, value in self.attributes.items())
        declared = ", ".join([*map(str, parameters), *self.extra_parameters])
        return f"define ptx_kernel void @{self.symbol}({declared}) {attributes}"

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name in float_writer.APPROXIMATE and op.result.dtype is t.float32:
            return float_writer.approximation(self, op.name, operands)
        if op.name in ("min", "max"):
            return self.intrinsic(f"{op.name}num", *operands)
        return super().float_operation(op, operands, width)

    def each(self, op: Op, *operands: Registers) -> Registers:
        if op.name in ("add", "sub", "mul") and op.result.dtype in float_writer.PAIRED:
            return float_writer.in_pairs(self, op, *operands)
        return super().each(op, *operands)
