"""A decoder with a static cache: one prompt, then decoding steps."""

import torch
import transformers


def get_model():
    config = transformers.Qwen3Config(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        vocab_size=200,
    )
    return transformers.Qwen3ForCausalLM(config).eval()


@torch.no_grad()
def run(model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=48)
    token = model(torch.randint(200, (1, 20)), past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
    for _ in range(5):
        logits = model(token, past_key_values=cache).logits
        token = logits.argmax(-1)
    return logits
