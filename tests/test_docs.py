"""The README and the manual: their examples run and print what they show, and their links lead somewhere."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.backends.nvidia import pipeline
from tilewright.compiler.ir import to_text
from tilewright.hardware import place

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# One quotes the inside of a back end. The other's alias has to be taken back, so tests/libraries runs it.
ELSEWHERE = ("docs/adding-a-back-end.md", "docs/libraries.md")


def text_of(compiled, stage):
    if stage in compiled.asm:
        return compiled.asm[stage]
    build = compiled.build
    prepared = pipeline.prepared(build.function, build.target, build.options)
    scheduled, _ = pipeline.with_atoms(prepared, build.target, build.options)
    return to_text({"prepared": prepared, "scheduled": scheduled}[stage])


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if "```python" in text and page not in ELSEWHERE]
)
def test_the_examples_run(page, examples_of, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Inductor would spend half a minute on C++. tests/runtime has it compile launches.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    names = runpy.run_path(examples_of(page).name)
    printed = capsys.readouterr().out
    if tests := [test for name, test in names.items() if name.startswith("test_")]:
        with tw.target("sm_90a"):
            for test in tests:
                test(place("sm_90a"))
    for shown in re.findall(r"```python\n(?:(?!```).)*```\n\n```text\n(.*?)```", PAGES[page], re.DOTALL):
        assert shown.rstrip() in printed
    for kernel, stage, listing in re.findall(r"```mlir (\w+) (\w+)\n(.*?)```", PAGES[page], re.DOTALL):
        lines = iter(text_of(names[kernel], stage).splitlines())
        for quoted in listing.splitlines():
            pattern = re.sub(r"%\w+", r"%\\S+?", re.escape(quoted.strip())).replace("…", ".*")
            assert any(re.fullmatch(pattern, line.strip()) for line in lines), quoted


def links_of(page):
    """Each link's file, and its anchor or nothing."""
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        yield ((ROOT / page).parent / file).resolve() if file else ROOT / page, anchor


def anchors_of(path):
    prose = re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)  # a comment is no heading
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.exists()
        if anchor:
            assert anchors_of(path).count(anchor) == 1, f"{path.name}#{anchor}"


def test_a_link_leads_to_every_page():
    linked = {path for page in PAGES for path, _ in links_of(page) if path != ROOT / page}
    assert [page for page in PAGES if ROOT / page not in linked] == ["README.md"]


def test_the_pages_that_the_source_names_exist():
    folders = "backends", "benchmarks", "compiler", "language", "runtime", "tutorials"
    sources = [path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {page for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source)}
    assert named and named <= set(PAGES)
