"""Switching optimisations off by name. tests/corpus shows that each switch changes the code."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.optimisations import OPTIMISATIONS


@tw.jit
def double(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 2 * tl.load(x + tl.arange(0, BLOCK)))


def test_the_manual_lists_the_table(pytestconfig):
    page = (pytestconfig.rootpath / "docs/debugging.md").read_text("utf-8").partition("When on, it")[2]
    assert dict(re.findall(r"^\| `(.+?)` \| .+? \| (.+) \|$", page, re.MULTILINE)) == OPTIMISATIONS


def test_passes_ask_for_no_name_outside_the_table(pytestconfig):
    files = [path for folder in ("compiler", "backends") for path in (pytestconfig.rootpath / folder).rglob("*.py")]
    asked = {name for path in files for name in re.findall(r'\.allows\("(.+?)"\)', path.read_text("utf-8"))}
    assert "tma" in asked and asked - {"name"} <= set(OPTIMISATIONS)


def test_the_variable_is_the_default_of_the_option(monkeypatch):
    x, out = torch.ones(64), torch.empty(64)

    def launch(**options):
        return double[(1,)](x, out, 64, **options)

    monkeypatch.delenv("TILEWRIGHT_DISABLE", raising=False)
    with tw.target("cpu"):
        plain = launch()
        monkeypatch.setenv("TILEWRIGHT_DISABLE", "tma, peepholes,")
        assert launch().metadata.disable == ("peepholes", "tma")
        assert launch().hash == launch(disable=["tma", "peepholes"]).hash != plain.hash
        assert launch(disable=()) is plain
        assert launch(disable="all").metadata.disable == tuple(OPTIMISATIONS)


def test_each_set_is_tuned_by_itself(monkeypatch):
    tuned, x = tw.autotune([tw.Config({"BLOCK": 64})], key=[])(double), torch.ones(64)
    monkeypatch.delenv("TILEWRIGHT_DISABLE", raising=False)
    with tw.target("interpreter"):
        tuned[(1,)](x, x)
        tuned[(1,)](x, x, disable=["tma"])
        monkeypatch.setenv("TILEWRIGHT_DISABLE", "all")
        tuned[(1,)](x, x)
    assert len(tuned.cache) == 3


def test_an_unknown_name_gets_a_suggestion(monkeypatch):
    x = torch.ones(64)
    with pytest.raises(TypeError, match="must be names of optimisations"):
        double[(1,)](x, x, 64, disable=True)
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "tma,vectorization")
    with pytest.raises(ValueError, match=r"TILEWRIGHT_DISABLE names `vectorization`.*did you mean `vectorisation`"):
        double[(1,)](x, x, 64)


def test_a_kernel_keeps_its_own_parameter_of_that_name():
    @tw.jit
    def mark(out, disable: tl.constexpr):
        tl.store(out, 0 if disable else 1)

    out = torch.full((1,), 5)
    with tw.target("interpreter"):
        mark[(1,)](out, disable=True)
    assert out.item() == 0


@tw.jit
def product(a, b, out, m, k, BLOCK: tl.constexpr):
    rows, across = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    a += (rows % m)[:, None] * k + across[None, :]
    b += across[:, None] * BLOCK + across[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(k // BLOCK):
        total += tl.dot(tl.load(a), tl.load(b))
        a, b = a + BLOCK, b + BLOCK * BLOCK
    tl.store(out + rows[:, None] * BLOCK + across[None, :], total, mask=rows[:, None] < m)


@pytest.mark.parametrize("kept", [None, "matrix-instructions"])
def test_a_product_is_right_with_everything_off(kept, tw_target):
    device = tw_target.device
    a, b = (torch.randint(-3, 4, shape).to(device, torch.float16) for shape in ((70, 128), (128, 64)))
    out = torch.empty(70, 64, device=device)
    product[(2,)](a, b, out, 70, 128, 64, disable=set(OPTIMISATIONS) - {kept})
    assert torch.equal(out, a.float() @ b.float())
