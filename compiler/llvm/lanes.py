"""Lane IR as an LLVM kernel. Vectors of registers become scalars here, and `take` only renames them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..ir import Block, CompilationError, Function, Op, Options, Value
from ..ir.types import Type, int32, integer
from .arithmetic import ArithmeticWriter
from .line_table import LineTable
from .writer import Typed, symbol, vector_of

Registers = list[Typed]
_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def chunks(registers: Registers, count: int) -> list[Registers]:
    """`count` equal shares."""
    size = len(registers) // count
    return [registers[start : start + size] for start in range(0, len(registers), size)]


class LaneWriter(ArithmeticWriter):
    """The method `write_<name>` (dots become underscores) writes an operation, given each operand's registers.

    A back end supplies those for `thread_id`, `subgroup_id`, `program_id`, `num_programs`, the shuffles, the barriers,
    `print_lanes`, `assert` and its own operations, and `header`.
    """

    global_pointer = "ptr addrspace(1)"
    shared_pointer = "ptr addrspace(3)"
    sync_scopes: dict[str, str] = {}  # LLVM's names for "program", "device" and "system", where it has one
    line_emission: str | None = None  # see LineTable; None leaves the binary without line information

    def __init__(self, function: Function, options: Options, shared_bytes: int) -> None:
        super().__init__(options)
        self.function, self.shared_bytes, self.symbol = function, shared_bytes, symbol(function.name)
        self.values: dict[Value, Registers] = {}
        self.variables: list[str] = []
        emission, kernel = self.line_emission, function.location
        self.line_table = LineTable(self.symbol, kernel, emission) if emission and kernel else None

    def header(self, parameters: Sequence[Typed]) -> str:
        """The `define` line, without its brace."""
        raise NotImplementedError

    def footer(self) -> list[str]:
        return []

    def declare_shared(self) -> str:
        return f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align 1024"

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
            method = getattr(self, f"write_{op.name.replace('.', '_')}", None)
            results: Any = method(op, *operands) if method else self.each(op, *operands)
            listed: Any = [results] if len(op.results) == 1 and not op.regions else results or ()
            self.values.update(zip(op.results, listed))
        self.attachment = outer
        return [self.values[value] for value in block.yields]

    def each(self, op: Op, *operands: Registers) -> Registers:
        if not op.definition.elementwise:
            raise CompilationError(f"this target cannot do `{op.name}`", op.location)
        done: dict[tuple[Typed, ...], Typed] = {}
        for arguments in zip(*operands):
            if arguments not in done:
                done[arguments] = self.elementwise(op, arguments)
        return [done[arguments] for arguments in zip(*operands)]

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
        return [self.effect(type, f"extractvalue {aggregate}, {n}") for n, type in enumerate(types)]

    @staticmethod
    def aggregate(types: Sequence[str]) -> str:
        return "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"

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

    def write_constant(self, op: Op) -> Registers:
        return [self.constant(op.attrs["value"], op.result.dtype)] * op.result.type.numel

    def write_literal(self, op: Op) -> Registers:
        return [self.constant(value, op.result.dtype) for value in op.attrs["values"]]

    def write_broadcast(self, op: Op, value: Registers) -> Registers:
        return value * op.result.type.numel

    def write_take(self, op: Op, *operands: Registers) -> Registers:
        registers, indices = [register for operand in operands for register in operand], op.attrs["indices"]
        return [registers[indices]] if isinstance(indices, int) else [registers[index] for index in indices]

    def write_repack(self, op: Op, registers: Registers) -> Registers:
        return self.repacked(registers, op.operands[0].dtype, op.result.dtype)

    def write_pinned(self, op: Op, value: Registers) -> Registers:
        return value

    def write_cell_new(self, op: Op, initial: Registers) -> Registers:
        cell = [self.variable("i32")]
        self.write_cell_set(op, cell, initial)
        return cell

    def write_cell_get(self, op: Op, cell: Registers) -> Registers:
        return [self.effect("i32", f"load i32, {cell[0]}")]

    def write_cell_set(self, op: Op, cell: Registers, value: Registers) -> None:
        self.line(f"store {value[0]}, {cell[0]}")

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
        """Do something only in the lanes where `mask` holds."""
        if mask.name in ("0", "1"):
            return action() if mask.name == "1" else list(otherwise)
        return self.either(mask, action, lambda: list(otherwise))

    def write_if(self, op: Op, condition: Registers) -> list[Registers]:
        then, otherwise = (lambda r=region: self.packed(r.yields, self.write(r)) for region in op.regions)  # type: ignore[misc]
        return self.unpacked(op.results, self.either(condition[0], then, otherwise))

    def _loop(
        self, initial: Registers, test: Callable[[Registers], Typed], body: Callable[[Registers], Registers]
    ) -> Registers:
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
        self.line(f"br label %{head}")
        self.start_block(after)
        return carried

    def _enter(self, region: Block, words: Registers) -> list[Registers]:
        self.values.update(zip(region.args, self.unpacked(region.args, words)))
        return self.write(region)

    def write_for(self, op: Op, trips: Registers, *initial: Registers) -> list[Registers]:
        (region,) = op.regions

        def body(carried: Registers) -> Registers:
            following = self.packed(region.yields, self._enter(region, carried))
            return [self.binary("add nuw nsw", carried[0], 1), *following]

        start = [Typed(trips[0].type, "0"), *self.packed(op.results, initial)]
        carried = self._loop(start, lambda carried: self.compare("icmp slt", carried[0], trips[0]), body)
        return self.unpacked(op.results, carried[1:])

    def write_while(self, op: Op, *initial: Registers) -> list[Registers]:
        test, body = op.regions
        carried = self._loop(
            self.packed(op.results, initial),
            lambda carried: self._enter(test, carried)[0][0],
            lambda carried: self.packed(body.yields, self._enter(body, carried)),
        )
        return self.unpacked(op.results, carried)

    def load_vector(self, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
        word = self.word_type(dtype, count)
        words = count * dtype.bits // word.bits
        type = self.type(word, words if words > 1 else None)
        loaded = self.effect(type, f"load {'volatile ' * volatile}{type}, {pointer}, align {count * dtype.itemsize}")
        return self.repacked(self.elements(loaded, self.type(word), words), word, dtype)

    def store_vector(self, pointer: Typed, registers: Registers, dtype: Type) -> None:
        words = self.repacked(registers, dtype, self.word_type(dtype, len(registers)))
        self.line(f"store {self.vector(words)}, {pointer}, align {len(registers) * dtype.itemsize}")

    def masked_load(self, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
        dtype, count = op.result.dtype, len(other)
        word = self.word_type(dtype, count)

        def load() -> Registers:
            return self.repacked(self.load_vector(pointer, dtype, count, op.attrs.get("volatile", False)), dtype, word)

        return self.repacked(self.when(mask, load, self.repacked(other, dtype, word)), word, dtype)

    def masked_store(self, op: Op, pointer: Typed, mask: Typed, values: Registers) -> None:
        self.when(mask, lambda: self.store_vector(pointer, values, op.operands[2].dtype))

    def atomic_notes(self, op: Op) -> str:
        """Metadata for an `atomicrmw`, each item after a comma."""
        return ""

    def masked_atomic(self, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
        dtype, kind, scope = op.result.dtype, op.attrs.get("kind"), self.sync_scopes.get(op.attrs["scope"])
        (value,), ordering = values[-1], f'syncscope("{scope}") ' * bool(scope) + _ORDERINGS[op.attrs["order"]]

        def update() -> Registers:
            if kind is None:
                failure = "acquire" if op.attrs["order"] in ("acquire", "acq_rel") else "monotonic"
                pair = self.effect(
                    f"{{{value.type}, i1}}", f"cmpxchg {pointer}, {values[0][0]}, {value} {ordering} {failure}"
                )
                return self.fields(pair, [value.type, "i1"])[:1]
            name = "fadd" if dtype.is_floating() else "u" * (kind in ("min", "max") and dtype.is_int_unsigned()) + kind
            operand = self.convert("bitcast", value, {"fp16": "half", "bf16": "bfloat"}.get(dtype.name, value.type))
            old = self.effect(operand.type, f"atomicrmw {name} {pointer}, {operand} {ordering}{self.atomic_notes(op)}")
            return [self.convert("bitcast", old, value.type)]

        return self.when(mask, update, [self.constant(0, dtype)])

    def _per_vector(
        self, access: Callable[..., Any], op: Op, pointers: Registers, masks: Registers, *values: Registers
    ) -> Registers:
        shares = zip(pointers, masks, *(chunks(registers, len(pointers)) for registers in values))
        return [register for share in shares for register in access(op, *share) or ()]

    def write_global_load(self, op: Op, *operands: Registers) -> Registers:
        return self._per_vector(self.masked_load, op, *operands)

    def write_global_store(self, op: Op, *operands: Registers) -> None:
        self._per_vector(self.masked_store, op, *operands)

    def write_global_atomic(self, op: Op, *operands: Registers) -> Registers:
        return self._per_vector(self.masked_atomic, op, *operands)

    def shared_pointers(self, op: Op, addresses: Registers) -> Registers:
        self.declarations.setdefault("shared", self.declare_shared())
        type, pointers = self.shared_pointer, []
        for address, offset in zip(addresses, op.attrs.get("offsets") or [0] * len(addresses)):
            pointer = self.pure(type, f"getelementptr inbounds i8, {type} @shared, {address}")
            pointers.append(
                self.pure(type, f"getelementptr inbounds i8, {pointer}, i32 {offset}") if offset else pointer
            )
        return pointers

    def write_shared_base(self, op: Op) -> Registers:
        return [self.int32(op.attrs["buffer"].offset)]

    def write_shared_load(self, op: Op, addresses: Registers) -> Registers:
        count, pointers = op.result.type.numel // len(addresses), self.shared_pointers(op, addresses)
        return [register for pointer in pointers for register in self.load_vector(pointer, op.result.dtype, count)]

    def write_shared_store(self, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
        def store() -> None:
            for pointer, share in zip(self.shared_pointers(op, addresses), chunks(values, len(addresses))):
                self.store_vector(pointer, share, op.operands[1].dtype)

        self.when(mask[0], store)

    def write_shared_add(self, op: Op, addresses: Registers, values: Registers, masks: Registers) -> None:
        scope = self.sync_scopes.get("program")
        for pointer, value, mask in zip(self.shared_pointers(op, addresses), values, masks):
            update = f"atomicrmw add {pointer}, {value} " + f'syncscope("{scope}") ' * bool(scope) + "monotonic"
            self.when(mask, lambda: self.line(update))  # noqa: B023
