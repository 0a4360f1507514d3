"""The README and the manual: their examples run and print what they show, and their links lead somewhere."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.hardware import place

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# One quotes the inside of a back end. The other's alias has to be taken back, so tests/libraries runs it.
ELSEWHERE = ("docs/adding-a-back-end.md", "docs/libraries.md")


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
        assert shown in printed
    for kernel, stage, listing in re.findall(r"```mlir (\w+) (\w+)\n(.*?)```", PAGES[page], re.DOTALL):
        lines = iter(names[kernel].asm[stage].splitlines())
        for quoted in listing.splitlines():
            pattern = re.sub(r"%\w+", r"%\\S+?", re.escape(quoted.strip())).replace("…", ".*")
            assert any(re.fullmatch(pattern, line.strip()) for line in lines), quoted


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
