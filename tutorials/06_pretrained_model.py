"""A pretrained model on Tilewright's operators: GPT-2 generates text and takes some training steps.

    pip install transformers
    python tutorials/06_pretrained_model.py [model name or folder]

It runs on a CPU, or on a GPU if there is one. `tilewright.ops` has the signatures of `torch.nn.functional`, so
converting a model means replacing the `forward` of a few kinds of module. The parameters stay where they are, and
optimisers and checkpoints do not notice. Llama-shaped models, such as HuggingFaceTB/SmolLM2-135M-Instruct, work too.
"""

import sys
from types import MethodType

import torch
import transformers
from common import DEVICE
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from tilewright import ops

PROMPT = "The best way to learn how a compiler works is"
LESSON = "A kernel describes the work of one program. A launch runs a grid of them, and each works on whole tiles."

FORWARDS = {
    "Linear": lambda self, x: ops.linear(x, self.weight, self.bias),
    # GPT-2's linear layers keep their weights transposed. A view costs nothing, since kernels take strides.
    "Conv1D": lambda self, x: ops.linear(x, self.weight.T, self.bias),
    "LayerNorm": lambda self, x: ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps),
    "LlamaRMSNorm": lambda self, x: ops.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon),
    "LlamaMLP": lambda self, x: self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x))),
}


def attention(module, query, key, value, attention_mask, dropout=0.0, scaling=None, **_):
    # transformers leaves the mask out when it would be plainly causal. One new token sees all the cached keys.
    causal = attention_mask is None and query.shape[2] > 1
    out = ops.scaled_dot_product_attention(query, key, value, attention_mask, dropout, causal, scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def convert(model):
    for module in model.modules():
        if forward := FORWARDS.get(type(module).__name__):
            module.forward = MethodType(forward, module)
    transformers.AttentionInterface.register("tilewright", attention)
    AttentionMaskInterface.register("tilewright", sdpa_mask)
    model.set_attn_implementation("tilewright")
    return model


def exercise(model, cross_entropy, prompt, lesson, new_tokens, steps):
    """The model's logits, its greedy continuation, and its losses while it learns the lesson."""
    model.eval()  # no dropout, so that two runs can be compared
    with torch.no_grad():
        logits = model(prompt).logits
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
        text = model.generate(prompt, max_new_tokens=new_tokens, **options)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        loss = cross_entropy(model(lesson[:, :-1]).logits[0], lesson[0, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return logits, text[0].tolist(), losses


def compare(load, *task):
    logits, text, losses = exercise(convert(load()), ops.cross_entropy, *task)
    stock_logits, stock_text, stock_losses = exercise(load(), torch.nn.functional.cross_entropy, *task)
    torch.testing.assert_close(logits, stock_logits, rtol=1e-4, atol=1e-3)
    assert text == stock_text
    torch.testing.assert_close(losses, stock_losses, rtol=1e-3, atol=1e-3)
    print(f"the model matches PyTorch: logits within {(logits - stock_logits).abs().max():.1e}, and the same text")
    print("loss with Tilewright:", *(f"{loss:.4f}" for loss in losses))
    print("loss with PyTorch:   ", *(f"{loss:.4f}" for loss in stock_losses))
    return text, losses


def main(name="openai-community/gpt2"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt, lesson = (tokenizer(words, return_tensors="pt").input_ids.to(DEVICE) for words in (PROMPT, LESSON))

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)

    text, _ = compare(load, prompt, lesson, 12, 3)
    print(tokenizer.decode(text))


if __name__ == "__main__":
    main(*sys.argv[1:2])
