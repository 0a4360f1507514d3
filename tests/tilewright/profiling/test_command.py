"""`tilewright profile` on the CPU, and kernels' names in PyTorch's own profiler."""

import re
import time
from html.parser import HTMLParser

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.cli import main
from tilewright.profiling import limits, recording, text
from tilewright.profiling.report import report_on
from tilewright.runtime.build import Build

KERNELS = """
import sys, torch, tilewright as tw, tilewright.language as tl

@tw.jit
def double(x, n, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)

x = torch.ones(1000)
"""


@pytest.fixture(autouse=True)
def brief_limits(monkeypatch):
    monkeypatch.setattr(limits, "HOST_BYTES", 1 << 16)
    monkeypatch.setattr(limits, "SIDES", {64: 0})


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(body, *words, name="script.py"):
        (tmp_path / name).write_text(KERNELS + body)
        return main(["profile", *(words or [name])]), *capsys.readouterr()

    return run


def row(output, start):
    return next(re.split(r"  +", line) for line in output.splitlines() if line.startswith(start))


def test_a_row_has_the_launches_the_work_and_rates_that_follow_from_them(profile):
    status, out, _ = profile("for _ in range(5): double[(16,)](x, 1000)\nassert x[0] == 32")
    cells = dict(zip(text.HEADINGS, row(out, "1 ")))
    assert (status, cells["kernel"], cells["launches"]) == (0, "double", "5")
    assert (cells["bytes"], cells["FLOPs"]) == ("8.00 kB", "1.00 k")
    number, unit = cells["each"].split()
    seconds = float(number) * {"us": 1e-6, "ms": 1e-3}[unit]
    assert float(cells["GB/s"]) == pytest.approx(8000 / seconds / 1e9, rel=0.02)
    assert float(cells["GFLOP/s"]) == pytest.approx(1000 / seconds / 1e9, rel=0.02)
    assert "limits were measured" in out


@pytest.mark.parametrize(
    "ending, status", [("sys.exit()", 0), ("sys.exit(3)", 1), ("1 / 0", 1), ("raise KeyboardInterrupt", 1)]
)
def test_a_script_that_stops_early_is_profiled_until_then(profile, ending, status):
    found, out, errors = profile(f"double[(16,)](x, 1000)\n{ending}")
    assert (found, row(out, "1 ")[1:3], "the script failed" in errors) == (status, ["double", "1"], bool(status))


def test_empty_and_simulated_launches_are_not_timed(profile):
    status, out, _ = profile(
        "double[(0,)](x, 0)\nwith tw.target('interpreter'): double[(1,)](x, 9)", "script.py", "--html"
    )
    assert status == 0 and "No Tilewright kernel ran" in out and "1 launch on the target interpreter" in out


@pytest.mark.parametrize(
    "words, own, page",
    [
        ("script.py 3 --size 4 -h", "3 --size 4 -h", None),
        ("script.py --html 3", "3", "script.html"),
        ("--html script.py 3", "3", "script.html"),
        ("script.py --html p.html --size 4", "--size 4", "p.html"),
        ("--html=p.html script.py --html", "--html", "p.html"),
        ("script.py --args --html", "--html", None),
    ],
)
def test_the_arguments_are_shared_out(profile, tmp_path, words, own, page):
    status, out, _ = profile("print(*sys.argv[1:])", *words.split())
    assert (status, out.splitlines()[0]) == (0, own)
    assert [path.name for path in tmp_path.glob("*.html")] == [page] * bool(page)


def test_wrong_arguments_are_refused_before_the_script_runs(profile):
    for words, message in [
        (["no.py"], "no script"),
        (["--html"], "takes a script"),
        (["script.py", "--html=a/b"], "folder"),
    ]:
        status, out, errors = profile("print('ran')", *words)
        assert (status, out) == (2, "") and message in errors


def test_the_page_has_a_point_for_each_case_and_keeps_names_as_text(profile, tmp_path):
    body = "double.__name__ = '<b>&x'\ndouble[(16,)](x, 1000)\ndouble[(8,)](x, 500)"
    assert profile(body, "a&b.py", "--html", name="a&b.py")[0] == 0
    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), words.append
    parser.feed((tmp_path / "a&b.html").read_text())
    names = [tag for tag, _ in tags]
    assert names.count("circle") == 2 and not {"b", "script", "link", "img"} & set(names)
    assert {"<b>&x", "Profile of a&b.py", "grid 8, n=500"} <= set(words)
    assert len({attrs["cx"] for tag, attrs in tags if tag == "circle"}) == 1  # both do an eighth of a FLOP for a byte


@tw.jit
def count_up(counts, steps, BLOCK: tl.constexpr):
    total = 0.0
    for _ in range(tl.load(steps)):
        total = total * 0.5 + 1
    tl.store(counts + tl.arange(0, BLOCK), total)


@tw.jit
def clear(counts):
    tl.store(counts, 0)


def kernels_of(script):
    watched = recording.Recording()
    with watched.watching():
        script()
    return report_on(watched).devices[0].kernels


def test_trials_and_compilation_do_not_count_and_the_longest_comes_first(monkeypatch):
    tuned = tw.autotune([tw.Config({"BLOCK": 4}), tw.Config({"BLOCK": 8})], key=[])(count_up)
    counts, now, compile = torch.zeros(8), time.perf_counter, Build.compile
    builds = []
    monkeypatch.setattr(Build, "compile", lambda build: builds.append(build) or compile(build))
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 1000 * len(builds))

    def script():
        clear[(1,)](counts)
        with tw.compile_only():
            clear[(1,)](counts)
        with torch._guards.tracing(torch._guards.TracingContext(None)):  # as Inductor's trials are
            clear[(1,)](counts)
        for steps in 1, 10_000_000:
            tuned[(1,)](counts, torch.tensor([steps]))

    first, second = kernels_of(script)
    assert [(first.name, first.launches), (second.name, second.launches)] == [("count_up", 2), ("clear", 1)]
    assert builds and first.seconds < 1000
    assert first.flops == 2 * 10_000_001 and not first.is_estimate


def test_launches_past_the_time_for_counting_make_an_estimate(monkeypatch):
    monkeypatch.setattr(recording, "COUNTING_SECONDS", 0)
    (kernel,) = kernels_of(lambda: [count_up[(1,)](torch.zeros(8), torch.tensor([n]), 4) for n in (5, 7)])
    assert kernel.is_estimate and kernel.flops == 2 * 2 * 5 and "only some" in kernel.notes[0]


def test_a_kernel_that_cannot_be_counted_keeps_its_time(monkeypatch):
    monkeypatch.setattr(recording, "WorkCounter", lambda compiled: 1 / 0)
    (kernel,) = kernels_of(lambda: clear[(1,)](torch.zeros(8)))
    assert kernel.seconds > 0 and kernel.work is None and "ZeroDivisionError" in kernel.notes[0]


def test_a_control_character_in_a_constant_is_spelt_out():
    @tw.jit
    def labelled(x, LABEL: tl.constexpr):
        tl.store(x, 1)

    (kernel,) = kernels_of(lambda: [labelled[(1,)](torch.ones(1), label) for label in ("plain", "\x1b[2J")])
    assert {case.name for case in kernel.cases} == {"grid 1, LABEL=plain", r"grid 1, LABEL=\x1b[2J"}


def names_in_a_trace(call):
    for _ in range(5):  # so that each fast path exists
        call()
    # Beside a card, the default would add the profiler's own calls to CUDA.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        call()
    return [event.name for event in trace.events()]


def test_a_trace_has_each_launch_by_its_python_name():
    x = torch.ones(4, 8)
    assert names_in_a_trace(lambda: clear[(1,)](x)) == ["clear"]
    assert names_in_a_trace(lambda: tw.jit(clear.fn)[(1,)](x)).count("clear") == 1
    assert "softmax_forward" in names_in_a_trace(lambda: tw.ops.softmax(x, 1))


@pytest.mark.slow
def test_kernels_of_torch_compile_are_profiled_and_named():
    import tilewright.inductor  # noqa: F401

    x, compiled = torch.ones(4096), torch.compile(lambda x: x.sin() + 1, backend="tilewright")
    (kernel,) = kernels_of(lambda: [compiled(x) for _ in range(3)])
    assert (kernel.launches, kernel.work.bytes, kernel.flops) == (3, 3 * 2 * x.nbytes, 3 * 2 * 4096)
    assert kernel.name in names_in_a_trace(lambda: compiled(x))
