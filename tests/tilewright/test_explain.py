"""`explain`, from Python and from the command line."""

import os
import re
import runpy
import sys
from collections import Counter
from html.parser import HTMLParser

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright import cli
from tilewright.compiler.evaluate.banks import counting_bank_conflicts
from tilewright.compiler.layout import shared
from tilewright.compiler.layout.registers import Layout
from tilewright.explanation import pictures

SCRIPT = """
import sys, torch, tilewright as tw, tilewright.language as tl

@tw.jit
def double(x, out, step, BLOCK: tl.constexpr, NOTE: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # </pre><script>alert(1)</script> &amp; \x1b[2J é
    tl.store(out + i, 2 * tl.load(x + i * step))

if __name__ == "__main__":
    x, out = torch.arange(2.0**23), torch.empty(2**22)
    for _ in range(2):
        double[(2**12,)](x, out, 2, 1024, "<img src=x>")
    print("right" if torch.equal(out, 2 * x[::2]) else "wrong")
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.links, self.text = Counter(), [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.ids += [value for name, value in attrs if name == "id"]
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def script(tmp_path):
    path = tmp_path / 'a "b" <i>\\ é %1 $0 {}.py'
    path.write_text(SCRIPT, "utf-8")
    return path


@tw.jit
def product(a, b, c, K, pitch):
    i = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        x = tl.load(a + i[:, None] * pitch + k + i[None, :])
        y = tl.load(b + (k + i[:, None]) * 64 + i[None, :])
        acc = tl.dot(x, y, acc)
    tl.store(c + i[:, None] * 64 + i[None, :], acc)


def notes_under(text, source):
    """The notes below the line that holds `source`, as one line."""
    block = re.search(rf"{re.escape(source)}.*\n((?: +\|.*\n?)*)", text)[1]
    return " ".join(block.replace("|", " ").split())


def test_a_script_with_large_tensors_is_explained_for_any_target(tw_target, script, tmp_path, capsys):
    flags = ["--target", tw_target.name, "--decisions", "--html", str(tmp_path / "page.html")]
    assert cli.main(["explain", str(script), *flags]) == 0
    text, page = capsys.readouterr().out, Page((tmp_path / "page.html").read_text("utf-8"))
    assert text.startswith("right\n") and text.count(f"double for {tw_target.name}") == 1
    assert "2, on a grid of (4096, 1, 1)" in text and "\x1b" not in text
    assert not {"script", "img", "i"} & set(page.tags)
    assert "</pre><script>alert(1)</script> &amp;" in page.text and str(script) in page.text
    assert len(set(page.ids)) == len(page.ids) and {link.removeprefix("#") for link in page.links} <= set(page.ids)
    if tw_target.subgroup_size > 1:
        assert "load moves 4 bytes at a time: neighbouring elements are not known" in notes_under(text, "tl.store(")
        assert page.tags["svg"] >= 2
        assert "1. strided access" in text and "`x + i * step` reads elements of `x` that are 2 apart" in text
        assert "1. strided access" in page.text and "x + i * step reads" in page.text


WORDS = {"nvidia": ("block", "warp(group)?"), "amd": ("workgroup", "wave"), "intel": ("work-group", "sub-group")}


def test_the_dot_its_loads_and_its_resources(tw_target):
    if tw_target.subgroup_size == 1:
        pytest.skip("it has no matrix instructions")
    explanation = tw.explain(product, torch.half, torch.half, torch.float, 256, 258, target=tw_target.name)
    metadata, text = explanation.kernels[0].compiled.metadata, explanation.text(decisions=True)
    source = text[text.index("def product(") :]
    dot = notes_under(source, "tl.dot(")
    workgroup, subgroup = WORDS[tw_target.vendor]
    assert metadata.mma_atom in dot and re.search(f"{workgroup} tile 64x64x64, {subgroup} tile", dot)
    assert "subgroup" not in text and ("workgroup" in text) == (tw_target.vendor == "amd")
    assert f"MMA shape {'x'.join(map(str, metadata.mma_shape))}" in dot
    assert "pad the stride" in notes_under(source, "x = tl.load") and "pad" not in notes_under(source, "y = tl.load")
    assert f"{metadata.shared:,} of" in text and "spills" in text
    if "tma" in tw_target.capabilities:
        assert "not TMA" in notes_under(source, "x = tl.load") and "tma: TMA" in notes_under(source, "y = tl.load")
    assert "<svg" in explanation._repr_html_() and "<html" not in explanation._repr_html_()


@pytest.mark.parametrize("target, stage, store", [("sm_80", "ptx", "st.global"), ("gfx942", "amdgcn", "_store_")])
def test_the_binary_and_each_stage_know_the_source_line(target, stage, store, script):
    kernel = runpy.run_path(str(script))["double"]
    (report,) = tw.explain(kernel, torch.float, torch.float, 2, 1024, "", target=target).kernels
    assert b".debug_line" in report.compiled.binary or report.compiled.binary.startswith(b"//")  # bare PTX
    assert b"%1 $0 {}.py" in report.compiled.binary
    for name, mark in {"block": " store ", "lanes": "store ", "llir": "fmul", stage: store}.items():
        assert {line for text, line in report.listings[name] if mark in text} == {(str(script), 7)}


def test_a_failing_script_is_explained_as_far_as_it_got(script, capsys):
    assert cli.main(["explain", str(script), "--target", "sm_80", "--args", "3"]) == 1
    printed = capsys.readouterr()
    assert "double for sm_80" in printed.out and "the script failed" in printed.err


def test_a_script_may_change_directory_and_be_interrupted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    interrupted = SCRIPT.replace("sys.exit(", "raise KeyboardInterrupt(").replace("step", "target")
    (tmp_path / "moves.py").write_text(f"import os; os.chdir('..'){interrupted}", "utf-8")
    assert cli.main(["explain", "moves.py", "--target", "sm_80", "--html"]) == 1
    printed = capsys.readouterr()
    assert "load moves 4 bytes" in notes_under(printed.out, "tl.store(") and (tmp_path / "moves.html").is_file()
    assert printed.err.splitlines()[1].startswith(f'  File "{tmp_path / "moves.py"}"')


@pytest.mark.parametrize(
    "more, message",
    [(["--target", "sm_1"], "sm_90a"), (["--html", "{}"], "would overwrite"), (["--html", "{}.d/x"], "folder")],
)
def test_bad_arguments_are_refused_before_the_script_runs(more, message, script, capsys):
    assert cli.main(["explain", str(script), *(word.format(script) for word in more)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and script.read_text("utf-8") == SCRIPT


def test_a_function_or_a_block_is_explained_and_the_hook_is_gone_afterwards():
    a, c = torch.ones(64, 64).half(), torch.empty(64, 64)
    with tw.explain(target="gfx942") as explanation:
        product[(1,)](a, a, c, 64, 64)
    assert product[(1,)](a, a, c, 64, 64).target.name == "cpu" and c.unique().tolist() == [64]
    assert str(explanation) == str(tw.explain(lambda: product[(1,)](a, a, c, 64, 64), target="gfx942"))
    assert "No kernel" in str(tw.explain(lambda: None))
    with pytest.raises(TypeError, match="not a int"):
        tw.explain(3)


def test_bank_conflicts_agree_with_the_simulator_with_and_without_a_swizzle(monkeypatch, tmp_path):
    def transpose(x, out):
        offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + offsets, tl.trans(tl.load(x + offsets)))

    def lost(folder):
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / folder))
        with tw.target("sm_80"), counting_bank_conflicts() as counted:
            text = str(tw.explain(tw.jit(transpose)[(1,)](torch.ones(64, 64), torch.empty(64, 64), num_warps=1)))
        cycles = re.findall(r"take (\d+) cycles instead of (\d+)", notes_under(text, "tl.store("))
        assert sum(int(taken) - int(least) for taken, least in cycles) == counted.total()
        return counted.total()

    assert lost("swizzled") == 0
    original = shared.in_order
    monkeypatch.setattr(shared, "in_order", lambda shape, bits, swizzle=None: original(shape, bits))
    assert lost("plain") > 0


def test_the_picture_of_an_mma_accumulator_is_the_ptx_manuals():
    picture = pictures.lanes_picture(Layout((16, 8), lanes=(2, 4, 8, 16, 32), subgroups=()))
    cells = [(int(lane), int(register)) for lane, register in re.findall(r"lane (\d+), register (\d+)", picture)]
    assert cells == [(row % 8 * 4 + pair, row // 8 * 2) for row in range(16) for pair in range(4)]


@pytest.mark.slow
def test_the_tutorial(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "tutorials" / "08_reading_explain.py"))["main"]()
    assert "matches PyTorch" in capsys.readouterr().out


@tw.jit
def fill(out, n, BLOCK: tl.constexpr, VALUE: tl.constexpr):
    tl.store(
        out + tl.arange(0, BLOCK),  # wherever (
        VALUE,
    )


@pytest.mark.parametrize(
    ("change", "titles"),
    [
        ({"BLOCK": 8}, ("BLOCK=4", "BLOCK=8")),
        ({"out": torch.empty(8).half()}, ("out: pointer<fp32>", "out: pointer<fp16>")),
        ({"n": 3}, ("n a multiple of 16", "n odd")),
        ({"num_warps": 8}, ("num_warps=4", "num_warps=8")),
        ({"n": -16}, ("1 of 2", "2 of 2")),
    ],
)
def test_the_titles_of_two_specialisations_say_how_they_differ(change, titles):
    usual = {"out": torch.empty(8), "n": 16, "BLOCK": 4, "VALUE": 1}
    with tw.explain() as explanation:
        fill[(1,)](**usual)
        fill[(1,)](**usual | change)
    for title in (f"fill for cpu ({each})" for each in titles):
        assert str(explanation).count(title) == 1 and Page(explanation.html()).text.count(title) == 2


def test_a_statement_of_several_lines_is_quoted_whole():
    text = str(tw.explain(fill, torch.float32, 16, 4096, 1, target="sm_90a"))
    assert "tl.store(out + tl.arange(0, BLOCK), VALUE)" in text


def test_a_reader_that_stops_early_is_no_error_and_the_page_is_written(script, tmp_path, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        assert cli.main(["explain", str(script), "--html", str(tmp_path / "page.html")]) == 141
    assert not capsys.readouterr().err and "double for cpu" in (tmp_path / "page.html").read_text("utf-8")


def test_a_kernels_own_parameter_called_target_goes_by_position():
    @tw.jit
    def clear(target):
        tl.store(target, 0)

    assert tw.explain(clear, torch.ones(1), target="cpu").kernels[0].title == "clear for cpu"
    with pytest.raises(TypeError, match="pass its argument by position"):
        tw.explain(clear, target=torch.ones(2))
