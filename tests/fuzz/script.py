"""Writes a case as a script that needs nothing but Tilewright, for a bug report."""

from pathlib import Path

_LAUNCH = """

def run(target):
    random, device = np.random.default_rng({seed}), "cuda" if target == "cuda" else "cpu"
{buffers}
    with contextlib.nullcontext() if target == "cuda" else tw.target(target):
        kernel[{grid}]({arguments}, **{options})
    return {{{results}}}


torch.testing.assert_close(run({target!r}), run("interpreter"), equal_nan=True, check_device=False, {tolerances})
"""


def script(case, target, heading):
    """It holds the target against the interpreter, and inexact results only roughly."""
    owners = [buffer for buffer in case.buffers if not buffer.same_as]
    lines = [f"    {b.name} = filled(random, {b.size}, {b.dtype!r}, {b.data!r}, {b.values}).to(device)" for b in owners]
    views = {b.name: (b.same_as or b.name) + f"[{b.skew}:]" * bool(b.skew) for b in case.buffers}
    launch = _LAUNCH.format(
        seed=case.seed,
        buffers="\n".join(lines),
        grid=case.grid,
        arguments=", ".join(views.get(name, str(value)) for name, value in case.arguments),
        options=case.options,
        results=", ".join(f"{b.name!r}: {b.name}{'.float()' * ('float8' in b.dtype)}" for b in owners if b.written),
        target=target.removeprefix("ptx:").removeprefix("asm:"),  # a script has only the simulator
        tolerances="rtol=0.01, atol=0.02" if case.references else "rtol=0, atol=0",
    )
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    data = Path(__file__).with_name("data.py").read_text().split("\n\n", 1)[1]
    return f"{comment}import contextlib\n{case.source()}\n\n{data}{launch}"
