"""Counts the instructions that each operation of lane IR becomes, by pipe.

One operation stands for a vector of registers, of which a code generator computes only some: those that are used, each
distinct one once, none that is constant, and no sum with a constant that an access can take as its displacement. So
the registers are numbered one by one here, as that generator's value numbering would.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..analysis.sources import inputs_first
from ..ir import Block, Function, Op, Value
from ..layout.mma import MmaAtom
from ..layout.registers import REGISTER_BYTES
from .chip import Chip, Pipe, Work, elementwise_work


@dataclass(frozen=True)
class Cost:
    """Of one operation, for one subgroup."""

    work: Work = field(default_factory=dict)
    latency: float = 0  # cycles until its results can be used, besides the time that global memory takes
    is_fence: bool = False  # whether nothing moves across it
    # Asynchronous work joins a queue, in groups that a commit ends. A wait leaves only `pending` groups in it.
    joins: str = ""
    commits: str = ""
    awaits: str = ""


@dataclass(frozen=True, eq=False)
class _Instruction:
    op: Op | None  # None for a register that arrives from elsewhere
    inputs: Sequence[_Instruction] = ()


class _Register(NamedTuple):
    base: _Instruction | None  # None for a constant
    displacement: Hashable = 0


class _Numbering:
    def __init__(self, function: Function) -> None:
        self.registers: dict[Value, list[_Register]] = {}
        self.known: dict[Hashable, _Instruction] = {}
        self.used: list[_Instruction] = []
        self._block(function.body, None)

    def _block(self, block: Block, owner: Op | None) -> None:
        outer, self.known = self.known, dict(self.known)
        self._arrive(block.args)
        for op in block.ops:
            if (registers := self._computed(op)) is not None:
                self.registers[op.result] = registers
                continue
            for value in op.operands:
                is_address = value.dtype.is_ptr() or "offsets" in op.attrs
                self._use(op, value, is_address and not op.regions)
            for region in op.regions:
                self._block(region, op)
            self._arrive(op.results)
        for value in block.yields if owner else ():
            self._use(value.op or owner, value, is_address=False)
        self.known = outer

    def _arrive(self, values: Sequence[Value]) -> None:
        for value in values:
            self.registers[value] = [_Register(_Instruction(None)) for _ in range(value.type.numel)]

    def _use(self, op: Op | None, value: Value, is_address: bool) -> None:
        for register in self.registers[value]:
            if base := register.base if is_address else self._whole(value.op or op, register).base:
                self.used.append(base)

    def _instruction(self, op: Op | None, key: Hashable, inputs: Sequence[_Register]) -> _Instruction:
        if key not in self.known:
            self.known[key] = _Instruction(op, [register.base for register in inputs if register.base])
        return self.known[key]

    def _whole(self, op: Op | None, register: _Register) -> _Register:
        """With its displacement added."""
        is_whole = not (register.base and register.displacement)
        return register if is_whole else _Register(self._instruction(op, register, [register]))

    def _computed(self, op: Op) -> list[_Register] | None:
        """None unless it only moves registers, or works on each by itself."""
        operands = [self.registers[value] for value in op.operands]
        count = op.results[0].type.numel if op.results else 0
        if op.name in ("constant", "literal"):
            return [_Register(None, number) for number in op.attrs.get("values") or [op.attrs["value"]] * count]
        if op.name == "broadcast":
            return operands[0] * count
        if op.name == "take":
            joined, indices = [register for part in operands for register in part], op.attrs["indices"]
            return [joined[index] for index in (indices if op.result.shape else [indices])]
        if op.name in ("bitcast", "bounded", "pinned"):
            return operands[0]
        if op.name == "repack":
            (old,) = operands
            parts = (old[n * len(old) // count :][: max(1, len(old) // count)] for n in range(count))
            return [_Register(self._instruction(None, (n, *part), part)) for n, part in enumerate(parts)]
        return [self._element(op, inputs) for inputs in zip(*operands)] if op.definition.elementwise else None

    def _element(self, op: Op, inputs: Sequence[_Register]) -> _Register:
        name, bases = (op.name, op.result.dtype), [register for register in inputs if register.base]
        if op.name in ("add", "offset") and not op.result.dtype.is_floating():
            moves = tuple(register.displacement for register in inputs if register.displacement)
            bases = [_Register(register.base) for register in bases]
            base = self._instruction(op, (name, *bases), bases) if len(bases) == 2 else bases and bases[0].base
            return _Register(base or None, moves or 0)
        if not bases:
            return _Register(None, (name, *inputs))
        inputs = [self._whole(op, register) for register in inputs]
        return _Register(self._instruction(op, (name, *inputs), inputs))


def products(atom: MmaAtom) -> float:
    """Of one matrix instruction, in 16-bit multiply-adds or as many others as take the same time."""
    return math.prod(atom.shape) * {1: 0.5, 2: 1, 4: 2, 8: 15}[atom.dtypes[0].itemsize]


class Instructions:
    """A back end's subclass adds `cost_<name>` for its own operations. One without a cost is one plain instruction."""

    def __init__(self, function: Function, chip: Chip, lanes: int) -> None:
        self.chip, self.lanes = chip, lanes
        used = inputs_first(_Numbering(function).used, lambda instruction: instruction.inputs)
        self.computed = Counter(instruction.op for instruction in used)
        self.costs: Mapping[Op, Cost] = {op: self._cost(op) for op in function.body.walk()}

    def _cost(self, op: Op) -> Cost:
        if own := getattr(self, f"cost_{op.name.replace('.', '_')}", None):
            return own(op)
        if isinstance(op.attrs.get("atom"), MmaAtom):
            return self.multiplication(op)
        if not op.definition.elementwise:
            return Cost({Pipe.ARITHMETIC: 1})
        work = {pipe: each * self.computed[op] for pipe, each in elementwise_work(op).items()}
        return Cost(work, self.latency_of(work))

    def multiplication(self, op: Op, share: float = 1) -> Cost:
        """By a subgroup's own matrix instructions, which reach this share of the matrix units' rate."""
        rows, columns, _ = op.attrs["atom"].shape
        count = op.result.type.numel * self.lanes // (rows * columns)
        work = {Pipe.ARITHMETIC: count, Pipe.MATRIX: count * products(op.attrs["atom"]) / share}
        return Cost(work, self.chip.latencies[Pipe.MATRIX])

    def latency_of(self, work: Work) -> float:
        return max((self.chip.latencies[pipe] for pipe, count in work.items() if count), default=0)

    def free(self, op: Op) -> Cost:
        return Cost()

    cost_constant = cost_literal = cost_broadcast = cost_take = cost_repack = cost_pinned = free
    cost_shared_base = cost_cell_new = cost_cell_get = cost_cell_set = cost_partitions = cost_subgroup_barrier = free

    def cost_shuffle(self, op: Op) -> Cost:
        return Cost({Pipe.SHUFFLE: op.result.type.numel}, self.chip.latencies[Pipe.SHUFFLE])

    cost_shuffle_xor = cost_shuffle

    def cost_barrier(self, op: Op) -> Cost:
        return Cost({Pipe.BARRIER: 1}, self.chip.latencies[Pipe.BARRIER], is_fence=True)

    def cost_shared_load(self, op: Op) -> Cost:
        """Swizzles keep the lanes to different banks."""
        data = op.result if op.results else op.value
        rows = max(op.operands[0].type.numel, data.type.numel * data.dtype.itemsize // REGISTER_BYTES)
        return Cost({Pipe.SHARED: rows}, self.chip.latencies[Pipe.SHARED] if op.results else 0)

    cost_shared_store = cost_shared_add = cost_shared_load

    def cost_global_load(self, op: Op) -> Cost:
        return Cost({Pipe.ACCESS: op.pointer.type.numel})

    cost_global_store = cost_global_atomic = cost_global_prefetch = cost_global_load
