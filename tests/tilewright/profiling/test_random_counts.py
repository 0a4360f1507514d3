"""The counted bytes of random kernels, against the addresses that the interpreter touches when it runs them."""

from collections import defaultdict
from unittest.mock import patch

import pytest

from tilewright.compiler.evaluate import checker
from tilewright.compiler.evaluate.interpreter import interpret
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.ir import Rewriter
from tilewright.compiler.passes.dead_code import remove_dead_code
from tilewright.profiling.work import WorkCounter
from tilewright.runtime import hooks
from tilewright.runtime.launch.arguments import received
from tilewright.runtime.launch.overlap import pointer_extents
from tilewright.runtime.wrappers import named_tensors

from ...fuzz.compare import run
from ...fuzz.generate import generate


class Watched(Memory):
    def __init__(self, tensors):
        storages = [tensor.untyped_storage() for _, tensor in tensors]
        super().__init__(Buffer("", storage.data_ptr(), storage.nbytes()) for storage in storages)
        self.touched = defaultdict(list)

    def load(self, op, addresses, mask, other, scalar):
        self.touched["read", scalar.itemsize] += addresses[mask].ravel().tolist()
        return super().load(op, addresses, mask, other, scalar)

    def store(self, op, addresses, mask, values, scalar):
        self.touched["written", scalar.itemsize] += addresses[mask].ravel().tolist()
        super().store(op, addresses, mask, values, scalar)


def counted_and_seen(seed, target):
    found = []

    def both(launch, proceed):
        values, kinds = launch.kernel._read(launch.arguments)
        numbers = received(values, kinds)
        extents = pointer_extents(list(launch.arguments.values()), values, kinds)
        work = WorkCounter(launch.compiled).count(launch.device, launch.grid, numbers, extents)
        memory = Watched(named_tensors(launch.arguments))
        interpret(remove_dead_code(Rewriter(launch.compiled.function).run()), launch.grid, numbers, memory)
        distinct = sum(size * len(set(addresses)) for (_, size), addresses in memory.touched.items())
        found.append((work, (distinct, sum(size * len(each) for (_, size), each in memory.touched.items()))))

    with hooks.intercept(both), patch.object(checker, "dry_run", lambda *_: None):
        run(generate(seed)[0], target)
    return found[0]


@pytest.mark.slow
@pytest.mark.parametrize("target, seeds", [("cpu", range(40)), ("sm_90a", range(40, 52))])
def test_what_is_not_marked_as_an_estimate_is_exact(target, seeds):
    results = {seed: counted_and_seen(seed, target) for seed in seeds if not generate(seed)[0].prelude}
    exact = {seed: (work, seen) for seed, (work, seen) in results.items() if not work.doubts}
    assert len(exact) > len(seeds) / 2
    assert {seed: found for seed, found in exact.items() if (found[0].bytes, found[0].requested) != found[1]} == {}
