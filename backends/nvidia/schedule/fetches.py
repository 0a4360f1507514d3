"""Picks the loads that a producer warp does for the others, and groups them into rings."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....compiler.analysis.alias import AliasAnalysis, Roots, may_alias
from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Block, Effect, Function, Op, Value
from ....compiler.ir.effects import CONTROL_FLOW
from ....compiler.ir.planned import Ring
from ....compiler.layout.accesses import describe_access
from ....compiler.passes.dead_code import needed_for
from ....compiler.schedule.software_pipelining import dots_fed_by, orders_memory, ring_for
from ..matrix.atoms import NvidiaHardware, uses_wgmma
from ..targets import NARROWEST_ASYNC_COPY


@dataclass(frozen=True, eq=False)
class Fetch:
    """Loads of one block that share a slot."""

    loads: tuple[Op, ...]
    ring: Ring  # with one stage, until the plan deepens it
    in_loop: bool
    # Auxiliary loads feed no dot: scales or a bias, for which the consumers would otherwise wait in every iteration.
    auxiliary: frozenset[Op]


def real_users(tile: Value, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The operations that read a tile in shared memory, where a transposition is only another view."""
    return [op for user in users[tile] for op in (real_users(user.result, users) if user.name == "permute" else [user])]


def _bytes(loads: Sequence[Op]) -> int:
    return sum(load.result.type.numel * load.result.dtype.itemsize for load in loads)


class _Finder:
    def __init__(self, function: Function, hardware: NvidiaHardware, with_auxiliary_loads: bool) -> None:
        self.with_auxiliary_loads = with_auxiliary_loads
        self.function, self.hardware, self.users = function, hardware, function.body.users()
        self.roots, self.facts = AliasAnalysis(function), IndexAnalysis(function)
        ops = list(function.body.walk())
        self.fed = {op: frozenset(dots) for op in ops if any(map(uses_wgmma, dots := dots_fed_by(op, self.users)))}
        # Both partitions work out addresses and conditions, so each does the loads that those come from for itself.
        steering: list[Op | Value] = [value for op in ops if op.name == "load" for value in op.operands]
        steering += [op for op in ops if op.name in CONTROL_FLOW]
        self.steering = needed_for(function.body, steering, control=False)
        self.fetches: list[Fetch] = []
        self.rings: dict[object, Ring] = {}

    def _written_meanwhile(self, load: Op) -> Roots:
        """Consumers leave a loop only once its tiles have landed, so what they write after it cannot reach those."""
        tops = self.function.body.ops
        end = next((n + 1 for n, top in enumerate(tops) if top.regions and load in top.walk()), len(tops))
        return frozenset().union(*(self.roots.written_by(op) for top in tops[:end] for op in top.walk()))

    def _obstacle(self, load: Op) -> str | None:
        """What keeps the producer from doing a load by itself, if anything."""
        for op in needed_for(self.function.body, [load]):
            if not isinstance(op, Op) or op.regions:
                continue
            # The loads that addresses come from have no order with any store, since each partition does its own.
            written = self._written_meanwhile(load) if op is load else self.roots.written
            if op.name == "load" and may_alias(self.roots[op.operands[0]], written):
                return "the kernel also writes through the same argument, or a pointer from a table may point anywhere"
            if op.name == "dot" or op.effect is Effect.WRITE or op in self.fed and op is not load:
                return "whether or where it reads depends on the kernel's own results"
        return None

    def _may_be_auxiliary(self, op: Op) -> bool:
        """Only a dot's operands may overtake a store through another argument, so there must be none to overtake."""
        if op.name != "load" or not op.result.shape or op in self.steering or dots_fed_by(op, self.users):
            return False
        _, mask, other = op.operands
        access = describe_access(op, self.facts)
        asynchronous = access.widest * access.itemsize >= NARROWEST_ASYNC_COPY
        zero_filled = mask.constant is True or other.is_all_zero_bits
        fit = asynchronous and zero_filled and not op.result.dtype.is_ptr()
        return fit and not self._written_meanwhile(op) and not self._obstacle(op)

    def _add(self, group: list[Op], block: Block, in_loop: bool, held: Counter[object]) -> None:
        # A slot is filled where its last tile is asked for. If another is needed sooner, then the consumers wait
        # while the producer gets there, so it must meet no other ring on the way.
        early = {op for top in block.ops[: block.ops.index(group[-1])] for op in top.walk()}
        needed_early = any(user in early for load in group for user in real_users(load.result, self.users))
        between = block.ops[block.ops.index(group[0]) : block.ops.index(group[-1])]
        apart = needed_early and any(op in self.fed and op not in group for top in between for op in top.walk())
        for loads in [[load] for load in group] if apart else [group]:
            # Loops that follow each other use the same rings; a block within another needs its own.
            ring, auxiliary = ring_for(loads, 1, self.facts, self.hardware), frozenset(loads).difference(self.fed)
            kind = (ring.types, ring.layouts, in_loop, len(auxiliary))
            held[kind] += 1
            self.fetches.append(
                Fetch(tuple(loads), self.rings.setdefault((kind, held[kind]), ring), in_loop, auxiliary)
            )

    def visit(self, block: Block, in_loop: bool, held: Counter[object]) -> None:
        by_dots: defaultdict[frozenset[Op], list[Op]] = defaultdict(list)
        for load in (op for op in block.ops if op in self.fed):
            if obstacle := self._obstacle(load):
                self.function.remark("tma", f"not fetched by the producer warps: {obstacle}", load.location)
            else:
                by_dots[self.fed[load]].append(load)
        groups = list(by_dots.values())
        auxiliary = [
            op for op in block.ops if self.with_auxiliary_loads and in_loop and groups and self._may_be_auxiliary(op)
        ]
        if auxiliary and 2 * _bytes(auxiliary) <= sum(map(_bytes, groups)):
            # Each ring costs the producer's one warp some hundreds of cycles per iteration.
            groups = [sorted(groups[0] + auxiliary, key=block.ops.index)] if len(groups) == 1 else [*groups, auxiliary]
        for group in groups:
            self._add(group, block, in_loop, held)
        for op in block.ops:
            for region in op.regions:
                if op.attrs.get("num_stages", 2) > 1:
                    self.visit(region, in_loop or op.name in ("for", "while"), held.copy())


def find_fetches(function: Function, hardware: NvidiaHardware, with_auxiliary_loads: bool) -> list[Fetch]:
    """Empty if a producer would have no loop to run ahead in, or may not."""
    ops, users = list(function.body.walk()), function.body.users()
    if not any(map(uses_wgmma, ops)) or any(orders_memory(op, users) for op in ops):
        return []
    finder = _Finder(function, hardware, with_auxiliary_loads)
    finder.visit(function.body, False, Counter())
    return finder.fetches if any(fetch.in_loop for fetch in finder.fetches) else []
