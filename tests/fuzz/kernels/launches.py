"""Other ways to run a kernel that is already written: as a loop over its programs, and under the autotuner."""

import math

from .kernel import Buffer


def fold(k):
    """A few programs do the work of the whole grid, so that all of the kernel is in an outer loop."""
    (down, across), count = (*k.grid, 1)[:2], math.prod(k.grid)
    places = "program" if across == 1 else f"(program // {across})", f"(program % {across})"
    text = "\n".join(f"    {line}" for line in k.lines)
    for axis, (place, size) in enumerate(zip(places, (down, across))):
        text = text.replace(f"tl.program_id({axis})", place).replace(f"tl.num_programs({axis})", str(size))
    k.grid, total = (min(k.pick(1, 2, 3), count),), k.number(count, 0)
    share = -(-count // k.grid[0])
    strided = f"tl.program_id(0), {total}, tl.num_programs(0)"
    adjacent = f"tl.program_id(0) * {share}, tl.minimum(tl.program_id(0) * {share} + {share}, {total})"
    settings = f", num_stages={k.between(1, 3)}" * k.chance(30) + ", loop_unroll_factor=2" * k.chance(25)
    k.lines = [f"    for program in tl.range({k.pick(strided, strided, adjacent)}{settings}):", text]


_TUNED = """
def launch(grid, {parameters}, num_warps=4, num_stages=None, **options):
    if PLAIN:
        for tensor in {zeroed}:
            tensor.zero_()
        return kernel[grid]({parameters}, **options)
    configs = [tw.Config({{}}, num_warps=num_warps, num_stages=stages) for stages in (1, 2)]
    tuned = tw.autotune(configs, key=[], cache_results=False, {settings})(kernel)
    return tuned[grid]({arguments}, **options)
"""
_THROUGH_A_TABLE = """

def table_of(tensor):
    import torch

    return torch.tensor([tensor.data_ptr()], device=tensor.device)


@tw.jit
def pointed_to(table):
    return table if PLAIN else tl.load(table).to(tl.pointer_type(tl.{}))
"""
_TIMER = "do_bench=lambda call, quantiles: [call(), call()] and 1.0"  # with one, a simulated target has trials too


def tune(k):
    """The trials must leave no trace: the result is that of one launch, on zeros where `reset_to_zero` says.
    A kernel that counts its runs may find the counter in a table. It is then tuned in place if the caller says how to
    undo a trial, which restores only the launch's tensors, and so the counter is passed too."""
    dtype = k.pick("int32", "float32")
    runs, is_hidden = k.buffer(dtype, 0, 0, aligned=True, written=True, data="whole"), k.chance(50)
    k.lines.insert(0, f"    tl.atomic_add({f'pointed_to({runs.name})' if is_hidden else runs.name}, 1)")
    buffers = [value for _, value in k.arguments if isinstance(value, Buffer) and not (is_hidden and value is runs)]
    written = [buffer.name for buffer in buffers if buffer.written]
    zeroed, restored = ([name for name in written if k.chance(percent)] for percent in (50, 20))
    hook = k.pick(None, _TIMER, _TIMER, "post_hook=lambda arguments, exception: None")
    if is_hidden and (restored or hook not in (None, _TIMER)):
        k.twin(runs)
    for buffer in buffers:
        buffer.is_const = not buffer.written and k.chance(30)
    names = [name for name, _ in k.arguments]
    k.prelude = _TUNED.format(
        parameters=", ".join(names),
        zeroed=f"[{', '.join(zeroed)}]",
        settings=f"reset_to_zero={zeroed}, restore_value={restored}" + f", {hook}" * bool(hook),
        arguments=", ".join(f"table_of({name})" if is_hidden and name == runs.name else name for name in names),
    )
    k.prelude += _THROUGH_A_TABLE.format(dtype) * is_hidden
