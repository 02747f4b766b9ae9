"""A training step of a convnet with batch norm and writes in place."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = (
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
        )

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return self.relu(out)


def get_model():
    return nn.Sequential(nn.Conv2d(3, 8, 1), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def run(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = nn.functional.cross_entropy(model(torch.randn(4, 3, 10, 10)), torch.randint(5, (4,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
