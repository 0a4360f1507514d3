"""What detectors go by: the kernel as it was written, joined by places in the source to what it became."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...compiler.analysis.alias import AliasAnalysis, may_alias
from ...compiler.analysis.sources import inputs_first
from ...compiler.cost.sampling import Pattern, Transfer
from ...compiler.ir import Location, Op, Parameter, Remark, Value
from ...compiler.ir.effects import ACCESSES, inflows
from ...compiler.ir.remarks import Cause
from ...runtime.launch.compiled import CompiledKernel
from ..hot_loop import HotLoop
from ..scenarios import Scenario
from .cures import Cure


@dataclass(frozen=True)
class Suspect:
    kind: str
    site: Location
    problem: str
    advice: str
    cure: Cure
    cause: Hashable = None  # suspects of one kind and one cause are one finding
    burden: Cure | None = None  # adds a cost of the fault that the model does not have


@dataclass(frozen=True)
class Access:
    """A load, store or atomic of the source."""

    op: Op  # of block IR
    site: Location
    became: Sequence[Op]  # in lane IR
    transfers: Sequence[Transfer]  # of those that ran, the largest first
    bytes_moved: float  # by the whole launch, to or from the cache
    tensor: str  # its name, ready for a sentence

    @property
    def pattern(self) -> Pattern | None:
        return self.transfers[0].pattern

    @property
    def verb(self) -> str:
        return {"load": "reads", "store": "writes"}.get(self.op.name, "updates")

    @property
    def itemsize(self) -> int:
        return self.op.pointer.dtype.element_ty.itemsize


def named(parameters: Iterable[Parameter]) -> str:
    return " and ".join(f"`{parameter.name}`" for parameter in parameters)


class Evidence:
    def __init__(self, compiled: CompiledKernel, scenario: Scenario, hot: HotLoop, is_timed: bool) -> None:
        self.compiled, self.scenario, self.hot, self.is_timed = compiled, scenario, hot, is_timed
        self.model, self.prediction, self.function = scenario.model, scenario.prediction, compiled.function
        self.threads = compiled.metadata.num_warps * compiled.target.subgroup_size
        self.users, self._aliases = self.function.body.users(), AliasAnalysis(self.function)
        self._parameters = dict(zip(self.function.body.args, self.function.parameters))
        # `total += tl.dot(a, b)` becomes one operation, which has the place of the addition.
        self._merged = {
            user.location.user: site
            for dot, site in self.sites(lambda op: op.name in ("dot", "dot_scaled"))
            for user in self.users[dot.result]
            if user.name == "add" and user.location
        }
        self._became = defaultdict[Location, list[Op]](list)
        for op in self.model.launch.code.function.body.walk():
            if op.location:
                self._became[self._site_of(op.location)].append(op)
        self._flows = inflows(self.function.body)
        self.accesses = list(self._accesses())

    def sites(self, wanted: Callable[[Op], object]) -> Iterator[tuple[Op, Location]]:
        """For each place in the source, the first such operation of block IR that it gave."""
        seen = set[Location]()
        for op in self.function.body.walk():
            if op.location and wanted(op) and op.location.user not in seen:
                seen.add(op.location.user)
                yield op, op.location.user

    def _site_of(self, location: Location) -> Location:
        return self._merged.get(location.user, location.user)

    def became(self, site: Location) -> list[Op]:
        return self._became[site]

    def remarks(self, site: Location, *topics: str) -> list[Remark]:
        here = (each for each in self.compiled.remarks if each.location and self._site_of(each.location) == site)
        return [each for each in here if each.topic in topics]

    def causes(self, site: Location, *topics: str) -> list[Cause]:
        return [each.cause for each in self.remarks(site, *topics) if each.cause]

    def origins(self, values: Iterable[Value], through: Callable[[Op], object] = lambda op: True) -> list[Value]:
        """These and all that they are computed from, also in earlier iterations."""

        def inputs(value: Value) -> Sequence[Value]:
            if value in self._flows:
                return self._flows[value]
            return value.op.operands if value.op and through(value.op) else ()

        return inputs_first(values, inputs)

    def parameters_among(self, values: Iterable[Value]) -> list[Parameter]:
        return [self._parameters[value] for value in dict.fromkeys(values) if value in self._parameters]

    def tensors_of(self, pointer: Value) -> list[Parameter]:
        return [self.function.parameters[n] for n in sorted(self._aliases.arguments(pointer)) if n >= 0]

    def may_meet(self, first: Op, second: Op) -> bool:
        """Whether two accesses may reach the same memory, also through two arguments or a table of pointers."""
        if may_alias(self._aliases[first.pointer], self._aliases[second.pointer]):
            return True
        # A kernel that is compiled for a named target takes its arguments to be apart, whatever they are.
        return not self._allocations(first).isdisjoint(self._allocations(second))

    def _allocations(self, op: Op) -> set[int]:
        transfers = (transfer for access in self.accesses if access.op is op for transfer in access.transfers)
        return {transfer.allocation.address for transfer in transfers if transfer.allocation}

    def is_gathered(self, access: Access) -> bool:
        return any(value.shape and value.made_by("load") for value in self.origins([access.op.pointer]))

    def _accesses(self) -> Iterator[Access]:
        for op, site in self.sites(lambda op: op.name in ACCESSES):
            sized = [
                (float(transfer.size.mean()) * profile.subgroups * self.model.launch.workgroups, transfer)
                for profile in self.model.profiles
                for transfer in map(profile.transfers.get, self.became(site))
                if transfer and transfer.kind != "prefetch"
            ]
            transfers = [transfer for _, transfer in sorted(sized, key=lambda pair: -pair[0])]
            tensor = " or ".join(f"`{each.name.partition('.')[0]}`" for each in self.tensors_of(op.pointer))
            if transfers:
                yield Access(op, site, self.became(site), transfers, sum(n for n, _ in sized), tensor or "its tensor")
