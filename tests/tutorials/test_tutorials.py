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


@pytest.mark.parametrize("name", [*SCRIPTS, "09_quantised_matmul", "10_paged_decoding"])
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


def tiny_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes, **heads, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("tw_target", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    "family, settings",
    [
        ("gemma2", {"attn_logit_softcapping": 2.0, "sliding_window": 4, "query_pre_attn_scalar": 16}),
        ("llama", {"hidden_act": "relu"}),
        ("bert", {}),
    ],
)
def test_a_converted_model_keeps_its_cap_window_activation_and_direction(load, family, settings):
    model, tokens = tiny_model(family, **settings), torch.arange(3, 12)[None]
    wanted = model(tokens).last_hidden_state
    found = load("06_pretrained_model").convert(model)(tokens).last_hidden_state
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tw_target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", ["s_aux", "position_bias", "cu_seq_lens_q", "sliding_window"])
def test_the_tutorials_attention_refuses_what_it_lacks(load, name):
    pytest.importorskip("transformers")
    x = torch.ones(1, 1, 4, 16)
    with pytest.raises(NotImplementedError, match=name):
        load("06_pretrained_model").attention(torch.nn.Module(), x, x, x, None, **{name: 1})


@pytest.mark.parametrize("tw_target", ["interpreter"], indirect=True)
def test_the_tutorials_attention_applies_dropout(load):
    pytest.importorskip("transformers")
    zeros, values = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None]
    torch.manual_seed(0)
    weights, _ = load("06_pretrained_model").attention(torch.nn.Module(), zeros, zeros, values, None, 0.5, None, False)
    assert set(weights.flatten().tolist()) == {0, 2 / 16}
