"""Llama-3.2-1B's architecture with random weights, driven by generate() at two batch sizes."""

import torch
import transformers


def get_model():
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


def run(model):
    for batch, length in ((1, 256), (4, 77)):
        prompt = torch.randint(1000, (batch, length))
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=64,
            max_new_tokens=64,
            do_sample=False,
            cache_implementation="static",
            pad_token_id=0,
        )
