"""Lane IR as LLVM for NVPTX: the common operations. What LLVM has no good form for is inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.evaluate.simulator import LaneProgram
from ....compiler.ir import CompilationError, Op, Options
from ....compiler.ir import types as t
from ....compiler.ir.numbers import bits_of
from ....compiler.ir.types import DType
from ....compiler.layout.bits import log2
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.printing import assertion_call, printf_call
from ....compiler.llvm.registers import Registers, pairs_of
from ....compiler.llvm.writer import Typed
from ..targets import TILE_ALIGNMENT, WARP, NvidiaTarget

EXTERNALS = ("vprintf", "__assertfail")  # the driver supplies these
CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
CONSTRAINTS |= {"ptr": "l", "ptr addrspace(1)": "l"}
_APPROXIMATE = {
    "exp2": "ex2.approx.ftz",
    "log2": "lg2.approx",
    "rsqrt": "rsqrt.approx.ftz",
    "sqrt": "sqrt.approx.ftz",
    "sin": "sin.approx",
    "cos": "cos.approx",
    "tanh": "tanh.approx",
    "div": "div.full",
}
_MOST_PRINTED = 32  # arguments of printf, three of which number the program
_UNIT_STEPS = 2.0**23
_PAIRED = {t.float16: "f16x2", t.bfloat16: "bf16x2", t.float8e4nv: "e4m3x2", t.float8e5: "e5m2x2"}


def converts_natively(target: NvidiaTarget, source: DType, to: DType, toward_zero: bool) -> bool:
    narrow = to if source is t.float32 else source
    available = narrow in _PAIRED and (not narrow.is_fp8() or "fp8" in target.capabilities)
    return available and not toward_zero


def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


class CommonWriter(LaneWriter):
    sync_scopes = {"program": "block", "device": "device"}
    launch_sizes_shared, shared_alignment = True, TILE_ALIGNMENT
    line_emission = "DebugDirectivesOnly"  # ptxas builds the table from `.loc`

    def __init__(self, code: LaneProgram, target: NvidiaTarget, options: Options) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team, self.target = code.team, target
        self.attributes: dict[str, object] = {"nvvm.reqntid": code.team.size}
        if options.maxnreg:
            self.attributes["nvvm.maxnreg"] = options.maxnreg
        self.extra_parameters: list[str] = []
        self.barrier = "bar.sync 0;"

    def header(self, parameters: Sequence[Typed]) -> str:
        attributes = " ".join(f'"{name}"="{value}"' for name, value in self.attributes.items())
        declared = ", ".join([*map(str, parameters), *self.extra_parameters])
        return f"define ptx_kernel void @{self.symbol}({declared}) {attributes}"

    def ptx(
        self, text: str, *inputs: Typed, outputs: Sequence[str] = (), updated: Sequence[Typed] = (), pure: bool = False
    ) -> Registers:
        """One instruction. Its operands are numbered `outputs` (types), `updated` (read and written), inputs."""
        types = [*outputs, *(register.type for register in updated)]
        constraints = [f"={CONSTRAINTS[type]}" for type in types] + [CONSTRAINTS[value.type] for value in inputs]
        constraints += [str(n) for n in range(len(outputs), len(types))] + ["~{memory}"] * (not pure)
        result = self.assembly(self.aggregate(types), text, ",".join(constraints), *inputs, *updated, pure=pure)
        return self.fields(result, types) if types else []

    def special_register(self, name: str) -> Registers:
        return [self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}", pure=True)]

    def write_thread_id(self, op: Op) -> Registers:
        return self.special_register("tid.x")

    def write_subgroup_id(self, op: Op) -> Registers:
        # ptxas knows that a shuffle from lane 0 gives every lane the same value.
        return [self._shuffle("idx", self.binary("lshr", self.write_thread_id(op)[0], log2(WARP)), self.int32(0))]

    def write_program_id(self, op: Op) -> Registers:
        return self.special_register(f"ctaid.{'xyz'[op.attrs['axis']]}")

    def write_num_programs(self, op: Op) -> Registers:
        return self.special_register(f"nctaid.{'xyz'[op.attrs['axis']]}")

    def _shuffle(self, mode: str, value: Typed, lane: Typed) -> Typed:
        return self.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", self.int32(-1), value, lane, self.int32(WARP - 1))

    def write_shuffle(self, op: Op, values: Registers, lane: Registers) -> Registers:
        return [self._shuffle("idx", value, lane[0]) for value in values]

    def write_shuffle_xor(self, op: Op, values: Registers) -> Registers:
        return [self._shuffle("bfly", value, self.int32(op.attrs["mask"])) for value in values]

    def write_nv_vote(self, op: Op, flag: Registers) -> Registers:
        return [self.call("i1", "llvm.nvvm.vote.any.sync", self.int32(-1), flag[0])]

    def write_pinned(self, op: Op, value: Registers) -> Registers:
        return self.ptx("", updated=value)

    def write_barrier(self, op: Op) -> None:
        self.ptx(self.barrier)

    def write_subgroup_barrier(self, op: Op) -> None:
        self.ptx("bar.warp.sync -1;")

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name in _APPROXIMATE and op.result.dtype is t.float32:
            text = f"{_APPROXIMATE[op.name]}.f32 {operand_list(0, len(operands) + 1)[1:-1]};"
            return self.ptx(text, *operands, outputs=["float"], pure=True)[0]
        if op.name in ("min", "max"):
            return self.intrinsic(f"{op.name}num", *operands)
        return super().float_operation(op, operands, width)

    def each(self, op: Op, *operands: Registers) -> Registers:
        """16-bit floats compute two at a time. Each step rounds, exactly as it would by way of fp32."""
        if op.name not in ("add", "sub", "mul") or op.result.dtype not in _PAIRED:
            return super().each(op, *operands)
        dtype, count = op.result.dtype, len(operands[0])
        pairs = zip(*(self.repacked(registers * (1 + count % 2), dtype, t.int32) for registers in operands))
        text = f"{op.name}.rn.{_PAIRED[dtype]} $0, $1, $2;"
        words = [self.ptx(text, *pair, outputs=["i32"], pure=True)[0] for pair in pairs]
        return self.repacked(words, t.int32, dtype)[:count]

    def _bytes_as_floats(self, values: Registers, source: DType) -> Registers:
        """Puts each byte at the low end of 2²³, where floats are 1 apart. `cvt` runs at a quarter of this speed."""
        excess, floats = 128 * source.is_int_signed(), []
        base = self.int32(bits_of(_UNIT_STEPS, t.float32))
        for pair in pairs_of(values):
            word = self.convert("zext", self.convert("bitcast", self.vector(pair), "i16"), "i32")
            unsigned = self.binary("xor", word, excess * 0x0101)
            for byte in range(2):
                (placed,) = self.ptx(f"prmt.b32 $0, $1, $2, 0x765{byte};", unsigned, base, outputs=["float"], pure=True)
                floats.append(self.binary("fsub", placed, self.constant(_UNIT_STEPS + excess, t.float32)))
        return floats

    def _bfloats_as_floats(self, values: Registers) -> Registers:
        """One instruction each, from the word that holds two. Given the halves, ptxas spends two on the upper."""
        words = [self.convert("bitcast", self.vector(pair), "i32") for pair in pairs_of(values)]
        halves = [(self.binary("shl", word, 16), self.binary("and", word, -1 << 16)) for word in words]
        return [self.convert("bitcast", half, "float") for pair in halves for half in pair]

    def write_cast(self, op: Op, values: Registers) -> Registers:
        """Narrow floats convert two at a time."""
        source, to, count = op.operands[0].dtype, op.result.dtype, len(values)
        if to is t.float32 and source.is_int() and source.bits == 8:
            return self._bytes_as_floats(values, source)[:count]
        if source is t.bfloat16:
            return self._bfloats_as_floats(values)[:count]
        if not (to in _PAIRED or source.is_fp8()):
            return self.each(op, values)
        converted: Registers = []
        for low, high in pairs_of(values):
            if source.is_fp8():
                pair = self.convert("bitcast", self.vector([low, high]), "i16")
                (word,) = self.ptx(f"cvt.rn.f16x2.{_PAIRED[source]} $0, $1;", pair, outputs=["i32"], pure=True)
                converted += [self.convert("fpext", half, "float") for half in self.elements(word, "half", 2)]
            else:
                text = f"cvt.rn{'.satfinite' * to.is_fp8()}.{_PAIRED[to]}.f32 $0, $2, $1;"
                (word,) = self.ptx(text, low, high, outputs=[f"i{2 * to.bits}"], pure=True)
                converted += self.elements(word, self.type(to), 2)
        return converted[:count]

    def write_print_lanes(self, op: Op, masks: Registers, *columns: Registers) -> None:
        form, arguments = printf_call(self, op, columns, long="ll")
        if len(arguments) + 3 > _MOST_PRINTED:
            room = _MOST_PRINTED - 3 - op.attrs["rank"]
            raise CompilationError(f"CUDA can print at most {room} such values at once: split this call", op.location)
        text = self.convert("addrspacecast", self.string(form, address_space=1), "ptr")
        program = [self.special_register(f"ctaid.{axis}")[0] for axis in "xyz"]
        record = f"{{{', '.join(['i32'] * 3 + [registers[0].type for registers in arguments])}}}"
        buffer = self.variable(record)

        def show(row: Sequence[Typed]) -> None:
            for n, value in enumerate([*program, *row]):
                self.line(f"store {value}, {self.effect('ptr', f'getelementptr {record}, {buffer}, i32 0, i32 {n}')}")
            self.call("i32", "vprintf", text, buffer)

        for mask, *row in zip(masks, *arguments):
            self.only_when(mask, show, row)

    def write_assert(self, op: Op, holds: Registers) -> None:
        def fail() -> None:
            self.call("void", "__assertfail", *assertion_call(self, op, "ptr"), Typed("i64", "1"))  # a character's size

        self.either(self.all_of(holds), list, fail)
