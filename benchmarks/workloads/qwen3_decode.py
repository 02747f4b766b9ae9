"""Qwen3-0.6B's architecture with random weights: one prompt, then 64 decode steps through a static cache."""

import torch
import transformers


def get_model():
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    )
    return transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).eval()


@torch.no_grad()
def run(model):
    prompt = torch.randint(1000, (1, 256))
    cache = transformers.StaticCache(config=model.config, max_cache_len=1024)
    token = model(prompt, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
    for _ in range(64):
        token = model(token, past_key_values=cache).logits.argmax(-1)
