"""A mixture of experts."""

import torch
import transformers


def get_model():
    config = transformers.MixtralConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        vocab_size=100,
    )
    return transformers.MixtralForCausalLM(config).to(torch.bfloat16).eval()


@torch.no_grad()
def run(model):
    return model(torch.randint(100, (2, 13)), use_cache=False).logits
