"""Chooses a layout for every tile that has to live somewhere.

Tiles that must agree form a group. Dots pin their groups, and so does an operation with the attribute `layout`; from
there, and then from the accesses to memory, layouts spread to neighbouring groups, the largest tiles first. Index
arithmetic and broadcasts are *free*: they belong to no group, and are built in whichever layouts want them.

A group that nothing pins takes a layout that suits its accesses. If it has reductions or scans, it takes the cheapest
of those, counting them, and the work and the loads of the smaller groups that would follow it.

Any choice gives the right values, with two exceptions that it keeps to: a tile that is still being computed or loaded
is not converted, and neither is one inside a branch that subgroups take apart (`anywhere`).
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from ..analysis.index import IndexAnalysis
from ..analysis.running_totals import running_totals
from ..analysis.sources import inputs_first, sources
from ..cost.chip import Pipe
from ..cost.tiles import (
    COMBINING,
    access_cost,
    combining_cost,
    conversion_cost,
    elementwise_cost,
    rebuilding_cost,
    rebuilt_chain,
)
from ..ir import Block, Function, Op, Value
from ..ir.effects import ACCESSES, CONTROL_FLOW, carried_groups
from ..ir.planned import ROW_ACCESSES, SLOTS
from ..ir.types import Shape, int1
from .accesses import Access, describe_access
from .hardware import Hardware
from .mma import SCALES, outer_product_layout
from .registers import REGISTER_BYTES, Layout, Team
from .rules import MOVES, backward, before_reducing, forward, keeps_layout
from .shared import WIDEST_ACCESS, SharedLayout

Node = Value | Op  # an operation stands for the layout that it works in
_Asked = defaultdict[Value, dict[Layout, None]]  # the layouts that each free tile is wanted in, in order
_FROM_OPERAND, _FROM_USER, _FROM_MEMORY = range(3)  # between equal sizes, the earlier wins
_LOOP_WEIGHT = 8
_MOST_FOLLOWED = 2000  # tiles and operations in one estimate, which keeps compile time linear
_SHORTEST_SORT = 6  # exchanges, which sort 8 elements
_WORTHWHILE = 0.75  # of the plain layout's cost, since estimates are rough
_WORTHWHILE_WITHOUT_DOTS = 0.9  # they are closer where no arithmetic hides under a dot


@dataclass(eq=False)
class _Group:
    shape: Shape
    team: Team
    members: list[Node] = field(default_factory=list)
    layout: Layout | None = None
    suggested: Layout | None = None  # the first, while larger groups are being settled


def dot_layout(dot: Op, team: Team) -> Layout:
    return dot.attrs["mma"].layout("c") if dot.attrs["mma"] else outer_product_layout(dot.result.shape, team)


def _like_result(op: Op) -> Value:
    """The one operand of a dot or a gather that lies as its result does."""
    return op.c if op.name == "dot" else op.operands[-1]


class LayoutChoice:
    def __init__(self, function: Function, hardware: Hardware) -> None:
        self.hardware, self.chip, self.facts = hardware, hardware.chip, IndexAnalysis(function, lazily=True)
        self.free: set[Value] = set()
        self.shared: dict[Value, SharedLayout] = {}
        self.accesses: dict[Op, Access] = {}
        self._groups: dict[Node, _Group] = {}
        self._chain: dict[Value, float] = {}  # the cost of the dearest one that leads to a free tile
        self._weight: dict[Op, int] = {}
        self._queue: list[tuple[int, int, int, _Group, Layout | None]] = []
        self._order = itertools.count()
        self._asked: _Asked = defaultdict(dict)
        self._staying: set[Op] = set()  # accesses that keep to their group's layout
        self._compares_costs = function.allows("layout-costs")
        self._function = function
        self._collect(function.body, hardware.team, 1)
        self._has_dots = any(op.name == "dot" for op in self._weight)
        self._sorts = sum(op.name == "butterfly" for op in self._weight) >= _SHORTEST_SORT
        if function.allows("reduction-sinking"):
            self._weigh_running_totals()
        self._in_flight: dict[Node, Layout] = {}
        self._solve()
        self._in_flight = self._layouts_in_flight()

    def __getitem__(self, node: Node) -> Layout:
        layout = self._in_flight.get(node) or self._groups[node].layout
        assert layout
        return layout

    @cached_property
    def _users(self) -> Mapping[Value, Sequence[Op]]:
        return self._function.body.users()

    def is_placed(self, node: Node) -> bool:
        return node in self._groups

    def _unite(self, nodes: list[Node], shape: Shape, team: Team) -> None:
        nodes = [node for node in nodes if isinstance(node, Op) or node.shape and node not in self.free]
        nodes = [node for node in nodes if node not in self.shared]
        groups = list(dict.fromkeys(self._groups[node] for node in nodes if node in self._groups))
        group = max(groups, key=lambda g: len(g.members), default=None) or _Group(shape, team)
        joining = [member for other in groups if other is not group for member in other.members]
        for node in (*joining, *nodes):
            if self._groups.get(node) is not group:
                self._groups[node] = group
                group.members.append(node)

    def _collect(self, block: Block, team: Team, weight: int) -> None:
        for op in block.ops:
            self._weight[op] = weight
            tiles = [value for value in op.operands if value.shape]
            if op.name in CONTROL_FLOW:
                if vote := op.operands[0].made_by("anywhere") if op.name == "if" else None:
                    # A row that is computed in a layout of its own could lie in a subgroup that took the other arm.
                    made = (result for region in op.regions for inner in region.ops for result in inner.results)
                    self.free.update(tile for tile in made if tile.shape not in ((), vote.source.shape))
                for region in op.regions:
                    self._collect(region, team, weight if op.name == "if" else weight * _LOOP_WEIGHT)
                for incoming, targets in carried_groups(op):
                    self._unite([*incoming, *targets], targets[0].shape, team)
                if vote:
                    # Each subgroup must vote on the very elements that it computes.
                    self._unite([vote, *op.results], vote.operands[0].shape, team)
            elif op.name == "partitions":
                for region, subgroups in zip(op.regions, op.attrs["subgroups"]):
                    self._collect(region, Team(team.subgroup_size, subgroups), weight)
            elif op.name in SLOTS:
                self.shared.update(zip(op.results, op.attrs["ring"].layouts))
            elif op.name == "permute" and tiles[0] in self.shared:
                self.shared[op.result] = self.shared[tiles[0]].permuted(op.attrs["order"])
            elif op.name == "ring.part":
                self.shared[op.result] = self.shared[tiles[0]].with_axes(op.result.shape, range(len(op.result.shape)))
            elif op.name in ("constant", "arange", "row.indices", "broadcast") or self._is_cheap(op, tiles):
                self.free.add(op.result)
            elif self.free.isdisjoint(op.results):
                self._collect_placed(op, tiles, team)

    def _weigh_running_totals(self) -> None:
        """Their threads combine only once, after the loop."""
        for loop in [op for op in self._weight if op.name == "for"]:
            self._weight |= dict.fromkeys(running_totals(loop, self._users).values(), self._weight[loop])

    def _is_cheap(self, op: Op, tiles: list[Value]) -> bool:
        """Whether to rematerialise it in each layout that wants it. A hash is dearer than a conversion."""
        if op.name == "and" and op.result.dtype is int1 and op.result.type.numel in op.result.shape:
            # A row's mask from before the loop is then converted there, and not in every iteration.
            tiles = [tile for tile in tiles if not tile.op or self._weight[tile.op] >= self._weight[op]]
        pure = op.definition.elementwise or op.name in MOVES
        if not (pure and op.result.shape and self.free.issuperset(tiles)):
            return False
        cycles = rebuilt_chain(op, max((self._chain.get(tile, 0) for tile in tiles), default=0), self.chip)
        self._chain[op.result] = cycles or 0
        return cycles is not None

    def _collect_placed(self, op: Op, tiles: list[Value], team: Team) -> None:
        results: list[Node] = [*op.results]
        if op.name in ("dot", "gather"):
            self._unite([op, _like_result(op), op.result], op.result.shape, team)
        elif op.name == "ring.read":
            results.append(op)
        elif op.attrs.get("passes_through"):
            for operand, result in zip(op.operands, op.results):
                self._unite([operand, result], result.shape, team)
        elif op.name == "ring.write" or tiles and not all(value in self.shared and not op.results for value in tiles):
            self._unite([op, *tiles, *(results if keeps_layout(op) else ())], tiles[0].shape, team)
            if op.name in (*ACCESSES, *ROW_ACCESSES, "ring.async_copy", "prefetch"):
                self.accesses[op] = describe_access(op, self.facts)
        if op.results and op.results[0].shape and not op.attrs.get("passes_through"):
            self._unite(results, op.results[0].shape, team)

    def _solve(self) -> None:
        dots = sorted((op for op in self._weight if op.name == "dot"), key=lambda op: -self._weight[op])
        for dot in dots:
            self._settle(self._groups[dot], dot_layout(dot, self._groups[dot].team))
        for op in self._weight:
            if "layout" in op.attrs:  # the back end has chosen it
                self._settle(self._groups[op.results[0] if op.results else op], op.attrs["layout"])
        for dot in dots:
            if (mma := dot.attrs["mma"]) and mma.atom.a and self._may_be_made_in(mma.layout("a"), dot):
                self._suggest(dot.operands[0], mma.layout("a"), _FROM_USER)
            for name, scale in zip(SCALES, dot.operands[3:]):
                if getattr(mma.atom, name):
                    self._suggest(scale, mma.layout(name), _FROM_USER)
        groups = list(dict.fromkeys(self._groups.values()))
        for has_access in (True, False):
            for group in groups:
                if any(member in self.accesses for member in group.members) == has_access:
                    self._push(group, None, _FROM_MEMORY)
            while self._queue:
                *_, group, layout = heapq.heappop(self._queue)
                if group.layout is None:
                    followed = layout and self._without_copies(group, layout)
                    self._settle(group, followed or self._agreeing(group, self._best_for_memory(group)))

    def _without_copies(self, group: _Group, suggested: Layout) -> Layout:
        """A row that is broadcast would be computed whole by every lane that wants it. If the group computes much from
        loads alone, those lanes share its elements out instead, and fetch its results from one another."""
        if self._has_dots or not (self._compares_costs and 0 in suggested.lanes and suggested.registers):
            return suggested
        members = set(group.members)
        for member in group.members:
            op = member if isinstance(member, Op) else member.op
            is_vote = op and (op.name == "anywhere" or op.name == "if" and op.operands[0].made_by("anywhere"))
            if not (is_vote or op in members and op and (op.definition.elementwise or op.name in ("load", *MOVES))):
                return suggested

        def takes_away(user: Op) -> bool:
            return user.name in MOVES or user not in members and not user.regions

        spare = reversed(suggested.registers)
        shared_out = Layout(group.shape, tuple(bit or next(spare, 0) for bit in suggested.lanes), suggested.subgroups)
        tiles = (tile for tile in group.members if isinstance(tile, Value) and tile.op)
        leaving = [tile for tile in tiles if any(map(takes_away, self._users[tile]))]
        shuffles = sum(self._weight[tile.op] * max(1, tile.dtype.itemsize // 4) for tile in leaving if tile.op)
        cost = self._estimate(group, shared_out) + shuffles * suggested.count * self.chip.cycles[Pipe.SHUFFLE]
        return shared_out if cost < _WORTHWHILE * self._estimate(group, suggested) else suggested

    def _layouts_in_flight(self) -> dict[Node, Layout]:
        """A tile cannot be converted while a dot is still computing it, and converting one that is being loaded ahead
        would wait for it. So on its way to its use, also round a loop, it keeps the layout that it starts in."""
        onward: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in self._weight:
            for operand, result in zip(op.operands, op.results) if op.attrs.get("passes_through") else ():
                onward[operand].append(result)
            for (_, following), targets in carried_groups(op) if op.is_loop else ():
                onward[following] += targets
        starts = [(op.result, dot_layout(op, self.team(op))) for op in self._weight if op.attrs.get("asynchronous")]
        loads = {op.result: op for op in self.accesses if op.attrs.get("ahead")}
        starts += [(tile, load.attrs.get("layout") or self.access_layout(load)) for tile, load in loads.items()]
        views = [op for op in self._weight if op.name == "permute" and op.operands[0] in loads]
        kept: dict[Node, Layout] = dict(starts)
        for view in views:
            kept[view] = kept[view.operands[0]]
            starts.append((view.result, kept[view].permuted(view.attrs["order"])))
        return kept | {value: layout for start, layout in starts for value in inputs_first([start], onward.__getitem__)}

    def _may_be_made_in(self, layout: Layout, dot: Op) -> bool:
        """Whether to compute a dot's left operand in the layout that the dot takes. Any layout suits one that reads
        nothing from global memory, but subgroups that hold copies of it would repeat the work."""
        if not (group := self._groups.get(dot.operands[0])):
            return True
        if any(member in self.accesses for member in group.members):
            return False
        if not (self._compares_costs and 0 in layout.subgroups):
            return True
        shared_out = self._best_for_memory(group)
        conversion = self._weight[dot] * conversion_cost(shared_out.count, dot.a.dtype.itemsize, self.chip)
        return self._estimate(group, layout) <= self._estimate(group, shared_out) + conversion

    def _push(self, group: _Group, layout: Layout | None, priority: int) -> None:
        if group.layout is None:
            group.suggested = group.suggested or layout
            heapq.heappush(self._queue, (-math.prod(group.shape), priority, next(self._order), group, layout))

    def _reached(self, start: Node, first: Layout | None, asked: _Asked) -> Iterator[tuple[_Group, Layout]]:
        """The groups that a layout for `start` comes to, through free tiles that have not been `asked` for it yet."""
        work = [(start, first)]
        while work:
            node, layout = work.pop()
            if layout is None or isinstance(node, Value) and not node.shape:
                continue
            if node in self._groups:
                yield self._groups[node], layout
            elif isinstance(node, Value) and node in self.free and node.op and layout not in asked[node]:
                asked[node][layout] = None
                work += [(operand, backward(node.op, layout)) for operand in node.op.operands]

    def _suggest(self, start: Node, first: Layout | None, priority: int) -> None:
        for group, layout in self._reached(start, first, self._asked):
            self._push(group, layout, priority)

    def _implied(self, group: _Group, layout: Layout) -> Iterator[tuple[Node, Layout | None, int]]:
        """The layouts that one for a group suggests to its neighbours, each with a priority."""
        for member in group.members:
            if isinstance(member, Op):
                for operand in [_like_result(member)] if member.name in ("dot", "gather") else member.operands:
                    yield operand, layout, _FROM_USER
                for result in member.results:
                    yield result, forward(member, layout), _FROM_OPERAND
            elif member.op in self._groups and member.op:
                yield member.op, backward(member.op, layout), _FROM_USER

    def _settle(self, group: _Group, layout: Layout) -> None:
        if group.layout is None:
            group.layout = layout
            for suggestion in self._implied(group, layout):
                self._suggest(*suggestion)

    def _estimate(self, start: _Group, first: Layout) -> float:
        """The cost of a group in a layout, and of the open groups that would follow it."""
        total, followed, seen, work = 0.0, 0, {start}, [(start, first)]
        asked: _Asked = defaultdict(dict)
        largest = math.prod(start.shape) // (1 if self._sorts else 2)  # a sort may reshape its tile for each step
        for group, layout in work:
            followed += len(group.members) if group is not start else 0
            if followed + len(asked) > _MOST_FOLLOWED:
                break
            ops = (member for member in group.members if isinstance(member, Op) and not member.attrs.get("rare"))
            total += sum(self._weight[op] * self._cost_of(op, layout, group.team) for op in ops)
            for node, suggested, _ in self._implied(group, layout):
                for other, its_layout in self._reached(node, suggested, asked):
                    if other not in seen and other.layout is None and math.prod(other.shape) <= largest:
                        seen.add(other)
                        work.append((other, its_layout))
        rebuilt = ((tile.op, layout) for tile, layouts in asked.items() for layout in layouts if tile.op)
        return total + sum(self._weight[op] * layout.count * rebuilding_cost(op, self.chip) for op, layout in rebuilt)

    def _cost_of(self, op: Op, layout: Layout, team: Team) -> float:
        if op in self.accesses:
            return self._access_cost(self.accesses[op], layout, team)[0]
        if op.name in COMBINING:
            return combining_cost(op, layout, self.chip)
        return elementwise_cost(op, layout, self.chip)

    def _best_for_neighbours(self, group: _Group, plain: Layout) -> Layout:
        """For a group that is made from indices and broadcasts alone, like the places that a sort carries or the state
        of a recurrence. It may give a reduction's results as they are wanted, if its operands do not pay for that."""
        ops = [member for member in group.members if isinstance(member, Op)]
        reductions = (op for op in ops if op.name == "reduce" and op.results[0].shape)
        suited = (before_reducing(op, wanted) for op in reductions if (wanted := self._groups[op.results[0]].layout))

        def cost(layout: Layout) -> float:
            asked: _Asked = defaultdict(dict)
            reached = (
                each for node, its, _ in self._implied(group, layout) for each in self._reached(node, its, asked)
            )
            converted = [wanted for other, wanted in reached if other.layout not in (None, wanted)]
            conversions = sum(conversion_cost(wanted.count, REGISTER_BYTES, self.chip) for wanted in converted)
            return self._estimate(group, layout) + max(self._weight[op] for op in ops) * conversions

        first = next(suited, plain)
        return first if first == plain else min((first, plain), key=cost)

    def _best_for_memory(self, group: _Group) -> Layout:
        ops = [member for member in group.members if isinstance(member, Op)]
        combined = [op.attrs["axis"] for op in ops if op.name in COMBINING]
        accesses = {op: self.accesses[op] for op in ops if op in self.accesses}
        accesses = {op: access for op, access in accesses.items() if not op.attrs.get("rare")} or accesses
        if not accesses:
            tile = next((value for op in ops for value in op.operands if value in self.shared), None)
            if tile is None:
                return self._best_for_neighbours(
                    group, group.team.coalesced(group.shape, len(group.shape) - 1, 4, combined)
                )
            axis = self.shared[tile].inner_axis % len(group.shape)
            return group.team.coalesced(group.shape, axis, WIDEST_ACCESS // tile.dtype.itemsize, combined)

        def cost(layout: Layout) -> float:
            return sum(self._weight[op] * self._access_cost(a, layout, group.team)[0] for op, a in accesses.items())

        candidates = dict.fromkeys(access.coalesced(group.team, combined) for access in accesses.values())
        plain = min(candidates, key=cost)
        # Memory serves long runs a little faster than single lines, so only something to combine can repay those.
        if not (self._compares_costs and (combined or self._sorts)) or any(op.name in ROW_ACCESSES for op in accesses):
            return plain
        for access in dict.fromkeys(accesses.values()):
            candidates |= dict.fromkeys(access.alternatives(group.team, self.hardware, combined))
        if len(candidates) == 1:
            return plain
        estimates = {layout: self._estimate(group, layout) for layout in candidates}
        best = min(estimates, key=estimates.__getitem__)
        # A sort never waits for memory, and the estimate misses that partners in one thread share their comparison.
        margin = 1 if self._sorts else _WORTHWHILE if self._has_dots else _WORTHWHILE_WITHOUT_DOTS
        return best if estimates[best] < margin * estimates[plain] else plain

    def _agreeing(self, group: _Group, best: Layout) -> Layout:
        """`best`, or a layout in which the group's free operands are built anyway, if that saves more conversions of
        what they are built from than it costs the group's accesses."""
        ops = [member for member in group.members if isinstance(member, Op)]
        operands = [tile for op in ops for tile in op.operands if tile in self.free and tile.shape == group.shape]
        behind = sources(operands, lambda op: op.definition.elementwise and op.result in self.free)
        tiles = [*operands, *(tile for op in behind for tile in op.operands)]
        built_in = dict.fromkeys(layout for tile in tiles for layout in self._asked.get(tile, ()))
        others = [layout for layout in built_in if layout != best and len(layout.threads) == len(best.threads)]
        if not others or not self._compares_costs:
            return best

        @cache
        def conversions(layout: Layout) -> float:
            asked: _Asked = defaultdict(dict)
            reached = (each for tile in operands for each in self._reached(tile, layout, asked))
            converted = [wanted for other, wanted in reached if (other.layout or other.suggested or wanted) != wanted]
            return sum(conversion_cost(wanted.count, REGISTER_BYTES, self.chip) for wanted in converted)

        def cost(layout: Layout) -> float:
            return conversions(layout) + sum(self._weight[op] * self._cost_of(op, layout, group.team) for op in ops)

        saving = [layout for layout in others if conversions(layout) < conversions(best)]
        if (chosen := min([best, *saving], key=cost)) != best:
            # In a layout of its own, a store would have its free tile built again after all.
            self._staying.update(op for op in ops if op.name == "store" and op.value in self.free)
        return chosen

    def _access_cost(self, access: Access, layout: Layout, team: Team) -> tuple[float, Layout]:
        own, kept = access.coalesced_near(layout, team, self.hardware), access_cost(access, layout, self.hardware)
        moved = access_cost(access, own, self.hardware) + conversion_cost(layout.count, access.itemsize, self.chip)
        return (moved, own) if moved < kept else (kept, layout)

    def access_layout(self, op: Op) -> Layout:
        """An access works in its group's layout, unless one of its own pays for the conversion."""
        access, layout, team = self.accesses[op], self[op], self.team(op)
        if op.name in ROW_ACCESSES:
            return layout if layout == team.coalesced(layout.shape, 0, layout.run(0)) else access.coalesced(team)
        stays = op in self._staying or op.attrs.get("rare") and op.name != "ring.async_copy"
        return layout if stays else self._access_cost(access, layout, team)[1]

    def team(self, op: Op) -> Team:
        return self._groups[op].team
