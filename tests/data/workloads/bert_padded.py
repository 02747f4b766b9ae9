"""An encoder with a padding mask."""

import torch
import transformers


def get_model():
    config = transformers.BertConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, vocab_size=100
    )
    return transformers.BertModel(config).eval()


@torch.inference_mode()
def run(model):
    mask = torch.arange(14) < torch.tensor([[14], [9], [5]])
    return model(torch.randint(100, (3, 14)), attention_mask=mask.long()).last_hidden_state
