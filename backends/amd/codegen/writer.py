"""Lane IR as LLVM for AMDGPU: the context, its table and its hooks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ....compiler.ir import Op, Options
from ....compiler.ir import types as t
from ....compiler.ir.types import Type
from ....compiler.lane_program import LaneProgram
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed
from ...reports import Site
from ..targets import RDNA4, AmdTarget
from . import float_writer, instructions, log_writer, thread_writer, waits
from .fences import lds_only_barriers

_APPROXIMATE = {"exp2": "exp2", "log2": "log", "rsqrt": "rsq", "sqrt": "sqrt"}
_FLAG, _VERSION = "!1", "!2"
_METADATA = [
    f'{thread_writer.LDS_ONLY} = !{{!"amdgpu-synchronize-as", !"local"}}',
    f"{_FLAG} = !{{}}",
    f'{_VERSION} = !{{i32 1, !"amdhsa_code_object_version", i32 500}}',  # which ROCm has loaded since 5.x
    f"!llvm.module.flags = !{{{_VERSION}}}",
]


@dataclass(frozen=True)
class Schedule:
    """What LLVM is told about trading registers for speed."""

    waves: int = 0  # that a SIMD should hold, or 0 for any number
    in_order: bool = False  # whether a dot's steps stay apart, instead of all their reads moving to the front


class AmdWriter(LaneWriter):
    rules = {**LaneWriter.rules, **thread_writer.RULES, **float_writer.RULES, **instructions.RULES, **log_writer.RULES}

    sync_scopes = {"program": "workgroup", "device": "agent"}
    has_inline_assembly = True
    line_emission = "LineTablesOnly"

    def __init__(self, code: LaneProgram, target: AmdTarget, options: Options, schedule: Schedule) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team, self.target, self.schedule = code.team, target, schedule
        self.extra_parameters: list[Typed] = []
        self.origins: dict[Typed, tuple[Typed, int]] = {}  # a word, and a byte of it
        self.lds_only = lds_only_barriers(code.function)
        self.loads_directly = any(op.name in waits.DIRECT_LOADS for op in code.function.body.walk())
        self.sites: list[Site] = []  # of `print` and `assert`

    def amdgcn(self, returns: str, name: str, *args: Typed | int, pure: bool = True) -> Typed:
        """An intrinsic. Python's bools are passed as i1, and its integers as i32."""
        typed = (
            arg if isinstance(arg, Typed) else self.constant(arg, t.int1 if isinstance(arg, bool) else t.int32)
            for arg in args
        )
        return self.call(returns, f"llvm.amdgcn.{name}", *typed, pure=pure)

    def program_id(self, axis: int) -> Typed:
        return self.amdgcn("i32", f"workgroup.id.{'xyz'[axis]}")

    @contextmanager
    def annotated(self, metadata: str) -> Iterator[None]:
        """Around instructions that all get this metadata."""
        outer, self.attachment = self.attachment, self.attachment + metadata
        yield
        self.attachment = outer

    def or_zeros(self, pointer: Typed, mask: Typed) -> Typed:
        """Points masked-off lanes at 16 bytes of zeros in the code object."""
        # Not a constant, or LLVM could turn the choice of address back into a branch.
        self.declarations["zeros"] = (
            "@zeros = internal addrspace(1) externally_initialized constant [16 x i8] zeroinitializer, align 16"
        )
        return self.select(mask, pointer, Typed(pointer.type, "@zeros"))

    # Hooks.

    def header(self, parameters: Sequence[Typed]) -> str:
        listed = ", ".join(map(str, [*parameters, *self.extra_parameters]))
        attributes = (
            f'"amdgpu-flat-work-group-size"="{self.team.size},{self.team.size}" "uniform-work-group-size"="true"'
        )
        # In IEEE mode, which only RDNA 4 lacks, min and max give NaN for a signalling NaN, and so each of their
        # operands would be made quiet by an instruction of its own.
        attributes += ' "amdgpu-ieee"="false"' * (self.target.family is not RDNA4)
        if self.schedule.waves:
            attributes += f' "amdgpu-waves-per-eu"="{self.schedule.waves},{self.schedule.waves}"'
        return f"define protected amdgpu_kernel void @{self.symbol}({listed}) {attributes}"

    def footer(self) -> list[str]:
        return _METADATA + waits.METADATA

    def line(self, instruction: str) -> None:
        super().line(
            instruction + waits.BESIDE_DIRECT_LOADS * (self.loads_directly and waits.accesses_lds(instruction))
        )

    def shared_pointer_at(self, address: Typed) -> Typed:
        """A kernel's LDS starts at 0, and the launch gives its size. A symbol would cost an addition at each use, and
        knowing the size, LLVM would spend more registers and overrule `waves_per_eu`."""
        return self.convert("inttoptr", address, self.shared_pointer)

    def variable(self, type: str) -> Typed:
        name = self.fresh()
        self.variables.append(f"  {name} = alloca {type}, addrspace(5)")
        return Typed("ptr addrspace(5)", name)

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.result.dtype is t.float32 and op.name in _APPROXIMATE:
            return self.amdgcn("float", f"{_APPROXIMATE[op.name]}.f32", *operands)
        if op.result.dtype is t.float32 and op.name == "div":
            return float_writer.quotient(self, *operands)
        return super().float_operation(op, operands, width)

    def repacked(self, registers: Registers, source: Type, to: Type) -> Registers:
        """Remembers the word that each narrow register came out of. LLVM would move their bytes one by one."""
        if source.bits < to.bits == 32 and all(register in self.origins for register in registers):
            groups = chunks(registers, len(registers) * source.bits // 32)
            return [self.convert("bitcast", float_writer.gathered(self, group), self.type(to)) for group in groups]
        results = super().repacked(registers, source, to)
        if to.bits < source.bits == 32:
            for word, parts in zip(registers, chunks(results, len(registers))):
                self.origins.update((part, (word, n * to.itemsize)) for n, part in enumerate(parts))
        return results

    def masked_load(self, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
        """Masked-off lanes read zeros from the code object. A branch would keep loads from being in flight together."""
        if mask.name in ("0", "1") or op.attrs.get("volatile"):
            return super().masked_load(op, pointer, mask, other)
        loaded = self.load_vector(self.or_zeros(pointer, mask), op.result.dtype, len(other))
        zero = self.constant(0, op.result.dtype)
        return [
            value if instead == zero else self.select(mask, value, instead) for value, instead in zip(loaded, other)
        ]

    def atomic_notes(self, op: Op) -> str:
        """Without this LLVM expects memory on the host, and loops over compare-and-swap. Pinned tensors need that loop:
        they are fine-grained memory, on which the hardware's float atomics may do nothing."""
        if op.attrs["scope"] == "system" or self.options.has_pinned_argument:
            return ""
        return f", !amdgpu.no.fine.grained.memory {_FLAG}, !amdgpu.ignore.denormal.mode {_FLAG}"
