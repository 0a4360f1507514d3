"""A pretrained model on Tilewright's operators: GPT-2 generates text and takes some training steps.

    pip install transformers
    python tutorials/06_pretrained_model.py [model name or folder]

It runs on a CPU, or on a GPU if there is one. `tilewright.ops` has the signatures of `torch.nn.functional`, so
converting a model means replacing the `forward` of a few kinds of module. The parameters stay where they are, and
optimisers and checkpoints do not notice. Llama-shaped models, such as HuggingFaceTB/SmolLM2-135M-Instruct, work too.
A model whose attention asks for something that `attention` below does not do gets an error.
"""

import sys
from types import MethodType

import torch
import transformers
from common import DEVICE
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tilewright import ops

PROMPT = "The best way to learn how a compiler works is"
LESSON = "A kernel describes the work of one program. A launch runs a grid of them, and each works on whole tiles."

# By exact class: a subclass, or another library's class of the same name, computes something else.
FORWARDS = {
    torch.nn.Linear: lambda self, x: ops.linear(x, self.weight, self.bias),
    # GPT-2's linear layers keep their weights transposed. A view costs nothing, since kernels take strides.
    transformers.Conv1D: lambda self, x: ops.linear(x, self.weight.T, self.bias),
    torch.nn.LayerNorm: lambda self, x: ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps),
    LlamaRMSNorm: lambda self, x: ops.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon),
    LlamaMLP: lambda self, x: self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x))),
}
# transformers hands these to every layer. They do not concern attention, or are already part of its mask.
BYSTANDERS = {
    "position_ids", "cache_position", "use_cache", "return_dict", "num_items_in_batch", "output_hidden_states",
    "output_router_logits", "logits_to_keep", "labels", "shift_labels",
}  # fmt: skip


def attention(
    module, query, key, value, attention_mask, dropout=0.0, scaling=None, is_causal=None, softcap=None,
    sliding_window=None, **rest,
):  # fmt: skip
    # Sinks, a position bias, packed sequences or sparse indices change the result, so they must not be passed over.
    if asked := [name for name, x in rest.items() if name not in BYSTANDERS and x is not None and x is not False]:
        raise NotImplementedError(f"{type(module).__name__} asks for {', '.join(asked)}, which this attention lacks")
    if sliding_window and attention_mask is None and key.shape[2] > sliding_window:
        raise NotImplementedError(f"{type(module).__name__} has a sliding_window, and no mask that holds it")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # transformers leaves the mask out when it would be plainly causal. One new token sees all the cached keys.
    is_causal = is_causal and attention_mask is None and query.shape[2] > 1
    out = ops.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scaling, enable_gqa=True, softcap=softcap
    )
    return out.transpose(1, 2), None


def convert(model):
    for module in model.modules():
        if type(module) is LlamaMLP and module.config.hidden_act not in ("silu", "swish"):
            continue  # its linear layers are still converted
        if forward := FORWARDS.get(type(module)):
            module.forward = MethodType(forward, module)
    transformers.AttentionInterface.register("tilewright", attention)
    AttentionMaskInterface.register("tilewright", sdpa_mask)
    model.set_attn_implementation("tilewright")
    if model.config._attn_implementation != "tilewright":
        raise NotImplementedError(f"{type(model).__name__} does not let its attention be replaced")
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
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.to(DEVICE)  # pyright: ignore[reportArgumentType]

    text, _ = compare(load, prompt, lesson, 12, 3)
    print(tokenizer.decode(text))


if __name__ == "__main__":
    main(*sys.argv[1:2])
