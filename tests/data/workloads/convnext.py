"""A convnet in channels_last, at two sizes of batch."""

import timm
import torch


def get_model():
    model = timm.create_model(
        "convnext_atto", depths=(1, 1, 2, 1), dims=(8, 16, 24, 32), num_classes=10, ls_init_value=0.1
    )
    return model.to(memory_format=torch.channels_last).eval()


@torch.no_grad()
def run(model):
    for batch in (5, 2):
        logits = model(torch.randn(batch, 3, 64, 64).contiguous(memory_format=torch.channels_last))
    return logits
