"""Runs each tutorial, which checks itself against PyTorch."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[2] / "tutorials"
SCRIPTS = [path.stem for path in sorted(FOLDER.glob("0[1-5]_*.py"))]


@pytest.fixture
def load(tw_target, monkeypatch):
    """Imports afresh, because a tutorial chooses its device and sizes as it is imported."""
    monkeypatch.syspath_prepend(FOLDER)
    torch.manual_seed(0)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("name", SCRIPTS)
def test_tutorial(name, load, capsys):
    load(name).main()
    assert "matches PyTorch" in capsys.readouterr().out


def test_demo(load, tw_target, capsys):
    load("demo").main()
    printed = capsys.readouterr().out
    assert "matches PyTorch" in printed
    assert printed.count("not timed" if tw_target.simulated else "ratio") == 3


@pytest.mark.slow
@pytest.mark.parametrize("tw_target", ["cpu"], indirect=True)
def test_pretrained_gpt2_keeps_its_logits_text_and_losses(load, capsys):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("openai-community/gpt2", "config.json")
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    load("06_pretrained_model").main()
    assert "matches PyTorch" in capsys.readouterr().out


@pytest.mark.parametrize("tw_target", ["interpreter", pytest.param("sm_90a", marks=pytest.mark.slow)], indirect=True)
def test_a_small_llama_converts_too(load, tw_target):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"vocab_size": 50, "num_hidden_layers": 1, "initializer_range": 0.2, **sizes}

    def build():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).to(tw_target.device)

    tokens = torch.arange(3, 11, device=tw_target.device)[None]
    _, losses = load("06_pretrained_model").compare(build, tokens[:, :-1], tokens, 2, 2)
    assert losses[1] < losses[0]
