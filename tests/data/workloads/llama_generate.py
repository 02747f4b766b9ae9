"""A decoder in bfloat16 that `generate` drives, with a cache that grows."""

import torch
import transformers


def get_model():
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=200,
    )
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


def run(model):
    prompt = torch.randint(3, 200, (2, 9))
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
