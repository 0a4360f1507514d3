"""Deletes each wait, fence and barrier of a kernel's PTX in turn, to see whether the executor notices."""

import copy
import re
from collections import defaultdict
from dataclasses import replace

from tilewright.compiler.ir import ExecutionError

from .decoding import Decoder, constant, register_type
from .plugin import executing, launch

_SYNCHRONISES = re.compile(r"^bar|wait|fence|commit|mbarrier\.(arrive|expect_tx)")
_LANDMARK = re.compile(rf"(?!griddepcontrol).*({_SYNCHRONISES.pattern}|shared|tcgen05|wgmma)")


def _nothing(instruction):
    """A deleted try_wait still ends its loop."""
    if "try_wait" not in instruction.name:
        return lambda warp, lanes: None
    write = Decoder(instruction, instruction.name).writer(instruction.operands[0], "pred")
    return lambda warp, lanes: write(warp, constant(1, register_type(1)), lanes)


def _with_runs(executable, runs):
    """A copy in which the instructions at these indices do something else."""
    changed = copy.copy(executable)
    changed.steps = [replace(step, run=runs[n]) if n in runs else step for n, step in enumerate(executable.steps)]
    return changed


def _in_context(instructions, index):
    """`before ; [instruction] ; after`, where the two beside it are the nearest to synchronise or use shared memory."""
    before, after = (
        next((each.name for each in side if _LANDMARK.match(each.name)), "")
        for side in (reversed(instructions[:index]), instructions[index + 1 :])
    )
    return f"{before} ; [{instructions[index].name}] ; {after}"


def delete_each(check, by_name=False):
    """`check` launches one binary, any number of times. Returns how many of its synchronising instructions ran, and by
    their lines those without which no rule is broken and nothing hangs in any launch. With `by_name`, all that have
    one name are deleted together."""
    executed, caught = set(), set()

    def noting(index, run):
        return lambda warp, lanes: executed.add(index) or run(warp, lanes)

    def with_each_deleted(executable, metadata, grid, numbers, memory):
        def attempt(runs):
            with memory.undone():
                launch(_with_runs(executable, runs), metadata, grid, numbers, memory, resident=1)

        steps = executable.steps
        attempt({n: noting(n, step.run) for n, step in enumerate(steps) if _SYNCHRONISES.search(step.instruction.name)})
        groups = defaultdict(list)
        for index in executed - caught:
            groups[steps[index].instruction.name if by_name else index].append(index)
        for group in groups.values():
            try:
                attempt({index: _nothing(steps[index].instruction) for index in group})
            except ExecutionError:
                caught.update(group)
        launch(executable, metadata, grid, numbers, memory)

    with executing(with_each_deleted) as launched:
        check()
    (executable,) = set(launched)
    instructions = executable.kernel.instructions
    return len(executed), {instructions[n].line: _in_context(instructions, n) for n in sorted(executed - caught)}
