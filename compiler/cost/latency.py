"""The cycles that one subgroup would take for a program if it had its multiprocessor to itself.

It issues instructions one after another, and stalls where an operand is not ready. Between two fences the code
generator reorders freely, so an operation's results are ready as early as its operands allow, wherever it is written.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..ir import Block, Function, Op, Value
from ..ir.effects import carried_groups
from .chip import Chip, Pipe
from .instructions import Cost
from .sampling import Profile
from .traffic import Traffic

_FOLLOWED = 8  # iterations of a loop, by when even a deep pipeline is in its steady state
_FOLLOWED_OUTSIDE = 2  # of one with loops in it
_BRANCH = 12  # cycles


@dataclass
class _Queue:
    ends: float = 0  # of all the work that has joined it
    groups: tuple[float, ...] = ()  # when each that has been committed ends


@dataclass
class _Timeline:
    profile: Profile
    costs: Mapping[Op, Cost]
    traffic: Traffic
    chip: Chip
    clock: float = 0
    fence: float = 0  # nothing starts before it
    port: float = 0  # when the data that the program has asked for so far will have passed to or from the cache
    ready: defaultdict[Value, float] = field(default_factory=lambda: defaultdict(float))
    queues: defaultdict[str, _Queue] = field(default_factory=lambda: defaultdict(_Queue))

    def run(self, block: Block) -> None:
        for op in block.ops:
            if not op.regions:
                self._issue(op, self.costs[op])
                continue
            shares = {region: self._share(region, block) for region in op.regions}
            if op.name == "partitions":
                self.run(max(shares, key=shares.__getitem__))
                continue
            self.clock = self.fence = max(self.clock, *(self.ready[value] for value in op.operands[:1]))
            if op.name == "if":
                self._branch(op, shares)
            else:
                self._loop(op, shares[op.body])

    def _share(self, region: Block, outer: Block) -> float:
        """How often it runs each time that the block around it does."""
        runs = self.profile.runs
        return float(runs[region].sum() / runs[outer].sum()) if region in runs else 0

    def _issue(self, op: Op, cost: Cost) -> None:
        start = max([self.fence, *(self.ready[value] for value in op.operands)])
        busy, latency = self.chip.cycles_alone(cost.work), cost.latency + self.traffic.latencies.get(op, 0)
        if duration := self.traffic.durations.get(op):
            self.port = max(self.port, start) + duration
            latency += self.port - start
        if cost.joins:
            queue, start = self.queues[cost.joins], max(start, self.clock)
            # The matrix unit does one thing at a time, and memory many.
            first = max(start + latency, queue.ends) if Pipe.MATRIX in cost.work else start + latency
            queue.ends = max(queue.ends, first + busy)
            busy, latency = (1 if Pipe.MATRIX in cost.work else busy), 0
        if cost.commits:
            self.queues[cost.commits].groups += (self.queues[cost.commits].ends,)
        if cost.awaits:
            queue = self.queues[cost.awaits]
            over = max(0, len(queue.groups) - op.attrs["pending"])
            start, queue.groups = max([start, *queue.groups[:over]]), queue.groups[over:]
        if cost.is_fence:
            start = max(start, self.clock)
            self.clock = self.fence = start + latency
        elif busy:
            self.clock = max(self.clock, start) + busy
        self.ready.update(dict.fromkeys(op.results, start + max(busy, latency)))

    def _branch(self, op: Op, shares: Mapping[Block, float]) -> None:
        """The time is the arms' mean. The port and the queues are as the likelier arm leaves them."""
        start, end, port, queues = self.clock + _BRANCH, 0.0, self.port, self.queues
        self.ready.update(dict.fromkeys(op.results, 0))
        for region in sorted((region for region in shares if shares[region]), key=shares.__getitem__):
            self.clock, self.fence, self.port = start, start, port
            self.queues = defaultdict(_Queue, {name: replace(queue) for name, queue in queues.items()})
            self.run(region)
            end += shares[region] * self.clock
            for result, value in zip(op.results, region.yields):
                self.ready[result] += shares[region] * self.ready[value]
        self.clock = self.fence = end

    def _loop(self, loop: Op, trips: float) -> None:
        is_outer = any(op.is_loop for op in loop.body.walk())
        followed, clocks = min(round(trips + 0.49), _FOLLOWED_OUTSIDE if is_outer else _FOLLOWED), [self.clock]
        groups = carried_groups(loop)
        self.ready.update({name: self.ready[initial] for (initial, _), names in groups for name in names})
        for _ in range(followed):
            for region in loop.regions:
                self.run(region)
            self.ready.update({name: self.ready[following] for (_, following), names in groups for name in names})
            # A register that is carried round the loop is copied, so even a load for the next iteration must be in.
            self.clock = self.fence = max([self.clock, *(self.ready[value] for value in loop.body.yields)]) + _BRANCH
            clocks.append(self.clock)
        later = clocks[followed // 2 :]
        skipped = (trips - followed) * (later[-1] - later[0]) / max(1, len(later) - 1)
        self.clock = self.fence = self.clock + skipped
        self.port += skipped
        self.ready.update({result: self.ready[result] + skipped for result in loop.results})
        for queue in self.queues.values():
            queue.ends, queue.groups = queue.ends + skipped, tuple(end + skipped for end in queue.groups)


def cycles_alone(function: Function, profile: Profile, costs: Mapping[Op, Cost], traffic: Traffic, chip: Chip) -> float:
    """For the profile's average subgroup."""
    timeline = _Timeline(profile, costs, traffic, chip)
    timeline.run(function.body)
    return float(max(timeline.clock, timeline.port))
