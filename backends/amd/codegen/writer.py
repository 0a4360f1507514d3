"""Lane IR as LLVM for AMDGPU: the common operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....compiler.evaluate.simulator import LaneProgram
from ....compiler.ir import CompilationError, Op, Options
from ....compiler.ir import types as t
from ....compiler.ir.types import DType, Type
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.registers import Registers, chunks, pairs_of
from ....compiler.llvm.writer import Typed
from ..targets import AmdTarget
from .fences import lds_only_barriers

_APPROXIMATE = {"exp2": "exp2", "log2": "log", "rsqrt": "rsq", "sqrt": "sqrt"}
_LDS_ONLY, _FLAG, _VERSION = "!0", "!1", "!2"
_METADATA = [
    f'{_LDS_ONLY} = !{{!"amdgpu-synchronize-as", !"local"}}',
    f"{_FLAG} = !{{}}",
    f'{_VERSION} = !{{i32 1, !"amdhsa_code_object_version", i32 500}}',  # which ROCm has loaded since 5.x
    f"!llvm.module.flags = !{{{_VERSION}}}",
]


@dataclass(frozen=True)
class Schedule:
    """What LLVM is told about trading registers for speed."""

    waves: int = 0  # that a SIMD should hold, or 0 for any number
    in_order: bool = False  # whether a dot's steps stay apart, instead of all their reads moving to the front


def converts_natively(target: AmdTarget, source: DType, to: DType, toward_zero: bool) -> bool:
    narrow = to if source is t.float32 else source
    available = narrow in (t.float16, t.bfloat16, *target.family.fp8)
    return available and not toward_zero and source is not t.bfloat16  # widening bf16 is only a shift


class CommonWriter(LaneWriter):
    sync_scopes = {"program": "workgroup", "device": "agent"}
    launch_sizes_shared = True  # knowing the size, LLVM would spend more registers, and overrule `waves_per_eu`
    line_emission = "LineTablesOnly"

    def __init__(self, code: LaneProgram, target: AmdTarget, options: Options, schedule: Schedule) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team, self.target, self.schedule = code.team, target, schedule
        self.extra_parameters: list[Typed] = []
        self.origins: dict[Typed, tuple[Typed, int]] = {}  # a word, and a byte of it
        self.lds_only = lds_only_barriers(code.function)

    def header(self, parameters: Sequence[Typed]) -> str:
        listed = ", ".join(map(str, [*parameters, *self.extra_parameters]))
        attributes = (
            f'"amdgpu-flat-work-group-size"="{self.team.size},{self.team.size}" "uniform-work-group-size"="true"'
        )
        if self.schedule.waves:
            attributes += f' "amdgpu-waves-per-eu"="{self.schedule.waves},{self.schedule.waves}"'
        return f"define protected amdgpu_kernel void @{self.symbol}({listed}) {attributes}"

    def footer(self) -> list[str]:
        return _METADATA

    def amdgcn(self, returns: str, name: str, *args: Typed | int, pure: bool = True) -> Typed:
        """An intrinsic. Python's bools are passed as i1, and its integers as i32."""
        typed = (
            arg if isinstance(arg, Typed) else self.constant(arg, t.int1 if isinstance(arg, bool) else t.int32)
            for arg in args
        )
        return self.call(returns, f"llvm.amdgcn.{name}", *typed, pure=pure)

    def write_thread_id(self, op: Op) -> Registers:
        return [self.amdgcn("i32", "workitem.id.x")]

    def write_subgroup_id(self, op: Op) -> Registers:
        wave = self.binary("udiv", self.write_thread_id(op)[0], self.team.subgroup_size)
        return [self.amdgcn("i32", "readfirstlane.i32", wave)]

    def program_id(self, axis: int) -> Typed:
        return self.amdgcn("i32", f"workgroup.id.{'xyz'[axis]}")

    def write_program_id(self, op: Op) -> Registers:
        return [self.program_id(op.attrs["axis"])]

    def write_num_programs(self, op: Op) -> Registers:
        """The hidden arguments, which the runtime fills in, start with the grid."""
        hidden = self.amdgcn("ptr addrspace(4)", "implicitarg.ptr")
        field = self.pure(hidden.type, f"getelementptr inbounds i32, {hidden}, i32 {op.attrs['axis']}")
        return [self.pure("i32", f"load i32, {field}, align 4")]

    def _barrier(self, scope: str, name: str, lds_only: bool) -> None:
        note = f", !mmra {_LDS_ONLY}" * lds_only
        self.line(f'fence syncscope("{scope}") release{note}')
        self.amdgcn("void", name)
        self.line(f'fence syncscope("{scope}") acquire{note}')

    def write_barrier(self, op: Op) -> None:
        self._barrier("workgroup", "s.barrier", op in self.lds_only)

    def write_subgroup_barrier(self, op: Op) -> None:
        self._barrier("wavefront", "wave.barrier", True)

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.result.dtype is t.float32 and op.name in _APPROXIMATE:
            return self.amdgcn("float", f"{_APPROXIMATE[op.name]}.f32", *operands)
        if op.result.dtype is t.float32 and op.name == "div":
            return self._quotient(*operands)
        return super().float_operation(op, operands, width)

    def _quotient(self, x: Typed, y: Typed) -> Typed:
        """The reciprocal instruction neither takes nor gives subnormals, so both are scaled away from them."""
        size, scale = self.intrinsic("fabs", y), self.constant(1.0, t.float32)
        for test, limit, factor in (("ogt", 2.0**126, 0.25), ("olt", 2.0**-126, 2.0**24)):
            beyond = self.compare(f"fcmp {test}", size, self.constant(limit, t.float32))
            scale = self.select(beyond, self.constant(factor, t.float32), scale)
        reciprocal = self.amdgcn("float", "rcp.f32", self.binary("fmul", y, scale))
        return self.binary("fmul", self.binary("fmul", x, scale), reciprocal)

    def repacked(self, registers: Registers, source: Type, to: Type) -> Registers:
        """Remembers the word that each narrow register came out of. LLVM would move their bytes one by one."""
        if source.bits < to.bits == 32 and all(register in self.origins for register in registers):
            groups = chunks(registers, len(registers) * source.bits // 32)
            return [self.convert("bitcast", self._gathered(group), self.type(to)) for group in groups]
        results = super().repacked(registers, source, to)
        if to.bits < source.bits == 32:
            for word, parts in zip(registers, chunks(results, len(registers))):
                self.origins.update((part, (word, n * to.itemsize)) for n, part in enumerate(parts))
        return results

    def _gathered(self, parts: Registers) -> Typed:
        """One word from two or four narrow registers."""

        def picked(low: Typed, high: Typed, *places: int) -> Typed:
            """Bytes 0 to 3 are those of `low`, and 4 to 7 those of `high`."""
            low, high = (self.convert("bitcast", word, "i32") for word in (low, high))
            return self.amdgcn("i32", "perm", high, low, int.from_bytes(bytes(places), "little"))

        words, at = zip(*(self.origins[part] for part in parts))
        if len(set(words)) == 1 and at == tuple(range(0, 4, 4 // len(parts))):
            return words[0]
        if len(parts) == 2:
            return picked(words[0], words[1], at[0], at[0] + 1, at[1] + 4, at[1] + 5)
        # Halves first: in a transposition, each of these two serves the next word as well.
        low, high = (
            picked(words[n], words[n + 1], at[n] & 2, at[n] | 1, at[n + 1] & 2 | 4, at[n + 1] | 5) for n in (0, 2)
        )
        return picked(low, high, *(2 * n + place % 2 for n, place in enumerate(at)))

    def write_cast(self, op: Op, values: Registers) -> Registers:
        """Narrow floats convert two at a time."""
        source, to, count = op.operands[0].dtype, op.result.dtype, len(values)
        if not (source.is_fp8() or to.is_floating() and to.bits < 32):
            return self.each(op, values)
        converted: Registers = []
        for pair in pairs_of(values):
            if source.is_fp8():
                word = self.convert("zext", self.convert("bitcast", self.vector(pair), "i16"), "i32")
                name = f"cvt.pk.f32.{self._fp8_name(source)}"
                converted += self.elements(self.amdgcn("<2 x float>", name, word, False), "float", 2)
            elif to.is_fp8():
                clamped = [self._saturated(value, to) for value in pair]
                word = self.amdgcn("i32", f"cvt.pk.{self._fp8_name(to)}.f32", *clamped, 0, False)
                converted += self.repacked([word], t.int32, to)[:2]
            else:
                word = self.convert("bitcast", self.narrow_cast(op, self.vector(pair), 2), "i32")
                converted += self.repacked([word], t.int32, to)
        return converted[:count]

    def _fp8_name(self, dtype: DType) -> str:
        return ("fp8", "bf8")[self.target.family.fp8.index(dtype)]

    def _saturated(self, value: Typed, to: DType) -> Typed:
        """The instruction would turn what is too large into NaN or infinity."""
        largest = {t.float8e4nv: 448.0, t.float8e4b8: 240.0}.get(to, 57344.0)
        limits = (self.constant(limit, t.float32) for limit in (-largest, largest))
        clamped = self.amdgcn("float", "fmed3.f32", value, *limits)
        return self.select(self.compare("fcmp uno", value, value), value, clamped)

    def masked_load(self, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
        """Masked-off lanes read zeros from the code object. A branch would keep loads from being in flight together."""
        if mask.name in ("0", "1") or op.attrs.get("volatile"):
            return super().masked_load(op, pointer, mask, other)
        # Not a constant, or LLVM could turn the choice of address back into a branch.
        self.declarations["zeros"] = (
            "@zeros = internal addrspace(1) externally_initialized constant [16 x i8] zeroinitializer, align 16"
        )
        loaded = self.load_vector(
            self.select(mask, pointer, Typed(pointer.type, "@zeros")), op.result.dtype, len(other)
        )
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

    def write_inline_asm(self, op: Op, *operands: Registers) -> None:
        raise CompilationError(
            f"inline assembly is not available on {self.target.name}, since llvmlite has no assembler for it: "
            "write the operation with tl's own functions",
            op.location,
        )
