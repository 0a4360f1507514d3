"""Structured control flow, variables and vector memory accesses, as LLVM text.

`add` and `mul` carry `nsw`, so they are for positions and sizes, never for a kernel's own numbers. Those get no `nsw`,
no `inbounds` and no fast-math flag but `contract`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....compiler.ir import Block, Op, Options
from ....compiler.ir.types import Shape, float64, int1
from ....compiler.llvm.arithmetic import ArithmeticWriter
from ....compiler.llvm.writer import Typed, mangled, vector_of
from ..host import CACHE_LINE, Processor
from . import outlining

TRUE, FALSE = Typed("i1", "true"), Typed("i1", "false")
NULL = Typed("ptr", "null")


def i64(number: int | Typed) -> Typed:
    return number if isinstance(number, Typed) else Typed("i64", str(number))


def i32(number: int) -> Typed:
    return Typed("i32", str(number))


ZERO = i64(0)


def element_type(type: str) -> str:
    return type.split(" x ")[-1].rstrip(">")


def width_of(value: Typed) -> int:
    return int(value.type[1:].split(" x ")[0])


class Variable(NamedTuple):
    """A stack slot, which LLVM turns back into a register."""

    address: str
    type: str


class VectorWriter(ArithmeticWriter):
    def __init__(self, options: Options, processor: Processor) -> None:
        super().__init__(options)
        self.processor = processor
        self.lanes = processor.vector_bytes // 4  # in a vector of 32-bit elements
        self.known: ChainMap[Hashable, Typed] = (
            ChainMap()
        )  # what callers have worked out, for as long as it is in scope
        self._slots: list[str] = []
        self._types: dict[str, str] = {}  # of the function's values, by name
        self._parts: list[slice] = []  # of its lines, which may become functions of their own

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        with super().scope():
            yield
        self.known = self.known.parents

    @contextmanager
    def function(
        self, returns: str, name: str, parameters: Sequence[object], inlining: str = "noinline", loops: int = 0
    ) -> Iterator[None]:
        """`loops` counts those of the kernel itself."""
        self.lines, self._slots, self.label = [], [], "entry"
        self._types, self._parts = {words[-1]: words[0] for words in (str(p).split() for p in parameters)}, []
        with self.scope():
            yield
        if len(self.lines) > outlining.LONGEST_FUNCTION or loops > outlining.MOST_LOOPS:
            self._outline(name)
        self._define(returns, name, parameters, inlining, [*self._slots, *self.lines])

    def end_part(self, start: int) -> int:
        """Offers the lines from `start`, which must be whole statements, for outlining. Says where the next begins."""
        if len(self.lines) - start < outlining.SHORTEST_PART:
            return start
        holds_a_part = self._parts and self._parts[-1].stop > start
        if not holds_a_part and not any(line.startswith("  ret ") for line in self.lines[start:]):
            self._parts.append(slice(start, len(self.lines)))
        return len(self.lines)

    def _outline(self, name: str) -> None:
        everywhere, slots = outlining.mentions(self.lines), {line.split()[0]: line for line in self._slots}
        for part in reversed(self._parts):
            own_name = f"{name}.part{part.start}"
            outlined = outlining.outline(own_name, self.lines[part], everywhere, slots, self._types)
            self._define("internal void", own_name, outlined.parameters, "noinline", outlined.body)
            self.lines[part] = outlined.call
            self._slots += outlined.slots

    def _define(self, returns: str, name: str, parameters: Sequence[object], inlining: str, body: list[str]) -> None:
        # Without the preference, LLVM splits 512-bit vectors in two on most processors that have them.
        attributes = f'{inlining} nounwind "prefer-vector-width"="{8 * self.processor.vector_bytes}"'
        attributes += ' "no-builtins"'  # or it would split a loop's copying off into a call of memcpy
        header = f"define {returns} @{name}({', '.join(map(str, parameters))}) {attributes} {{"
        self.declarations[name] = "\n".join([header, "entry:", *body, "}"])

    def effect(self, type: str, instruction: str) -> Typed:
        result = super().effect(type, instruction)
        self._types[result.name] = type
        return result

    def text(self) -> str:
        return "\n".join([*self.declarations.values(), ""])

    def at_entry(self, instruction: str) -> Typed:
        """A pointer that is computed before anything else in the function."""
        name = self.fresh()
        self._slots.append(f"  {name} = {instruction}")
        self._types[name] = "ptr"
        return Typed("ptr", name)

    def on_stack(self, type: str, alignment: int = 0) -> Typed:
        return self.at_entry(f"alloca {type}" + f", align {alignment}" * bool(alignment))

    def variable(self, initial: Typed) -> Variable:
        variable = Variable(self.on_stack(initial.type).name, initial.type)
        self.set(variable, initial)
        return variable

    def get(self, variable: Variable) -> Typed:
        return self.effect(variable.type, f"load {variable.type}, ptr {variable.address}")

    def set(self, variable: Variable, value: Typed) -> None:
        self.line(f"store {value}, ptr {variable.address}")

    def branch(self, condition: Typed, then: Callable[[], object], otherwise: Callable[[], object] = tuple) -> None:
        if condition in (TRUE, FALSE):
            (then if condition == TRUE else otherwise)()
            return
        labels, end = [self.fresh("then"), self.fresh("else")], self.fresh("join")
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, build in zip(labels, (then, otherwise)):
            self.start_block(label)
            with self.scope():
                build()
            self.line(f"br label %{end}")
        self.start_block(end)

    def choose(self, condition: Typed, type: str, then: Callable[[], Typed], otherwise: Callable[[], Typed]) -> Typed:
        """A `select` that runs only the side that it takes."""
        result = self.variable(Typed(type, "undef"))
        self.branch(condition, lambda: self.set(result, then()), lambda: self.set(result, otherwise()))
        return self.get(result)

    def expect(self, condition: Typed, usual: Typed) -> Typed:
        """The same condition, with a hint that puts the usual side of a branch in line."""
        return condition if condition in (TRUE, FALSE) else self.call("i1", "llvm.expect.i1", condition, usual)

    def keep_branch(self) -> None:
        """Stops LLVM from replacing the branch around this point with straight code."""
        self.assembly("void", "", "")

    def leave(self, returned: Typed | None = None) -> None:
        """Return early."""
        self.line(f"ret {returned or 'void'}")
        self.start_block(self.fresh("unreached"))

    @contextmanager
    def repeat(self, test: Callable[[], Typed]) -> Iterator[None]:
        head, body, end = self.fresh("test"), self.fresh("body"), self.fresh("done")
        self.line(f"br label %{head}")
        self.start_block(head)
        with self.scope():
            self.line(f"br {test()}, label %{body}, label %{end}")
            self.start_block(body)
            yield
        self.line(f"br label %{head}")
        self.start_block(end)

    @contextmanager
    def count(self, start: int | Typed, stop: int | Typed, step: int = 1) -> Iterator[Typed]:
        """`for index in range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            with self.scope():
                yield i64(start)
            return
        counter = self.variable(i64(start))
        with self.repeat(lambda: self.test("slt", self.get(counter), stop)):
            index = self.get(counter)
            yield index
            self.set(counter, self.add(index, step))

    @contextmanager
    def each_index(self, shape: Shape) -> Iterator[tuple[Typed, ...]]:
        with self.scope(), ExitStack() as loops:
            yield tuple(loops.enter_context(self.count(0, size)) for size in shape)

    def add(self, left: Typed, right: Typed | int) -> Typed:
        return left if right in (0, ZERO) else i64(right) if left == ZERO else self.binary("add nsw", left, right)

    def mul(self, left: Typed, right: Typed | int) -> Typed:
        return left if right == 1 or left == ZERO else self.binary("mul nsw", left, right)

    def least(self, *numbers: Typed) -> Typed:
        return numbers[0] if len(numbers) == 1 else self.intrinsic("smin", numbers[0], self.least(*numbers[1:]))

    def test(self, predicate: str, left: Typed, right: Typed | int) -> Typed:
        return self.compare(
            f"icmp {predicate}", left, Typed(left.type, str(right)) if isinstance(right, int) else right
        )

    def all_of(self, conditions: Iterable[Typed]) -> Typed:
        result = TRUE
        for condition in conditions:
            if condition != TRUE:
                result = condition if result == TRUE else self.binary("and", result, condition)
        return result

    def negate(self, condition: Typed) -> Typed:
        return {TRUE: FALSE, FALSE: TRUE}.get(condition) or self.binary("xor", condition, TRUE)

    def splat(self, scalar: Typed, width: int | None) -> Typed:
        if width is None:
            return scalar
        one = self.pure(f"<1 x {scalar.type}>", f"insertelement <1 x {scalar.type}> poison, {scalar}, i64 0")
        return self.shuffle(one, one, [0] * width)

    def series(self, element: str, width: int) -> Typed:
        return Typed(vector_of(element, width), f"<{', '.join(f'{element} {n}' for n in range(width))}>")

    def shuffle(self, first: Typed, second: Typed, order: Iterable[int]) -> Typed:
        picks = [f"i32 {n}" for n in order]
        mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return self.pure(vector_of(element_type(first.type), len(picks)), f"shufflevector {first}, {second}, {mask}")

    def lane(self, vector: Typed, number: int = 0) -> Typed:
        return self.pure(element_type(vector.type), f"extractelement {vector}, i64 {number}")

    def across_lanes(self, logic: str, mask: Typed) -> Typed:
        return self.call("i1", f"llvm.vector.reduce.{logic}.{mangled(mask.type)}", mask, pure=True)

    def advance(self, pointer: Typed, element: str, count: Typed | int) -> Typed:
        """`pointer + count`; a vector of counts gives a vector of pointers."""
        count = i64(count)
        if count == ZERO:
            return pointer
        type = vector_of("ptr", width_of(count)) if count.type[0] == "<" else "ptr"
        return self.pure(type, f"getelementptr {element}, {pointer}, {count}")

    def _halves(self, value: Typed, pointer: Typed, mask: Typed) -> list[tuple[Typed, Typed, Typed]]:
        """A masked access in two, unless it fits a register. When LLVM 22 splits one itself and knows that half of the
        mask is false, it reads that half with no mask at all."""
        element, width = element_type(value.type), width_of(value)
        bits = 64 if element == "ptr" or pointer.type != "ptr" else int(mangled(element)[1:])
        if width * bits <= 8 * self.processor.vector_bytes:
            return []

        def half(of: Typed, start: int) -> Typed:
            if of.type == "ptr":
                return self.advance(of, element, start)
            return self.shuffle(of, of, range(start, start + width // 2))

        return [(half(value, start), half(pointer, start), half(mask, start)) for start in (0, width // 2)]

    def load(self, type: str, pointer: Typed, mask: Typed | None = None, other: Typed | None = None) -> Typed:
        """From consecutive addresses, or from a vector of them."""
        if mask is None and pointer.type == "ptr":
            return self.effect(type, f"load {type}, {pointer}, align 1")
        if mask and other and (halves := self._halves(other, pointer, mask)):
            low, high = (self.load(part.type, address, lanes, part) for part, address, lanes in halves)
            return self.shuffle(low, high, range(width_of(mask)))
        name = f"llvm.masked.{'load' if pointer.type == 'ptr' else 'gather'}.{mangled(type)}.{mangled(pointer.type)}"
        mask = mask or self.constant(True, int1, width_of(pointer))
        return self.call(type, name, pointer, mask, other or Typed(type, "zeroinitializer"))

    def store(self, value: Typed, pointer: Typed, mask: Typed | None = None) -> None:
        if mask is None and pointer.type == "ptr":
            self.line(f"store {value}, {pointer}, align 1")
            return
        if mask and (halves := self._halves(value, pointer, mask)):
            for half in halves:
                self.store(*half)
            return
        if mask and self.processor.has("avx512f"):
            # Given a mask that it knows to have one lane, LLVM 22 forgets that the store narrows its value.
            bits = self.convert("bitcast", mask, f"i{width_of(mask)}")
            hidden = self.assembly("i64", "", "=r,0", self.convert("zext", bits, "i64"), pure=True)
            mask = self.convert("bitcast", self.convert("trunc", hidden, bits.type), mask.type)
        kind = "store" if pointer.type == "ptr" else "scatter"
        name = f"llvm.masked.{kind}.{mangled(value.type)}.{mangled(pointer.type)}"
        self.call("void", name, value, pointer, mask or self.constant(True, int1, width_of(pointer)))

    def store_past_the_cache(self, value: Typed, pointer: Typed) -> None:
        """Whole cache lines, which are then not read first. `finish_stores` must come before another thread looks."""
        self.declarations["!0"] = "!0 = !{i32 1}"
        self.line(f"store {value}, {pointer}, align {CACHE_LINE}, !nontemporal !0")
        self.keep_branch()  # or it would be merged with the plain store on the other side

    def prefetch(self, address: Typed, offset: int, level: int = 1) -> None:
        """Asks for a line, given as an integer, in that level of the data cache. It never faults."""
        if "prefetching" in self.options.disable:
            return
        pointer = self.convert("inttoptr", self.binary("add", address, offset), "ptr")
        self.call("void", "llvm.prefetch.p0", pointer, i32(0), i32(4 - level), i32(1))

    def finish_stores(self) -> None:
        if "!0" in self.declarations:
            self.call("void", "llvm.x86.sse.sfence")

    def apply(self, block: Block, args: Sequence[Typed]) -> list[Typed]:
        """A region of elementwise operations on scalars, such as a combiner, on scalars or on vectors."""
        values, width = dict(zip(block.args, args)), width_of(args[0]) if args[0].type[0] == "<" else None
        for op in block.ops:
            if op.name == "constant":
                values[op.result] = self.constant(op.attrs["value"], op.result.dtype, width)
            else:
                values[op.result] = self.elementwise(op, [values[value] for value in op.operands], width)
        return [values[value] for value in block.yields]

    def integer_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        dtype = op.result.dtype
        if (
            op.name not in ("quot", "rem")
            or (width or 1) == 1
            or dtype.bits > 32
            or op.operands[1].constant is not None
        ):
            return super().integer_operation(op, operands, width)
        # Vector units do not divide integers, but a double holds such a quotient closely enough to truncate it exactly.
        x, y = operands
        y = self.select(self._would_trap(x, y, dtype, width), self.constant(1, dtype, width), y)
        ratio = self.binary("fdiv", *(self.cast(value, dtype, float64, width) for value in (x, y)))
        quotient = self.cast(ratio, float64, dtype, width)
        return quotient if op.name == "quot" else self.binary("sub", x, self.binary("mul", quotient, y))

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name in ("min", "max") and self.processor.is_x86:
            # This too lets a NaN lose, but it does not order zeros, which would double the instructions.
            return self.intrinsic(f"{op.name}num", *operands)
        return super().float_operation(op, operands, width)
