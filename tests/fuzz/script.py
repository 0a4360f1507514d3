"""Writes a case as a script that needs nothing but Tilewright, for a bug report."""

from pathlib import Path

_LAUNCH = """

def run(target):
    random, device = np.random.default_rng({seed}), "cuda" if target == "cuda" else "cpu"
{buffers}
    globals()["PLAIN"] = tl.constexpr(target in {plain})
    with contextlib.nullcontext() if target == "cuda" else tw.target(target):
        {call}{arguments}, **{options})
    return {{{results}}}


{check}
"""
_AGREES = 'torch.testing.assert_close(run({!r}), run("interpreter"), equal_nan=True, check_device=False, {})'
_IS_REFUSED = """with contextlib.suppress(tw.CompilationError):
    run({!r})
    raise AssertionError("it was not refused")"""


def script(case, target, heading):
    """It holds the target against the interpreter, and inexact results only roughly."""
    owners = [buffer for buffer in case.buffers if not buffer.same_as]
    lines = [f"    {b.name} = filled(random, {b.size}, {b.dtype!r}, {b.data!r}, {b.values}).to(device)" for b in owners]
    views = {b.name: (b.same_as or b.name) + f"[{b.skew}:]" * bool(b.skew) for b in case.buffers}
    target = target.removeprefix("ptx:").removeprefix("asm:")  # a script has only the simulator
    target = "cuda" if case.has_assembly and target.startswith("sm_") else target
    tolerances = "rtol=0.01, atol=0.02" if case.references else "rtol=0, atol=0"
    launch = _LAUNCH.format(
        seed=case.seed,
        buffers="\n".join(lines),
        plain=[name for name in ("interpreter", target) if case.is_plain_on(name)],
        call=f"launch({case.grid}, " if case.has_launcher else f"kernel[{case.grid}](",
        arguments=", ".join(views.get(name, str(value)) for name, value in case.arguments),
        options=case.options,
        results=", ".join(f"{b.name!r}: {b.name}{'.float()' * ('float8' in b.dtype)}" for b in owners if b.written),
        check=_IS_REFUSED.format(target) if case.refusal else _AGREES.format(target, tolerances),
    )
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    data = Path(__file__).with_name("data.py").read_text().split("\n\n", 1)[1]
    return f"{comment}import contextlib\n{case.source()}\n\n{data}{launch}"
