"""Changes to the model of a launch, each of which stands for a change to the kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from ...compiler.cost.chip import Pipe
from ...compiler.cost.instructions import Cost
from ...compiler.cost.prediction import Model
from ...compiler.cost.sampling import Transfer
from ...compiler.ir import Op

Cure = Callable[[Model], Model]


def together(*cures: Cure) -> Cure:
    def cure(model: Model) -> Model:
        for each in cures:
            model = each(model)
        return model

    return cure


def cheaper(ops: Collection[Op], factor: float, but: Pipe | None = None) -> Cure:
    """These take so much of their instructions."""

    def cure(model: Model) -> Model:
        costs = dict(model.costs)
        for op in ops:
            work = {pipe: count * (1 if pipe is but else factor) for pipe, count in costs[op].work.items()}
            costs[op] = replace(costs[op], work=work)
        return replace(model, costs=costs)

    return cure


def without(ops: Collection[Op]) -> Cure:
    """These cost nothing, and nothing waits for them."""
    return lambda model: replace(model, costs={**model.costs, **dict.fromkeys(ops, Cost())})


def moving(ops: Collection[Op], change: Callable[[Transfer], Transfer]) -> Cure:
    def cure(model: Model) -> Model:
        profiles = [
            replace(profile, transfers={op: change(t) if op in ops else t for op, t in profile.transfers.items()})
            for profile in model.profiles
        ]
        return replace(model, profiles=profiles)

    return cure


def coalesced(ops: Collection[Op], cache_line: int) -> Cure:
    """These touch only the bytes that they use, in whole lines of the cache."""

    def change(transfer: Transfer) -> Transfer:
        size = transfer.size * (transfer.pattern.used if transfer.pattern else 1)
        return replace(transfer, size=size, lines=(size / cache_line).clip(max=transfer.lines))

    return moving(ops, change)


def fetched_ahead(ops: Collection[Op]) -> Cure:
    return lambda model: replace(model, fetched_ahead=model.fetched_ahead.union(ops))


def copied_ahead(ops: Collection[Op]) -> Cure:
    """A dot's operand goes to shared memory ahead of time, and not through registers."""
    return together(fetched_ahead(ops), cheaper(ops, 0.1), moving(ops, lambda t: replace(t, lines=0 * t.lines)))


def shorter(loop: Op, factor: float) -> Cure:
    """It has so much of its iterations."""
    inside = {region for op in loop.walk() for region in op.regions}

    def cure(model: Model) -> Model:
        profiles = [
            replace(profile, runs={b: runs * factor if b in inside else runs for b, runs in profile.runs.items()})
            for profile in model.profiles
        ]
        return replace(model, profiles=profiles)

    return cure
