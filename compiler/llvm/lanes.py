"""Lane IR as an LLVM kernel: the context that every rule writes through, the table of rules, and a back end's hooks.

Vectors of registers become scalars here, and `take` only renames them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from ..ir import Block, CompilationError, Function, Op, Options, Value
from ..ir.rules import Rule, offer_as_methods, rules_with_methods
from ..ir.types import Type, int32, integer
from . import control_flow, memory
from .arithmetic import ArithmeticWriter
from .line_table import LineTable
from .registers import RULES as REGISTER_RULES
from .registers import Registers, chunks
from .writer import Typed, symbol, vector_of

_ROLLED = "!999"  # a metadata node, between a back end's own and the line table's
_MOST_UNNAMED_FIELDS = 4


class LaneWriter(ArithmeticWriter):
    """A rule gets this context, an operation and each operand's registers, and returns the results' registers.

    A back end subclasses this once. It supplies `header`, and adds to `rules` those for `thread_id`, `subgroup_id`,
    `program_id`, `num_programs`, the shuffles, the barriers, `print_lanes`, `assert` and its own operations. A method
    `write_<name>` (dots become underscores) counts as a rule too.
    """

    rules: Mapping[str, Rule] = {**REGISTER_RULES, **control_flow.RULES, **memory.RULES}

    global_pointer = "ptr addrspace(1)"
    shared_pointer = "ptr addrspace(3)"
    shared_alignment = 1024  # at least `Hardware.tile_alignment`
    launch_sizes_shared = False  # whether shared memory's size comes from the launch, and not from the binary
    sync_scopes: dict[str, str] = {}  # LLVM's names for "program", "device" and "system", where it has one
    has_inline_assembly = False  # whether LLVM can write any for this target
    llvm_contracts = False  # passes/contraction.py has done so
    line_emission: str | None = None  # see LineTable; None leaves the binary without line information

    def __init__(self, function: Function, options: Options, shared_bytes: int) -> None:
        super().__init__(options)
        self.rules = rules_with_methods(self.rules, type(self), "write_")
        self.function, self.symbol, self.shared_bytes = function, symbol(function.name), shared_bytes
        self.values: dict[Value, Registers] = {}
        self.variables: list[str] = []
        emission, kernel = self.line_emission, function.location
        self.line_table = LineTable(self.symbol, kernel, emission) if emission and kernel else None

    def text(self) -> str:
        parameters = []
        for n, arg in enumerate(self.function.body.args):
            # A bool is passed as a byte.
            parameters.append(Typed(self.type(integer(8) if arg.dtype.bits == 1 else arg.dtype), f"%arg{n}"))
            self.values[arg] = [self.convert("trunc", parameters[-1], self.type(arg.dtype))]
        self.write(self.function.body)
        self.line("ret void")
        self.lines[:0] = self.variables
        header, footer = self.header(parameters), self.footer()
        if self.line_table:
            header, footer = f"{header} !dbg {self.line_table.function}", [*footer, *self.line_table.metadata()]
        return self.module(header, footer)

    def write(self, block: Block) -> list[Registers]:
        outer = self.attachment
        for op in block.ops:
            self.attachment = self.line_table.attachment(op.location) if self.line_table and op.location else outer
            operands = [self.values[value] for value in op.operands]
            rule = self.rules.get(op.name)
            results: Any = rule(self, op, *operands) if rule else self.each(op, *operands)
            listed: Any = [results] if len(op.results) == 1 and not op.regions else results or ()
            self.values.update(zip(op.results, listed))
        self.attachment = outer
        return [self.values[value] for value in block.yields]

    # Hooks. `ArithmeticWriter` has those for arithmetic.

    def header(self, parameters: Sequence[Typed]) -> str:
        """The `define` line, without its brace."""
        raise NotImplementedError

    def footer(self) -> list[str]:
        return []

    def each(self, op: Op, *operands: Registers) -> Registers:
        """An operation with no rule, a register at a time."""
        if not op.definition.elementwise:
            raise CompilationError(f"this target cannot do `{op.name}`", op.location)
        done = {arguments: self.elementwise(op, arguments) for arguments in dict.fromkeys(zip(*operands))}
        return [done[arguments] for arguments in zip(*operands)]

    def load_vector(self, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
        return memory.load_vector(self, pointer, dtype, count, volatile)

    def store_vector(self, pointer: Typed, registers: Registers, dtype: Type) -> None:
        memory.store_vector(self, pointer, registers, dtype)

    def masked_load(self, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
        return memory.masked_load(self, op, pointer, mask, other)

    def masked_store(self, op: Op, pointer: Typed, mask: Typed, values: Registers) -> None:
        memory.masked_store(self, op, pointer, mask, values)

    def masked_atomic(self, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
        return memory.masked_atomic(self, op, pointer, mask, *values)

    def atomic_notes(self, op: Op) -> str:
        """Metadata for an `atomicrmw`, each item after a comma."""
        return ""

    def shared_add(self, pointer: Typed, value: Typed) -> None:
        memory.shared_add(self, pointer, value)

    # Shared memory.

    def declare_shared(self) -> str:
        if self.launch_sizes_shared:
            return f"@shared = external addrspace(3) global [0 x i8], align {self.shared_alignment}"
        return f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align {self.shared_alignment}"

    def shared_pointer_at(self, address: Typed) -> Typed:
        self.declarations.setdefault("shared", self.declare_shared())
        return self.pure(self.shared_pointer, f"getelementptr inbounds i8, {self.shared_pointer} @shared, {address}")

    def shared_pointers(self, op: Op, addresses: Registers) -> Registers:
        type, pointers = self.shared_pointer, []
        for address, offset in zip(addresses, op.attrs.get("offsets") or [0] * len(addresses)):
            pointer = self.shared_pointer_at(address)
            pointers.append(
                self.pure(type, f"getelementptr inbounds i8, {pointer}, i32 {offset}") if offset else pointer
            )
        return pointers

    # Registers, and how they are packed into vectors and words.

    def all_of(self, flags: Registers) -> Typed:
        return reduce(partial(self.binary, "and"), dict.fromkeys(flags))

    def int32(self, value: int) -> Typed:
        return self.constant(value, int32)

    def variable(self, type: str) -> Typed:
        name = self.fresh()
        self.variables.append(f"  {name} = alloca {type}")
        return Typed("ptr", name)

    def vector(self, registers: Sequence[Typed]) -> Typed:
        if len(registers) == 1:
            return registers[0]
        result = Typed(vector_of(registers[0].type, len(registers)), "poison")
        for n, register in enumerate(registers):
            result = self.pure(result.type, f"insertelement {result}, {register}, i32 {n}")
        return result

    def elements(self, vector: Typed, element: str, count: int) -> Registers:
        """The registers of type `element` that a value's bits make up."""
        if count == 1:
            return [self.convert("bitcast", vector, element)]
        vector = self.convert("bitcast", vector, vector_of(element, count))
        return [self.pure(element, f"extractelement {vector}, i32 {n}") for n in range(count)]

    def fields(self, aggregate: Typed, types: Sequence[str]) -> Registers:
        if len(types) == 1:
            return [aggregate]
        extraction = f"extractvalue {aggregate}"
        return [self.effect(type, f"{extraction}, {n}") for n, type in enumerate(types)]

    def aggregate(self, types: Sequence[str]) -> str:
        """A long one gets a name, since each `extractvalue` repeats it. An intrinsic cannot return such a one."""
        if len(types) <= 1:
            return types[0] if types else "void"
        literal = f"{{{', '.join(types)}}}"
        if len(types) <= _MOST_UNNAMED_FIELDS or len(set(types)) > 1 or not types[0].isalnum():
            return literal
        name = f"%{types[0]}x{len(types)}"
        self.declarations[name] = f"{name} = type {literal}"
        return name

    def repacked(self, registers: Registers, source: Type, to: Type) -> Registers:
        if source.is_ptr():
            registers = [self.convert("ptrtoint", register, "i64") for register in registers]
        element = "i64" if to.is_ptr() else self.type(to)
        if source.bits >= to.bits:
            parts = [
                part for register in registers for part in self.elements(register, element, source.bits // to.bits)
            ]
        else:
            groups = chunks(registers, len(registers) * source.bits // to.bits)
            parts = [self.convert("bitcast", self.vector(group), element) for group in groups]
        return [self.convert("inttoptr", part, self.global_pointer) for part in parts] if to.is_ptr() else parts

    def word_type(self, dtype: Type, count: int) -> Type:
        """The type in which `count` registers travel together: whole 32-bit words where they fill them."""
        return dtype if dtype.bits >= 32 or dtype.bits == 1 else integer(min(32, dtype.bits * count))

    # Narrow registers cross from block to block packed, or each would take a whole register.
    def packed(self, values: Sequence[Value], registers: Sequence[Registers]) -> Registers:
        pairs = ((v.dtype, self.word_type(v.dtype, v.type.numel), own) for v, own in zip(values, registers))
        return [word for dtype, to, own in pairs for word in (own if dtype == to else self.repacked(own, dtype, to))]

    def unpacked(self, values: Sequence[Value], words: Registers) -> list[Registers]:
        supply, found = iter(words), []
        for value in values:
            word = self.word_type(value.dtype, value.type.numel)
            own = [next(supply) for _ in range(value.type.numel * value.dtype.bits // word.bits)]
            found.append(own if word == value.dtype else self.repacked(own, word, value.dtype))
        return found

    # Branches and loops.

    def either(self, condition: Typed, then: Callable[[], Any], otherwise: Callable[[], Any] = list) -> Registers:
        """A branch. Each arm returns the registers that it hands on, if any."""
        labels, arms = [self.fresh("b") for _ in range(3)], []
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, build in zip(labels, (then, otherwise)):
            self.start_block(label)
            with self.scope():
                arms.append((build() or [], self.label))
            self.line(f"br label %{labels[2]}")
        self.start_block(labels[2])
        (left, from_left), (right, from_right) = arms
        phis = (f"phi {a.type} [{a.name}, %{from_left}], [{b.name}, %{from_right}]" for a, b in zip(left, right))
        return [self.effect(register.type, phi) for register, phi in zip(left, phis)]

    def when(self, mask: Typed, action: Callable[[], Any], otherwise: Sequence[Typed] = ()) -> Registers:
        """What `action` returns in the lanes where `mask` holds, and `otherwise` in the rest."""
        if mask.name in ("0", "1"):
            return action() if mask.name == "1" else list(otherwise)
        return self.either(mask, action, lambda: list(otherwise))

    def only_when(self, mask: Typed, action: Callable[..., object], *args: Any) -> None:
        """Do `action(*args)` in the lanes where `mask` holds."""

        def act() -> None:
            action(*args)

        self.when(mask, act)

    def repeat(
        self,
        initial: Registers,
        test: Callable[[Registers], Typed],
        body: Callable[[Registers], Registers],
        rolled: bool = False,
    ) -> Registers:
        """A loop. If it is `rolled`, no later stage may unroll it."""
        if rolled:
            self.declarations[_ROLLED] = f'{_ROLLED} = distinct !{{{_ROLLED}, !{{!"llvm.loop.unroll.disable"}}}}'
        (head, inside, after), before = (self.fresh("b") for _ in range(3)), self.label
        self.line(f"br label %{head}")
        self.start_block(head)
        position, carried = len(self.lines), [Typed(value.type, self.fresh()) for value in initial]
        self.lines.append("")  # for the phis, which need the body's last block
        self.line(f"br {test(carried)}, label %{inside}, label %{after}")
        self.start_block(inside)
        with self.scope():
            following = body(carried)
        self.lines[position] = "\n".join(
            f"  {own.name} = phi {own.type} [{first.name}, %{before}], [{last.name}, %{self.label}]"
            for own, first, last in zip(carried, initial, following)
        )
        self.line(f"br label %{head}" + f", !llvm.loop {_ROLLED}" * rolled)
        self.start_block(after)
        return carried


offer_as_methods(LaneWriter, "write_", LaneWriter.rules)
