"""Whole models under `backend="tilewright"`, on the CPU and in the simulator of one target of each vendor."""

import pytest
import torch

import tilewright as tw
from benchmarks.cases.models import MODELS

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
TARGETS = "cpu", "sm_90a", "gfx942", "bmg"


@pytest.mark.parametrize("name", ["llama", "convolutional"])
def test_gradients_are_those_of_eager_mode(name):
    training = MODELS[name]("tiny", "cpu")
    expected = training.step(training.forward)
    compiled = torch.compile(training.forward, backend="tilewright")
    for target in TARGETS:
        with tw.target(target):
            torch.testing.assert_close(training.step(compiled), expected, atol=1e-5, rtol=1e-3, msg=target.__add__)


def test_pretrained_gpt2_generates_the_tokens_of_eager_mode():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    prompt = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")("A compiler is").input_ids

    @torch.no_grad()
    def generated(forward, count):
        tokens = torch.tensor([prompt])
        for _ in range(count):
            tokens = torch.cat([tokens, forward(tokens)], 1)
        return tokens[0].tolist()

    def next_token(tokens):
        return model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)

    compiled = torch.compile(next_token, backend="tilewright", dynamic=True)
    for target in TARGETS:
        count = 20 if target == "cpu" else 2
        with tw.target(target):
            assert generated(compiled, count) == generated(next_token, count), target
