"""A vision transformer."""

import timm
import torch


def get_model():
    return timm.create_model("vit_tiny_patch16_224", img_size=48, embed_dim=24, depth=2, num_classes=10).eval()


@torch.no_grad()
def run(model):
    return model(torch.randn(3, 3, 48, 48))
