"""Small PyTorch models with the habits that trouble a layer-by-layer comparison."""

import copy

import torch
from torch import nn


class Block(nn.Module):
    """As in torchvision: one in-place activation that is called twice, and a sum in place."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Pair(nn.Module):
    """Two results of one shape, returned in the other order than they are computed."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((8,), 2.0))

    def forward(self, x):
        first, second = x.sin(), x * self.gain
        return second, first


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.blocks = nn.Sequential(Block(), Block())
        self.neck = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 8))
        self.pair, self.shared, self.unused = Pair(), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, image):
        a, b = self.pair(self.neck(self.blocks(self.stem(image))))
        self.unused(a)
        return self.shared(self.shared(a - b).tanh())


def network():
    torch.manual_seed(0)
    made = Network()
    for part in made.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.running_mean.normal_(0, 0.05)
            part.running_var.uniform_(0.9, 1.1)
    return made.eval()


def with_fault(module, path, size=0.05):
    """A copy in which one layer's first weight is off by about that share."""
    faulty = copy.deepcopy(module)
    weight = next(faulty.get_submodule(path).parameters())
    weight.data *= 1 + size * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return faulty


def image(batch=2):
    return torch.randn(batch, 3, 6, 6, generator=torch.Generator().manual_seed(1))
