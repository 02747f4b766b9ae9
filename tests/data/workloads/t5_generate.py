"""An encoder-decoder, whose `generate` calls the encoder by itself."""

import torch
import transformers


def get_model():
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, vocab_size=100, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def run(model):
    return model.generate(torch.randint(2, 100, (2, 11)), min_new_tokens=3, max_new_tokens=3, do_sample=False)
